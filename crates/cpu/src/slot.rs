//! What the device keeps for a slot, and how its logits become tokens.

use std::sync::Arc;

use octavo_ops::reference::{self, History};
use octavo_protocol::{Admission, RowOutput, Sampling, Token, TokenId, TokenMask};

#[derive(Default)]
pub(crate) struct CpuSlot {
    /// The prompt and the output so far. Once the sequence decodes, the last token has no KV yet.
    pub(crate) tokens: Vec<TokenId>,
    /// Guesses at the tokens that follow.
    pub(crate) drafts: Vec<TokenId>,
    pub(crate) block_table: Vec<u32>,
    pub(crate) window_table: Vec<u32>,
    prompt_len: usize,
    sampling: Arc<Sampling>,
}

impl CpuSlot {
    pub(crate) fn new(admission: &Admission) -> Self {
        let Admission { tokens, prompt_len, sampling, .. } = admission;
        Self { tokens: tokens.to_vec(), prompt_len: *prompt_len, sampling: sampling.clone(), ..Self::default() }
    }

    /// Samples from the logits of the last token, and from each draft's as long as the draft is the very token that
    /// was sampled. The noise depends on the position alone, so drafts change nothing but the pace.
    pub(crate) fn extend<'a>(
        &mut self,
        logits: impl Iterator<Item = &'a [f32]>,
        masks: &[Option<TokenMask>],
    ) -> RowOutput {
        let mut output = RowOutput::default();
        let drafts = std::mem::take(&mut self.drafts);
        for (index, (logits, mask)) in logits.zip(masks).enumerate() {
            let sampled = self.sample(logits, &self.tokens, mask.as_deref());
            // A failed row still gets a token, since its next step may be on the way already.
            let id = sampled.unwrap_or(0);
            let logprobs = self.sampling.logprobs.map(|top| reference::logprobs(logits, id, top));
            self.tokens.push(id);
            output.sampled.push(Token { id, logprobs });
            output.not_finite = sampled.is_none();
            if output.not_finite || drafts.get(index) != Some(&id) {
                break;
            }
        }
        output
    }

    /// Adds a draft, drawn with the noise that the model's own draw will meet, which makes the two agree most often.
    pub(crate) fn guess(&mut self, logits: &[f32]) {
        let guess = self.sample(logits, &[self.tokens.as_slice(), &self.drafts].concat(), None);
        self.drafts.push(guess.unwrap_or(0));
    }

    fn sample(&self, logits: &[f32], tokens: &[TokenId], mask: Option<&[u32]>) -> Option<TokenId> {
        reference::sample(logits, &self.sampling, History { tokens, prompt_len: self.prompt_len }, tokens.len(), mask)
    }
}
