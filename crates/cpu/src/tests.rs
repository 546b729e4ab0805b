//! The kernels against the plain reference, on every instruction set that this CPU has and at awkward sizes.

use candle_core::{Device, Tensor};
use fastrand::Rng;
use half::{bf16, f16};
use octavo_ops::{
    BufferId, Columns, Experts, Format, Gqa, KvCacheId, Matrix, MatrixId, Op, Routing, Scoring, reference,
};

use crate::attention::{Cache, CacheShape, Heads, Segment};
use crate::feed_forward::route;
use crate::kernels::Isa;
use crate::product::{Arithmetic, Batch, Panels};

const FORMATS: [Format; 5] = [Format::Fp8Block, Format::Fp8Row, Format::Bf16, Format::F16, Format::F32];
const UNUSED: Columns = Columns { buffer: BufferId(0), first: 0, width: 0 };

fn every_arithmetic() -> impl Iterator<Item = Arithmetic> {
    Isa::available().into_iter().flat_map(|isa| [false, true].map(|float32| Arithmetic { isa, float32 }))
}

/// Values that bf16 holds exactly, so that one reference serves whether or not a kernel rounds them.
fn random_rows(random: &mut Rng, count: usize, width: usize) -> (Vec<Vec<f32>>, Tensor) {
    let mut row = || (0..width).map(|_| reference::round_bf16(random.f32() * 2.0 - 1.0)).collect();
    let rows: Vec<Vec<f32>> = (0..count).map(|_| row()).collect();
    (rows.clone(), Tensor::new(rows, &Device::Cpu).unwrap())
}

fn encode(format: Format, value: f32) -> Vec<u8> {
    match format {
        Format::Fp8Block | Format::Fp8Row => vec![reference::encode_e4m3(value)],
        Format::Bf16 => bf16::from_f32(value).to_le_bytes().into(),
        Format::F16 => f16::from_f32(value).to_le_bytes().into(),
        Format::F32 => value.to_le_bytes().into(),
    }
}

/// A matrix, and the real values of its rows.
fn pack(shape: Matrix, random: &mut Rng, values: impl Iterator<Item = f32>) -> (Panels, Vec<Vec<f32>>) {
    let bytes: Vec<u8> = values.flat_map(|value| encode(shape.format, value)).take(shape.bytes()).collect();
    let scales: Vec<f32> = (0..shape.scale_count()).map(|_| 0.5 + random.f32()).collect();
    let panels = Panels::pack(shape, &scales, |rows, into| {
        into.copy_from_slice(&bytes[rows.start * shape.row_bytes()..rows.end * shape.row_bytes()]);
        Ok(())
    });
    let rows = bytes.chunks(shape.row_bytes()).enumerate();
    (panels.unwrap(), rows.map(|(row, bytes)| reference::dequantise_row(&shape, bytes, &scales, row)).collect())
}

fn assert_close(ours: &[f32], expected: &[f32], what: impl std::fmt::Debug) {
    assert_eq!(ours.len(), expected.len());
    let close = ours.iter().zip(expected).all(|(ours, expected)| (ours - expected).abs() < 1e-4);
    assert!(close, "{what:?}: {ours:?} is not {expected:?}");
}

#[test]
fn products_match_the_reference_in_every_format_and_tile() {
    let mut random = Rng::with_seed(0);
    for (format, (rows, cols)) in FORMATS.into_iter().flat_map(|format| [(format, (163, 259)), (format, (1, 1))]) {
        let (shape, mut values) = (Matrix { experts: 3, rows, cols, format }, random.fork());
        let (panels, real) = pack(shape, &mut random, std::iter::repeat_with(|| values.f32() * 2.0 - 1.0));
        let (inputs, tensor) = random_rows(&mut random, 47, cols);
        let batches = [(2, (0..47).collect()), (0, Vec::new()), (1, vec![5, 0, 5]), (0, (3..10).collect())]
            .map(|(group, rows)| Batch { group, rows });
        let product = |group: usize, input: usize| -> Vec<f32> {
            real[group * rows..][..rows].iter().map(|row| reference::dot(row, &inputs[input])).collect()
        };
        let expected = batches.iter().flat_map(|batch| batch.rows.iter().flat_map(|&row| product(batch.group, row)));
        let expected: Vec<f32> = expected.collect();
        for arithmetic in every_arithmetic() {
            let output = panels.apply_batches(arithmetic, &tensor, &batches).unwrap().flatten_all().unwrap();
            assert_close(&output.to_vec1().unwrap(), &expected, (shape, arithmetic));
        }
        let mut last_row = vec![0.0; cols];
        panels.read_row(rows - 1, &mut last_row);
        assert_eq!(last_row, real[rows - 1]);
    }
}

#[test]
fn a_weight_that_is_not_a_number_reaches_its_output_alone() {
    for (format, arithmetic) in FORMATS.into_iter().flat_map(|format| every_arithmetic().map(move |how| (format, how)))
    {
        let shape = Matrix { experts: 1, rows: 2, cols: 2, format };
        let (panels, _) = pack(shape, &mut Rng::with_seed(0), [1.0, 1.0, 1.0, f32::NAN].into_iter());
        let output = panels.apply(arithmetic, &Tensor::new(&[[1f32, 1.0]], &Device::Cpu).unwrap()).unwrap();
        assert_eq!(
            output.to_vec2::<f32>().unwrap()[0].iter().map(|sum| sum.is_nan()).collect::<Vec<_>>(),
            [false, true]
        );
    }
}

