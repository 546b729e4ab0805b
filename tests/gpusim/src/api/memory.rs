//! Allocations, copies and fills.

use super::device::require_context;
use super::stream::{Stream, Work, require_no_capture};
use crate::card::CARD;
use crate::heap::Heap;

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
        require_no_capture()?;
        Heap::free(start)?;
    }

    fn cuMemFreeHost(start: u64) {
        require_no_capture()?;
        Heap::free(start)?;
    }

    fn cuMemsetD8Async(to: u64, byte: u8, size: usize, stream: &Stream) {
        Heap::check(to, size)?;
        stream.submit(Work::Fill { to, byte, size })?;
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, size: usize, stream: &Stream) {
        Heap::check(to, size)?;
        stream.submit(Work::Copy { to, from, size })?;
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, size: usize, stream: &Stream) {
        Heap::check(from, size)?;
        stream.submit(Work::Copy { to, from, size })?;
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: &Stream) {
        Heap::check(to, size).and(Heap::check(from, size))?;
        stream.submit(Work::Copy { to, from, size })?;
    }
}
