//! Dense MLPs and MoE layers, sharded by their inner width or, under expert parallelism, by expert.

use std::ops::Range;

use octavo_ops::{Columns, Experts, Glu, MatrixId, Mlp, Op, Rank, Routing, SCALE_BLOCK, VectorId};

use super::slice::FOUR_BIT_CUT;
use super::{Builder, ResidualBranch, Slice, equal_share};
use crate::{ModelError, Result};

/// The GPU's kernels take four-bit weights this many columns at a time.
const FOUR_BIT_COLUMNS: usize = 64;
const WHOLE: Rank = Rank { index: 0, count: 1 };

#[derive(Clone, Debug)]
pub(crate) struct MlpWeights {
    pub(crate) gate: Slice,
    pub(crate) up: Slice,
    pub(crate) down: Slice,
}

impl MlpWeights {
    /// An MLP whose projections have Llama's names.
    pub(crate) fn new(module: &str, hidden: usize, width: usize) -> Self {
        Self::named(module, ["gate_proj", "up_proj", "down_proj"], hidden, width)
    }

    pub(crate) fn named(module: &str, [gate, up, down]: [&str; 3], hidden: usize, width: usize) -> Self {
        Self {
            gate: Slice::linear(format!("{module}.{gate}"), width, hidden),
            up: Slice::linear(format!("{module}.{up}"), width, hidden),
            down: Slice::linear(format!("{module}.{down}"), hidden, width),
        }
    }

    /// Some of the inner width, which is an MLP too: the parts' outputs sum to the whole's.
    fn part(self, units: Range<usize>) -> Self {
        Self { gate: self.gate.rows(units.clone()), up: self.up.rows(units.clone()), down: self.down.cols(units) }
    }

    fn width(&self) -> usize {
        self.gate.rows.len()
    }
}

pub(crate) struct MoeWeights {
    pub(crate) routing: Routing,
    pub(crate) router: Slice,
    pub(crate) bias: Option<String>,
    pub(crate) hash_table: Option<String>,
    pub(crate) routed: Vec<MlpWeights>,
    pub(crate) glu: Glu,
    /// The shared experts, side by side in one MLP. Each is as wide as a routed one.
    pub(crate) shared: Option<MlpWeights>,
}

impl MoeWeights {
    /// SwiGLU experts, with no shared one and no routing bias.
    pub(crate) fn new(routing: Routing, router: String, hidden: usize, expert: impl Fn(usize) -> MlpWeights) -> Self {
        let router = Slice::plain(router, routing.experts, hidden);
        let routed = (0..routing.experts).map(expert).collect();
        Self { routing, router, bias: None, hash_table: None, routed, glu: Glu::Swiglu, shared: None }
    }
}

