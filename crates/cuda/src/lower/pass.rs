//! Turns a list of operations into launches, fusing neighbours where the plan's kernels can.

use octavo_ops::{self as ops, Columns, MatrixId, Op};
use octavo_resolver::{AttentionShape, Backend, Constant, GemmConfig, GemmProblem};

use super::LoweredModel;
use crate::driver::Ptr;
use crate::ops::attention::{AttentionConfig, GqaOperands, IndexerOperands, MlaOperands};
use crate::ops::batch::Batch;
use crate::ops::gemm::{self, latency};
use crate::ops::norm::{self, FusedAddNorm};
use crate::ops::queue::Queue;
use crate::ops::tensor::{Fp8Rows, Input, PartialSum};

/// Above this many tokens, blocks fill the SMs and leave the next kernel no room to start early.
const SMALL_STEP_TOKENS: usize = 8;

pub(super) struct Pass<'a, 'card> {
    model: &'a LoweredModel,
    queue: &'a mut Queue<'card>,
    batch: &'a Batch,
    /// Room for the FP8 copy of a norm's output.
    fp8_room: Ptr,
    /// The columns whose FP8 copy is now in `fp8_room`, and that copy.
    fp8: Option<(Columns, Fp8Rows)>,
    /// How long the next GEMM of a small step will wait for its input, in units of [`Constant::PdlWaitNanos`].
    pdl_waits: usize,
    /// Whether nothing reads the attention's output, so that it need only fill its KV cache.
    only_stores_kv: bool,
    /// Room for sparse attention's selection, which later layers may share.
    selected: Ptr,
}

impl<'a, 'card> Pass<'a, 'card> {
    pub(super) fn new(model: &'a LoweredModel, queue: &'a mut Queue<'card>, batch: &'a Batch) -> Self {
        let normed_width = |op: &Op| match op {
            Op::AddNorm(ops::AddNorm { output, .. }) | Op::Norm(ops::Norm { output, .. }) => output.width,
            Op::Embed(_) | Op::Linear(_) | Op::Gqa(_) | Op::Mla(_) | Op::Mlp(_) | Op::Experts(_) => 0,
        };
        let widest = model.program.all_ops().map(normed_width).max().unwrap_or(0);
        let fp8_room = queue.scratch::<u8>(Fp8Rows::bytes(batch.tokens, widest));
        let sparse = model.program.all_ops().filter_map(|op| if let Op::Mla(op) = op { op.sparse } else { None });
        let selected = queue.scratch::<i32>(batch.tokens * sparse.map(|sparse| sparse.top_k).max().unwrap_or(0));
        Self { model, queue, batch, fp8_room, fp8: None, pdl_waits: 1, only_stores_kv: false, selected }
    }

    pub(super) fn only_storing_kv(self) -> Self {
        Self { only_stores_kv: true, ..self }
    }

    pub(super) fn run(&mut self, mut ops: &[Op]) {
        while !ops.is_empty() {
            let mark = self.queue.scratch_mark();
            ops = self.next(ops);
            self.queue.release_scratch(mark);
        }
    }

