//! Owns device allocations, or only counts them.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::{Allocation, Gpu};
use crate::error::Result;

/// A device address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Ptr(pub(crate) u64);

impl Ptr {
    pub(crate) const NULL: Self = Self(0);

    pub(crate) fn add_bytes(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    pub(crate) fn add<T>(self, count: usize) -> Self {
        self.add_bytes(count * size_of::<T>())
    }
}

/// Device allocations that are freed together. With no GPU it hands out addresses that lead nowhere, which is enough
/// to size a model and list its kernels.
pub(crate) struct Memory {
    gpu: Option<Arc<Gpu>>,
    allocations: Vec<Allocation>,
    bytes: usize,
}

impl Memory {
    pub(crate) fn on(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: Some(gpu.clone()), allocations: Vec::new(), bytes: 0 }
    }

    pub(crate) fn dry() -> Self {
        Self { gpu: None, allocations: Vec::new(), bytes: 0 }
    }

    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.gpu.as_ref()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The memory is uninitialised, and aligned to 256 bytes.
    pub(crate) fn allocate(&mut self, bytes: usize) -> Result<Ptr> {
        let bytes = bytes.max(1);
        self.bytes += bytes.next_multiple_of(256);
        let Some(gpu) = &self.gpu else { return Ok(Ptr(self.bytes as u64)) };
        let allocation = gpu.allocate(bytes)?;
        let start = allocation.start();
        self.allocations.push(allocation);
        Ok(start)
    }

    pub(crate) fn filled(&mut self, bytes: usize, byte: u8) -> Result<Ptr> {
        let start = self.allocate(bytes)?;
        if let Some(gpu) = &self.gpu {
            gpu.stream().fill(start, bytes, byte)?;
        }
        Ok(start)
    }

    pub(crate) fn zeroed(&mut self, bytes: usize) -> Result<Ptr> {
        self.filled(bytes, 0)
    }

    pub(crate) fn upload<T: Pod>(&mut self, values: &[T]) -> Result<Ptr> {
        let start = self.allocate(size_of_val(values))?;
        if let Some(gpu) = &self.gpu {
            gpu.stream().write(start, values)?;
        }
        Ok(start)
    }
}