impl Builder<'_> {
    pub(crate) fn mlp(&mut self, input: Columns, weights: MlpWeights) -> Result<ResidualBranch> {
        Ok(ResidualBranch::new(self.sharded_mlp("partial", input, (weights, Glu::Swiglu), self.tp_rank())?))
    }

    pub(crate) fn experts(&mut self, input: Columns, moe: MoeWeights) -> Result<ResidualBranch> {
        let MoeWeights { routing, router, bias, hash_table, mut routed, glu, mut shared } = moe;
        let mesh = self.layout.mesh;
        let formats = |mlp: &MlpWeights| Ok::<_, ModelError>([self.format(&mlp.gate)?, self.format(&mlp.down)?]);
        // Dealt out whole, a shared expert would give one rank a row for every token.
        let is_sharded = |it: &MlpWeights| mesh.tp > 1 && it.width().is_multiple_of(mesh.tp * SCALE_BLOCK);
        let runs_apart = mesh.dp > 1
            || mesh.expert_parallel && shared.as_ref().is_some_and(is_sharded)
            || formats(shared.as_ref().unwrap_or(&routed[0]))? != formats(&routed[0])?;
        let sharers = if mesh.dp > 1 { WHOLE } else { self.tp_rank() };
        let apart = shared.take_if(|_| runs_apart);
        let shared_output =
            apart.map(|it| self.sharded_mlp("shared experts", input, (it, glu), sharers)).transpose()?;

        let width = routed[0].width();
        let shared = shared
            .iter()
            .flat_map(|all| (0..all.width()).step_by(width).map(|first| all.clone().part(first..first + width)));
        let router = self.matrix(1, &[router])?;
        let bias = bias.map(|bias| self.vector(&bias, routing.experts)).transpose()?;
        let hash_table = hash_table.map(|name| self.hash_table(&name, routing)).transpose()?;
        let (local_experts, (gate_up, down)) = if mesh.expert_parallel {
            let local_experts = equal_share(self.rank, routing.experts, "experts")?;
            // A shared expert that is too narrow to divide goes to one rank, so that it enters the sum once.
            let shared = shared.skip(self.rank.index).step_by(self.rank.count);
            let experts = routed.drain(local_experts.clone()).chain(shared).collect();
            (local_experts, self.mlp_matrices(experts, WHOLE, "an expert")?)
        } else {
            (0..routing.experts, self.mlp_matrices(routed.into_iter().chain(shared).collect(), self.rank, "an expert")?)
        };
        let shared = self.shape(down).experts - local_experts.len();
        let output = self.buffer("partial", self.hidden);
        self.push(Op::Experts(Experts {
            input,
            router,
            bias,
            routing,
            hash_table,
            local_experts,
            shared,
            shared_output,
            gate_up,
            glu,
            down,
            output,
        }));
        Ok(ResidualBranch::new(output))
    }

    fn hash_table(&mut self, name: &str, Routing { experts, top_k, .. }: Routing) -> Result<VectorId> {
        let table =
            self.add_vector(self.catalog.integers(name, &[self.vocabulary, top_k])?, 0..self.vocabulary * top_k);
        self.weights.hash_tables.insert(table.0, experts);
        Ok(table)
    }

    fn sharded_mlp(
        &mut self,
        role: &'static str,
        input: Columns,
        (weights, glu): (MlpWeights, Glu),
        shard: Rank,
    ) -> Result<Columns> {
        let (gate_up, down) = self.mlp_matrices(vec![weights], shard, "an MLP")?;
        let output = self.buffer(role, self.hidden);
        self.push(Op::Mlp(Mlp { input, gate_up, glu, down, output }));
        Ok(output)
    }

    /// One shard of the inner width of each of the MLPs. It is padded to what the format's kernels take, with units of
    /// zeros, which add nothing to the output.
    fn mlp_matrices(&mut self, mlps: Vec<MlpWeights>, shard: Rank, what: &str) -> Result<(MatrixId, MatrixId)> {
        let format = self.format(&mlps[0].gate)?;
        let things = format!("inner units of {what}");
        let (units, padded_width) = if format.is_four_bit() {
            share_of_groups(shard, mlps[0].width(), &things)?
        } else {
            let units = equal_share(shard, mlps[0].width(), &things)?;
            (units.clone(), units.len().next_multiple_of(if format.is_fp8() { SCALE_BLOCK } else { 1 }))
        };
        let padding = padded_width - units.len();
        let (mut gate_up, mut down) = (Vec::new(), Vec::new());
        for mlp in mlps.into_iter().map(|mlp| mlp.part(units.clone())) {
            gate_up.extend([mlp.gate.padded(padding, 0), mlp.up.padded(padding, 0)]);
            down.push(mlp.down.padded(0, padding));
        }
        Ok((self.matrix(down.len(), &gate_up)?, self.matrix(down.len(), &down)?))
    }
}

/// A shard's units, in whole four-bit groups, and the width that every shard is padded to. GPT-OSS has 90 groups.
fn share_of_groups(Rank { index, count: ranks }: Rank, width: usize, things: &str) -> Result<(Range<usize>, usize)> {
    let groups = width.div_ceil(FOUR_BIT_CUT);
    if groups < ranks {
        let problem = format!("{width} {things} do not divide among {ranks} ranks in groups of {FOUR_BIT_CUT}");
        return Err(ModelError::Indivisible(problem));
    }
    let start = |index: usize| width.min(groups * index / ranks * FOUR_BIT_CUT);
    Ok((start(index)..start(index + 1), (groups.div_ceil(ranks) * FOUR_BIT_CUT).next_multiple_of(FOUR_BIT_COLUMNS)))
}
