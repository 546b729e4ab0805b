//! Allocations, copies and fills.

use std::sync::Arc;

use super::device::require_context;
use super::stream::require_no_capture;
use crate::card::CARD;
use crate::error::{Result, require};
use crate::heap::Heap;
use crate::queue::{Stream, Work};

/// Freeing waits for the whole device.
fn free(start: u64) -> Result {
    require_no_capture()?;
    while super::nccl::IS_STUCK.load(std::sync::atomic::Ordering::Relaxed) {
        std::thread::park();
    }
    Stream::all().iter().for_each(|stream| _ = stream.mark().wait());
    Heap::free(start)
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rectangle {
    x_bytes: usize,
    y: usize,
    memory_type: u32,
    host: u64,
    device: u64,
    _array: u64,
    pitch: usize,
}

#[repr(C)]
pub(crate) struct Copy2d {
    from: Rectangle,
    to: Rectangle,
    width: usize,
    height: usize,
}

impl Rectangle {
    /// The address of its first row. All its rows must lie in one allocation, so pageable memory is refused.
    fn start(&self, width: usize, height: usize) -> Result<u64> {
        const HOST: u32 = 1;
        const DEVICE: u32 = 2;
        let Self { x_bytes, y, memory_type, pitch, .. } = *self;
        require!([HOST, DEVICE].contains(&memory_type), NOT_SUPPORTED, "memory type {memory_type} is not simulated");
        require!((x_bytes + width..=CARD.max_pitch).contains(&pitch), INVALID_VALUE, "a pitch of {pitch} bytes");
        let start = if memory_type == HOST { self.host } else { self.device } + (y * pitch + x_bytes) as u64;
        let is_host = Heap::now().find(start, height.saturating_sub(1) * pitch + width)?.is_pinned_host;
        require!(is_host == (memory_type == HOST), INVALID_VALUE, "{start:#x} is not of memory type {memory_type}");
        Ok(start)
    }
}

driver_calls! {
    fn cuMemcpy2DAsync_v2(copy: &Copy2d, stream: &Arc<Stream>) {
        require_context()?;
        let &Copy2d { ref from, ref to, width, height } = copy;
        let (from_start, to_start) = (from.start(width, height)?, to.start(width, height)?);
        for row in 0..height {
            let (from, to) = (from_start + (row * from.pitch) as u64, to_start + (row * to.pitch) as u64);
            stream.submit(Work::Copy { to, from, size: width });
        }
    }

    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        require_context()?;
        (*free, *total) = (Heap::free_bytes(), CARD.memory_bytes);
    }

    fn cuMemAlloc_v2(start: &mut u64, size: usize) {
        require_context().and(require_no_capture())?;
        *start = Heap::allocate(size, false)?;
    }

    fn cuMemHostAlloc(start: &mut u64, size: usize, _flags: u32) {
        require_context().and(require_no_capture())?;
        *start = Heap::allocate(size, true)?;
    }

    fn cuMemFree_v2(start: u64) {
        free(start)?;
    }

    fn cuMemFreeHost(start: u64) {
        free(start)?;
    }

    fn cuMemsetD8Async(to: u64, byte: u8, size: usize, stream: &Arc<Stream>) {
        Heap::check(to, size)?;
        stream.submit(Work::Fill { to, byte, size });
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, size: usize, stream: &Arc<Stream>) {
        Heap::check(to, size)?;
        if Heap::check(from, size).is_ok() {
            stream.submit(Work::Copy { to, from, size });
        } else {
            require_no_capture()?;
            stream.submit(Work::Write { to, bytes: std::slice::from_raw_parts(from as *const u8, size).into() });
        }
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, size: usize, stream: &Arc<Stream>) {
        Heap::check(from, size)?;
        stream.submit(Work::Copy { to, from, size });
        // A copy to pageable memory has ended when the call returns.
        if Heap::check(to, size).is_err() {
            require_no_capture()?;
            stream.mark().wait();
        }
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: &Arc<Stream>) {
        Heap::check(to, size).and(Heap::check(from, size))?;
        stream.submit(Work::Copy { to, from, size });
    }
}
