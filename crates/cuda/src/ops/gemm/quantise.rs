//! Launches the kernels that round a tiled GEMM's input.

use octavo_ops::SCALE_BLOCK;
use octavo_resolver::InputFormat;

use super::tiled::{OutputRows, TiledOperand};
use crate::driver::{Kernel, Ptr};
use crate::ops::queue::Queue;
use crate::ops::tensor::{Fp8Rows, Input, Rows};

const THREADS: usize = 128;

pub(crate) fn fp8(queue: &mut Queue, Input { tokens, rows, .. }: Input, is_ue8m0: bool) -> Fp8Rows {
    let fp8 = Fp8Rows { is_ue8m0, ..queue.scratch_fp8(tokens, rows.width) };
    let kernel = Kernel::new(if is_ue8m0 { "gemm/quantise_ue8m0.cu" } else { "gemm/quantise.cu" });
    let launch = kernel.launch([tokens, rows.width.div_ceil(8 * THREADS), 1], THREADS);
    let launch = launch.ptr(rows.start).int(rows.stride).int(rows.width);
    queue.push(launch.ptr(fp8.values).ptr(fp8.scales).int(fp8.scale_stride));
    fp8
}

/// A copy of `rows` in the layout of `kernels/gemm/quantise_fp4_pairs.cu`.
pub(super) fn fp4_pairs(queue: &mut Queue, rows: Rows, kind: OutputRows) -> TiledOperand {
    const TOKEN_SCALE_BYTES: usize = 16;
    let Rows { start, width, stride } = rows;
    let scale_stride = kind.rows().next_multiple_of(4);
    let codes = queue.scratch::<u8>(kind.rows() * width);
    let scales = queue.scratch::<u8>(scale_stride * (width / SCALE_BLOCK * TOKEN_SCALE_BYTES + size_of::<f32>()));
    let (tile_count, tile_tokens) = match kind {
        OutputRows::PerToken(_) => (Ptr::NULL, 0),
        OutputRows::Sorted(_, tiles) => (tiles.tile_count, tiles.tile_tokens),
    };
    let kernel = Kernel::new("gemm/quantise_fp4_pairs.cu").with("THREADS", THREADS);
    let launch = kernel.launch([kind.rows(), 1, 1], THREADS).ptr(start).int(stride).int(width);
    queue.push(launch.ptr(codes).ptr(scales).int(scale_stride).ptr(tile_count).int(tile_tokens));
    let scales = (scales, scale_stride);
    TiledOperand { format: InputFormat::Fp4Pairs, start: codes, row_bytes: width, stride_bytes: width, scales }
}
