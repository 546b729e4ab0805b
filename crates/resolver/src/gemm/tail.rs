//! Wave quantisation. A few tokens too many give a dense GEMM one more wave of tiles, in which most SMs idle. Such a
//! *tail* is cheaper as a GEMM of its own, on the plan's tiles for so few tokens, although it reads the weights again.

use super::deepgemm;
use crate::{Backend, GemmProblem, Plan};

/// The tokens of a cluster's two tiles.
const CLUSTER_TOKENS: usize = 256;
const LONGEST_TAIL: usize = 2 * CLUSTER_TOKENS;
/// What a launch adds, as the card drains and fills again.
const LAUNCH_CLOCKS: f64 = 6000.0;
/// Shorter tails borrow this size's tiles, since `latency` would need the input in another format.
const FEWEST_TAIL_TOKENS: usize = 64;

/// Some consecutive tokens of a GEMM, and how they run.
pub type GemmPart = (std::ops::Range<usize>, crate::GemmConfig);

impl Plan {
    /// A dense GEMM as its whole waves and its tail, if that should be sooner.
    pub fn with_tail(&self, problem: &GemmProblem, tokens: usize) -> Option<[GemmPart; 2]> {
        if self.batch_invariant || tokens <= CLUSTER_TOKENS {
            return None;
        }
        let part = |tokens: std::ops::Range<usize>| {
            let choice = self.choice(problem, tokens.len().max(FEWEST_TAIL_TOKENS));
            let clocks = || deepgemm::dense_clocks(&self.card, problem, tokens.len(), choice, LAUNCH_CLOCKS);
            (choice.backend == Backend::DeepGemm).then(clocks).map(|clocks| (clocks, (tokens, choice)))
        };
        let (whole, _) = part(0..tokens)?;
        let cuts = (1..tokens.div_ceil(CLUSTER_TOKENS)).rev().take(LONGEST_TAIL / CLUSTER_TOKENS);
        let cut_at = |cut: usize| {
            let (waves, tail) = (part(0..cut)?, part(cut..tokens)?);
            Some((waves.0 + tail.0, [waves.1, tail.1]))
        };
        let best = cuts.filter_map(|clusters| cut_at(clusters * CLUSTER_TOKENS)).min_by(|a, b| a.0.total_cmp(&b.0));
        best.filter(|&(clocks, _)| clocks < whole).map(|(_, parts)| parts)
    }
}
