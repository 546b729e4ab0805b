//! Any GEMM problem, at any number of tokens and on any back end, against the reference with the same rounding.

use std::collections::{BTreeMap, HashSet};

use candle_core::{Device, Tensor};
use octavo_ops::{Format, Glu, Matrix, Routing, SCALE_BLOCK, Scoring, reference};
use octavo_resolver::{
    Backend, Card, Constant, Constants, GemmConfig, GemmProblem, InputFormat, PersistentLayout, Tile,
};

use crate::error::{Error, Result};
use crate::ops::gemm::latency::{self, Fusions, InputNorm};
use crate::ops::gemm::{self, Activation, GatedWeights, MlpOutput};
use crate::ops::tensor::{Input, Logits, Rows};
use crate::verify::cases::moe::{RandomRouter, Scores};
use crate::verify::{
    Case, Cost, Expectation, Fixture, ROW_ERROR_LIMIT, Readback, Size, row_error, sampled_rows, worst_row_error,
};

/// Rows compared for a dense layer; an expert layer's reference costs more, and gets half as many.
const SAMPLED_ROWS: usize = 8;

pub(crate) fn case(name: String, size: Size, problem: GemmProblem, tokens: usize, config: GemmConfig) -> Case {
    Case::new(name, size, move |fixture| match problem {
        GemmProblem::Linear(matrix) => project(fixture, config, tokens, matrix),
        GemmProblem::Logits(matrix) => logits(fixture, config, tokens, matrix),
        GemmProblem::Mlp { gate_up, glu, down } => mlp(fixture, config, tokens, ([gate_up, down], glu)),
        GemmProblem::Experts { gate_up, glu, down, routed, top_k, shared } => {
            experts(fixture, config, tokens, ([gate_up, down], glu), any_routing(routed, top_k), shared)
        }
    })
}

/// The kind of scoring does not matter to the GEMMs; routing has its own checks.
fn any_routing(experts: usize, top_k: usize) -> Routing {
    Routing {
        experts,
        top_k,
        scoring: Scoring::GroupedSigmoid { groups: 1, kept_groups: 1, normalise: true, scale: 2.5 },
    }
}

/// A case in which every tile of tokens is full, as in published figures for grouped GEMMs. Those figures are for one
/// GEMM, so `down_alone` times only the down projection.
fn equally_loaded(card: &Card, (problem, tokens): (GemmProblem, usize), down_alone: bool) -> Option<Case> {
    let GemmProblem::Experts { gate_up, glu, down, routed, top_k, shared } = problem else { return None };
    let config = *Backend::DeepGemm.candidates(card, &problem, tokens).first()?;
    let pairs = tokens * top_k;
    let part = if down_alone { ", the down product" } else { "" };
    let name = format!("deepgemm experts DeepSeek, {routed} with {} tokens each{part}", pairs / routed);
    Some(Case::new(name, Size::Timed, move |fixture| {
        let routing = (any_routing(routed, top_k), Scores::DEALT);
        let expectation = scored_experts(fixture, config, tokens, ([gate_up, down], glu), routing, shared)?;
        if !down_alone {
            return Ok(expectation);
        }
        let last = fixture.queue.launches.pop();
        fixture.end_setup();
        fixture.queue.launches.extend(last);
        let bytes = down.bytes() + pairs * (down.cols + down.rows);
        Ok(expectation.doing(Cost { bytes, fp8_flops: 2 * pairs * down.rows * down.cols, bf16_flops: 0 }))
    }))
}

/// Small steps with a large one's INT8 outputs, on each tile that can write them. The last tile of 256 is half full.
fn with_int8_outputs(card: &Card) -> Vec<Case> {
    const TOKENS: usize = 75;
    let problem = super::gemm_shapes::narrow_experts();
    let mut constants = Constants::fitted(card);
    constants[Constant::Int8OutputsAboveTokens] = 0;
    let Some(&guess) = Backend::DeepGemm.candidates(card, &problem, 4096).first() else { return Vec::new() };
    let with_rows = |rows: usize| {
        let config = GemmConfig { down_tile: Tile { rows, ..guess.tile }, ..guess };
        let name = format!("deepgemm experts mini, {rows} int8 outputs a tile, {TOKENS} tokens");
        case(name, Size::Small, problem, TOKENS, config).with_constants(constants)
    };
    [128, 256].map(with_rows).into()
}

