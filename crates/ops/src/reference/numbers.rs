//! The narrow number formats.

use std::sync::LazyLock;

use candle_core::{Device, Result, Tensor};
use half::{bf16, f16};

use crate::weights::{Format, Matrix, SCALE_BLOCK};

/// The largest E4M3 value.
pub const E4M3_MAX: f32 = 448.0;

const E2M1_MAX: f32 = 6.0;
const E4M3_NAN: u8 = 0x7F;
const E4M3_SIGN: u8 = 0x80;

/// A sign, four exponent bits with a bias of 7, and three mantissa bits. There is no infinity.
pub fn decode_e4m3(byte: u8) -> f32 {
    let exponent = byte >> 3 & 0xF;
    let mantissa = byte & 7;
    let significand = if exponent == 0 { 2 * mantissa } else { 8 + mantissa };
    let magnitude = f32::from(significand) * f32::from(1u16 << exponent) / 1024.0;
    let value = f32::from_bits(magnitude.to_bits() | u32::from(byte & E4M3_SIGN) << 24);
    if (exponent, mantissa) == (15, 7) { f32::NAN } else { value }
}

/// Rounds to the nearest value, ties to even, and saturates at ±448.
pub fn encode_e4m3(value: f32) -> u8 {
    if value.is_nan() {
        return E4M3_NAN;
    }
    let magnitude = value.abs().min(E4M3_MAX);
    // Subnormals are spaced like the first binade, and a mantissa that rounds up to 16 carries into the exponent.
    let exponent = (magnitude.to_bits() >> 23).saturating_sub(127 - 7).max(1);
    let mantissa = (magnitude * 1024.0 / (1 << exponent) as f32).round_ties_even() as u32;
    let sign = if value.is_sign_negative() { E4M3_SIGN } else { 0 };
    sign | (8 * (exponent - 1) + mantissa) as u8
}

pub fn round_bf16(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

/// What an FP8 GEMM sees of an activation: each group of 128 is scaled to fill E4M3, rounded and scaled back.
pub fn round_to_fp8(values: &[f32]) -> Vec<f32> {
    round_to_fp8_in_groups(values, SCALE_BLOCK)
}

/// Rounds to FP8 and back, with one scale for each `length` values.
pub fn round_to_fp8_in_groups(values: &[f32], length: usize) -> Vec<f32> {
    values.chunks(length).flat_map(|group| rounded_by(group, activation_scale(largest_magnitude(group)))).collect()
}

/// As [`round_to_fp8`], with each scale rounded up to a power of two.
pub fn round_to_fp8_ue8m0(values: &[f32]) -> Vec<f32> {
    values.chunks(SCALE_BLOCK).flat_map(|group| rounded_by(group, ue8m0_scale(largest_magnitude(group)))).collect()
}

/// What a block-scaled NVFP4 GEMM sees of a token's row: its nearest NVFP4, plus the nearest to what that misses.
pub fn round_to_fp4_pairs(row: &[f32]) -> Vec<f32> {
    let row_scale = ue8m0_scale(largest_magnitude(row) / E2M1_MAX);
    let first = round_to_nvfp4(row, row_scale);
    let missed = Vec::from_iter(row.iter().zip(&first).map(|(value, first)| value - first));
    first.into_iter().zip(round_to_nvfp4(&missed, row_scale)).map(|(first, second)| first + second).collect()
}

/// Each 16 values share an E4M3 scale, under one for them all.
fn round_to_nvfp4(values: &[f32], global_scale: f32) -> Vec<f32> {
    let mut rounded = Vec::with_capacity(values.len());
    for group in values.chunks(16) {
        let scale = decode_e4m3(encode_e4m3(largest_magnitude(group) / global_scale / E2M1_MAX)) * global_scale;
        let inverse = if scale > 0.0 { scale.recip() } else { 0.0 };
        rounded.extend(group.iter().map(|value| round_e2m1(value * inverse) * scale));
    }
    rounded
}

/// Rounds to the nearest value, ties to even, and saturates.
fn round_e2m1(value: f32) -> f32 {
    let step = if value.abs() < 2.0 {
        0.5
    } else if value.abs() < 4.0 {
        1.0
    } else {
        2.0
    };
    ((value / step).round_ties_even() * step).clamp(-E2M1_MAX, E2M1_MAX)
}

fn rounded_by(group: &[f32], scale: f32) -> impl Iterator<Item = f32> {
    group.iter().map(move |value| decode_e4m3(encode_e4m3(value / scale)) * scale)
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| largest.max(value.abs()))
}

