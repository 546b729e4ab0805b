//! The kernels against the plain reference, on every instruction set that this CPU has and at awkward sizes.

use candle_core::{Device, IndexOp, Tensor};
use fastrand::Rng;
use half::{bf16, f16};
use octavo_ops::{
    BufferId, Columns, Experts, Format, Glu, Gqa, KvCacheId, Matrix, MatrixId, Op, Rank, Rope, Routing, Scoring,
    reference,
};

use crate::gemm::{Arithmetic, ExpertBatch, PackedMatrix};
use crate::kernels::Isa;
use crate::kv_cache::{CacheShape, PagedKvCache, Qkv, Segment};
use crate::mlp::{FeedForward, route};
use crate::rope::RopeTable;
use crate::rows::select_rows;

const FORMATS: [Format; 5] = [Format::Fp8Block, Format::Fp8Row, Format::Bf16, Format::F16, Format::F32];
const UNUSED: Columns = Columns { buffer: BufferId(0), first: 0, width: 0 };

fn every_arithmetic() -> impl Iterator<Item = Arithmetic> {
    Isa::available().into_iter().flat_map(|isa| [false, true].map(|float32| Arithmetic { isa, float32 }))
}

/// Values that bf16 holds exactly, so that one reference serves whether or not a kernel rounds them.
fn random_rows(random: &mut Rng, count: usize, width: usize) -> Tensor {
    let values = (0..count * width).map(|_| reference::round_bf16(random.f32() * 2.0 - 1.0));
    Tensor::from_vec(values.collect(), (count, width), &Device::Cpu).unwrap()
}

fn encode(format: Format, value: f32) -> Vec<u8> {
    match format {
        Format::Fp8Block | Format::Fp8Row => vec![reference::encode_e4m3(value)],
        Format::Mxfp4 | Format::Nvfp4 | Format::Int4 => unreachable!("their rows are drawn as codes"),
        Format::Bf16 => bf16::from_f32(value).to_le_bytes().into(),
        Format::F16 => f16::from_f32(value).to_le_bytes().into(),
        Format::F32 => value.to_le_bytes().into(),
    }
}

/// A packed matrix, and its real values as `[experts, rows, cols]`.
fn pack(shape: Matrix, random: &mut Rng, values: impl Iterator<Item = f32>) -> (PackedMatrix, Tensor) {
    let bytes: Vec<u8> = values.flat_map(|value| encode(shape.format, value)).take(shape.bytes()).collect();
    pack_bytes(shape, random, &bytes)
}

fn pack_bytes(shape: Matrix, random: &mut Rng, bytes: &[u8]) -> (PackedMatrix, Tensor) {
    let scales: Vec<f32> = (0..shape.scale_count()).map(|_| 0.5 + random.f32()).collect();
    let panels = PackedMatrix::pack(shape, &scales, |rows, into| {
        into.copy_from_slice(&bytes[rows.start * shape.row_bytes()..rows.end * shape.row_bytes()]);
        Ok(())
    });
    let real = reference::dequantise(&shape, bytes, &scales, 0).unwrap();
    (panels.unwrap(), real.reshape((shape.experts, shape.rows, shape.cols)).unwrap())
}

fn assert_close(ours: &Tensor, expected: &Tensor, what: impl std::fmt::Debug) {
    let errors: Vec<f32> = (ours - expected).unwrap().flatten_all().unwrap().to_vec1().unwrap();
    assert!(errors.iter().all(|error| error.abs() < 1e-4), "{what:?}: {ours} is not {expected}");
}

#[test]
fn gemms_match_the_reference_in_every_format_and_tile() {
    let mut random = Rng::with_seed(0);
    for (format, (rows, cols)) in FORMATS.into_iter().flat_map(|format| [(format, (163, 259)), (format, (1, 1))]) {
        let shape = Matrix::new(3, rows, cols, format);
        let mut values = random.fork();
        let (panels, real) = pack(shape, &mut random, std::iter::repeat_with(|| values.f32() * 2.0 - 1.0));
        let input = random_rows(&mut random, 47, cols);
        let batches = [(2, (0..47).collect()), (0, Vec::new()), (1, vec![5, 0, 5]), (0, (3..10).collect())]
            .map(|(expert, rows)| ExpertBatch { expert, rows });
        let expected = batches.iter().filter(|batch| !batch.rows.is_empty()).map(|batch| {
            let input = select_rows(&input, batch.rows.iter().copied()).unwrap();
            reference::linear(&input, &real.get(batch.expert).unwrap()).unwrap()
        });
        let expected = Tensor::cat(&expected.collect::<Vec<_>>(), 0).unwrap();
        for arithmetic in every_arithmetic() {
            assert_close(&panels.apply_batches(arithmetic, &input, &batches).unwrap(), &expected, (shape, arithmetic));
        }
        let mut last_row = vec![0.0; cols];
        panels.read_row(rows - 1, &mut last_row);
        assert_eq!(last_row, real.i((0, rows - 1)).unwrap().to_vec1::<f32>().unwrap());
    }
}