/// Tiles that only full-size layers would choose: they end past the rows, and a block's warps hold different experts.
fn with_three_row_warps(card: &Card) -> [Case; 2] {
    let tile = Tile { tokens: 1, rows: 48, split_k: 2, cluster: 1, stages: 1 };
    let down_tile = Tile { rows: 64, split_k: 1, cluster: if card.has_clusters() { 2 } else { 1 }, ..tile };
    let dense = GemmProblem::Linear(Matrix::new(1, 264, 512, Format::Fp8Block));
    [("dense", dense, tile), ("experts mini", super::gemm_shapes::narrow_experts(), down_tile)].map(
        |(shape, problem, down_tile)| {
            let config = GemmConfig { backend: Backend::Latency, tile, down_tile };
            case(format!("latency {shape}, 48 rows a block, 7 tokens"), Size::Small, problem, 7, config)
        },
    )
}

/// The leading persistent tiles of every problem that has some.
fn persistent(card: &Card) -> Vec<Case> {
    let mut cases = Vec::new();
    for (shape, problem, sizes) in super::gemm_shapes::all().into_iter().filter(|shape| shape.1.is_experts()) {
        let is_persistent = |config: &GemmConfig| {
            let mut gemms = problem.matrices().into_iter().zip([config.tile, config.down_tile]);
            gemms.any(|(matrix, tile)| PersistentLayout::of(card, &matrix, tile).is_some())
        };
        for (size, tokens) in sizes
            .into_iter()
            .filter(|&(size, tokens)| tokens == 32 || size != Size::Timed && (9..=129).contains(&tokens))
        {
            let config = Backend::Latency.candidates(card, &problem, tokens).into_iter().find(is_persistent);
            let name = format!("latency persistent {shape}, {tokens} tokens");
            cases.extend(config.map(|config| case(name, size, problem, tokens, config)));
        }
    }
    cases
}

/// Each problem's best guess. A small dense one also runs on clusters that multicast and that split K, which few SMs
/// would not choose.
fn block_scaled(card: &Card) -> Vec<Case> {
    let mut cases = Vec::new();
    for (shape, problem, sizes) in super::gemm_shapes::microscaled() {
        let name = |detail: &str, tokens| format!("deepgemm block-scaled {shape}{detail}, {tokens} tokens");
        for &(size, tokens) in &sizes {
            let guess = Backend::DeepGemm.candidates(card, &problem, tokens).first().copied();
            cases.extend(guess.map(|config| case(name("", tokens), size, problem, tokens, config)));
        }
        if let (GemmProblem::Linear(_), Size::Small) = (problem, sizes[0].0) {
            for (detail, tile, tokens) in
                [(", multicast", [128, 256, 1, 2, 3], 300), (", split", [64, 128, 2, 1, 6], 40)]
            {
                let config = GemmConfig { backend: Backend::DeepGemm, tile: tile.into(), down_tile: tile.into() };
                cases.push(case(name(detail, tokens), Size::Small, problem, tokens, config));
            }
        }
    }
    cases
}

pub(crate) fn cases(card: &Card) -> Vec<Case> {
    let mut cases = Vec::new();
    for (shape, problem, sizes) in super::gemm_shapes::all() {
        for (backend, (size, tokens)) in Backend::ALL.into_iter().flat_map(|b| sizes.iter().map(move |&size| (b, size)))
        {
            // `latency` is checked at every size, but worth timing only where it might win.
            let size =
                if backend == Backend::Latency && tokens > 128 && size == Size::Timed { Size::Full } else { size };
            if let Some(&config) = backend.candidates(card, &problem, tokens).first() {
                cases.push(case(format!("{backend} {shape}, {tokens} tokens"), size, problem, tokens, config));
            }
        }
    }
    for (size, rows, cols, tokens) in
        [(Size::Small, 768, 128, 3), (Size::Full, 3072, 1536, 1), (Size::Full, 3072, 1536, 7)]
    {
        let matrix = Matrix::new(1, rows, cols, Format::Fp8Block);
        let config = Backend::Latency.candidates(card, &GemmProblem::Linear(matrix), tokens)[0];
        if latency::can_norm_input(config.tile, matrix) {
            let name = format!("latency {rows}x{cols} with its norm, {tokens} tokens");
            cases.push(Case::new(name, size, move |fixture| normed(fixture, config, tokens, matrix)));
        }
    }
    cases.extend(with_int8_outputs(card));
    cases.extend(with_three_row_warps(card));
    cases.extend(persistent(card));
    if card.has_tensor_memory() {
        cases.extend(block_scaled(card));
    }
    for shape in super::gemm_shapes::equally_loaded() {
        cases.extend([false, true].into_iter().filter_map(|down_alone| equally_loaded(card, shape, down_alone)));
    }
    cases
}

