//! Allocations, copies and fills.

use std::sync::Arc;

use super::device::require_context;
use super::stream::require_no_capture;
use crate::card::CARD;
use crate::error::Result;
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

driver_calls! {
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
