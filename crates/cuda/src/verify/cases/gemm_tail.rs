//! A dense GEMM that runs as its waves and its tail, against the same GEMM in one launch, which `gemm` checks.

use octavo_ops::{Format, Glu, Matrix};
use octavo_resolver::{Backend, Card, GemmConfig, GemmProblem};

use crate::error::Result;
use crate::ops::gemm::{self, GatedWeights};
use crate::ops::tensor::Input;
use crate::verify::{Case, Cost, Expectation, Fixture, Size, row_error};

const WAVE_TOKENS: usize = 256;
const TOKENS: usize = WAVE_TOKENS + 7;
const WIDTH: usize = 256;

pub(super) fn cases(card: &Card) -> Vec<Case> {
    let matrix = |rows| Matrix::new(1, rows, WIDTH, Format::Fp8Block);
    let (gate_up, down) = (matrix(2 * WIDTH), matrix(WIDTH));
    let problem = GemmProblem::Mlp { gate_up, glu: Glu::Swiglu, down };
    let choice = Backend::DeepGemm.candidates(card, &problem, TOKENS).into_iter().next();
    let name = format!("deepgemm dense and mlp with a tail, {TOKENS} tokens");
    Vec::from_iter(choice.map(|choice| Case::new(name, Size::Small, move |it| in_parts(it, choice, [gate_up, down]))))
}

/// The projection rounds each part's input, and the MLP is given an FP8 copy of all.
fn in_parts(fixture: &mut Fixture, choice: GemmConfig, [gate_up, down]: [Matrix; 2]) -> Result<Expectation> {
    let parts = |choice| [(0..WAVE_TOKENS, choice), (WAVE_TOKENS..TOKENS, choice)];
    let input = Input { tokens: TOKENS, rows: fixture.random_rows(TOKENS, WIDTH, 1.0)?, fp8: None };
    let weights =
        GatedWeights { gate_up: fixture.random_weight(gate_up)?, glu: Glu::Swiglu, down: fixture.random_weight(down)? };
    let projected = [fixture.poisoned_rows(TOKENS, WIDTH)?, fixture.poisoned_rows(TOKENS, WIDTH)?];
    fixture.end_setup();

    let (queue, of_down) = (&mut fixture.queue, GemmConfig { tile: choice.down_tile, ..choice });
    gemm::project(queue, of_down, input, weights.down, projected[0]);
    gemm::project_in_parts(queue, parts(of_down), input, weights.down, projected[1]);
    let input = Input { fp8: Some(gemm::quantise::fp8(queue, input, false)), ..input };
    let whole = gemm::mlp(queue, choice, input, weights).partial.rows;
    let pairs = [projected, [whole, gemm::mlp_in_parts(queue, parts(choice), input, weights).rows]];
    Ok(Expectation::new(Cost::default(), move |read| {
        let mut worst = 0f32;
        for ([whole, parted], row) in pairs.into_iter().flat_map(|pair| (0..TOKENS).map(move |row| (pair, row))) {
            worst = worst.max(row_error(&read.row(parted, row)?, &read.row(whole, row)?));
        }
        Ok(worst)
    }))
}
