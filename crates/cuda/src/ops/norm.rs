//! The kernels that work along one token's row: the embedding, and the fused residual add and RMSNorm.

use bytemuck::{Pod, Zeroable};

use crate::driver::{Kernel, Launch, Ptr};
use crate::ops::queue::Queue;
use crate::ops::tensor::{Fp8Rows, PartialSum, Rows, StridedRows, Weight};

#[derive(Clone, Copy, Debug)]
pub(crate) struct FusedAddNorm {
    pub(crate) tokens: usize,
    pub(crate) partial: PartialSum,
    pub(crate) scale: f32,
    /// With no residual, this is the plain RMSNorm of the partial sum.
    pub(crate) residual: Option<Rows>,
    pub(crate) starts_residual: bool,
    pub(crate) weight: Ptr,
    pub(crate) epsilon: f32,
    pub(crate) output: Option<Rows>,
    pub(crate) fp8_output: Option<Fp8Rows>,
}

/// [`Fp8Rows`] as a kernel takes them; null for none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Fp8RowsParams {
    values: Ptr,
    scales: Ptr,
    scale_stride: u64,
}

impl FusedAddNorm {
    pub(crate) fn queue(self, queue: &mut Queue) {
        // The same threads for any number of tokens, since they decide the order in which squares are summed.
        let most_threads = if self.partial.is_int8 { 512 } else { 1024 };
        queue.push(self.launch(Kernel::new("norm/add_norm.cu"), [self.tokens, 1, 1], most_threads));
    }

    /// The launch of a kernel that is built on `kernels/norm/row.cuh`, and whose first arguments are `add_norm`'s.
    pub(crate) fn launch(self, kernel: Kernel, grid: [usize; 3], most_threads: usize) -> Launch {
        let width = self.partial.rows.width;
        let threads = row_threads(width, most_threads);
        let rows = |rows: Option<Rows>| rows.map_or(StridedRows::zeroed(), Rows::strided);
        let fp8 =
            self.fp8_output.map_or(Fp8RowsParams::zeroed(), |Fp8Rows { values, scales, scale_stride, .. }| {
                Fp8RowsParams { values, scales, scale_stride: scale_stride as u64 }
            });
        let kernel = kernel.with("WIDTH", width).with("THREADS", threads).with("TERMS", self.partial.terms);
        let launch = kernel
            .flag("INT8_TERMS", self.partial.is_int8)
            .launch(grid, threads)
            .value(rows(Some(self.partial.rows)))
            .ptr(self.partial.places.unwrap_or(Ptr::NULL))
            .float(self.scale)
            .value(rows(self.residual))
            .int((self.starts_residual || self.residual.is_none()).into());
        launch.ptr(self.weight).float(self.epsilon).value(rows(self.output)).value(fp8)
    }
}

/// The fewest threads that take a row in as few chunks of eight values each as `most` threads would.
pub(crate) fn row_threads(width: usize, most: usize) -> usize {
    let chunks = width.div_ceil(8);
    chunks.div_ceil(chunks.div_ceil(most)).next_multiple_of(32)
}

pub(crate) fn embed(queue: &mut Queue, tokens: usize, ids: Ptr, table: Weight, first_id: usize, output: Rows) {
    let launch = Kernel::new("norm/embed.cu").with("WIDTH", output.width).launch([tokens, 1, 1], 512);
    queue.push(
        launch.ptr(table.values).int(first_id).int(table.matrix.rows).ptr(ids).ptr(output.start).int(output.stride),
    );
}