    /// Queues the first operation, or the first few as one, and gives the rest.
    fn next<'o>(&mut self, ops: &'o [Op]) -> &'o [Op] {
        match ops {
            [branch, Op::AddNorm(op), rest @ ..] => {
                let partial = self.partial_sum(branch);
                self.add_norm(partial, op, rest);
                rest
            }
            [Op::Mlp(shared), Op::Experts(experts), Op::AddNorm(op), rest @ ..] => {
                let partial = match self.model.program.mesh.dp {
                    1 => self.experts_beside_shared(experts, shared, op),
                    _ => self.experts(experts, Some(shared)),
                };
                self.add_norm(partial, op, rest);
                rest
            }
            [Op::Norm(norm), Op::Linear(op), rest @ ..] if self.can_fuse(norm, op, rest) => {
                let weight = self.model.weights.vector(norm.weight);
                self.project(norm.input, Some(latency::InputNorm { weight, epsilon: norm.epsilon }), op);
                rest
            }
            [op, rest @ ..] => {
                match op {
                    Op::Norm(op) => self.norm(op, rest),
                    Op::Linear(op) => self.project(op.input, None, op),
                    Op::Gqa(op) => self.gqa(op),
                    Op::Mla(op) => self.mla(op),
                    Op::Embed(_) | Op::AddNorm(_) | Op::Mlp(_) | Op::Experts(_) => {
                        unreachable!("a partial sum is followed by the operation that completes it")
                    }
                }
                rest
            }
            [] => ops,
        }
    }

    fn partial_sum(&mut self, op: &Op) -> PartialSum {
        match op {
            Op::Embed(op) => {
                let table = self.model.weights.matrix(op.table);
                let output = self.model.rows(op.output);
                norm::embed(self.queue, self.batch.tokens, self.batch.token_ids, table, op.first_token, output);
                PartialSum::whole(output)
            }
            Op::Linear(op) => {
                self.project(op.input, None, op);
                PartialSum::whole(self.model.rows(op.output))
            }
            Op::Mlp(op) => self.mlp(op),
            Op::Experts(op) => self.experts(op, None),
            Op::AddNorm(_) | Op::Norm(_) | Op::Gqa(_) | Op::Mla(_) => {
                unreachable!("only a partial sum is added to the residual")
            }
        }
    }

    fn mlp(&mut self, op: &ops::Mlp) -> PartialSum {
        let LoweredModel { program, weights, .. } = self.model;
        let choice = self.choice(GemmProblem::mlp(program, op));
        let input = self.input(op.input);
        gemm::mlp(self.queue, choice, input, weights.matrix(op.gate_up), weights.matrix(op.down)).partial
    }

    /// For shared experts in another format or shard than the routed ones. An add-and-norm with no output adds the routed terms
    /// to their rows, as it would to a residual.
    fn experts_beside_shared(&mut self, op: &ops::Experts, shared: &ops::Mlp, next: &ops::AddNorm) -> PartialSum {
        let sum = self.mlp(shared);
        let routed = self.experts(op, None);
        let norm = self.plain_norm(routed, next.weight, next.epsilon, next.output, &[]);
        FusedAddNorm { residual: Some(sum.rows), output: None, ..norm }.queue(self.queue);
        sum
    }

    fn experts(&mut self, op: &ops::Experts, shared: Option<&ops::Mlp>) -> PartialSum {
        let LoweredModel { program, weights, .. } = self.model;
        let input = self.input(op.input);
        let router = self.model.route(self.queue, op, input, self.batch.positions);
        if program.mesh.dp > 1 {
            self.model.dispatched_experts(self.queue, (op, shared), input, &router, &self.batch.dp_tokens);
            return PartialSum::whole(self.model.rows(op.output));
        }
        let choice = self.choice(GemmProblem::experts(program, op));
        gemm::experts(self.queue, choice, input, &router, weights.experts(op)).partial
    }

    fn project(&mut self, input: Columns, norm: Option<latency::InputNorm>, op: &ops::Linear) {
        let choice = self.choice(GemmProblem::project(&self.model.program, op));
        let weight = self.model.weights.matrix(op.weight);
        let input = self.input(input);
        let output = self.model.rows(op.output);
        let wait_nanos = std::mem::replace(&mut self.pdl_waits, 1) * self.queue.constants[Constant::PdlWaitNanos];
        let pdl_wait_micros = if input.tokens <= SMALL_STEP_TOKENS { wait_nanos as f32 / 1e3 } else { 0.0 };
        if choice.backend != Backend::Latency {
            return gemm::project(self.queue, choice, input, weight, output);
        }
        latency::project(self.queue, choice.tile, input, weight, output, latency::Fusions { norm, pdl_wait_micros });
    }

    /// A GEMM can apply the norm to its own input, if nothing else reads that norm and the GEMM gives no partial sum.
    fn can_fuse(&self, norm: &ops::Norm, op: &ops::Linear, rest: &[Op]) -> bool {
        let choice = self.choice(GemmProblem::project(&self.model.program, op));
        choice.backend == Backend::Latency
            && op.input == norm.output
            && !matches!(rest, [Op::AddNorm(_), ..])
            && !self.is_read_later(norm.output, rest)
            && latency::can_norm_input(choice.tile, self.model.weights.matrix(op.weight).matrix)
    }

    fn add_norm(&mut self, partial: PartialSum, op: &ops::AddNorm, rest: &[Op]) {
        let plain = self.plain_norm(partial, op.weight, op.epsilon, op.output, rest);
        let residual = Some(self.model.rows(op.residual));
        let norm = FusedAddNorm { scale: op.scale, residual, starts_residual: op.starts_residual, ..plain };
        match self.model.tp_group() {
            Some(group) => group.all_reduce_add_norm(self.queue, norm),
            None => norm.queue(self.queue),
        }
    }

    fn norm(&mut self, op: &ops::Norm, rest: &[Op]) {
        self.plain_norm(PartialSum::whole(self.model.rows(op.input)), op.weight, op.epsilon, op.output, rest)
            .queue(self.queue);
    }

    /// Writes the output in the forms that its readers want: FP8 for the next GEMM, bf16 for any other.
    fn plain_norm(
        &mut self,
        partial: PartialSum,
        weight: ops::VectorId,
        epsilon: f32,
        output: Columns,
        rest: &[Op],
    ) -> FusedAddNorm {
        let tokens = self.batch.tokens;
        let wants_fp8 = rest.first().is_some_and(|next| self.wants_fp8(next, output));
        self.fp8 = wants_fp8.then(|| (output, Fp8Rows::at(self.fp8_room, tokens, output.width)));
        let only_fp8 = wants_fp8 && !matches!(rest[0], Op::Experts(_)) && !self.is_read_later(output, &rest[1..]);
        FusedAddNorm {
            tokens,
            partial,
            scale: 1.0,
            residual: None,
            starts_residual: false,
            weight: self.model.weights.vector(weight),
            epsilon,
            output: (!only_fp8).then(|| self.model.rows(output)),
            fp8_output: self.fp8.map(|(_, rows)| rows),
        }
    }

    /// Whether `op` is a GEMM that reads `columns`, on a back end that takes them as FP8.
    fn wants_fp8(&self, op: &Op, columns: Columns) -> bool {
        let program = &self.model.program;
        let (problem, weight): (GemmProblem, MatrixId) = match op {
            Op::Linear(op) => (GemmProblem::project(program, op), op.weight),
            Op::Mlp(op) => (GemmProblem::mlp(program, op), op.gate_up),
            Op::Experts(op) => (GemmProblem::experts(program, op), op.gate_up),
            Op::Embed(_) | Op::AddNorm(_) | Op::Norm(_) | Op::Gqa(_) | Op::Mla(_) => return false,
        };
        let format = self.model.weights.matrix(weight).matrix.format;
        op.inputs() == [columns] && self.choice(problem).backend.rounds_to_fp8(self.queue.card, format)
    }

    /// Whether anything reads the columns' buffer before they are written again.
    fn is_read_later(&self, columns: Columns, rest: &[Op]) -> bool {
        for op in rest {
            if op.inputs().iter().any(|input| input.buffer == columns.buffer) {
                return true;
            }
            if op.output() == columns {
                return false;
            }
        }
        self.model.program.head.input.buffer == columns.buffer
    }

    fn gqa(&mut self, op: &ops::Gqa) {
        let [queries, keys, values, output] = [op.queries, op.keys, op.values, op.output].map(|c| self.model.rows(c));
        let cache = self.model.kv_caches[op.cache.0];
        let vector = |id| self.model.weights.vector(id);
        let qk_norm = op.qk_norm.map_or([Ptr::NULL; 2], |norm| [norm.query_weight, norm.key_weight].map(vector));
        let sinks = op.sinks.map_or(Ptr::NULL, vector);
        let operands = GqaOperands { queries, keys, values, output, cache, qk_norm, sinks };
        let in_window = self.model.kv_spec.borrows(op.cache).then(|| self.batch.in_window());
        self.attention(AttentionShape::gqa(op)).gqa(self.queue, in_window.as_ref().unwrap_or(self.batch), op, operands);
        self.pdl_waits = 2;
    }

    fn mla(&mut self, op: &ops::Mla) {
        let LoweredModel { weights, kv_caches, up_projections, .. } = self.model;
        let [queries, latent, output] = [op.queries, op.latent, op.output].map(|columns| self.model.rows(columns));
        let latent_norm = weights.vector(op.latent_norm);
        let up_projection = up_projections[&op.cache];
        let cache = kv_caches[op.cache.0];
        let indexer = op.indexer().map(|indexer| IndexerOperands {
            queries: self.model.rows(indexer.queries),
            key: self.model.rows(indexer.key),
            head_weights: self.model.rows(indexer.head_weights),
            key_norm: weights.vector(indexer.key_norm),
            key_bias: weights.vector(indexer.key_bias),
            interleaved: indexer.interleaved,
            cache: kv_caches[indexer.cache.0].start,
        });
        let selected = self.selected;
        let operands = MlaOperands { queries, latent, output, latent_norm, up_projection, cache, indexer, selected };
        let attention = self.attention(AttentionShape::mla(op));
        if self.only_stores_kv {
            return attention.mla_store_kv(self.queue, self.batch, op, operands);
        }
        attention.mla(self.queue, self.batch, op, operands);
        // With more rows its blocks fill the SMs, and the projection starts late.
        if self.batch.tokens <= 2 {
            self.pdl_waits = 3;
        }
    }

    fn attention(&self, shape: AttentionShape) -> AttentionConfig {
        let is_sparse = matches!(shape, AttentionShape::SparseMla { .. });
        let decode_rows = if is_sparse { self.batch.tokens } else { self.batch.decodes };
        AttentionConfig::of(&self.model.plan, shape, decode_rows, self.batch.longest_run)
    }

    fn choice(&self, problem: GemmProblem) -> GemmConfig {
        self.model.plan.choice(&problem, self.batch.tokens)
    }

    /// The FP8 copy goes to the first operation that reads it, which is the one that it was made for.
    fn input(&mut self, columns: Columns) -> Input {
        let fp8 = self.fp8.take().filter(|&(copied, _)| copied == columns).map(|(_, rows)| rows);
        Input { tokens: self.batch.tokens, rows: self.model.rows(columns), fp8 }
    }
}
