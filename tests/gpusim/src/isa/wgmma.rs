//! `wgmma`. Each warp computes its own 16 rows of the warpgroup's 64.
//!
//! A result stays hidden until its `wait_group`: the register reads as a NaN that names the group, and the sum rides
//! in its upper half, where moves and further products find it.

use super::formats::{Bf16, E4m3, F16, Format, S8};
use super::integer::join;
use super::matrix::{gather, multiply, whole_warp};
use super::{Op, Run, once};
use crate::error::{Result, require};
use crate::machine::{Access, Context};
use crate::tensor_map::swizzled;

/// A NaN whose low byte is left for the group's number.
const HIDDEN: u32 = 0x7FD5_A500;

#[derive(Default)]
pub(crate) struct PendingProducts {
    is_fenced: bool,
    committed: u8,
    /// The groups, and the 16-byte chunks of shared memory that they may read until they are waited for.
    reads: Vec<(u8, u32)>,
}

pub(super) fn decode(op: &Op) -> Option<Run> {
    op.converge();
    match op.one_of(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => once(|cx| {
            cx.warp.products.is_fenced = true;
            Ok(())
        }),
        "commit_group" => once(|cx| {
            cx.warp.products.committed = cx.warp.products.committed.wrapping_add(1);
            Ok(())
        }),
        "wait_group" => {
            let newest = op.value(0)?;
            once(move |cx| wait(cx, cx.uniform(newest) as u8))
        }
        _ => {
            let (_, k) = op.take(|shape| shape.strip_prefix("m64n")?.split_once('k'))?;
            match (k, [op.ty()?, op.ty()?, op.ty()?]) {
                ("16", ["f32", "bf16", "bf16"]) => product::<Bf16, 16, false>(op),
                ("16", ["f32", "f16", "f16"]) => product::<F16, 16, false>(op),
                ("32", ["f32", "e4m3", "e4m3"]) => product::<E4m3, 32, false>(op),
                ("32", ["s32", "s8", "s8"]) => product::<S8, 32, true>(op),
                _ => None,
            }
        }
    }
}

#[inline(always)]
fn wait(cx: &mut Context, newest: u8) -> Result {
    let committed = cx.warp.products.committed;
    let is_due = |group: u8| committed.wrapping_sub(group) > newest;
    for row in &mut cx.warp.registers {
        if row.0[0] as u32 & !0xFF == HIDDEN && is_due(row.0[0] as u8) {
            row.0.iter_mut().for_each(|bits| *bits >>= 32);
        }
    }
    let mut reads = std::mem::take(&mut cx.warp.products.reads);
    let due = reads.partition_point(|&(group, _)| is_due(group));
    for (_, chunk) in reads.drain(..due) {
        // One word stands for the chunk, all of which was checked at issue.
        cx.read_shared(chunk.into(), 4, Access::Async)?;
    }
    cx.warp.products.reads = reads;
    Ok(())
}

/// Integer sums pass through f32, which holds them exactly below 2^24.
fn product<F: Format, const K: usize, const IS_INTEGER: bool>(op: &Op) -> Option<Run> {
    let read = |bits: u32| if IS_INTEGER { bits as i32 as f32 } else { f32::from_bits(bits) };
    let write = |sum: f32| if IS_INTEGER { sum as i32 as u32 } else { sum.to_bits() };
    let (d, a, b) = (op.values(0)?, op.values(1)?, op.value(2)?);
    let keeps_sums = op.value(3)?;
    let signs = if IS_INTEGER { None } else { Some((op.value(4)?, op.value(5)?)) };
    let (transposes_a, transposes_b) = if a.len() == 1 { (op.value(6), op.value(7)) } else { (None, op.value(6)) };
    once(
        #[inline(always)]
        move |cx| {
            whole_warp(cx)?;
            require!(cx.warp.products.is_fenced, LAUNCH_FAILED, "no wgmma.fence comes before the first wgmma");
            let is_set = |flag: Option<_>| flag.is_some_and(|flag| cx.uniform(flag) & 1 == 1);
            let (keeps_sums, transposes_a) = (is_set(Some(keeps_sums)), is_set(transposes_a));
            let b = Descriptor::new(cx.uniform(b), is_set(transposes_b))?;
            let mut a_rows = [[0.0; K]; 16];
            if let [a] = a[..] {
                let a = Descriptor::new(cx.uniform(a), transposes_a)?;
                let first_row = cx.warp.first_thread % 128 / 2;
                for (half, rows) in a_rows.as_chunks_mut().0.iter_mut().enumerate() {
                    *rows = a.hold_eight_rows::<F, K>(cx, u64::from(first_row) / 8 + half as u64)?;
                }
            } else {
                a_rows = gather::<F, 16, K>(cx, &a);
            }
            if signs.is_some_and(|(a_sign, b_sign)| cx.uniform(a_sign) != cx.uniform(b_sign)) {
                a_rows.as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
            }
            let hidden = HIDDEN | u32::from(cx.warp.products.committed);
            for (tile, d) in d.chunks(4).enumerate() {
                let mut sums = [[0.0; 32]; 4];
                for (sums, &d) in sums.iter_mut().zip(d).filter(|_| keeps_sums) {
                    let shift = if cx[d][0] as u32 & !0xFF == HIDDEN { 32 } else { 0 };
                    sums.iter_mut().zip(&cx[d]).for_each(|(sum, &bits)| *sum = read((bits >> shift) as u32));
                }
                multiply(&a_rows, &b.hold_eight_rows::<F, K>(cx, tile as u64)?, &mut sums);
                for (sums, &d) in sums.iter().zip(d) {
                    cx[d].iter_mut().zip(sums).for_each(|(bits, sum)| *bits = join(hidden, write(*sum)));
                }
            }
            Ok(())
        },
    )
}

