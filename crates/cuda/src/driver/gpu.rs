//! One GPU: its context, its description and its memory.

use std::ffi::CStr;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use octavo_resolver::Card;

use super::stand_in::card_to_plan_for;
use super::stream::can_free_memory;
use super::{Ptr, Status, Stream, cublaslt_version, libraries};
use crate::error::{Error, Result};

pub(crate) struct Gpu {
    pub(crate) ordinal: usize,
    /// The card as this rank may use it: where ranks share one, each has an equal part of its SMs and memory.
    pub(crate) card: Card,
    /// The ranks on the card, this one included.
    pub(crate) sharers: usize,
    context: Context,
    stream: Stream,
}

/// The device's primary context, which lives as long as the process.
struct Context(sys::CUcontext);

// SAFETY: a context may be current on several threads at once; the driver does its own locking.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Gpu {
    /// The number of GPUs, which is zero on a machine with none. A card that is there but unusable is an error.
    pub(crate) fn count() -> Result<usize> {
        if !libraries::has_driver() {
            if !std::path::Path::new("/dev/nvidiactl").exists() {
                return Ok(0);
            }
            let fix = "install the NVIDIA driver's libraries (in Docker, pass --gpus all), or pass --device cpu";
            return Err(Error::Setup(format!("this machine has an NVIDIA GPU but no libcuda; {fix}")));
        }
        // SAFETY: the library is present, and the flags must be zero.
        match unsafe { sys::cuInit(0) } {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
            status @ CUresult::CUDA_ERROR_SYSTEM_NOT_READY => {
                status.while_doing("starting the NVIDIA driver (on an NVSwitch node, start nvidia-fabricmanager)")?;
            }
            status => status.while_doing("starting the NVIDIA driver (check nvidia-smi, or pass --device cpu)")?,
        }
        let mut count = 0;
        // SAFETY: the driver is initialised, and writes only `count`.
        unsafe { sys::cuDeviceGetCount(&mut count) }.while_doing("counting GPUs")?;
        Ok(count as usize)
    }

    /// Opens a whole GPU, and makes it current on this thread.
    pub(crate) fn open(ordinal: usize) -> Result<Arc<Self>> {
        Self::open_share(ordinal, 1)
    }

    /// Opens one of `sharers` equal parts of a card's SMs and memory, with a stream of its own.
    pub(crate) fn open_share(ordinal: usize, sharers: usize) -> Result<Arc<Self>> {
        let count = Self::count()?;
        if ordinal >= count {
            let fix = "check nvidia-smi, CUDA_VISIBLE_DEVICES and --devices, or pass --device cpu";
            return Err(Error::Setup(format!("GPU {ordinal} was asked for, but {count} were found; {fix}")));
        }
        let mut device = 0;
        let mut context = std::ptr::null_mut();
        // SAFETY: the ordinal is in range, and each call writes only its first argument.
        unsafe {
            sys::cuDeviceGet(&mut device, ordinal as i32).while_doing("opening the GPU")?;
            sys::cuDevicePrimaryCtxRetain(&mut context, device).while_doing("creating a CUDA context")?;
            sys::cuCtxSetCurrent(context).while_doing("binding the CUDA context")?;
        }
        let whole = describe(device)?;
        let card = Card { sms: (whole.sms / sharers).max(1), memory_bytes: whole.memory_bytes / sharers, ..whole };
        Ok(Arc::new(Self { ordinal, card, sharers, context: Context(context), stream: Stream::new()? }))
    }

    /// Lets this GPU's kernels use the peer's memory. This GPU must be the one bound to the thread.
    pub(crate) fn reach(&self, peer: &Self) -> Result<()> {
        let (own, other) = (self.ordinal, peer.ordinal);
        if own == other {
            return Ok(());
        }
        let action = format!("opening GPU {other}'s memory to GPU {own}");
        let mut can = 0;
        // SAFETY: a device's handle is its ordinal, and the call writes only `can`.
        unsafe { sys::cuDeviceCanAccessPeer(&mut can, own as i32, other as i32) }.while_doing(&action)?;
        if can == 0 {
            return Err(Error::Setup(format!("GPU {own} has no peer access to GPU {other}")));
        }
        // SAFETY: the context is never released, and the flags must be zero.
        match unsafe { sys::cuCtxEnablePeerAccess(peer.context.0, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => status.while_doing(action),
        }
    }

    /// Whether the link to a peer is PCIe, which unlike NVLink has no atomics of its own.
    pub(crate) fn lacks_nvlink_to(&self, peer: &Self) -> bool {
        let atomics = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        let mut has_atomics = 1;
        if self.ordinal != peer.ordinal {
            // SAFETY: a device's handle is its ordinal, and the call writes only its first argument.
            unsafe {
                sys::cuDeviceGetP2PAttribute(&mut has_atomics, atomics, self.ordinal as i32, peer.ordinal as i32)
            };
        }
        has_atomics == 0
    }

    /// Makes the GPU current on this thread. Every thread but the one that opened it calls this before using it.
    pub(crate) fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { sys::cuCtxSetCurrent(self.context.0) }.while_doing("binding the CUDA context")
    }

    /// The stream that runs the model.
    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The card's free memory, divided among the ranks that share the card.
    pub(crate) fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes only its arguments.
        unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }.while_doing("reading the GPU's free memory")?;
        Ok(free / self.sharers)
    }

    pub(crate) fn uuid(&self) -> Result<[u8; 16]> {
        let mut device = 0;
        let mut uuid = [0u8; 16];
        // SAFETY: the ordinal is in range, a UUID is 16 bytes, and each call writes only its first argument.
        unsafe {
            sys::cuDeviceGet(&mut device, self.ordinal as i32).while_doing("describing the GPU")?;
            sys::cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast(), device).while_doing("describing the GPU")?;
        }
        Ok(uuid)
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Allocation> {
        let mut start = 0;
        // SAFETY: the call writes only `start`.
        let status = unsafe { sys::cuMemAlloc_v2(&mut start, bytes) };
        status.while_doing(format_args!("allocating {bytes} bytes on the GPU"))?;
        Ok(Allocation(Ptr(start)))
    }

    pub(crate) fn pinned(&self, bytes: usize) -> Result<Pinned> {
        let mut start = std::ptr::null_mut();
        let bytes = bytes.max(1);
        // SAFETY: the first call writes only `start`; the second stays inside what it allocated.
        unsafe {
            sys::cuMemHostAlloc(&mut start, bytes, 0).while_doing(format_args!("pinning {bytes} bytes"))?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Pinned { start: start.cast(), bytes })
    }
}

