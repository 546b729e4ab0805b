//! A program bound to device memory and to a plan. `pass` turns its operations into launches.

mod pass;
mod weights;

use std::collections::HashMap;

use octavo_ops::{Columns, KvCacheId, Op, Program};
use octavo_resolver::{GemmProblem, Plan};
use pass::Pass;
pub(crate) use weights::DeviceWeights;

use crate::driver::{Launch, Memory};
use crate::error::Result;
use crate::ops::attention::{AttentionConfig, MlaUpProjection};
use crate::ops::batch::{Batch, KvCache, PAGE_TOKENS};
use crate::ops::comm::TpGroup;
use crate::ops::gemm;
use crate::ops::queue::{Queue, Workspace, WorkspaceSize};
use crate::ops::tensor::{Input, Logits, Rows};

pub(crate) struct LoweredModel {
    /// Launches that derive further weights from the loaded ones. They must run to their end before the first step.
    pub(crate) after_load: Vec<Launch>,
    /// The tensor-parallel group. Without one, partial sums and logits are taken as whole.
    pub(crate) group: Option<TpGroup>,
    program: Program,
    pub(crate) plan: Plan,
    weights: DeviceWeights,
    buffers: Vec<Rows>,
    pub(crate) kv_caches: Vec<KvCache>,
    up_projections: HashMap<KvCacheId, MlaUpProjection>,
}

impl LoweredModel {
    /// The model has no KV cache until [`Self::allocate_cache`].
    pub(crate) fn new(
        memory: &mut Memory,
        program: &Program,
        weights: DeviceWeights,
        plan: &Plan,
        step_tokens: usize,
    ) -> Result<Self> {
        let buffer = |&width: &usize| Ok(Rows::packed(memory.zeroed(step_tokens * width * size_of::<u16>())?, width));
        let buffers = program.buffers.iter().map(buffer).collect::<Result<_>>()?;
        let mut queue =
            Queue::new(&plan.card, plan.constants, Workspace::new(&mut Memory::dry(), WorkspaceSize::default())?);
        let mut up_projections = HashMap::new();
        for op in program.all_ops() {
            if let Op::Mla(op) = op {
                up_projections
                    .insert(op.cache, MlaUpProjection::new(&mut queue, memory, op, weights.matrix(op.kv_b_proj))?);
            }
        }
        Ok(Self {
            after_load: queue.launches,
            group: None,
            program: program.clone(),
            plan: plan.clone(),
            weights,
            buffers,
            kv_caches: Vec::new(),
            up_projections,
        })
    }

    /// The bytes that one token takes in each layer's KV cache.
    pub(crate) fn token_bytes(&self) -> Vec<usize> {
        let mut bytes = vec![0; self.program.kv_caches.len()];
        for (cache, of_token) in self.program.all_ops().filter_map(|op| AttentionConfig::token_bytes(&self.plan, op)) {
            bytes[cache.0] = of_token;
        }
        bytes
    }

    /// The bytes that one page takes in all layers together.
    pub(crate) fn page_bytes(&self) -> usize {
        self.token_bytes().iter().sum::<usize>() * PAGE_TOKENS
    }

    pub(crate) fn allocate_cache(&mut self, memory: &mut Memory, pages: usize) -> Result<()> {
        let cache = |(index, token_bytes): (usize, usize)| {
            let start = memory.zeroed(pages * PAGE_TOKENS * token_bytes)?;
            Ok(KvCache { start, pages, scales: self.weights.kv_scales(KvCacheId(index)) })
        };
        self.kv_caches = self.token_bytes().into_iter().enumerate().map(cache).collect::<Result<_>>()?;
        Ok(())
    }

    /// Queues the model's layers, from the batch's token ids to [`Self::hidden`].
    pub(crate) fn forward(&self, queue: &mut Queue, batch: &Batch) {
        queue.scope(|queue| Pass::new(self, queue, batch).run(&self.program.ops));
    }

    /// Queues the MTP layer, from [`Self::hidden`] and each row's next token back to [`Self::hidden`].
    pub(crate) fn draft(&self, queue: &mut Queue, batch: &Batch) {
        let draft = self.program.draft.as_ref().expect("drafts are only asked of a program with a draft layer");
        queue.scope(|queue| Pass::new(self, queue, batch).run(&draft.ops));
    }

    /// Queues as much of the MTP layer as fills its KV cache, for a step that wants no drafts.
    pub(crate) fn fill_draft_cache(&self, queue: &mut Queue, batch: &Batch) {
        let ops = self.program.draft.as_ref().map_or(&[][..], |draft| &draft.ops);
        let end = ops.iter().rposition(|op| matches!(op, Op::Gqa(_) | Op::Mla(_))).map_or(0, |last| last + 1);
        queue.scope(|queue| Pass::new(self, queue, batch).only_storing_kv().run(&ops[..end]));
    }

    pub(crate) fn hidden(&self) -> Rows {
        self.rows(self.program.head.input)
    }

    /// Queues the LM head's GEMM. The head's scale is left to the sampler.
    pub(crate) fn logits(&self, queue: &mut Queue, hidden: Rows, tokens: usize, output: Logits) {
        let choice = self.plan.choice(&GemmProblem::head(&self.program), tokens);
        let input = Input { tokens, rows: hidden, fp8: None };
        let weight = self.weights.matrix(self.program.head.weight);
        queue.scope(|queue| gemm::logits(queue, choice, input, weight, output));
    }

    fn rows(&self, columns: Columns) -> Rows {
        self.buffers[columns.buffer.0].columns(columns.first, columns.width)
    }
}
