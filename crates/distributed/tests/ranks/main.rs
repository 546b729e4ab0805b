//! Executors over fake ranks.

mod fan_out;
mod offloading;

use std::time::Duration;

use octavo_protocol::{Capacity, DeviceError, Executor, RowMasks, RowOutput, Step, Token, TokenId};

struct FakeRank {
    pages: usize,
    token: TokenId,
    on_submit: Box<dyn FnMut() -> Result<(), DeviceError> + Send>,
}

impl FakeRank {
    fn new(pages: usize, token: TokenId) -> Self {
        Self { pages, token, on_submit: Box::new(|| Ok(())) }
    }

    fn submitting(on_submit: impl FnMut() -> Result<(), DeviceError> + Send + 'static) -> Self {
        Self { on_submit: Box::new(on_submit), ..Self::new(1, 0) }
    }
}

impl Executor for FakeRank {
    fn capacity(&self) -> Capacity {
        Capacity {
            dp_ranks: 1,
            pages: self.pages,
            page_tokens: 16,
            host_pages: 0,
            max_num_seqs: 1,
            step_tokens: 16,
            context_tokens: 16,
            vocabulary: 8,
            draft_tokens: 0,
            window: None,
            window_parts: 1,
            pausable_layers: None,
        }
    }

    fn submit(&mut self, _: &Step) -> Result<(), DeviceError> {
        (self.on_submit)()
    }

    fn supply_masks(&mut self, _: &[RowMasks]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn collect(&mut self, _: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        Ok(vec![RowOutput { sampled: vec![Token { id: self.token, logprobs: None }], ..RowOutput::default() }])
    }
}
