//! `tcgen05`, for one block at a time: dense products into tensor memory, and loads and stores of it.

use super::formats::{Bf16, E4m3, Format};
use super::matrix::whole_warp;
use super::wgmma::Descriptor;
use super::{Op, Run, block_scaled, each_lane, once};
use crate::error::{Result, require};
use crate::machine::{Access, Context, POISON_ROW, Space, lanes, shared_address};

pub(super) fn decode(op: &Op) -> Option<Run> {
    op.ignore(&["cta_group::1", "b32", "b64"]);
    op.space();
    if op.modifiers.contains(&"aligned") {
        op.converge();
    }
    match op.take(Some)? {
        "alloc" => {
            let (slot, columns) = (op.address(0)?, op.value(1)?);
            once(move |cx| {
                whole_warp(cx)?;
                cx.allocate_tensor_memory(cx.uniform(columns) as u32 as usize)?;
                cx.store(Space::Shared, slot.get(cx), Access::Plain, &[0; 4])
            })
        }
        "relinquish_alloc_permit" => once(|cx| {
            cx.block().may_allocate = false;
            whole_warp(cx)
        }),
        "dealloc" => {
            let (address, columns) = (op.value(0)?, op.value(1)?);
            once(move |cx| {
                whole_warp(cx)?;
                cx.free_tensor_memory(cx.uniform(address) as u32 as usize, cx.uniform(columns) as u32 as usize)
            })
        }
        "fence::after_thread_sync" => once(|cx| {
            cx.warp.clock.release(&mut cx.warp.tensor_work.clock);
            Ok(())
        }),
        "fence::before_thread_sync" => once(|cx| {
            let work = &mut cx.warp.tensor_work;
            if work.has_ended_for(&cx.warp.clock) {
                work.clock.release(&mut cx.warp.clock);
            }
            Ok(())
        }),
        "mma" if op.has("kind::f8f6f4") => product::<E4m3, 32>(op, 0),
        "mma" if op.has("kind::f16") => product::<Bf16, 16>(op, 1),
        "mma" if op.has("block_scale") => block_scaled::product(op),
        "cp" if op.has("32x128b") && op.has("warpx4") => block_scaled::copy_factors(op),
        "commit" if op.has("mbarrier::arrive::one") => commit(op),
        "ld" if op.has("16x256b") => load(op),
        "st" if op.has("16x128b") => store(op),
        "wait::st" => once(|cx| {
            cx.warp.tensor_work.is_storing = false;
            whole_warp(cx)
        }),
        "wait::ld" => once(|cx| {
            for (register, values) in std::mem::take(&mut cx.warp.tensor_work.loads) {
                cx[register] = values;
            }
            whole_warp(cx)
        }),
        _ => None,
    }
}

pub(super) fn field(word: u64, first: u32, last: u32) -> u64 {
    word >> first & !(u64::MAX << (last - first + 1))
}

/// M, N and whether b is N-major, from the instruction descriptor of a product whose operands have the type `operand_code`.
fn shape(word: u64, operand_code: u64) -> Result<(usize, usize, bool)> {
    let types = [field(word, 4, 5), field(word, 7, 9), field(word, 10, 12)];
    let others = [(0, 3), (6, 6), (13, 15), (23, 23), (29, 31)].map(|(first, last)| field(word, first, last));
    let is_n_major = field(word, 16, 16) == 1;
    let is_plain = types == [1, operand_code, operand_code] && others == [0; 5] && (operand_code == 1 || !is_n_major);
    require!(is_plain, NOT_SUPPORTED, "the instruction descriptor {word:#x} is of no simulated product");
    let (m, n) = (field(word, 24, 28) << 4, field(word, 17, 22) << 3);
    require!((m == 64 || m == 128) && (8..=256).contains(&n), LAUNCH_FAILED, "there is no product of {m} by {n}");
    Ok((m as usize, n as usize, is_n_major))
}