#[test]
fn four_bit_gemms_with_a_bias_match_the_reference() -> candle_core::Result<()> {
    let random = &mut Rng::with_seed(0);
    // Each range of bytes gives scales well below one.
    for (format, scale_bytes) in [(Format::Mxfp4, 120..125), (Format::Nvfp4, 0..0x24), (Format::Int4, 0x3B..0x3E)] {
        let shape = Matrix { has_bias: true, ..Matrix::new(2, 45, 288, format) };
        let is_code = |index: usize| index % shape.row_bytes() < shape.cols / 2;
        let byte = |index| if is_code(index) { random.u8(..) } else { random.u8(scale_bytes.clone()) };
        let bytes = Vec::from_iter((0..shape.bytes()).map(byte));
        let (mut panels, real) = pack_bytes(shape, random, &bytes);
        let bias = random_rows(random, 2, shape.rows);
        panels.bias = bias.flatten_all()?.to_vec1()?;
        let input = random_rows(random, 9, shape.cols);
        let expected = reference::linear(&input, &real.get(1)?)?.broadcast_add(&bias.get(1)?)?;
        for arithmetic in every_arithmetic() {
            let batch = ExpertBatch { expert: 1, rows: (0..9).collect() };
            assert_close(&panels.apply_batches(arithmetic, &input, &[batch])?, &expected, (format, arithmetic));
        }
        let mut row = vec![0.0; shape.cols];
        panels.read_row(40, &mut row);
        assert_close(&Tensor::new(row, &Device::Cpu)?, &real.i((0, 40))?, format);
    }
    Ok(())
}

#[test]
fn an_mlp_matches_the_reference() {
    let mut random = Rng::with_seed(0);
    let [(gate_up, real_gate_up), (down, real_down)] = [(2 * 45, 70), (70, 45)].map(|(rows, cols)| {
        let mut values = random.fork();
        let shape = Matrix::new(1, rows, cols, Format::Fp8Row);
        pack(shape, &mut random, std::iter::repeat_with(|| values.f32() - 0.5))
    });
    let input = random_rows(&mut random, 5, 70);
    let expected = reference::mlp(&input, &real_gate_up.get(0).unwrap(), &real_down.get(0).unwrap()).unwrap();
    for isa in Isa::available() {
        let mlp = FeedForward {
            arithmetic: Arithmetic { isa, float32: true },
            gate_up: &gate_up,
            glu: Glu::Swiglu,
            down: &down,
        };
        assert_close(&mlp.dense(&input).unwrap(), &expected, isa);
    }
}

#[test]
fn both_rotations_match_the_reference() -> candle_core::Result<()> {
    let rope = Rope { frequencies: vec![1.0, 0.1, 0.01], gain: 1.2 };
    let positions = [0, 7, 100_000];
    let table = RopeTable::new(&rope, &positions)?;
    let rotation = reference::Rotation::new(&rope, &positions)?;
    let rows = random_rows(&mut Rng::with_seed(0), 3, 30);

    for head_dim in [6, 10] {
        let halves = rotation.rotate_halves(&rows.reshape((3, (), head_dim))?)?;
        assert_close(&table.halves(&rows, head_dim, 6)?, &halves.flatten_from(1)?, head_dim);
    }
    let heads = rows.reshape((3, 3, 10))?;
    let pairs = Tensor::cat(&[heads.i((.., .., ..4))?, rotation.rotate_pairs(&heads.i((.., .., 4..))?)?], 2)?;
    assert_close(&table.last_pairs(&rows, 10, 6)?, &pairs.flatten_from(1)?, "pairs");
    Ok(())
}