/// A GEMM's input, and how the back end rounds it.
#[derive(Clone, Copy)]
struct Operand {
    input: Input,
    rounding: Rounding,
}

/// What a back end rounds its input to. Only cuBLASLt has FP8 with one scale for each token.
#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    To(InputFormat),
    ByToken,
}

impl Operand {
    /// The rows are part of wider ones, as a fused projection's are.
    fn new(
        fixture: &mut Fixture,
        config: GemmConfig,
        tokens: usize,
        matrices: [Matrix; 2],
        glu: Option<Glu>,
    ) -> Result<Self> {
        let [Matrix { cols, format, .. }, _] = matrices;
        // Large enough that some sums meet the clamp.
        let deviation = if glu == Some(Glu::SwigluClamped) { 8.0 } else { 1.0 };
        let rows = fixture.random_rows(tokens, cols + 64, deviation)?.columns(64, cols);
        let rounding = match (config.backend, format) {
            (Backend::CublasLt, Format::Fp8Row) => Rounding::ByToken,
            (backend, _) => Rounding::To(backend.input_format(fixture.queue.card, matrices)),
        };
        let mut input = Input { tokens, rows, fp8: None };
        // In a model the norm before quantises, so it is not timed here; odd sizes check the back end's own call.
        if rounding == Rounding::To(InputFormat::Fp8) && tokens.is_power_of_two() {
            input.fp8 = Some(gemm::quantise::fp8(&mut fixture.queue, input, false));
            fixture.end_setup();
        }
        Ok(Self { input, rounding })
    }

    fn round(&self, values: &[f32]) -> Vec<f32> {
        match self.rounding {
            Rounding::To(InputFormat::Bf16) => values.into(),
            Rounding::To(InputFormat::Fp8) => reference::round_to_fp8(values),
            Rounding::To(InputFormat::Fp8Ue8m0) => reference::round_to_fp8_ue8m0(values),
            Rounding::To(InputFormat::Fp4Pairs) => reference::round_to_fp4_pairs(values),
            Rounding::ByToken => reference::round_to_fp8_in_groups(values, values.len()),
        }
    }

    fn read(&self, read: &Readback, tokens: &[usize]) -> Result<Tensor> {
        let rounded = tokens.iter().map(|&token| Ok(self.round(&read.row(self.input.rows, token)?)));
        Ok(Tensor::new(rounded.collect::<Result<Vec<_>>>()?, &Device::Cpu)?)
    }

    /// One expert's weighted output for each of the terms that take it.
    fn through_mlp(
        &self,
        read: &Readback,
        GatedWeights { gate_up, glu, down }: GatedWeights,
        expert: usize,
        terms: &[ExpertTerm],
        output: MlpOutput,
    ) -> Result<Vec<Vec<f32>>> {
        let activate = |gate_up: &Tensor, term: &ExpertTerm| {
            let exact: Vec<f32> = (reference::glu(glu, gate_up)? * f64::from(term.weight))?.to_vec1()?;
            let row = || {
                let row = usize::try_from(read.places(output.partial, term.token)?[term.slot]);
                row.map_err(|_| Error::Wrong(format!("token {} has lost an expert", term.token)))
            };
            match output.activation {
                Activation::Unquantised => Ok(exact),
                Activation::Fp8(inner) => Ok(round_like(&exact, self.round(&exact), &read.fp8_row(inner, row()?)?)),
                // Rounding twice moves too many near-ties, so each of the two GEMMs is judged on its own input.
                Activation::Bf16(inner) => {
                    let stored = read.row(inner, row()?)?;
                    match row_error(&stored, &exact) {
                        error if error <= ROW_ERROR_LIMIT => Ok(self.round(&stored)),
                        error => Err(Error::Wrong(format!("a gated row is {:.2}% from the reference", 100.0 * error))),
                    }
                }
            }
        };
        let inputs = self.read(read, &Vec::from_iter(terms.iter().map(|term| term.token)))?;
        let projected = read.weight(gate_up, expert)?.linear(&inputs)?;
        let activated = terms.iter().enumerate().map(|(row, term)| activate(&projected.get(row)?, term));
        let activated = Tensor::new(activated.collect::<Result<Vec<_>>>()?, &Device::Cpu)?;
        let weights = Vec::from_iter(terms.iter().map(|term| term.weight));
        Ok(read.weight(down, expert)?.weighted_linear(&activated, &weights)?.to_vec2()?)
    }

