//! The dense GEMMs that cuBLASLt can run. It chooses its own tiles.

use octavo_ops::{Format, Matrix, SCALE_BLOCK};

use super::tiled;
use crate::{Backend, Card, GemmConfig, GemmProblem, Tile};

const NO_TILE: Tile = Tile { tokens: 0, rows: 0, split_k: 0, cluster: 0, stages: 0 };
pub(super) const ONLY_CHOICE: GemmConfig = GemmConfig { backend: Backend::CublasLt, tile: NO_TILE, down_tile: NO_TILE };
/// The library reads a row of block scales in fours.
const BLOCK_SCALED_COLUMNS: usize = 4 * SCALE_BLOCK;

pub(super) fn refusal(card: &Card, problem: &GemmProblem) -> Option<String> {
    let by_format = match *problem {
        GemmProblem::Experts { .. } => Some("it runs only dense layers".into()),
        _ if !card.has_cublaslt => Some("no libcublasLt of version 12.9 or later was found".into()),
        GemmProblem::Logits(matrix) if matrix.format.is_quantised() => {
            Some("it gives logits only from 16-bit weights".into())
        }
        GemmProblem::Linear(matrix) | GemmProblem::Logits(matrix) => format_refusal(card, matrix),
        GemmProblem::Mlp { gate_up, down, .. } => format_refusal(card, gate_up).or_else(|| format_refusal(card, down)),
    };
    by_format.or_else(|| tiled::refusal(problem))
}

fn format_refusal(card: &Card, matrix: Matrix) -> Option<String> {
    match matrix.format {
        _ if matrix.has_bias => Some("it is given no bias".into()),
        _ if matrix.format.is_four_bit() => Some("it is given no four-bit weights".into()),
        Format::Fp8Row if !card.converts_fp8() => Some("it needs FP8 tensor cores for FP8 weights".into()),
        Format::Fp8Block if (card.capability, card.hardware()) != (90, 90) => {
            Some("it takes f32 block scales only on sm_90".into())
        }
        Format::Fp8Block if !matrix.cols.is_multiple_of(BLOCK_SCALED_COLUMNS) => {
            Some(format!("its block scales need a multiple of {BLOCK_SCALED_COLUMNS} columns, not {}", matrix.cols))
        }
        _ => None,
    }
}
