//! The layers against values worked out by hand.

use std::f32::consts::{FRAC_PI_2, LN_2};

use candle_core::{Device, NdArray, Result, Tensor};

use super::layers::softmax;
use super::*;
use crate::{BufferId, Columns, KvCacheId, MatrixId, Mla, Rope, VectorId};

const LN_3: f32 = 1.098_612_3;

fn tensor(values: impl NdArray) -> Tensor {
    Tensor::new(values, &Device::Cpu).unwrap()
}

#[track_caller]
fn assert_close(got: Result<Tensor>, expected: impl NdArray) {
    let [got, expected] = [got.unwrap(), tensor(expected)];
    assert_eq!(got.shape(), expected.shape());
    let errors: Vec<f32> = (&got - &expected).unwrap().flatten_all().unwrap().to_vec1().unwrap();
    assert!(errors.iter().all(|error| error.abs() < 1e-5), "{got} is not {expected}");
}

#[test]
fn a_weights_rows_are_its_outputs() {
    let weight = tensor(&[[1f32, 0.0], [0.0, 1.0], [10.0, -1.0]]);
    assert_close(linear(&tensor(&[[1f32, 2.0], [3.0, 4.0]]), &weight), &[[1f32, 2.0, 8.0], [3.0, 4.0, 26.0]]);
}

#[test]
fn each_row_is_normed_by_its_own_mean_square_and_epsilon() {
    // The mean squares are 25 and 5, so the divisors are 6 and 4.
    let normed = rms_norm(&tensor(&[[1f32, 7.0], [-3.0, 1.0]]), &tensor(&[6f32, 12.0]), 11.0);
    assert_close(normed, &[[1f32, 14.0], [-4.5, 3.0]]);
}

#[test]
fn an_mlp_gates_its_up_rows_with_its_first_rows() {
    // The sigmoid of ±ln 3 is 3/4 or 1/4, so SwiGLU gives 3 ln 3 and -2 ln 3.
    let gate_up = tensor(&[[LN_3], [-LN_3], [4.0], [8.0]]);
    assert_close(swiglu(&gate_up.t().unwrap()), &[[3.0 * LN_3, -2.0 * LN_3]]);
    assert_close(mlp(&tensor(&[[1f32]]), &gate_up, &tensor(&[[2f32, 1.0]])), &[[4.0 * LN_3]]);
}

#[test]
fn softmax_takes_scores_whose_exponentials_overflow() {
    assert_close(softmax(&tensor(&[[500f32, 500.0], [0.0, LN_3]])), &[[0.5f32, 0.5], [0.25, 0.75]]);
}

#[test]
fn the_two_rotations_differ_in_their_pairs() {
    let rope = Rope { frequencies: vec![FRAC_PI_2, 0.0], gain: 2.0 };
    let rotation = Rotation::new(&rope, &[1, 2]).unwrap();
    let heads = tensor(&[[[1f32, 2.0, 3.0, 4.0]]; 2]);
    assert_close(rotation.rotate_halves(&heads), &[[[-6f32, 4.0, 2.0, 8.0]], [[-2.0, 4.0, -6.0, 8.0]]]);
    assert_close(rotation.rotate_pairs(&heads), &[[[-4f32, 2.0, 6.0, 8.0]], [[-2.0, -4.0, 6.0, 8.0]]]);
}

#[test]
fn neighbouring_query_heads_share_a_kv_head_and_see_no_later_token() {
    let queries = tensor(&[[[2f32], [0.0], [2.0], [-2.0]]; 2]);
    let keys = tensor(&[[[0f32], [0.0]], [[LN_3], [LN_2]], [[9.0], [9.0]]]);
    let values = tensor(&[[[4f32], [3.0]], [[8.0], [9.0]], [[100.0], [100.0]]]);
    // At position 1 the four heads weigh the two values as 1:3, 1:1, 1:2 and 2:1.
    let expected = &[[[7f32], [6.0], [7.0], [5.0]], [[4.0], [4.0], [3.0], [3.0]]];
    assert_close(gqa(&queries, &keys, &values, &[1, 0], 0.5), expected);
}

#[test]
fn the_indexer_weighs_each_head_s_positive_part_and_ties_go_to_the_earlier_token() {
    let keys = tensor(&[[-1f32, -1.0], [2.0, 1.0], [0.0, 1.0], [-3.0, 0.0], [1.0, -5.0]]);
    let scores = index_scores(&tensor(&[[1f32, 0.0], [0.0, 1.0]]), &tensor(&[2f32, -1.0]), &keys).unwrap();
    assert_eq!(scores, [0.0, 3.0, -1.0, 0.0, 2.0]);
    assert_eq!(select_tokens(&scores, 3), [0, 1, 4]);
    assert_eq!(select_tokens(&scores, 9), [0, 1, 2, 3, 4]);
}

#[test]
fn absorbed_mla_is_attention_over_the_expanded_keys_and_values() -> Result<()> {
    let unused = Columns { buffer: BufferId(0), first: 0, width: 0 };
    let op = Mla {
        queries: unused,
        latent: unused,
        latent_norm: VectorId(0),
        epsilon: 0.0,
        kv_b_proj: MatrixId(0),
        heads: 3,
        qk_nope_head_dim: 4,
        qk_rope_head_dim: 2,
        v_head_dim: 5,
        kv_lora_rank: 7,
        softmax_scale: 0.4,
        sparse: None,
        dcp: 1,
        cache: KvCacheId(0),
        output: unused,
    };
    let scattered = |shape: &[usize]| {
        let count = shape.iter().product::<usize>();
        Tensor::from_iter((count..2 * count).map(|index| ((index * index) as f32).sin()), &Device::Cpu)?.reshape(shape)
    };
    let positions = [7, 3];
    let queries = scattered(&[2, 3, 6])?;
    let latents = scattered(&[8, 7])?;
    let rope_keys = scattered(&[8, 2])?;
    let kv_b_proj = scattered(&[3 * 9, 7])?;

    let (k_nope, values) = layers::split(&linear(&latents, &kv_b_proj)?.reshape((8, 3, 9))?, 4)?;
    let keys = Tensor::cat(&[k_nope, rope_keys.unsqueeze(1)?.repeat((1, 3, 1))?], 2)?;
    let expanded = gqa(&queries, &keys, &values, &positions, op.softmax_scale)?;
    assert_close(mla(&op, &queries, &latents, &rope_keys, &kv_b_proj, &positions), expanded.to_vec3::<f32>()?);
    Ok(())
}
