//! NCCL, NVIDIA's library of collectives, loaded at run time.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use libloading::Library;
use octavo_ops::Rank;

use super::libraries::{self, FOLDERS_VARIABLE};
use super::{Collective, Stream};
use crate::error::{Error, Result};

const FLOAT32: i32 = 7;
const BFLOAT16: i32 = 9;
const SUM: i32 = 0;

type Handle = *mut c_void;

/// NCCL's name for a group, which tells its members where the first one listens.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct NcclUniqueId(pub(crate) [u8; 128]);

/// The signatures are those of `nccl.h`, with device addresses as integers.
struct Functions {
    version: unsafe extern "C" fn(*mut i32) -> i32,
    get_unique_id: unsafe extern "C" fn(*mut NcclUniqueId) -> i32,
    join: unsafe extern "C" fn(*mut Handle, i32, NcclUniqueId, i32) -> i32,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, i32, i32, Handle, CUstream) -> i32,
    all_gather: unsafe extern "C" fn(u64, u64, usize, i32, Handle, CUstream) -> i32,
    reduce_scatter: unsafe extern "C" fn(u64, u64, usize, i32, i32, Handle, CUstream) -> i32,
    error_string: unsafe extern "C" fn(i32) -> *const c_char,
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
    async_error: unsafe extern "C" fn(Handle, *mut i32) -> i32,
}

impl Functions {
    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Functions, String>> = OnceLock::new();
        let load = || {
            let fix = format!("`pip install nvidia-nccl-cu13` and add its lib folder to {FOLDERS_VARIABLE}");
            let (library, _) = libraries::open("nccl").ok_or_else(|| format!("libnccl.so.2 was not found; {fix}"))?;
            Self::find(library).map_err(|error| format!("this NCCL is too old: {error}"))
        };
        LOADED.get_or_init(load).as_ref().map_err(|problem| Error::Setup(problem.clone()))
    }

    fn find(library: &'static Library) -> Result<Self, libloading::Error> {
        // SAFETY: each name has its field's signature, and the library stays open for good.
        unsafe {
            Ok(Self {
                version: *library.get("ncclGetVersion")?,
                get_unique_id: *library.get("ncclGetUniqueId")?,
                join: *library.get("ncclCommInitRank")?,
                all_reduce: *library.get("ncclAllReduce")?,
                all_gather: *library.get("ncclAllGather")?,
                reduce_scatter: *library.get("ncclReduceScatter")?,
                error_string: *library.get("ncclGetErrorString")?,
                last_error: *library.get("ncclGetLastError")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
            })
        }
    }

    fn check(&self, status: i32, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give terminated strings that last, and the second ignores its handle.
        let texts =
            unsafe { [(self.error_string)(status), (self.last_error)(Handle::default())].map(|s| CStr::from_ptr(s)) };
        let [error_string, detail] = texts.map(CStr::to_string_lossy);
        Err(Error::Driver { action: action.into(), cause: format!("{error_string}: {}", detail.trim()) })
    }
}

impl NcclUniqueId {
    pub(crate) fn new() -> Result<Self> {
        let nccl = Functions::get()?;
        let mut unique_id = Self([0; 128]);
        // SAFETY: the call writes only the id.
        nccl.check(unsafe { (nccl.get_unique_id)(&mut unique_id) }, "starting NCCL").map(|()| unique_id)
    }
}

/// A rank's NCCL communicator. It lasts as long as the process, since leaving waits for the other ranks.
#[derive(Clone, Copy)]
pub(crate) struct NcclComm {
    /// Of all ranks.
    handle: Handle,
    /// Of its tensor-parallel group.
    tp_handle: Handle,
    nccl: &'static Functions,
}

// SAFETY: any thread may use a communicator, and each is used by its own rank alone.
unsafe impl Send for NcclComm {}

impl NcclComm {
    pub(crate) fn ensure_installed() -> Result<()> {
        Functions::get().map(drop)
    }

    /// Fails if the network has. NCCL reports that in no other way, and its kernel then waits for ever.
    pub(crate) fn ensure_healthy(&self) -> Result<()> {
        let action = "exchanging data through NCCL (NCCL_DEBUG=INFO shows more)";
        [self.handle, self.tp_handle].into_iter().try_for_each(|handle| {
            let mut status = 0;
            // SAFETY: the handle is live, and the call writes only `status`.
            self.nccl.check(unsafe { (self.nccl.async_error)(handle, &mut status) }, action)?;
            self.nccl.check(status, action)
        })
    }

    /// Joins the group with the GPU that is bound to this thread, and waits for all the other ranks.
    pub(crate) fn join(unique_id: NcclUniqueId, rank: Rank) -> Result<Self> {
        let nccl = Functions::get()?;
        let mut handle = Handle::default();
        // SAFETY: the call writes only the handle.
        let status = unsafe { (nccl.join)(&mut handle, rank.count as i32, unique_id, rank.index as i32) };
        nccl.check(status, "joining the other ranks through NCCL").map(|()| Self { handle, tp_handle: handle, nccl })
    }

    /// Joins a tensor-parallel group that is only a part of all ranks.
    pub(crate) fn join_part(self, unique_id: NcclUniqueId, tp_rank: Rank) -> Result<Self> {
        Ok(Self { tp_handle: Self::join(unique_id, tp_rank)?.handle, ..self })
    }

    pub(super) fn queue(&self, collective: Collective, stream: &Stream) -> Result<()> {
        let Self { handle, tp_handle, nccl } = *self;
        // SAFETY: all handles are live, and only device memory is touched.
        let status = unsafe {
            match collective {
                Collective::SumBf16 { values, count } => {
                    (nccl.all_reduce)(values.0, values.0, count, BFLOAT16, SUM, tp_handle, stream.0)
                }
                Collective::GatherF32 { own, count, all } => {
                    (nccl.all_gather)(own.0, all.0, count, FLOAT32, tp_handle, stream.0)
                }
                Collective::DispatchF32 { own, count, all } => {
                    (nccl.all_gather)(own.0, all.0, count, FLOAT32, handle, stream.0)
                }
                Collective::SumAndScatterBf16 { all, count, own } => {
                    (nccl.reduce_scatter)(all.0, own.0, count, BFLOAT16, SUM, handle, stream.0)
                }
            }
        };
        nccl.check(status, "queueing a call to NCCL")
    }

    pub(crate) fn describe(&self) -> String {
        let mut version = 0;
        // SAFETY: the call writes only its argument.
        unsafe { (self.nccl.version)(&mut version) };
        format!("NCCL {}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
    }
}