#[test]
fn a_weight_that_is_not_a_number_reaches_its_output_alone() {
    for (format, arithmetic) in FORMATS.into_iter().flat_map(|format| every_arithmetic().map(move |how| (format, how)))
    {
        let shape = Matrix::new(1, 2, 2, format);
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
    check_attention(None, None);
}

#[test]
fn a_window_and_sinks_match_the_reference() {
    for window in [1, 7, 33] {
        check_attention(Some(window), Some(&[-200.0, -1.0, 0.0, 2.0, 5.0, 200.0]));
    }
}

fn check_attention(window: Option<usize>, sinks: Option<&[f32]>) {
    let tokens = 75;
    let (heads, kv_heads, head_dim) = (6, 2, 40);
    let softmax_scale = 0.7;
    let [queries, keys, values, output] = [UNUSED; 4];
    let cache = KvCacheId(0);
    let op = Op::Gqa(Gqa {
        queries,
        keys,
        values,
        heads,
        kv_heads,
        head_dim,
        rotary_dim: head_dim,
        qk_norm: None,
        softmax_scale,
        window,
        sinks: None,
        cache,
        output,
    });
    let mut random = Rng::with_seed(0);
    let qkv = [heads, kv_heads, kv_heads].map(|heads| random_rows(&mut random, tokens, heads * head_dim));
    let [queries, keys, values] = qkv.each_ref().map(|rows| rows.reshape((tokens, (), head_dim)).unwrap());
    let sink_logits = sinks.map(|sinks| Tensor::new(sinks, &Device::Cpu).unwrap());
    let positions = Vec::from_iter(0..tokens);
    let expected =
        reference::windowed_gqa([&queries, &keys, &values], &positions, softmax_scale, window, sink_logits.as_ref());
    let expected = expected.unwrap().flatten_from(1).unwrap();

    for arithmetic in every_arithmetic() {
        let mut cache =
            PagedKvCache::new(CacheShape::of(&op).unwrap().1, Rank { index: 0, count: 1 }, arithmetic, 3).unwrap();
        let mut attend = |start, length, [queries, keys, values]: &[Tensor; 3]| {
            let segment = Segment { start, length, block_table: &[2, 0, 1] };
            let attended =
                cache.attend(&[segment], Qkv { queries, keys, values, selection: None }, softmax_scale).unwrap();
            match sinks {
                Some(sinks) => attended.with_sinks(sinks).unwrap(),
                None => attended.values,
            }
        };
        let not_numbers = |heads| Tensor::full(f32::NAN, (96, heads * head_dim), &Device::Cpu).unwrap();
        attend(0, 96, &[heads, kv_heads, kv_heads].map(not_numbers));
        for (start, length) in [(0, 37), (37, 1), (38, 37)] {
            let chunk = |all: &Tensor| all.narrow(0, start, length).unwrap();
            assert_close(&attend(start, length, &qkv.each_ref().map(chunk)), &chunk(&expected), (start, arithmetic));
        }
    }
}

#[test]
fn the_choice_of_experts_is_exact_with_a_bias_near_40_and_with_all_scores_negative() {
    let mut random = Rng::with_seed(0);
    let (experts, hidden) = (256, 64);
    let grouped = Scoring::GroupedSigmoid { groups: 8, kept_groups: 4, normalise: true, scale: 2.5 };
    // The first input is one, so the first column shifts every logit.
    for (scoring, bias, logit_shift) in
        [(grouped, Some(40.0), 0.0), (grouped, Some(-2.0), 0.0), (Scoring::Softmax, None, -30.0)]
    {
        let shape = Matrix::new(1, experts, hidden, Format::Bf16);
        let mut values = random.fork();
        let values = (0..).map(|index| if index % hidden == 0 { logit_shift } else { values.f32() - 0.5 });
        let (router, real) = pack(shape, &mut random, values);
        // These have more bits than bf16, and few enough that the logits' sums lose next to nothing.
        let mut input = |column| if column == 0 { 1.0 } else { random.i16(-2048..2048) as f32 / 2048.0 };
        let inputs: Vec<Vec<f32>> = (0..200).map(|_| (0..hidden).map(&mut input).collect()).collect();
        let bias = bias.map(|centre| (0..experts).map(|_| centre + 0.2 * random.f32()).collect::<Vec<_>>());
        let routing = Routing { experts, top_k: 8, scoring };
        let ids = |choices: Vec<(usize, f32)>| choices.into_iter().map(|(expert, _)| expert).collect::<Vec<_>>();
        let input = Tensor::new(inputs, &Device::Cpu).unwrap();
        let logits: Vec<Vec<f32>> = reference::linear(&input, &real.get(0).unwrap()).unwrap().to_vec2().unwrap();
        let expected = |bias: Option<&[f32]>| {
            logits.iter().map(|logits| ids(reference::route(&routing, logits, bias))).collect::<Vec<_>>()
        };

        let matrix = MatrixId(0);
        let op = Experts {
            input: UNUSED,
            router: matrix,
            bias: None,
            routing,
            hash_table: None,
            local_experts: 0..0,
            shared: 0,
            shared_output: None,
            gate_up: matrix,
            glu: Glu::Swiglu,
            down: matrix,
            output: UNUSED,
        };
        let exact = expected(bias.as_deref());
        for arithmetic in every_arithmetic() {
            let choices = route(arithmetic, &op, &router, bias.as_deref(), &input, None).unwrap();
            assert_eq!(choices.into_iter().map(ids).collect::<Vec<_>>(), exact, "{arithmetic:?}");
        }
        if let Some(bias) = bias {
            let narrowed: Vec<f32> = bias.into_iter().map(reference::round_bf16).collect();
            assert_ne!(expected(Some(&narrowed)), exact, "these inputs would not show a bias narrowed to bf16");
        }
    }
}