pub(super) fn operand(word: u64, is_mn_major: bool) -> Result<Descriptor> {
    let is_well_formed = field(word, 46, 48) == 1 && field(word, 53, 60) == 0;
    require!(is_well_formed, LAUNCH_FAILED, "the fixed fields of the matrix descriptor {word:#x} are wrong");
    let is_known = field(word, 49, 52) == 0 && field(word, 61, 61) == 0;
    require!(is_known, NOT_SUPPORTED, "the offset or swizzle of the matrix descriptor {word:#x} is not simulated");
    // The other fields, and the swizzles with even codes, have the bits of `wgmma`'s.
    Descriptor::new(word, is_mn_major)
}

/// The rows of a bf16 `a` in tensor memory, which has two of k in each column.
fn rows_in_tensor_memory<const K: usize>(cx: &mut Context, address: usize, m: usize) -> Result<Vec<[[f32; K]; 8]>> {
    require!(K == 16 && address >> 16 == 0, NOT_SUPPORTED, "this operand in tensor memory is not simulated");
    (0..m / 16).try_for_each(|index| cx.touch_tensor_memory(index * 128 / m, address..address + K / 2, false))?;
    let columns = &cx.tensor_memory()?.visible[address..];
    let value = |row: usize, k: usize| {
        f32::from_bits(columns[k / 2][row / 16 * 128 / m][row % 16].to_bits() >> (k % 2 * 16) << 16)
    };
    Ok(Vec::from_iter(
        (0..m / 8).map(|eight| std::array::from_fn(|row| std::array::from_fn(|k| value(8 * eight + row, k)))),
    ))
}

fn product<F: Format, const K: usize>(op: &Op, operand_code: u64) -> Option<Run> {
    let (d, b, instruction, keeps_sums) = (op.address(0)?, op.value(2)?, op.value(3)?, op.value(4)?);
    let a = match op.address(1) {
        Some(in_tensor_memory) => Err(in_tensor_memory),
        None => Ok(op.value(1)?),
    };
    (op.operands.len() == 5).then_some(())?;
    each_lane(
        #[inline(always)]
        move |cx, lane| {
            let (m, n, is_n_major) = shape(cx[instruction][lane] as u32 as u64, operand_code)?;
            let d = d.get(cx) as u32 as usize;
            let keeps_sums = cx[keeps_sums][lane] & 1 == 1;
            let (first_lane, d) = (d >> 16, d & 0xFFFF);
            let is_aligned = first_lane == 0 || (first_lane, m) == (16, 64) && a.is_ok();
            require!(is_aligned, NOT_SUPPORTED, "a product that starts at lane {first_lane} is not simulated");
            let rows = |cx: &mut Context, word, count: usize, is_mn_major| -> Result<Vec<[[f32; K]; 8]>> {
                let descriptor = operand(word, is_mn_major)?;
                cx.as_tensor_work(|cx| (0..count as u64 / 8).map(|i| descriptor.eight_rows::<F, K>(cx, i)).collect())
            };
            let a = match a {
                Ok(descriptor) => rows(cx, cx[descriptor][lane], m, false)?,
                Err(address) => rows_in_tensor_memory(cx, address.get(cx) as u32 as usize, m)?,
            };
            let b = rows(cx, cx[b][lane], n, is_n_major)?;
            accumulate(cx, [a.as_flattened(), b.as_flattened()], (first_lane, d), keeps_sums)
        },
    )
}

/// Adds the product of the rows of `a` and of b to the sums from a lane and a column on.
#[inline(always)]
pub(super) fn accumulate<const K: usize>(
    cx: &mut Context,
    [a, b]: [&[[f32; K]]; 2],
    (first_lane, d): (usize, usize),
    keeps_sums: bool,
) -> Result {
    let columns = d..d + b.len();
    for (index, rows) in a.chunks(16).enumerate() {
        // 64 rows take one half of each warp's lanes.
        let run = index * 128 / a.len() + first_lane / 16;
        cx.touch_tensor_memory(run, columns.clone(), true)?;
        let by_k: [[f32; 16]; K] = std::array::from_fn(|k| std::array::from_fn(|row| rows[row][k]));
        let memory = cx.tensor_memory()?;
        for (column, b) in (d..).zip(b) {
            let mut sums = if keeps_sums { memory.sums[column][run] } else { [0.0; 16] };
            for (a, &b) in by_k.iter().zip(b) {
                sums.iter_mut().zip(a).for_each(|(sum, a)| *sum = a.mul_add(b, *sum));
            }
            (memory.sums[column][run], memory.visible[column][run]) = (sums, [f32::NAN; 16]);
        }
    }
    cx.warp.tensor_work.note_product(cx.pc, cx.lane, columns);
    Ok(())
}

