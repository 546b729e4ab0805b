//! Turns a list of operations into launches, fusing neighbours where the plan's kernels can.

mod attention;
mod shares;

use octavo_ops::{self as ops, Columns, Op};
use octavo_resolver::{Backend, Constant, GemmConfig, GemmPart, GemmProblem, InputFormat};

use super::LoweredModel;
use crate::driver::Ptr;
use crate::ops::attention::context_parallel;
use crate::ops::batch::Batch;
use crate::ops::comm::{RankGroup, Shares};
use crate::ops::gemm::{self, latency};
use crate::ops::norm::{self, FusedAddNorm};
use crate::ops::queue::Queue;
use crate::ops::streams::{MIXING_WEIGHTS, StreamOperands, hyper_connection};
use crate::ops::tensor::{Fp8Rows, Input, PartialSum, Rows};

/// Above this many tokens, blocks fill the SMs and leave the next kernel no room to start early.
const SMALL_STEP_TOKENS: usize = 8;

pub(super) struct Pass<'a, 'card> {
    model: &'a LoweredModel,
    queue: &'a mut Queue<'card>,
    batch: &'a Batch,
    /// The batch as this rank's KV cache sees it, under context parallelism.
    own_part: Option<Batch>,
    /// Present where each tensor-parallel rank keeps only its share of the residual.
    shares: Option<(RankGroup, Shares)>,
    /// The tokens that GEMMs now take: all, or this rank's share.
    taken: Shares,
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
    /// Room for the weights that one hyper-connection leaves for the next.
    mixing: Ptr,
}

impl<'a, 'card> Pass<'a, 'card> {
    pub(super) fn new(model: &'a LoweredModel, queue: &'a mut Queue<'card>, batch: &'a Batch) -> Self {
        let normed_width = |op: &Op| match op {
            Op::AddNorm(ops::AddNorm { output, .. }) | Op::Norm(ops::Norm { output, .. }) => output.width,
            _ => 0,
        };
        let widest = model.program.all_ops().map(normed_width).max().unwrap_or(0);
        let fp8_room = queue.scratch::<u8>(Fp8Rows::bytes(batch.tokens, widest));
        let listed = |op: &Op| match op {
            Op::Mla(op) => op.sparse.map(|sparse| sparse.top_k),
            Op::CompressedMqa(op) => op.indexer.map(|indexer| op.window + indexer.top_k),
            _ => None,
        };
        let selected =
            queue.scratch::<i32>(batch.tokens * model.program.all_ops().filter_map(listed).max().unwrap_or(0));
        let has_streams = model.program.ops.iter().any(|op| matches!(op, Op::HyperConnection(_)));
        let mixing = queue.scratch::<f32>(if has_streams { batch.tokens * MIXING_WEIGHTS } else { 0 });
        let dcp_rank = model.program.mesh.dcp_rank(model.program.rank.index);
        let own_part = (dcp_rank.count > 1).then(|| context_parallel::own_part(queue, batch, dcp_rank));
        Self {
            model,
            queue,
            batch,
            own_part,
            shares: shares::of_pass(model, batch).filter(|_| !has_streams),
            taken: Shares::undivided(batch.tokens),
            mixing,
            fp8_room,
            fp8: None,
            pdl_waits: 1,
            only_stores_kv: false,
            selected,
        }
    }

    pub(super) fn only_storing_kv(self) -> Self {
        // Such a pass follows sampling, which its first GEMM waits for too.
        Self { only_stores_kv: true, pdl_waits: 4, ..self }
    }

    pub(super) fn run(&mut self, ops: &[Op]) {
        self.run_all_but(ops, 0);
    }

    /// Leaves the last operations to another pass. They still decide which forms of an activation are written.
    pub(super) fn run_all_but(&mut self, mut ops: &[Op], left: usize) {
        while ops.len() > left {
            let mark = self.queue.scratch_mark();
            ops = self.next(ops);
            self.queue.release_scratch(mark);
        }
        assert_eq!(ops.len(), left, "a pass does not end within fused operations");
    }

