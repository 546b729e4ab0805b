//! Choices under which a token's result has the same bits in a batch of any size.
//!
//! That takes one back end for a GEMM problem. A tiled one may still change its tiles with the batch, as long as none
//! uses split-K. Nearly every field of a `latency` tile orders the sum, so there one tile serves all.

use crate::{Backend, Card, GemmConfig, GemmProblem, Tile};

/// The batch that a problem's one `latency` tile is chosen for.
const LATENCY_TOKENS: usize = 32;
/// A router has too few rows to fill the card with whole sums, and so few that reading them again costs little.
const MOST_ROUTER_ROWS: usize = 512;

/// `best` gives the fastest choice at some size among some back ends, and where it comes from.
pub(crate) fn choose(
    card: &Card,
    problem: &GemmProblem,
    tokens: usize,
    allowed: &[Backend],
    best: impl Fn(usize, &[Backend]) -> Option<(GemmConfig, String)>,
) -> Option<(GemmConfig, String)> {
    let order = match problem {
        GemmProblem::Logits(matrix) if matrix.rows <= MOST_ROUTER_ROWS => {
            [Backend::Latency, Backend::DeepGemm, Backend::Cutlass]
        }
        _ => [Backend::DeepGemm, Backend::Cutlass, Backend::Latency],
    };
    match order.into_iter().find(|backend| allowed.contains(backend))? {
        Backend::Latency => best(LATENCY_TOKENS, &[Backend::Latency]),
        tiled => best(tokens, &[tiled]).and_then(|(choice, source)| Some((unsplit(card, problem, choice)?, source))),
    }
}

/// The choice without split-K. A tile that was split to fill the card becomes as narrow as it can, which fills it too.
fn unsplit(card: &Card, problem: &GemmProblem, choice: GemmConfig) -> Option<GemmConfig> {
    let whole = |tile: Tile| {
        let widths = if tile.split_k == 1 { vec![tile.rows] } else { vec![64, 128, tile.rows] };
        widths.into_iter().map(move |rows| Tile { rows, split_k: 1, ..tile })
    };
    let with_tile = |tile| whole(choice.down_tile).map(move |down_tile| GemmConfig { tile, down_tile, ..choice });
    whole(choice.tile).flat_map(with_tile).find(|&whole| choice.backend.accepts(card, problem, whole))
}