fn activation_scale(largest: f32) -> f32 {
    largest.max(1e-4) / E4M3_MAX
}

fn ue8m0_scale(largest: f32) -> f32 {
    f64::from(activation_scale(largest)).log2().ceil().exp2() as f32
}

/// The real values of some whole rows of a matrix, as `[rows, cols]`. `values` holds those rows as stored, from
/// `first_row` on, counted through all experts; `scales` are the whole matrix's.
pub fn dequantise(matrix: &Matrix, values: &[u8], scales: &[f32], first_row: usize) -> Result<Tensor> {
    let rows = values.len() / matrix.row_bytes();
    let mut real = Vec::with_capacity(rows * matrix.cols);
    for (row, bytes) in (first_row..).zip(values.chunks(matrix.row_bytes())) {
        match matrix.format {
            Format::Fp8Block => {
                let block_row = row / matrix.rows * matrix.rows.div_ceil(SCALE_BLOCK) + row % matrix.rows / SCALE_BLOCK;
                let first_scale = block_row * matrix.cols.div_ceil(SCALE_BLOCK);
                for (block, bytes) in bytes.chunks(SCALE_BLOCK).enumerate() {
                    real.extend(scaled_e4m3(bytes, scales[first_scale + block]));
                }
            }
            Format::Fp8Row => real.extend(scaled_e4m3(bytes, scales[row])),
            Format::Mxfp4 | Format::Int4 => push_four_bit_row(matrix, bytes, 1.0, &mut real),
            Format::Nvfp4 => push_four_bit_row(matrix, bytes, scales[row], &mut real),
            Format::Bf16 => real.extend(bytes.as_chunks().0.iter().map(|&bytes| widen_bf16(bytes))),
            Format::F16 => real.extend(bytes.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32())),
            Format::F32 => real.extend(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))),
        }
    }
    Tensor::from_vec(real, (rows, matrix.cols), &Device::Cpu)
}

/// A row's codes, each times its group's scale and then the row's.
fn push_four_bit_row(matrix: &Matrix, row: &[u8], row_scale: f32, real: &mut Vec<f32>) {
    const E2M1: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
    let (codes, scales) = row.split_at(matrix.cols / 2);
    let group_size = matrix.format.group_size().expect("the format has four bits");
    for (group, codes) in codes.chunks(group_size / 2).enumerate() {
        let (unscaled, scale) = match matrix.format {
            Format::Mxfp4 => (E2M1, decode_e8m0(scales[group])),
            Format::Nvfp4 => (E2M1, decode_e4m3(scales[group])),
            _ => (std::array::from_fn(|code| code as f32 - 8.0), widen_bf16(scales.as_chunks().0[group])),
        };
        let values = unscaled.map(|value| value * scale * row_scale);
        real.extend(codes.iter().flat_map(|byte| [byte & 0xF, byte >> 4].map(|code| values[usize::from(code)])));
    }
}

/// Two to the power of `byte - 127`, of which the least is a subnormal.
fn decode_e8m0(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte) << 23).max(f32::MIN_POSITIVE / 2.0)
}

fn scaled_e4m3(bytes: &[u8], scale: f32) -> impl Iterator<Item = f32> {
    static DECODED: LazyLock<[f32; 256]> = LazyLock::new(|| std::array::from_fn(|byte| decode_e4m3(byte as u8)));
    let decoded = &*DECODED;
    bytes.iter().map(move |&byte| decoded[usize::from(byte)] * scale)
}

