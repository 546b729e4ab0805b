//! A program bound to device memory and to a plan. `pass` turns its operations into launches.

mod dispatch;
mod kv_cache;
mod layered;
mod pass;
mod weights;

use std::collections::{HashMap, HashSet};

pub(crate) use kv_cache::LayerRun;
pub(crate) use layered::{Parking, pausable_layers};
use octavo_ops::{Columns, Experts, KvCacheId, KvSpec, Op, PackedPages, Program};
use octavo_resolver::{GemmProblem, Plan};
use pass::Pass;
pub(crate) use weights::DeviceWeights;

use crate::driver::{Launch, Memory, Ptr};
use crate::error::Result;
use crate::ops::attention::MlaUpProjection;
use crate::ops::batch::{Batch, KvCache, PAGE_TOKENS};
use crate::ops::comm::{GatheredRows, RankGroup, Shares};
use crate::ops::gemm;
use crate::ops::moe::Router;
use crate::ops::queue::{Queue, Workspace, WorkspaceSize};
use crate::ops::tensor::{Input, Logits, Rows};

pub(crate) struct LoweredModel {
    /// Launches that derive further weights from the loaded ones. They must run to their end before the first step.
    pub(crate) after_load: Vec<Launch>,
    /// Without one, partial sums and logits are taken as whole.
    pub(crate) group: Option<RankGroup>,
    program: Program,
    pub(crate) plan: Plan,
    step_tokens: usize,
    weights: DeviceWeights,
    buffers: Vec<Rows>,
    /// Present where ranks are both data-parallel and tensor-parallel.
    zero_row: Option<Ptr>,
    kv_spec: KvSpec,
    /// With these, every cache starts where the pages do.
    pub(crate) packed_pages: Option<PackedPages>,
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
        let is_mixed = program.mesh.dp > 1 && program.mesh.tp > 1;
        let zero_row = is_mixed.then(|| memory.zeroed(program.head.input.width * size_of::<u16>())).transpose()?;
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
            step_tokens,
            weights,
            buffers,
            zero_row,
            kv_spec: KvSpec::of(program),
            packed_pages: PackedPages::of(program, PAGE_TOKENS),
            kv_caches: Vec::new(),
            up_projections,
        })
    }

    /// Leaves out each layer that has the shapes of an earlier one, and so needs the same kernels and memory. A layer is
    /// taken from one attention to the next.
    pub(crate) fn drop_repeated_layers(&mut self) {
        let program = &self.program;
        let shapes = |op: &Op| {
            let matrices = Vec::from_iter(op.matrices().into_iter().map(|id| program.matrix(id)));
            let variant = match op {
                Op::Gqa(op) => op.window.unwrap_or(0),
                Op::Experts(op) => op.hash_table.is_some().into(),
                Op::HyperConnection(op) => op.is_last.into(),
                _ => 0,
            };
            (std::mem::discriminant(op), op.inputs(), op.output(), matrices, variant)
        };
        let mut seen = HashSet::new();
        let layers = program.ops.chunk_by(|_, next| next.kv_cache().is_none());
        let distinct = layers.filter(|layer| seen.insert(Vec::from_iter(layer.iter().map(shapes))));
        self.program.ops = distinct.flatten().cloned().collect();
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
        let end = ops.iter().rposition(|op| op.kv_cache().is_some()).map_or(0, |last| last + 1);
        queue.scope(|queue| Pass::new(self, queue, batch).only_storing_kv().run(&ops[..end]));
    }

    /// In place of [`Self::forward`], for a rank that has no rows. `dp_tokens` has those of every rank.
    pub(crate) fn skip_forward(&self, queue: &mut Queue, dp_tokens: &[usize]) {
        self.serve_other_ranks(queue, &self.program.ops, dp_tokens);
    }

    /// Likewise, in place of [`Self::draft`].
    pub(crate) fn skip_draft(&self, queue: &mut Queue, dp_tokens: &[usize]) {
        self.program.draft.iter().for_each(|draft| self.serve_other_ranks(queue, &draft.ops, dp_tokens));
    }

    fn serve_other_ranks(&self, queue: &mut Queue, ops: &[Op], dp_tokens: &[usize]) {
        for op in ops.iter().filter(|_| self.program.mesh.dp > 1) {
            if let Op::Experts(op) = op {
                let no_rows = Input { tokens: 0, rows: self.rows(op.input), fp8: None };
                queue.scope(|queue| {
                    let router = self.route(queue, op, no_rows, Ptr::NULL, None);
                    self.dispatched_experts(queue, (op, None), no_rows, &router, dp_tokens);
                });
            }
        }
    }

    /// Queues the router's GEMM. With `shares`, it reads only this rank's rows of the input.
    fn route(
        &self,
        queue: &mut Queue,
        op: &Experts,
        input: Input,
        positions: Ptr,
        shares: Option<(RankGroup, Shares)>,
    ) -> Router {
        let stride = op.routing.experts.next_multiple_of(4);
        let logits = Logits { start: queue.scratch::<f32>(input.tokens * stride), stride };
        let taken = shares.map_or(Shares::undivided(input.tokens), |(_, shares)| shares);
        if input.tokens > 0 {
            let choice = self.plan.choice(&GemmProblem::router(&self.program, op), taken.longest());
            let own_logits = logits.skip(taken.own().start);
            gemm::logits(queue, choice, input.part(taken.own()), self.weights.matrix(op.router), own_logits);
        }
        if let Some((group, shares)) = shares {
            group.all_gather_rows(queue, GatheredRows::logits(logits), shares);
        }
        Router {
            routing: op.routing,
            local_experts: op.local_experts.clone(),
            shared: op.shared,
            logits,
            bias: op.bias.map_or(Ptr::NULL, |bias| self.weights.vector(bias)),
            positions,
        }
    }

    /// The ranks that share this one's rows, if any do.
    pub(crate) fn tp_group(&self) -> Option<RankGroup> {
        self.group.filter(|_| self.program.mesh.tp > 1).map(RankGroup::tensor_parallel)
    }

    pub(crate) fn hidden(&self) -> Rows {
        self.rows(self.program.hidden_state())
    }

    /// Queues the LM head's GEMM. The head's scale is left to the sampler.
    pub(crate) fn logits(&self, queue: &mut Queue, hidden: Rows, tokens: usize, output: Logits) {
        let choice = self.plan.choice(&GemmProblem::head(&self.program), tokens);
        let input = Input { tokens, rows: hidden.columns(0, self.program.head.input.width), fp8: None };
        let weight = self.weights.matrix(self.program.head.weight);
        queue.scope(|queue| gemm::logits(queue, choice, input, weight, output));
    }

    fn rows(&self, columns: Columns) -> Rows {
        self.buffers[columns.buffer.0].columns(columns.first, columns.width)
    }
}
