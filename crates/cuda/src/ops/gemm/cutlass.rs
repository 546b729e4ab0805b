//! Launches the tiled `cp.async` and `mma.sync` kernels of `kernels/gemm/cutlass`.

use super::tiled::TiledGemm;
use crate::driver::Launch;

const MAX_WARPS: usize = 8;

pub(super) fn launch(gemm: &TiledGemm) -> Launch {
    let tile = gemm.tile;
    // A warp takes at least 16 tokens by 16 rows.
    let threads = 32 * (tile.tokens / 16 * tile.rows / 16).min(MAX_WARPS);
    let shared_bytes = tile.cutlass_shared_bytes(gemm.widens());
    let (token_tiles, column_tiles) = gemm.tiles();
    gemm.kernel("gemm/cutlass/dense.cu", "gemm/cutlass/grouped.cu")
        .with("THREADS", threads)
        .with("SHARED_BYTES", shared_bytes)
        .launch([token_tiles * column_tiles, 1, 1], threads)
        .shared(shared_bytes)
}