fn commit(op: &Op) -> Option<Run> {
    let address = op.address(0)?;
    let receivers = if op.has("multicast::cluster") { Some(op.value(1)?) } else { None };
    each_lane(move |cx, lane| {
        let own: Vec<_> = cx.warp.tensor_work.products.extract_if(.., |(issuer, _)| *issuer == lane).collect();
        let memory = cx.tensor_memory()?;
        let mut pieces: Vec<_> = own.into_iter().map(|(_, columns)| memory.unveiling(columns)).collect();
        let ranks = receivers.map_or(1 << cx.warp.rank, |receivers| (cx[receivers][lane] as u16).into());
        lanes(ranks).try_for_each(|rank| {
            cx.with_mbarrier(shared_address(address.get(cx), rank as u64), |mbarrier, warp| {
                mbarrier.settle()?;
                if rank == warp.rank {
                    mbarrier.in_flight.append(&mut pieces);
                }
                warp.tensor_work.clock.release(&mut mbarrier.arrivals);
                mbarrier.arrive(1).map(drop)
            })
        })
    })
}

/// The first lane and the column of a whole warp's load or store.
fn sixteen_lanes(cx: &Context, address: u64) -> Result<(usize, usize)> {
    whole_warp(cx)?;
    let lane = address as u32 as usize >> 16;
    let warp = cx.warp.first_thread as usize / 32;
    let is_reachable = lane.is_multiple_of(16) && lane / 32 == warp % 4;
    require!(is_reachable, ILLEGAL_ADDRESS, "warp {warp} cannot reach 16 lanes of tensor memory from lane {lane}");
    Ok((lane, address as usize & 0xFFFF))
}

/// Of each 4 columns, thread `4g + t` gives column `t`: of lane `g`, and then of lane `g + 8`.
fn store(op: &Op) -> Option<Run> {
    let repeats: usize = op.take(|word| word.strip_prefix('x')?.parse().ok())?;
    let registers = op.values(1).filter(|registers| registers.len() == 2 * repeats)?;
    let address = op.address(0)?;
    once(move |cx| {
        let (lane, first) = sixteen_lanes(cx, address.get(cx))?;
        cx.touch_tensor_memory(lane / 16, first..first + 4 * repeats, true)?;
        cx.warp.tensor_work.is_storing = true;
        for (index, &register) in registers.iter().enumerate() {
            let values = cx[register];
            let memory = cx.tensor_memory()?;
            for (thread, bits) in values.into_iter().enumerate() {
                let column = first + index / 2 * 4 + thread % 4;
                for columns in [&mut memory.sums, &mut memory.visible] {
                    columns[column][lane / 16][thread / 4 + index % 2 * 8] = f32::from_bits(bits as u32);
                }
            }
        }
        Ok(())
    })
}

/// Of each 8 columns, thread `4g + t` gets columns `2t` and `2t + 1`: of lane `g`, and then of lane `g + 8`.
fn load(op: &Op) -> Option<Run> {
    let repeats: usize = op.take(|word| word.strip_prefix('x')?.parse().ok())?;
    let registers = op.values(0).filter(|registers| registers.len() == 4 * repeats)?;
    let address = op.address(1)?;
    once(move |cx| {
        let (lane, first) = sixteen_lanes(cx, address.get(cx))?;
        cx.touch_tensor_memory(lane / 16, first..first + 8 * repeats, false)?;
        for (index, &register) in registers.iter().enumerate() {
            let columns = &cx.tensor_memory()?.visible[first + index / 4 * 8 + index % 2..];
            let value = |thread: usize| columns[thread % 4 * 2][lane / 16][thread / 4 + index / 2 % 2 * 8];
            let values = std::array::from_fn(|thread| value(thread).to_bits().into());
            cx.warp.tensor_work.loads.push((register, values));
            cx[register] = POISON_ROW.0;
        }
        Ok(())
    })
}