fn describe(device: sys::CUdevice) -> Result<Card> {
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the call writes only `value`.
        unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) }.while_doing("describing the GPU")?;
        Ok::<_, Error>(value as usize)
    };
    let mut name = [0u8; 256];
    let mut memory_bytes = 0;
    // SAFETY: the name's buffer is longer than the length passed, so it stays terminated.
    unsafe {
        sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device).while_doing("describing the GPU")?;
        sys::cuDeviceTotalMem_v2(&mut memory_bytes, device).while_doing("describing the GPU")?;
    }
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    card_to_plan_for(Card {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        capability: (10 * major + minor) as u32,
        sms: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        memory_bytes,
        stand_in: None,
        has_cublaslt: cublaslt_version().is_some(),
    })
}

pub(crate) struct Allocation(Ptr);

impl Allocation {
    pub(crate) fn start(&self) -> Ptr {
        self.0
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if can_free_memory() {
            // SAFETY: this is the allocation's only owner, and the driver waits for work that uses it.
            unsafe { sys::cuMemFree_v2(self.0.0) };
        }
    }
}

/// Host memory that copies use without staging, and that kernels can read and write at [`Self::device_ptr`].
/// The host must leave it alone until that work has ended.
pub(crate) struct Pinned {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the memory has one owner, and any thread may free it.
unsafe impl Send for Pinned {}

impl Pinned {
    /// The address for kernels, which is the host's own, since host and device share one address space.
    pub(crate) fn device_ptr(&self) -> Ptr {
        Ptr(self.start as u64)
    }

    pub(crate) fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the memory is page-aligned, initialised and ours, and any bits are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.bytes / size_of::<T>()) }
    }

    pub(crate) fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as above, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.bytes / size_of::<T>()) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if can_free_memory() {
            // SAFETY: this is the memory's only owner, and the driver waits for work that uses it.
            unsafe { sys::cuMemFreeHost(self.start.cast()) };
        }
    }
}
