//! The matrix instructions of one warp: `mma.sync`, and the loads and stores of its fragments.
//!
//! In every fragment, lane `4g + t` holds the `t`th 32 bits of row `g` of an 8-row, 16-byte matrix.

use super::formats::{Bf16, E4m3, F16, Format, Tf32};
use super::{Op, Run, once};
use crate::error::{Result, require};
use crate::machine::{Access, Context, Space};
use crate::ptx::Slot;

pub(super) fn decode(op: &Op) -> Option<Run> {
    op.converge();
    if op.name == "mma" {
        (op.has("row") && op.has("col")).then_some(())?;
        let shape = op.one_of(&["m16n8k8", "m16n8k16", "m16n8k32"])?;
        return match (shape, [op.ty()?, op.ty()?, op.ty()?, op.ty()?]) {
            ("m16n8k8", ["f32", "tf32", "tf32", "f32"]) => mma::<Tf32, 8>(op),
            ("m16n8k8", ["f32", "bf16", "bf16", "f32"]) => mma::<Bf16, 8>(op),
            ("m16n8k8", ["f32", "f16", "f16", "f32"]) => mma::<F16, 8>(op),
            ("m16n8k16", ["f32", "bf16", "bf16", "f32"]) => mma::<Bf16, 16>(op),
            ("m16n8k16", ["f32", "f16", "f16", "f32"]) => mma::<F16, 16>(op),
            ("m16n8k32", ["f32", "e4m3", "e4m3", "f32"]) => mma::<E4m3, 32>(op),
            _ => None,
        };
    }
    (op.has("m8n8") && op.has("b16")).then_some(())?;
    op.ignore(&["x1", "x2", "x4"]);
    let space = op.space().unwrap_or(Space::Generic);
    let transposes = op.has("trans");
    match op.name {
        "ldmatrix" => {
            let (results, address) = (op.values(0)?, op.address(1)?);
            once(
                #[inline(always)]
                move |cx| {
                    whole_warp(cx)?;
                    let mut matrices = [[[0; 16]; 8]; 4];
                    for (lane, row) in matrices[..results.len()].as_flattened_mut().iter_mut().enumerate() {
                        cx.lane = lane;
                        cx.load(space, address.get(cx), Access::Plain, row)?;
                    }
                    for (&result, matrix) in results.iter().zip(&matrices) {
                        let words = matrix.as_flattened().as_chunks().0;
                        let fragment = std::array::from_fn(|lane| u32::from_le_bytes(words[lane]).into());
                        cx[result] = if transposes { transposed(&fragment) } else { fragment };
                    }
                    Ok(())
                },
            )
        }
        "stmatrix" => {
            let (address, sources) = (op.address(0)?, op.values(1)?);
            once(move |cx| {
                whole_warp(cx)?;
                for (index, &source) in sources.iter().enumerate() {
                    let fragment = if transposes { transposed(&cx[source]) } else { cx[source] };
                    for (row, words) in fragment.map(|word| (word as u32).to_le_bytes()).chunks(4).enumerate() {
                        cx.lane = 8 * index + row;
                        cx.store(space, address.get(cx), Access::Plain, words.as_flattened())?;
                    }
                }
                Ok(())
            })
        }
        _ => {
            let (result, source) = (op.value(0)?, op.value(1)?);
            once(move |cx| {
                cx[result] = transposed(&cx[source]);
                whole_warp(cx)
            })
        }
    }
}

#[inline(always)]
pub(super) fn whole_warp(cx: &Context) -> Result {
    require!(cx.mask == u32::MAX, LAUNCH_FAILED, "all 32 lanes must run this, but only {:#x} do", cx.mask);
    Ok(())
}

#[inline(always)]
fn transposed(fragment: &[u64; 32]) -> [u64; 32] {
    let element = |row: usize, column: usize| fragment[4 * row + column / 2] >> (16 * (column % 2)) & 0xFFFF;
    let mut result = [0; 32];
    for (lane, pair) in result.iter_mut().enumerate() {
        *pair = element(2 * (lane % 4), lane / 4) | element(2 * (lane % 4) + 1, lane / 4) << 16;
    }
    result
}

/// The rows of an operand whose registers go down `ROWS` in eights, and then along `K`.
#[inline(always)]
pub(super) fn gather<F: Format, const ROWS: usize, const K: usize>(
    cx: &Context,
    registers: &[Slot],
) -> [[f32; K]; ROWS] {
    let per_word = 32 / F::BITS as usize;
    let mut rows = [[0.0; K]; ROWS];
    for (index, &register) in registers.iter().enumerate() {
        let (first_row, first_k) = (index % (ROWS / 8) * 8, index / (ROWS / 8) * 4 * per_word);
        let mut values = [0.0; 128];
        for (lane, &word) in cx[register].iter().enumerate() {
            for element in 0..per_word {
                values[lane * per_word + element] = F::element(word as u32, element);
            }
        }
        for (row, values) in rows[first_row..][..8].iter_mut().zip(values.chunks_exact(4 * per_word)) {
            row[first_k..][..4 * per_word].copy_from_slice(values);
        }
    }
    rows
}

/// Adds the product of a 16 × K and a K × 8 matrix to four registers of sums. `b` is given by columns.
#[inline(always)]
pub(super) fn multiply<const K: usize>(a: &[[f32; K]; 16], b: &[[f32; K]; 8], sums: &mut [[f32; 32]; 4]) {
    let mut b_rows = [[0.0; 8]; K];
    for (k, row) in b_rows.iter_mut().enumerate() {
        for (column, value) in row.iter_mut().enumerate() {
            // Even columns first, as they share a register.
            *value = b[column % 4 * 2 + column / 4][k];
        }
    }
    for half in 0..2 {
        let products = eight_rows(&a.as_chunks().0[half], &b_rows);
        for (g, row) in products.iter().enumerate() {
            for (column, product) in row.iter().enumerate() {
                sums[2 * half + column / 4][4 * g + column % 4] += product;
            }
        }
    }
}

#[inline(always)]
fn eight_rows<const K: usize>(a: &[[f32; K]; 8], b: &[[f32; 8]; K]) -> [[f32; 8]; 8] {
    let mut products = [[0.0; 8]; 8];
    for (k, b) in b.iter().enumerate() {
        for (row, a) in products.iter_mut().zip(a) {
            for (product, b) in row.iter_mut().zip(b) {
                *product = a[k].mul_add(*b, *product);
            }
        }
    }
    products
}

fn mma<F: Format, const K: usize>(op: &Op) -> Option<Run> {
    let (d, a, b, c) = (op.vector::<4>(0)?, op.values(1)?, op.values(2)?, op.vector::<4>(3)?);
    once(
        #[inline(always)]
        move |cx| {
            whole_warp(cx)?;
            let mut sums = [[0.0; 32]; 4];
            for (sums, &c) in sums.iter_mut().zip(&c) {
                sums.iter_mut().zip(&cx[c]).for_each(|(sum, &bits)| *sum = f32::from_bits(bits as u32));
            }
            multiply(&gather::<F, 16, K>(cx, &a), &gather::<F, 8, K>(cx, &b), &mut sums);
            for (sums, &d) in sums.iter().zip(&d) {
                cx[d].iter_mut().zip(sums).for_each(|(bits, sum)| *bits = sum.to_bits().into());
            }
            Ok(())
        },
    )
}