#[test]
fn attention_matches_the_reference_over_pages_that_held_nan() {
    let (tokens, heads, kv_heads, head_dim, softmax_scale) = (75, 6, 2, 40, 0.7);
    let (queries, keys, values, output, cache) = (UNUSED, UNUSED, UNUSED, UNUSED, KvCacheId(0));
    let op = Op::Gqa(Gqa { queries, keys, values, heads, kv_heads, head_dim, softmax_scale, cache, output });
    let mut random = Rng::with_seed(0);
    let [queries, keys, values] =
        [heads, kv_heads, kv_heads].map(|heads| random_rows(&mut random, tokens, heads * head_dim));
    let head = |row: &[f32], index: usize| row[index * head_dim..][..head_dim].to_vec();
    let expected = |token: usize, index: usize| {
        let [keys, values] = [&keys.0, &values.0]
            .map(|rows| rows[..=token].iter().map(|row| head(row, index / (heads / kv_heads))).collect::<Vec<_>>());
        let [keys, values] = [&keys, &values].map(|rows| rows.iter().map(Vec::as_slice).collect::<Vec<_>>());
        reference::attend(&head(&queries.0[token], index), &keys, &values, softmax_scale)
    };

    for arithmetic in every_arithmetic() {
        let mut cache = Cache::new(CacheShape::of(&op).unwrap().1, arithmetic, 3).unwrap();
        let mut attend = |start, length, [queries, keys, values]: &[Tensor; 3]| {
            let segment = Segment { start, length, pages: &[2, 0, 1] };
            cache.attend(&[segment], Heads { queries, keys, values }, softmax_scale).unwrap()
        };
        let not_numbers = |heads| Tensor::full(f32::NAN, (96, heads * head_dim), &Device::Cpu).unwrap();
        attend(0, 96, &[heads, kv_heads, kv_heads].map(not_numbers));
        for (start, length) in [(0, 37), (37, 1), (38, 37)] {
            let chunk = [&queries.1, &keys.1, &values.1].map(|all| all.narrow(0, start, length).unwrap());
            for (token, output) in (start..).zip(attend(start, length, &chunk).to_vec2().unwrap()) {
                let expected: Vec<f32> = (0..heads).flat_map(|index| expected(token, index)).collect();
                assert_close(&output, &expected, (token, arithmetic));
            }
        }
    }
}

#[test]
fn the_choice_of_experts_is_exact_with_a_bias_near_40_and_with_all_scores_negative() {
    let (mut random, experts, hidden) = (Rng::with_seed(0), 256, 64);
    let grouped = Scoring::GroupedSigmoid { groups: 8, kept_groups: 4, normalise: true, scale: 2.5 };
    // The first input is one, so the first column shifts every logit.
    for (scoring, bias, logit_shift) in
        [(grouped, Some(40.0), 0.0), (grouped, Some(-2.0), 0.0), (Scoring::Softmax, None, -30.0)]
    {
        let (shape, mut values) =
            (Matrix { experts: 1, rows: experts, cols: hidden, format: Format::Bf16 }, random.fork());
        let values = (0..).map(|index| if index % hidden == 0 { logit_shift } else { values.f32() - 0.5 });
        let (router, rows) = pack(shape, &mut random, values);
        // These have more bits than bf16, and few enough that the logits' sums lose next to nothing.
        let mut input = |column| if column == 0 { 1.0 } else { random.i16(-2048..2048) as f32 / 2048.0 };
        let inputs: Vec<Vec<f32>> = (0..200).map(|_| (0..hidden).map(&mut input).collect()).collect();
        let bias = bias.map(|centre| (0..experts).map(|_| centre + 0.2 * random.f32()).collect::<Vec<_>>());
        let routing = Routing { experts, top_k: 8, scoring };
        let ids = |choices: Vec<(usize, f32)>| choices.into_iter().map(|(expert, _)| expert).collect::<Vec<_>>();
        let expected = |bias: Option<&[f32]>| {
            let logits = |input| rows.iter().map(|row| reference::dot(row, input)).collect::<Vec<_>>();
            inputs.iter().map(|input| ids(reference::route(&routing, &logits(input), bias))).collect::<Vec<_>>()
        };

        let (input, output, matrix) = (UNUSED, UNUSED, MatrixId(0));
        let op = Experts {
            input,
            router: matrix,
            bias: None,
            routing,
            local_experts: 0..0,
            shared: 0,
            gate_up: matrix,
            down: matrix,
            output,
        };
        let (input, exact) = (Tensor::new(inputs.clone(), &Device::Cpu).unwrap(), expected(bias.as_deref()));
        for arithmetic in every_arithmetic() {
            let choices = route(arithmetic, &op, &router, bias.as_deref(), &input).unwrap();
            assert_eq!(choices.into_iter().map(ids).collect::<Vec<_>>(), exact, "{arithmetic:?}");
        }
        if let Some(bias) = bias {
            let narrowed: Vec<f32> = bias.into_iter().map(reference::round_bf16).collect();
            assert_ne!(expected(Some(&narrowed)), exact, "these inputs would not show a bias narrowed to bf16");
        }
    }
}
