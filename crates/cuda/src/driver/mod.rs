//! The only code that calls CUDA: the driver, NVRTC, cuBLASLt and NCCL, all loaded at run time.

mod cublaslt;
mod gpu;
mod kernels;
mod launch;
pub(crate) mod libraries;
mod memory;
mod nccl;
mod stand_in;
mod stream;

use cudarc::driver::sys::CUresult;
pub(crate) use gpu::{Allocation, Gpu, Pinned};
pub(crate) use kernels::{Graph, Kernels};
pub(crate) use launch::{Argument, Collective, CublasLtGemm, Kernel, Launch, Operand, TensorMap, Value};
pub use libraries::cublaslt_version;
pub(crate) use memory::{Memory, Ptr};
pub(crate) use nccl::{NcclComm, NcclUniqueId, log_variables};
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
