//! The only code that calls CUDA: the driver, NVRTC, cuBLASLt and NCCL, all loaded at run time.

mod cublaslt;
mod function;
mod gpu;
mod host_memory;
mod launch;
mod launcher;
mod libraries;
mod memory;
mod nccl;
mod nvrtc;
mod stand_in;
mod stream;
pub(crate) mod versions;

pub use cublaslt::cublaslt_version;
use cudarc::driver::sys::CUresult;
pub(crate) use gpu::{Allocation, Gpu, Pinned};
pub(crate) use host_memory::{HostMemory, Strided};
pub(crate) use launch::{Argument, Collective, CublasLtDtype, CublasLtGemm, CublasLtMatrix, Kernel, Launch, TensorMap};
pub(crate) use launcher::{Graph, Launcher};
pub(crate) use libraries::driver_version;
pub(crate) use memory::{Memory, Ptr};
pub(crate) use nccl::{NcclComm, NcclUniqueId};
pub(crate) use nvrtc::{Compiled, Nvrtc, TranslationUnit};
pub(crate) use stream::{Event, Stream};

use crate::error::{Error, Result};

/// Turns a driver status into an error that says what was being done.
trait Status {
    fn while_doing(self, action: impl std::fmt::Display) -> Result<()>;
}

impl Status for CUresult {
    fn while_doing(self, action: impl std::fmt::Display) -> Result<()> {
        self.result().map_err(|error| {
            let meaning = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
            Error::Driver { action: action.to_string(), cause: format!("{meaning} ({self:?})") }
        })
    }
}
