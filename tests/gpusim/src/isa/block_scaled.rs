//! `tcgen05`'s block-scaled products, and the copy that brings their scale factors to tensor memory.

use super::formats::{E2m1, E4m3, Format};
use super::tcgen05::{accumulate, field, operand};
use super::{Op, Run, each_lane};
use crate::error::{Result, fail, require};
use crate::machine::{Access, Context};

const M: usize = 128;

/// Each of 32 lines of 16 bytes becomes four columns of one lane, in the quarter of every warp.
pub(super) fn copy_factors(op: &Op) -> Option<Run> {
    let (to, from) = (op.address(0)?, op.value(1)?);
    each_lane(move |cx, lane| {
        let (first, from) = (first_column(to.get(cx))?, operand(cx[from][lane], false)?);
        (0..M / 16).try_for_each(|run| cx.touch_tensor_memory(run, first..first + 4, true))?;
        for line in 0..32 {
            let address = from.line(line as u64 / 8, 0, line as u64 % 8);
            let bytes = cx.as_tensor_work(|cx| cx.read_shared(address, 16, Access::Async).map(<[u8]>::to_vec))?;
            let memory = cx.tensor_memory()?;
            for (column, &word) in (first..).zip(bytes.as_chunks().0) {
                for lane in (line..M).step_by(32) {
                    memory.sums[column][lane / 16][lane % 16] = f32::from_le_bytes(word);
                    memory.visible[column][lane / 16][lane % 16] = f32::NAN;
                }
            }
        }
        cx.warp.tensor_work.note_product(cx.pc, lane, first..first + 4);
        Ok(())
    })
}

pub(super) fn product(op: &Op) -> Option<Run> {
    match op.one_of(&["kind::mxf8f6f4", "kind::mxf4nvf4"])? {
        "kind::mxf8f6f4" => product_over::<32>(op),
        _ => op.one_of(&["block16", "scale_vec::4X"]).and_then(|_| product_over::<64>(op)),
    }
}

/// K is 32 with one UE8M0 factor for each row, or 64 with four in UE4M3.
fn product_over<const K: usize>(op: &Op) -> Option<Run> {
    let (d, a, b, instruction) = (op.address(0)?, op.value(1)?, op.value(2)?, op.value(3)?);
    let (a_factors, b_factors, keeps_sums) = (op.address(4)?, op.address(5)?, op.value(6)?);
    each_lane(
        #[inline(always)]
        move |cx, lane| {
            let word = cx[instruction][lane] as u32 as u64;
            let others = [(0, 3), (6, 6), (13, 16), (31, 31)].map(|(first, last)| field(word, first, last));
            let is_known = others == [0; 4] && field(word, 23, 23) == u64::from(K == 32);
            require!(is_known, NOT_SUPPORTED, "the instruction descriptor {word:#x} is of no simulated product");
            let (m, n) = ((field(word, 24, 28) << 4) as usize, (field(word, 17, 22) << 3) as usize);
            require!(m == M && (8..=256).contains(&n), LAUNCH_FAILED, "there is no block-scaled product of {m} by {n}");

            let mut a = rows::<K>(cx, cx[a][lane], field(word, 7, 9), m)?;
            let mut b = rows::<K>(cx, cx[b][lane], field(word, 10, 12), n)?;
            scale(cx, &mut a, a_factors.get(cx), field(word, 29, 30) as usize)?;
            scale(cx, &mut b, b_factors.get(cx), field(word, 4, 5) as usize)?;
            accumulate(cx, [&a, &b], (0, first_column(d.get(cx))?), cx[keeps_sums][lane] & 1 == 1)
        },
    )
}

fn first_column(address: u64) -> Result<usize> {
    require!(address as u32 >> 16 == 0, LAUNCH_FAILED, "an operand of 128 lanes must start at the first");
    Ok(address as u16 as usize)
}

#[inline(always)]
fn rows<const K: usize>(cx: &mut Context, descriptor: u64, type_code: u64, count: usize) -> Result<Vec<[f32; K]>> {
    let decode: fn(&[u8; 32]) -> [f32; K] = match (K, type_code) {
        (32, 0) => |bytes| std::array::from_fn(|k| E4m3::widen(bytes[k].into())),
        // Each 16 codes are followed by a gap as long.
        (32, 5) => |bytes| std::array::from_fn(|k| E2m1::element(bytes[k / 16 * 16 + k % 16 / 2].into(), k % 2)),
        (64, 1) => |bytes| std::array::from_fn(|k| E2m1::element(bytes[k / 2].into(), k % 2)),
        _ => fail!(NOT_SUPPORTED, "the operand type {type_code} is not simulated in this kind of product"),
    };
    let descriptor = operand(descriptor, false)?;
    let mut rows = Vec::with_capacity(count);
    for eight in 0..count as u64 / 8 {
        rows.extend(cx.as_tensor_work(|cx| descriptor.eight_rows_of_bytes(cx, eight))?.iter().map(decode));
    }
    Ok(rows)
}

/// Row r has its factors in column r / 32 and lane r % 32, from byte `first_byte` on.
#[inline(always)]
fn scale<const K: usize>(cx: &mut Context, rows: &mut [[f32; K]], address: u64, first_byte: usize) -> Result {
    require!(K == 32 || first_byte == 0, LAUNCH_FAILED, "four factors cannot start at byte {first_byte} of a column");
    let first = first_column(address)?;
    (0..M / 16).try_for_each(|run| cx.touch_tensor_memory(run, first..first + rows.len().div_ceil(32), false))?;
    let columns = &cx.tensor_memory()?.sums[first..];
    for (row, values) in rows.iter_mut().enumerate() {
        let bytes = columns[row / 32][row % 32 / 16][row % 16].to_le_bytes();
        for (group, &byte) in values.chunks_mut(if K == 32 { 32 } else { 16 }).zip(&bytes[first_byte..]) {
            let factor = match (K, byte) {
                (32, 0xFF) | (64, 0x80..) => f32::NAN,
                (32, _) => 2f64.powi(i32::from(byte) - 127) as f32,
                _ => E4m3::widen(byte.into()),
            };
            group.iter_mut().for_each(|value| *value *= factor);
        }
    }
    Ok(())
}
