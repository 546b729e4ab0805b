//! The arithmetic between GEMMs. The reference's tensor operations would cost a decode row several times as much.

use std::f32::consts::LOG2_E;

use octavo_ops::Glu;

use super::{Isa, LANES};

pub(crate) fn rms_norm(isa: Isa, input: &[f32], weight: &[f32], epsilon: f32, output: &mut [f32]) {
    isa.run(
        #[inline(always)]
        || {
            let squares = reduce(input, 0.0, |sum, value| sum + value * value).iter().sum::<f32>();
            let scale = (squares / input.len() as f32 + epsilon).sqrt().recip();
            for ((output, value), weight) in output.iter_mut().zip(input).zip(weight) {
                *output = value * scale * weight;
            }
        },
    );
}

pub(crate) fn glu(isa: Isa, kind: Glu, gate_up: &[f32], output: &mut [f32]) {
    let (gates, ups) = gate_up.split_at(output.len());
    isa.run(
        #[inline(always)]
        || {
            let units = output.iter_mut().zip(gates).zip(ups);
            if kind == Glu::Swiglu {
                for ((output, gate), up) in units {
                    *output = gate / (1.0 + exp(-gate)) * up;
                }
            } else {
                let [limit, alpha, shift] = kind.constants();
                for ((output, gate), up) in units {
                    let gate = gate.clamp(f32::NEG_INFINITY, limit);
                    *output = gate / (1.0 + exp(-alpha * gate)) * (up.clamp(-limit, limit) + shift);
                }
            }
        },
    );
}

pub(crate) fn add_weighted(sums: &mut [f32], weight: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term);
}

/// Turns scores into `softmax(scale * scores)`, and gives their LSE.
#[inline(always)]
pub(super) fn softmax(scores: &mut [f32], scale: f32) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let largest = reduce(scores, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger);
    for score in &mut *scores {
        *score = exp((*score - largest) * scale);
    }
    let share = reduce(scores, 0.0, |sum, value| sum + value).iter().sum::<f32>().recip();
    for score in scores {
        *score *= share;
    }
    largest * scale - share.ln()
}

/// Folds every 32nd value into a lane.
#[inline(always)]
fn reduce(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let mut lanes = [start; LANES];
    let (chunks, rest) = values.as_chunks::<LANES>();
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = fold(lanes[lane], chunk[lane]);
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = fold(*lane, value);
    }
    lanes
}

/// `e^x` as `2^n * e^r` with a short series for `r`, since the library's does not vectorise. The result is clamped to
/// about `1e±26`, so that no product with it is subnormal.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding this leaves a number's nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// ln 2 in two parts, of which the first times `n` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.clamp(-60.0, 60.0);
    let rounded = x * LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2[0] - n * LN_2[1];
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Tensor};
    use octavo_ops::reference;

    use super::*;

    fn assert_close(ours: &[f32], expected: &Tensor) {
        assert_eq!(expected.dims(), [ours.len()]);
        for (ours, expected) in ours.iter().zip(expected.to_vec1::<f32>().unwrap()) {
            assert!((ours - expected).abs() <= 1e-6 * expected.abs() + 1e-20, "{ours} is not {expected}");
        }
    }

    #[test]
    fn each_glu_and_the_norm_match_the_reference() {
        let gates: Vec<f32> = (-1000..1001).map(|step| step as f32 * 0.0973).collect();
        let ups: Vec<f32> = gates.iter().map(|gate| 12.0 * gate.sin()).collect();
        let gate_up = [gates.as_slice(), &ups].concat();
        let tensor = |values: &[f32]| Tensor::new(values, &Device::Cpu).unwrap();
        let normed = reference::rms_norm(&tensor(&gates), &tensor(&ups), 50.0).unwrap();
        for isa in Isa::available() {
            let mut output = vec![0.0; gates.len()];
            for kind in [Glu::Swiglu, Glu::SwigluOai, Glu::SwigluClamped] {
                glu(isa, kind, &gate_up, &mut output);
                assert_close(&output, &reference::glu(kind, &tensor(&gate_up)).unwrap());
            }
            rms_norm(isa, &gates, &ups, 50.0, &mut output);
            assert_close(&output, &normed);
        }
        assert!(exp(f32::NAN).is_nan());
    }
}
