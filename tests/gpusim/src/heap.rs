//! Global memory. A device address is the host address of the same bytes.

use std::alloc::{self, Layout};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use crate::card::CARD;
use crate::error::{Result, fail, require};

/// What fresh memory and registers hold: NaN as f32, bf16, f16 and E4M3, and a wild index as an integer.
pub(crate) const POISON: u32 = 0x7FFF_7FFF;

pub(crate) fn poison(bytes: &mut [u8]) {
    bytes.as_chunks_mut().0.fill(POISON.to_le_bytes());
}

static HEAP: Mutex<Heap> = Mutex::new(Heap(Vec::new()));

/// Allocations in order of address. A clone keeps them alive, so a kernel runs on one without holding a lock.
#[derive(Clone)]
pub(crate) struct Heap(Vec<Arc<Allocation>>);

pub(crate) struct Allocation {
    pub start: u64,
    pub size: usize,
    pub is_pinned_host: bool,
    /// For each 4 bytes, the launch that wrote them last.
    pub writers: Box<[AtomicU32]>,
}

impl Allocation {
    fn layout(size: usize) -> Layout {
        Layout::from_size_align(size, 256).expect("the size is within the card's memory")
    }

    #[inline]
    pub(crate) fn holds(&self, address: u64, size: usize) -> bool {
        size <= self.size && address.wrapping_sub(self.start) <= (self.size - size) as u64
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `allocate` made this pointer with the same layout.
        unsafe { alloc::dealloc(self.start as *mut u8, Self::layout(self.size)) };
    }
}

impl Heap {
    pub(crate) fn now() -> Heap {
        HEAP.lock().unwrap().clone()
    }

    pub(crate) fn free_bytes() -> usize {
        let heap = HEAP.lock().unwrap();
        let used = heap.0.iter().filter(|block| !block.is_pinned_host).map(|block| block.size).sum();
        CARD.memory_bytes.saturating_sub(used)
    }

    pub(crate) fn allocate(size: usize, is_pinned_host: bool) -> Result<u64> {
        require!(size > 0, INVALID_VALUE, "an allocation of no bytes");
        let free = if is_pinned_host { CARD.max_pinned_bytes } else { Self::free_bytes() };
        require!(
            size <= free,
            OUT_OF_MEMORY,
            "{size} bytes are wanted and {free} are free (see the README's settings)"
        );
        // SAFETY: the size is not zero.
        let start = unsafe { alloc::alloc_zeroed(Allocation::layout(size)) };
        require!(!start.is_null(), OUT_OF_MEMORY, "the host cannot spare {size} bytes");
        // SAFETY: the bytes were just allocated.
        poison(unsafe { std::slice::from_raw_parts_mut(start, size) });
        // SAFETY: zero is a valid `AtomicU32`.
        let writers = unsafe { Box::new_zeroed_slice(size.div_ceil(4)).assume_init() };
        let start = start as u64;
        let heap = &mut HEAP.lock().unwrap().0;
        let position = heap.partition_point(|block| block.start < start);
        heap.insert(position, Arc::new(Allocation { start, size, is_pinned_host, writers }));
        Ok(start)
    }

    pub(crate) fn free(start: u64) -> Result {
        let heap = &mut HEAP.lock().unwrap().0;
        let Ok(position) = heap.binary_search_by_key(&start, |block| block.start) else {
            fail!(INVALID_VALUE, "{start:#x} is not the start of a live allocation")
        };
        heap.remove(position);
        Ok(())
    }

    /// Fails unless the whole range lies in one live allocation.
    pub(crate) fn check(address: u64, size: usize) -> Result {
        if size > 0 {
            HEAP.lock().unwrap().find(address, size)?;
        }
        Ok(())
    }

    pub(crate) fn find(&self, address: u64, size: usize) -> Result<&Allocation> {
        match self.0[..self.0.partition_point(|block| block.start <= address)].last() {
            Some(block) if block.holds(address, size) => Ok(block),
            Some(block) if address - block.start < 1 << 32 => {
                let offset = address - block.start;
                fail!(
                    ILLEGAL_ADDRESS,
                    "out of bounds: {size} bytes at offset {offset} of an allocation of {}",
                    block.size
                )
            }
            _ => fail!(ILLEGAL_ADDRESS, "out of bounds: {size} bytes at {address:#x}, far from any allocation"),
        }
    }
}
