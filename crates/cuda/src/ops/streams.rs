//! mHC: DeepSeek-V4's residual of four streams.

use octavo_ops::HyperConnection;

use crate::driver::{Kernel, Ptr};
use crate::ops::norm::row_threads;
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

/// A token's `post` and `comb`.
pub(crate) const MIXING_WEIGHTS: usize = HyperConnection::STREAMS * (1 + HyperConnection::STREAMS);
const SLICE_COLUMNS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamOperands {
    /// Already summed over the ranks.
    pub(crate) branch: Rows,
    pub(crate) streams: Rows,
    /// `float [tokens, MIXING_WEIGHTS]`: read as the last operation left them, and then written for the next.
    pub(crate) mixing: Ptr,
    /// The mixer, its base and its scale.
    pub(crate) weights: [Ptr; 3],
    pub(crate) output: Rows,
}

pub(crate) fn hyper_connection(queue: &mut Queue, tokens: usize, op: &HyperConnection, operands: StreamOperands) {
    let StreamOperands { branch, streams, mixing, weights: [mixer, base, scale], output } = operands;
    let kernel = |file| {
        Kernel::new(file).with("HIDDEN", branch.width).with("MIXER_ROWS", HyperConnection::mixer_rows(op.is_last))
    };
    let slices = branch.width.div_ceil(SLICE_COLUMNS);
    let partials = queue.scratch::<f32>(tokens * slices * 32);

    let grid = [slices, (queue.card.sms / slices).clamp(1, tokens), 1];
    let launch = kernel("norm/update_streams.cu").with("UPDATE", op.update as usize).launch(grid, 256);
    queue
        .push(launch.value(branch.strided()).value(streams.strided()).ptr(mixing).ptr(mixer).ptr(partials).int(tokens));

    let launch = kernel("norm/collapse_streams.cu").launch([tokens, 1, 1], row_threads(branch.width, 512));
    let launch = launch.value(streams.strided()).ptr(partials).ptr(base).ptr(scale).float(op.norm_epsilon);
    queue.push(launch.float(op.epsilon).int(op.sinkhorn_iterations).ptr(mixing).value(output.strided()));
}