    /// The cost of `rows` rows through each of the matrices, which reads the weights of `experts_used` experts.
    fn cost(&self, matrices: &[Matrix], experts_used: usize, rows: usize) -> Cost {
        let flops = matrices.iter().map(|matrix| 2 * rows * matrix.rows * matrix.cols).sum();
        let weights: usize = matrices.iter().map(|matrix| experts_used * matrix.rows * matrix.row_bytes()).sum();
        let bytes = weights + self.input.tokens * (matrices[0].cols + 2 * matrices[matrices.len() - 1].rows);
        if self.rounding != Rounding::To(InputFormat::Bf16) {
            Cost { bytes, fp8_flops: flops, bf16_flops: 0 }
        } else {
            Cost { bytes, fp8_flops: 0, bf16_flops: flops }
        }
    }
}

/// One token's pass through one expert. `slot` is the expert's place among those that the token chose.
struct ExpertTerm {
    token: usize,
    slot: usize,
    weight: f32,
}

/// The reference's rounding to FP8, but for values that the device rounded no worse. FP8's steps are so wide that one
/// near-tie, which falls either way with the order of a sum, can move a narrow layer's output by more than the limit.
fn round_like(exact: &[f32], mut rounded: Vec<f32>, device: &[f32]) -> Vec<f32> {
    /// How near a tie must be, as a share of the largest value under one scale.
    const NEAR_TIE: f32 = 1e-3;
    for (index, (rounded, &device)) in rounded.iter_mut().zip(device).enumerate() {
        let block = &exact[index - index % SCALE_BLOCK..][..SCALE_BLOCK];
        let slack = NEAR_TIE * block.iter().fold(0f32, |peak, value| peak.max(value.abs()));
        if (device - exact[index]).abs() <= (*rounded - exact[index]).abs() + slack {
            *rounded = device;
        }
    }
    rounded
}

/// The worst error of the tokens' rows.
fn worst(tokens: &[usize], expected: Vec<Vec<f32>>, got: impl Fn(usize) -> Result<Vec<f32>>) -> Result<f32> {
    tokens
        .iter()
        .zip(expected)
        .try_fold(0f32, |worst, (&token, expected)| Ok(worst.max(row_error(&got(token)?, &expected))))
}

fn project(fixture: &mut Fixture, config: GemmConfig, tokens: usize, matrix: Matrix) -> Result<Expectation> {
    let operand = Operand::new(fixture, config, tokens, [matrix; 2], None)?;
    let weight = fixture.random_weight(matrix)?;
    let output: Rows = fixture.poisoned_rows(tokens, matrix.rows + 64)?.columns(0, matrix.rows);
    gemm::project(&mut fixture.queue, config, operand.input, weight, output);
    Ok(Expectation::new(operand.cost(&[matrix], 1, tokens), move |read| {
        let sampled = sampled_rows(tokens, SAMPLED_ROWS);
        let expected = read.weight(weight, 0)?.linear(&operand.read(read, &sampled)?)?;
        worst_row_error(&read.tensor(output, &sampled)?, &expected, row_error)
    }))
}

pub(crate) fn normed(fixture: &mut Fixture, config: GemmConfig, tokens: usize, matrix: Matrix) -> Result<Expectation> {
    let rows = fixture.random_rows(tokens, matrix.cols, 3.0)?;
    let weight = fixture.random_weight(matrix)?;
    let norm = InputNorm { weight: fixture.random_norm_weight(matrix.cols)?, epsilon: 1e-6 };
    let output = fixture.poisoned_rows(tokens, matrix.rows)?;
    let fusions = Fusions { norm: Some(norm), pdl_wait_micros: 1.0 };
    latency::project(&mut fixture.queue, config.tile, Input { tokens, rows, fp8: None }, weight, output, fusions);
    Ok(Expectation::new(Cost::default(), move |read| {
        let all = Vec::from_iter(0..tokens);
        let norm_weight = read.vector(norm.weight, matrix.cols)?;
        let normed = reference::rms_norm(&read.tensor(rows, &all)?, &norm_weight, norm.epsilon)?;
        worst_row_error(&read.tensor(output, &all)?, &read.weight(weight, 0)?.linear(&normed)?, row_error)
    }))
}

