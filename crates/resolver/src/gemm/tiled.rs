//! What `deepgemm` and `cutlass` have in common: the shapes that they take, and how their best tiles are listed.

use octavo_ops::{Matrix, SCALE_BLOCK};

use crate::{Backend, GemmConfig, GemmProblem, Tile};

/// A K block is this much of each weight row, which is what one stage holds. A four-bit row counts as if it were bf16.
pub(super) const BLOCK_K_BYTES: usize = 128;
const TILE_TOKENS: [usize; 4] = [16, 32, 64, 128];
const MAX_CANDIDATES: usize = 6;

pub(super) fn refusal(problem: &GemmProblem) -> Option<String> {
    let [first, last] = problem.matrices();
    if first.format.is_fp8() != last.format.is_fp8() {
        return Some("it needs the gate, up and down weights to be all FP8, or none of them".into());
    }
    let multiple = if first.format.is_fp8() { SCALE_BLOCK } else { SCALE_BLOCK / 2 };
    if let Some(cols) = [first.cols, last.cols].into_iter().find(|cols| cols % multiple != 0) {
        return Some(format!("it needs a multiple of {multiple} columns, not {cols}"));
    }
    let any_rows = matches!(problem, GemmProblem::Logits(_)) && !last.format.is_quantised();
    (!any_rows && last.rows % 8 != 0).then(|| format!("it needs a multiple of 8 rows, not {}", last.rows))
}

/// `runs` says whether a back end can run a tile on a matrix, which may be one of gate and up rows.
pub(super) fn accepts(problem: &GemmProblem, choice: GemmConfig, runs: impl Fn(Matrix, bool, Tile) -> bool) -> bool {
    let GemmConfig { tile, down_tile, .. } = choice;
    let runs = |matrix, gated, tile: Tile| TILE_TOKENS.contains(&tile.tokens) && runs(matrix, gated, tile);
    match *problem {
        GemmProblem::Linear(matrix) | GemmProblem::Logits(matrix) => runs(matrix, false, tile),
        GemmProblem::Experts { .. } if tile.tokens != down_tile.tokens => false,
        GemmProblem::Mlp { gate_up, down, .. } | GemmProblem::Experts { gate_up, down, .. } => {
            runs(gate_up, true, tile) && runs(down, false, down_tile)
        }
    }
}

/// A gated tile takes as many gate rows as up rows; for an FP8 result, those that share a scale.
pub(super) fn can_gate(matrix: Matrix, tile: Tile, fp8_input: bool) -> bool {
    matrix.rows.is_multiple_of(tile.rows) && (tile.rows == 2 * SCALE_BLOCK || (tile.rows == SCALE_BLOCK && !fp8_input))
}

/// One GEMM, with the tokens that a step of some size is expected to give it.
#[derive(Clone, Copy)]
pub(super) struct Workload {
    pub(super) matrix: Matrix,
    /// Whether it is a gate and up GEMM.
    pub(super) gated: bool,
    /// The experts that have tokens; one for a dense GEMM.
    pub(super) active_experts: f64,
    /// The tokens that each of those experts has on average.
    pub(super) tokens: f64,
}

impl Workload {
    pub(super) fn k_blocks(&self) -> usize {
        self.matrix.cols * if self.matrix.format.is_fp8() { 1 } else { 2 } / BLOCK_K_BYTES
    }

    /// How far the experts' token counts scatter about their mean.
    pub(super) fn spread(&self) -> f64 {
        if self.matrix.experts > 1 { self.tokens.sqrt() } else { 0.0 }
    }

    pub(super) fn tiles(&self, tile: Tile) -> f64 {
        let spread = self.spread();
        let token_tiles = [-spread, 0.0, spread].map(|off| ((self.tokens + off) / tile.tokens as f64).ceil().max(1.0));
        let columns = self.matrix.rows.div_ceil(tile.rows) as f64;
        self.active_experts * token_tiles.iter().sum::<f64>() / token_tiles.len() as f64 * columns
    }
}

/// The choices with the least estimated time. `options` gives a GEMM's tiles of so many tokens, each with its time.
pub(super) fn best(
    backend: Backend,
    problem: &GemmProblem,
    tokens: usize,
    options: impl Fn(Workload, usize) -> Vec<(Tile, f64)>,
) -> Vec<GemmConfig> {
    let dense = |matrix, gated| Workload { matrix, gated, active_experts: 1.0, tokens: tokens as f64 };
    let of_any_height = |workload| TILE_TOKENS.into_iter().flat_map(|height| options(workload, height)).collect();
    let mut timed: Vec<_> = match *problem {
        GemmProblem::Linear(matrix) | GemmProblem::Logits(matrix) => {
            let options: Vec<_> = of_any_height(dense(matrix, false));
            options.into_iter().map(|(tile, time)| (tile, tile, time)).collect()
        }
        GemmProblem::Mlp { gate_up, down, .. } => {
            paired(of_any_height(dense(gate_up, true)), of_any_height(dense(down, false)))
        }
        GemmProblem::Experts { gate_up, down, routed, top_k, shared, .. } => {
            let local_experts = (gate_up.experts - shared) as f64;
            let share = top_k as f64 / routed as f64;
            let active_experts = local_experts * (1.0 - (1.0 - share).powi(tokens as i32)) + shared as f64;
            let tokens = tokens as f64 * (local_experts * share + shared as f64) / active_experts;
            let workload = |matrix, gated| Workload { matrix, gated, active_experts, tokens };
            let both =
                |height| paired(options(workload(gate_up, true), height), options(workload(down, false), height));
            TILE_TOKENS.into_iter().flat_map(both).collect()
        }
    };
    timed.sort_by(|a, b| a.2.total_cmp(&b.2));
    timed.into_iter().take(MAX_CANDIDATES).map(|(tile, down_tile, _)| GemmConfig { backend, tile, down_tile }).collect()
}

/// Two GEMMs' times add up, so it is enough to vary one while the other keeps its best tile.
fn paired(mut first: Vec<(Tile, f64)>, mut second: Vec<(Tile, f64)>) -> Vec<(Tile, Tile, f64)> {
    for options in [&mut first, &mut second] {
        options.sort_by(|a, b| a.1.total_cmp(&b.1));
    }
    let (Some(best_first), Some(best_second)) = (first.first(), second.first()) else { return Vec::new() };
    let pairs = first.iter().map(|tile| (tile, best_second)).chain(second[1..].iter().map(|tile| (best_first, tile)));
    pairs.map(|(first, second)| (first.0, second.0, first.1 + second.1)).collect()
}