fn widen_bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_has_its_published_landmarks() {
        assert_eq!([0x01, 0x08, 0x38, 0x7E, 0xC0].map(decode_e4m3), [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -2.0]);
        assert!(decode_e4m3(0x7F).is_nan() && decode_e4m3(0xFF).is_nan());
        assert_eq!([1e9, f32::NEG_INFINITY, 1e-9].map(encode_e4m3), [0x7E, 0xFE, 0]);
    }

    #[test]
    fn encoding_takes_the_nearest_value_and_ties_go_to_even() {
        for byte in 0..0x7E {
            let middle = (decode_e4m3(byte) + decode_e4m3(byte + 1)) / 2.0;
            assert_eq!(encode_e4m3(-decode_e4m3(byte)), byte | E4M3_SIGN);
            assert_eq!(encode_e4m3(middle.next_down()), byte);
            assert_eq!(encode_e4m3(middle), byte + byte % 2);
            assert_eq!(encode_e4m3(middle.next_up()), byte + 1);
        }
    }

    #[test]
    fn every_e8m0_is_its_power_of_two() {
        (0..0xFF).for_each(|byte| assert_eq!(f64::from(decode_e8m0(byte)), 2f64.powi(i32::from(byte) - 127)));
    }

    #[test]
    fn a_ue8m0_scale_is_the_least_power_of_two_that_saturates_nothing() {
        assert_eq!([448.0, 448f32.next_up(), 7.0, 6.0].map(ue8m0_scale), [1.0, 2.0, 1.0 / 64.0, 1.0 / 64.0]);
        assert_eq!(round_to_fp8_ue8m0(&[450.0, 3.0, -0.003]), [448.0, 3.0, -1.0 / 256.0]);
    }

    #[test]
    fn two_fp4_terms_are_finer_than_fp8_and_one_is_far_coarser() {
        let mut rng = fastrand::Rng::with_seed(0);
        let row = Vec::from_iter((0..4096).map(|_| (0..12).map(|_| rng.f32() - 0.5).sum::<f32>()));
        let per_mille = |rounded: Vec<f32>| {
            let missed: f32 = row.iter().zip(rounded).map(|(value, rounded)| (value - rounded).powi(2)).sum();
            (1000.0 * (missed / row.iter().map(|value| value * value).sum::<f32>()).sqrt()).round()
        };
        let roundings =
            [round_to_fp4_pairs(&row), round_to_fp8(&row), round_to_fp8_ue8m0(&row), round_to_nvfp4(&row, 1.0 / 512.0)];
        assert_eq!(roundings.map(per_mille), [9.0, 26.0, 27.0, 94.0]);
    }

    #[test]
    fn a_four_bit_row_has_its_earlier_code_in_the_low_half_and_its_scales_behind() {
        for (format, scales, first, last) in [
            (Format::Mxfp4, &[126, 129][..], [0.25, -3.0], [2.0, -24.0]),
            (Format::Nvfp4, &[0x38, 0, 0, 0x44], [5.0, -60.0], [15.0, -180.0]),
            (Format::Int4, &[0x80, 0x3F, 0, 0x3F], [-7.0, 7.0], [-3.5, 3.5]),
        ] {
            let matrix = Matrix::new(1, 1, 64, format);
            let mut row = [&[0xF1; 32], scales].concat();
            row.resize(matrix.row_bytes(), 0);
            let real = dequantise(&matrix, &row, &[10.0], 0).unwrap().to_vec2::<f32>().unwrap().concat();
            assert_eq!([&real[..2], &real[62..]], [first, last], "{format:?}");
        }
    }

    #[test]
    fn each_expert_has_its_own_partial_edge_blocks() {
        let matrix = Matrix::new(2, 130, 129, Format::Fp8Block);
        let scales = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
        let real = dequantise(&matrix, &[encode_e4m3(1.0); 133 * 129], &scales, 127).unwrap().to_vec2::<f32>().unwrap();
        let edge = |row: usize| real[row - 127][127..].to_vec();
        assert_eq!([127, 129, 130, 259].map(edge), [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]]);
    }
}