fn logits(fixture: &mut Fixture, config: GemmConfig, tokens: usize, matrix: Matrix) -> Result<Expectation> {
    let operand = Operand::new(fixture, config, tokens, [matrix; 2], None)?;
    let weight = fixture.random_weight(matrix)?;
    let stride = matrix.rows.next_multiple_of(4);
    let output = Logits { start: fixture.poisoned::<f32>(tokens * stride)?, stride };
    gemm::logits(&mut fixture.queue, config, operand.input, weight, output);
    Ok(Expectation::new(operand.cost(&[matrix], 1, tokens), move |read| {
        let sampled = sampled_rows(tokens, SAMPLED_ROWS / 2);
        let got = |token: usize| read.values(output.start.add::<f32>(token * stride), matrix.rows);
        let expected = read.weight(weight, 0)?.linear(&operand.read(read, &sampled)?)?;
        worst(&sampled, expected.to_vec2()?, got)
    }))
}

fn mlp(
    fixture: &mut Fixture,
    config: GemmConfig,
    tokens: usize,
    (matrices, glu): ([Matrix; 2], Glu),
) -> Result<Expectation> {
    let operand = Operand::new(fixture, config, tokens, matrices, Some(glu))?;
    let weights =
        GatedWeights { gate_up: fixture.random_weight(matrices[0])?, glu, down: fixture.random_weight(matrices[1])? };
    let output = gemm::mlp(&mut fixture.queue, config, operand.input, weights);
    Ok(Expectation::new(operand.cost(&matrices, 1, tokens), move |read| {
        let sampled = sampled_rows(tokens, SAMPLED_ROWS);
        let terms = Vec::from_iter(sampled.iter().map(|&token| ExpertTerm { token, slot: 0, weight: 1.0 }));
        let expected = operand.through_mlp(read, weights, 0, &terms, output)?;
        worst(&sampled, expected, |token| read.partial(output.partial, token))
    }))
}

pub(crate) fn experts(
    fixture: &mut Fixture,
    config: GemmConfig,
    tokens: usize,
    (matrices, glu): ([Matrix; 2], Glu),
    routing: Routing,
    shared: usize,
) -> Result<Expectation> {
    let scores = if matrices[0].experts - shared < routing.experts { Scores::UNEVEN } else { Scores::EVEN };
    scored_experts(fixture, config, tokens, (matrices, glu), (routing, scores), shared)
}

fn scored_experts(
    fixture: &mut Fixture,
    config: GemmConfig,
    tokens: usize,
    (matrices, glu): ([Matrix; 2], Glu),
    (routing, scores): (Routing, Scores),
    shared: usize,
) -> Result<Expectation> {
    let operand = Operand::new(fixture, config, tokens, matrices, Some(glu))?;
    let weights =
        GatedWeights { gate_up: fixture.random_weight(matrices[0])?, glu, down: fixture.random_weight(matrices[1])? };
    let local_experts = matrices[0].experts - shared;
    let padding = (!tokens.is_power_of_two()).then_some(tokens / 2);
    let random = RandomRouter::new(
        fixture,
        routing,
        (routing.experts - local_experts..routing.experts, shared),
        (tokens, padding),
        scores,
    )?;
    let output = gemm::experts(&mut fixture.queue, config, operand.input, &random.router, weights);

    // The load of the first tokens stands for them all.
    let counted = tokens.min(512);
    let chosen: Vec<_> = (0..counted).flat_map(|token| random.expected(token)).filter_map(|route| route.0).collect();
    let experts_used = chosen.iter().collect::<HashSet<_>>().len();
    let cost = operand.cost(&matrices, experts_used, chosen.len() * tokens / counted);
    Ok(Expectation::new(cost, move |read| {
        let mut sampled = sampled_rows(tokens, SAMPLED_ROWS / 2);
        sampled.extend(padding);
        let mut by_expert = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (index, &token) in sampled.iter().enumerate() {
            for (slot, (expert, weight)) in random.expected(token).into_iter().enumerate() {
                let Some(expert) = expert else { continue };
                by_expert.entry(expert).or_default().extend([(index, ExpertTerm { token, slot, weight })]);
            }
        }
        let mut expected = vec![vec![0.0; matrices[1].rows]; sampled.len()];
        for (expert, (indices, terms)) in by_expert {
            for (index, term) in indices.into_iter().zip(operand.through_mlp(read, weights, expert, &terms, output)?) {
                expected[index].iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
            }
        }
        worst(&sampled, expected, |token| read.partial(output.partial, token))
    }))
}
