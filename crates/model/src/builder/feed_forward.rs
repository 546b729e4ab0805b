//! Dense MLPs and mixtures of experts, cut by their inner width or dealt out whole.

use std::ops::Range;

use octavo_ops::{Columns, Experts, Format, MatrixId, Mlp, Op, Routing, SCALE_BLOCK};

use super::{Builder, Partial, Slice};
use crate::Result;

#[derive(Clone, Debug)]
pub(crate) struct MlpWeights {
    pub(crate) gate: Slice,
    pub(crate) up: Slice,
    pub(crate) down: Slice,
}

impl MlpWeights {
    /// Under Llama's names.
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
    pub(crate) fn part(self, units: Range<usize>) -> Self {
        Self { gate: self.gate.rows(units.clone()), up: self.up.rows(units.clone()), down: self.down.cols(units) }
    }

    fn width(&self) -> usize {
        self.gate.rows.len()
    }
}

pub(crate) struct Mixture {
    pub(crate) routing: Routing,
    pub(crate) router: String,
    pub(crate) bias: Option<String>,
    pub(crate) routed: Vec<MlpWeights>,
    /// Each as wide as a routed expert.
    pub(crate) shared: Vec<MlpWeights>,
}

impl Builder<'_> {
    pub(crate) fn mlp(&mut self, input: Columns, weights: MlpWeights) -> Result<Partial> {
        let units = self.share(weights.width(), "inner units of an MLP")?;
        let (gate_up, down) = self.mlp_matrices(vec![weights.part(units)])?;
        let output = self.buffer("partial", self.hidden);
        self.push(Op::Mlp(Mlp { input, gate_up, down, output }));
        Ok(Partial::new(output))
    }

    pub(crate) fn experts(&mut self, input: Columns, mixture: Mixture) -> Result<Partial> {
        let Mixture { routing, router, bias, mut routed, shared } = mixture;
        let router = self.matrix(1, &[Slice::plain(router, routing.experts, self.hidden)])?;
        let bias = bias.map(|bias| self.vector(&bias, routing.experts)).transpose()?;
        let (local_experts, groups): (_, Vec<_>) = if self.layout.expert_parallel {
            let local_experts = self.share(routing.experts, "experts")?;
            // A shared expert goes to one rank, so that it enters the sum once.
            let shared = shared.into_iter().skip(self.rank.index).step_by(self.rank.count);
            (local_experts.clone(), routed.drain(local_experts).chain(shared).collect())
        } else {
            let units = self.share(routed[0].width(), "inner units of an expert")?;
            (0..routing.experts, routed.into_iter().chain(shared).map(|expert| expert.part(units.clone())).collect())
        };
        let (gate_up, down) = self.mlp_matrices(groups)?;
        let (shared, output) = (self.shape(down).experts - local_experts.len(), self.buffer("partial", self.hidden));
        self.push(Op::Experts(Experts { input, router, bias, routing, local_experts, shared, gate_up, down, output }));
        Ok(Partial::new(output))
    }

    fn mlp_matrices(&mut self, groups: Vec<MlpWeights>) -> Result<(MatrixId, MatrixId)> {
        // The up rows must start on a block of their own. Inner units of zeros add nothing to the output.
        let width = groups[0].width();
        let is_blocked = self.format(&groups[0].gate)? == Format::Fp8Block;
        let padding = if is_blocked { width.next_multiple_of(SCALE_BLOCK) - width } else { 0 };
        let (mut gate_up, mut down) = (Vec::new(), Vec::new());
        for group in groups {
            gate_up.extend([group.gate.padded(padding, 0), group.up.padded(padding, 0)]);
            down.push(group.down.padded(0, padding));
        }
        Ok((self.matrix(down.len(), &gate_up)?, self.matrix(down.len(), &down)?))
    }
}
