//! Dense MLPs and MoE layers, sharded by their inner width or, under expert parallelism, by expert.

use std::ops::Range;

use octavo_ops::{Columns, Experts, Format, MatrixId, Mlp, Op, Routing, SCALE_BLOCK};

use super::{Builder, ResidualBranch, Slice, equal_share};
use crate::Result;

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
    pub(crate) router: String,
    pub(crate) bias: Option<String>,
    pub(crate) routed: Vec<MlpWeights>,
    /// The shared experts, side by side in one MLP. Each is as wide as a routed one.
    pub(crate) shared: Option<MlpWeights>,
}

impl Builder<'_> {
    pub(crate) fn mlp(&mut self, input: Columns, weights: MlpWeights) -> Result<ResidualBranch> {
        let units = self.share(weights.width(), "inner units of an MLP")?;
        let (gate_up, down) = self.mlp_matrices(vec![weights.part(units)])?;
        let output = self.buffer("partial", self.hidden);
        self.push(Op::Mlp(Mlp { input, gate_up, down, output }));
        Ok(ResidualBranch::new(output))
    }

    pub(crate) fn experts(&mut self, input: Columns, moe: MoeWeights) -> Result<ResidualBranch> {
        let MoeWeights { routing, router, bias, mut routed, mut shared } = moe;
        let mesh = self.layout.mesh;
        let shared_output = shared.take_if(|_| mesh.dp > 1).map(|shared| self.whole_mlp(input, shared)).transpose()?;
        let width = routed[0].width();
        let shared = shared
            .iter()
            .flat_map(|all| (0..all.width()).step_by(width).map(|first| all.clone().part(first..first + width)));
        let router = self.matrix(1, &[Slice::plain(router, routing.experts, self.hidden)])?;
        let bias = bias.map(|bias| self.vector(&bias, routing.experts)).transpose()?;
        let (local_experts, experts): (_, Vec<_>) = if mesh.expert_parallel {
            let local_experts = equal_share(self.rank, routing.experts, "experts")?;
            // A shared expert goes to one rank, so that it enters the sum once.
            let shared = shared.skip(self.rank.index).step_by(self.rank.count);
            (local_experts.clone(), routed.drain(local_experts).chain(shared).collect())
        } else {
            let units = equal_share(self.rank, width, "inner units of an expert")?;
            (0..routing.experts, routed.into_iter().chain(shared).map(|expert| expert.part(units.clone())).collect())
        };
        let (gate_up, down) = self.mlp_matrices(experts)?;
        let shared = self.shape(down).experts - local_experts.len();
        let output = self.buffer("partial", self.hidden);
        self.push(Op::Experts(Experts {
            input,
            router,
            bias,
            routing,
            local_experts,
            shared,
            shared_output,
            gate_up,
            down,
            output,
        }));
        Ok(ResidualBranch::new(output))
    }

    fn whole_mlp(&mut self, input: Columns, weights: MlpWeights) -> Result<Columns> {
        let (gate_up, down) = self.mlp_matrices(vec![weights])?;
        let output = self.buffer("shared experts", self.hidden);
        self.push(Op::Mlp(Mlp { input, gate_up, down, output }));
        Ok(output)
    }

    fn mlp_matrices(&mut self, experts: Vec<MlpWeights>) -> Result<(MatrixId, MatrixId)> {
        // The up rows must start on a block of their own. Inner units of zeros add nothing to the output.
        let width = experts[0].width();
        let is_blocked = self.format(&experts[0].gate)? == Format::Fp8Block;
        let padding = if is_blocked { width.next_multiple_of(SCALE_BLOCK) - width } else { 0 };
        let (mut gate_up, mut down) = (Vec::new(), Vec::new());
        for expert in experts {
            gate_up.extend([expert.gate.padded(padding, 0), expert.up.padded(padding, 0)]);
            down.push(expert.down.padded(0, padding));
        }
        Ok((self.matrix(down.len(), &gate_up)?, self.matrix(down.len(), &down)?))
    }
}