    /// Queues the first operation, or the first few as one, and gives the rest.
    fn next<'o>(&mut self, ops: &'o [Op]) -> &'o [Op] {
        match ops {
            [branch, op, rest @ ..] if op.is_all_reduce() => {
                let partial = self.partial_sum(branch);
                self.complete(partial, op, rest)
            }
            [Op::Mlp(shared), Op::Experts(experts), op, rest @ ..] if op.is_all_reduce() => {
                let partial = match self.model.program.mesh.dp {
                    1 => self.experts_beside_shared(experts, shared, op),
                    _ => self.experts(experts, Some(shared)),
                };
                self.complete(partial, op, rest)
            }
            // Storing latents needs no queries.
            [Op::Norm(_), Op::Linear(op), Op::Mla(mla), ..] if self.only_stores_kv && op.output == mla.queries => {
                &ops[2..]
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
                    Op::CompressedMqa(op) => self.compressed_mqa(op),
                    Op::Embed(_) | Op::AddNorm(_) | Op::HyperConnection(_) | Op::Mlp(_) | Op::Experts(_) => {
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
            Op::AddNorm(_) | Op::HyperConnection(_) | Op::Norm(_) | Op::Gqa(_) | Op::Mla(_) | Op::CompressedMqa(_) => {
                unreachable!("only a partial sum is added to the residual")
            }
        }
    }

    fn mlp(&mut self, op: &ops::Mlp) -> PartialSum {
        let LoweredModel { program, weights, .. } = self.model;
        let problem = GemmProblem::mlp(program, op);
        let input = self.input(op.input);
        match self.with_tail(problem) {
            Some(parts) => gemm::mlp_in_parts(self.queue, parts, input, weights.mlp(op)),
            None => gemm::mlp(self.queue, self.choice(problem), input, weights.mlp(op)).partial,
        }
    }

    /// For shared experts in another format or shard than the routed ones. An add-and-norm with no output adds the routed terms
    /// to their rows, as it would to a residual.
    fn experts_beside_shared(&mut self, op: &ops::Experts, shared: &ops::Mlp, next: &Op) -> PartialSum {
        let fp8 = self.fp8;
        let sum = self.mlp(shared);
        self.fp8 = fp8;
        let routed = self.experts(op, None);
        self.only_add(routed, sum.rows, next).queue(self.queue);
        sum
    }

    /// An add-and-norm with no output. The kernel still loads a weight, so it borrows one of the operation that follows.
    fn only_add(&mut self, partial: PartialSum, sum: Rows, next: &Op) -> FusedAddNorm {
        let weight = match next {
            Op::AddNorm(op) => op.weight,
            Op::HyperConnection(op) => op.mixer,
            _ => unreachable!("a partial sum is followed by the operation that completes it"),
        };
        FusedAddNorm { residual: Some(sum), output: None, ..self.plain_norm(partial, weight, 1.0, next.output(), &[]) }
    }

    fn experts(&mut self, op: &ops::Experts, shared: Option<&ops::Mlp>) -> PartialSum {
        let LoweredModel { program, weights, .. } = self.model;
        let input = self.input(op.input);
        let router = self.model.route(self.queue, op, input, self.batch.positions, self.shares);
        if let Some(table) = op.hash_table {
            router.hash(self.queue, input.tokens, self.batch.token_ids, weights.vector(table));
        }
        if program.mesh.dp > 1 {
            self.model.dispatched_experts(self.queue, (op, shared), input, &router, &self.batch.dp_tokens);
            return PartialSum::whole(self.model.rows(op.output));
        }
        let choice = self.choice(GemmProblem::experts(program, op));
        // The next projection starts during the down GEMM, and so waits for that and for the norm.
        self.pdl_waits = 2;
        gemm::experts(self.queue, choice, input, &router, weights.experts(op)).partial
    }

    fn project(&mut self, input: Columns, norm: Option<latency::InputNorm>, op: &ops::Linear) {
        let problem = GemmProblem::project(&self.model.program, op);
        let choice = self.choice(problem);
        let weight = self.model.weights.matrix(op.weight);
        let input = self.input(input);
        let output = self.model.rows(op.output).skip(self.taken.own().start);
        let wait_nanos = std::mem::replace(&mut self.pdl_waits, 1) * self.queue.constants[Constant::PdlWaitNanos];
        let pdl_wait_micros = if input.tokens <= SMALL_STEP_TOKENS { wait_nanos as f32 / 1e3 } else { 0.0 };
        if let Some(parts) = self.with_tail(problem) {
            return gemm::project_in_parts(self.queue, parts, input, weight, output);
        }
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
            && !rest.first().is_some_and(Op::is_all_reduce)
            && !self.is_read_later(norm.output, rest)
            && latency::can_norm_input(choice.tile, self.model.weights.matrix(op.weight).matrix)
    }

    /// Gives the operations of `rest` that are left to queue.
    fn complete<'o>(&mut self, partial: PartialSum, completion: &Op, rest: &'o [Op]) -> &'o [Op] {
        match completion {
            Op::AddNorm(op) => {
                if let Some(shares) = self.shares {
                    return self.complete_share(shares, partial, op, rest);
                }
                let norm = self.add_norm(partial, op, rest);
                self.all_reduce(norm);
            }
            Op::HyperConnection(op) => {
                let mut branch = partial.rows;
                if self.model.tp_group().is_some() || partial.terms > 1 || partial.places.is_some() || partial.is_int8 {
                    branch = self.queue.scratch_rows(self.batch.tokens, op.partial.width);
                    let sum = self.only_add(partial, branch, completion);
                    self.all_reduce(FusedAddNorm { starts_residual: true, ..sum });
                }
                let [streams, output] = [op.streams, op.output].map(|columns| self.model.rows(columns));
                let weights = [op.mixer, op.base, op.scale].map(|id| self.model.weights.vector(id));
                let operands = StreamOperands { branch, streams, mixing: self.mixing, weights, output };
                hyper_connection(self.queue, self.batch.tokens, op, operands);
            }
            _ => unreachable!("only these are all-reduces"),
        }
        rest
    }

    fn add_norm(&mut self, partial: PartialSum, op: &ops::AddNorm, rest: &[Op]) -> FusedAddNorm {
        let plain = self.plain_norm(partial, op.weight, op.epsilon, op.output, rest);
        let residual = Some(self.model.rows(op.residual));
        FusedAddNorm { scale: op.scale, residual, starts_residual: op.starts_residual, ..plain }
    }

    fn all_reduce(&mut self, norm: FusedAddNorm) {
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

    /// Whether `op` is a GEMM that reads `columns`, on a back end that takes them as FP8 with a norm's f32 scales.
    fn wants_fp8(&self, op: &Op, columns: Columns) -> bool {
        let program = &self.model.program;
        let problem = match op {
            Op::Linear(op) => GemmProblem::project(program, op),
            Op::Mlp(op) => GemmProblem::mlp(program, op),
            Op::Experts(op) => GemmProblem::experts(program, op),
            _ => return false,
        };
        let format = || self.choice(problem).backend.input_format(self.queue.card, problem.matrices());
        op.inputs()[0] == columns && format() == InputFormat::Fp8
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

    fn choice(&self, problem: GemmProblem) -> GemmConfig {
        self.model.plan.choice(&problem, self.taken.longest())
    }

    /// Ranks' shares keep to the choice for the longest.
    fn with_tail(&self, problem: GemmProblem) -> Option<[GemmPart; 2]> {
        let is_whole = self.taken.own().len() == self.batch.tokens;
        self.model.plan.with_tail(&problem, self.batch.tokens).filter(|_| is_whole)
    }

    /// The FP8 copy goes to the first operation that reads it, which is the one that it was made for.
    fn input(&mut self, columns: Columns) -> Input {
        let fp8 = self.fp8.take().filter(|&(copied, _)| copied == columns).map(|(_, rows)| rows);
        Input { tokens: self.batch.tokens, rows: self.model.rows(columns), fp8 }.part(self.taken.own())
    }
}