/// An operand in shared memory, made of core matrices of 8 lines of 16 bytes.
pub(super) struct Descriptor {
    start: u64,
    leading: u64,
    stride: u64,
    /// The swizzled row's length in bytes, or 16 for none.
    swizzle: u64,
    is_mn_major: bool,
}

impl Descriptor {
    pub(super) fn new(bits: u64, is_mn_major: bool) -> Result<Self> {
        require!(bits >> 49 & 7 == 0, NOT_SUPPORTED, "a matrix descriptor's base offset is not simulated");
        let [start, leading, stride] = [0, 16, 32].map(|position| (bits >> position & 0x3FFF) << 4);
        Ok(Self { start, leading, stride, swizzle: [16, 128, 64, 32][(bits >> 62) as usize], is_mn_major })
    }

    /// The address of a line of the core matrix that is `mn`th along M or N and `k`th along K.
    /// These are the PTX manual's "canonical layouts".
    #[inline(always)]
    pub(super) fn line(&self, mn: u64, k: u64, line: u64) -> u64 {
        let per_row = self.swizzle / 16;
        let matrix = match (self.is_mn_major, self.swizzle) {
            (_, 16) => mn * self.stride + k * self.leading,
            (false, _) => mn * self.stride + k * 16,
            (true, _) => mn / per_row * self.leading + mn % per_row * 16 + k * self.stride,
        };
        swizzled(self.start + matrix + line * self.swizzle, self.swizzle)
    }

    /// As `eight_rows`, for a product that may read them again until it is waited for.
    #[inline(always)]
    fn hold_eight_rows<F: Format, const K: usize>(&self, cx: &mut Context, mn: u64) -> Result<[[f32; K]; 8]> {
        let products = &mut cx.warp.products;
        products.reads.extend((0..16).map(|index| (products.committed, self.line(mn, index / 8, index % 8) as u32)));
        self.eight_rows::<F, K>(cx, mn)
    }

    /// Rows `8 * mn` onwards of A, or those columns of B.
    #[inline(always)]
    pub(super) fn eight_rows<F: Format, const K: usize>(&self, cx: &mut Context, mn: u64) -> Result<[[f32; K]; 8]> {
        let size = F::BITS as usize / 8;
        let rows = self.eight_rows_of_bytes(cx, mn)?;
        let mut values = [[0.0; K]; 8];
        for (value, bytes) in values.as_flattened_mut().iter_mut().zip(rows.as_flattened().chunks_exact(size)) {
            *value =
                F::widen(if size == 1 { bytes[0].into() } else { u16::from_le_bytes([bytes[0], bytes[1]]).into() });
        }
        Ok(values)
    }

    /// The 32 bytes of k that those rows have.
    #[inline(always)]
    pub(super) fn eight_rows_of_bytes(&self, cx: &mut Context, mn: u64) -> Result<[[u8; 32]; 8]> {
        let mut rows = [[0; 32]; 8];
        for k in 0..2 {
            for line in 0..8 {
                let address = self.line(mn, k as u64, line as u64);
                let bytes = cx.read_shared(address, 16, Access::Async)?;
                if self.is_mn_major {
                    for (row, element) in rows.iter_mut().zip(bytes.chunks_exact(2)) {
                        row[16 * k + 2 * line..][..2].copy_from_slice(element);
                    }
                } else {
                    rows[line][16 * k..][..16].copy_from_slice(bytes);
                }
            }
        }
        Ok(rows)
    }
}
