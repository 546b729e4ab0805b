//! Pinned memory that only the copy engines and NIXL touch, and strided copies to and from it.

use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUmemorytype};

use super::stream::can_free_memory;
use super::{Gpu, Ptr, Status, Stream};
use crate::error::Result;

/// Any GPU may copy to and from it. No Rust code reads it, so it has no need to be initialised.
pub(crate) struct HostMemory {
    start: usize,
    bytes: usize,
}

/// Equal pieces that lie `pitch` apart on the device, and end to end on the host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strided {
    pub(crate) device: Ptr,
    pub(crate) pitch: usize,
    pub(crate) host_offset: usize,
    pub(crate) piece_bytes: usize,
    pub(crate) pieces: usize,
}

impl HostMemory {
    /// A GPU must be bound to this thread.
    pub(crate) fn pin(bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: the call writes only `start`.
        let status = unsafe { sys::cuMemHostAlloc(&mut start, bytes, sys::CU_MEMHOSTALLOC_PORTABLE) };
        status.while_doing(format_args!("pinning {bytes} bytes"))?;
        Ok(Self { start: start as usize, bytes })
    }

    pub(crate) fn address(&self) -> usize {
        self.start
    }

    pub(crate) fn start_upload(&self, stream: &Stream, pieces: Strided) -> Result<()> {
        start_copy(stream, &self.upload(pieces), "loading KV from the host")
    }

    pub(crate) fn start_download(&self, stream: &Stream, pieces: Strided) -> Result<()> {
        let upload = self.upload(pieces);
        let download = sys::CUDA_MEMCPY2D {
            srcMemoryType: upload.dstMemoryType,
            srcHost: null(),
            srcDevice: upload.dstDevice,
            srcPitch: upload.dstPitch,
            dstMemoryType: upload.srcMemoryType,
            dstHost: upload.srcHost.cast_mut(),
            dstDevice: 0,
            dstPitch: upload.srcPitch,
            ..upload
        };
        start_copy(stream, &download, "copying KV to the host")
    }

    fn upload(&self, Strided { device, pitch, host_offset, piece_bytes, pieces }: Strided) -> sys::CUDA_MEMCPY2D {
        assert!(host_offset + pieces * piece_bytes <= self.bytes, "a copy stays inside the host pool");
        sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: (self.start + host_offset) as *const _,
            srcDevice: 0,
            srcArray: null_mut(),
            srcPitch: piece_bytes,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: device.0,
            dstArray: null_mut(),
            dstPitch: pitch,
            WidthInBytes: piece_bytes,
            Height: pieces,
        }
    }
}

fn start_copy(stream: &Stream, copy: &sys::CUDA_MEMCPY2D, action: &str) -> Result<()> {
    // SAFETY: the host's end is inside pinned memory to which no reference exists, and freeing that waits for the copy.
    unsafe { sys::cuMemcpy2DAsync_v2(copy, stream.0) }.while_doing(action)
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if can_free_memory() {
            // SAFETY: this is the memory's only owner, and the driver waits for work that uses it.
            unsafe { sys::cuMemFreeHost(self.start as *mut _) };
        }
    }
}

impl Gpu {
    /// The longest pitch that a strided copy may have.
    pub(crate) fn max_pitch(&self) -> Result<usize> {
        let (mut bytes, attribute) = (0, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH);
        // SAFETY: a device's handle is its ordinal, and the call writes only `bytes`.
        let status = unsafe { sys::cuDeviceGetAttribute(&mut bytes, attribute, self.ordinal as i32) };
        status.while_doing("describing the GPU")?;
        Ok(bytes as usize)
    }
}
