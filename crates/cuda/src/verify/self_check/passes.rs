//! Which checks have passed before. A pass is an empty file in the cache, named by a hash of all that it depends on.

use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::checks::Listed;
use crate::driver::{Gpu, cublaslt_version, driver_version};
use crate::error::Result;
use crate::jit::CompilePool;

/// The passes' folder, beside the compiled kernels. Raise its version if passes are named otherwise or judged harder.
const FOLDER: &str = "passed-v1";
/// The driver's own release; CUDA only tells which versions of itself it supports.
const DRIVER_RELEASE: &str = "/proc/driver/nvidia/version";

/// The passes of one card under one driver and cuBLASLt.
pub(super) struct Passes(Sha256);

/// The file that notes one pass; none if there is no cache, or a kernel did not compile.
pub(super) struct Mark(Option<PathBuf>);

impl Passes {
    pub(super) fn of(gpu: &Gpu) -> Result<Self> {
        let release = std::fs::read_to_string(DRIVER_RELEASE).unwrap_or_default();
        let machine = (gpu.uuid()?, driver_version(), release, cublaslt_version());
        Ok(Self(Sha256::new_with_prefix(format!("{machine:?}"))))
    }

    /// The check's mark depends on its cubins, so this waits for its kernels to compile.
    pub(super) fn mark(&self, Listed { check, launches }: &Listed, pool: &CompilePool) -> Mark {
        let known = pool.compiler.cache.as_ref().zip(pool.wait_for(launches));
        Mark(known.map(|(kernels, cubins)| {
            let hash = self.0.clone().chain_update(format!("{check:?} {launches:?}")).chain_update(cubins.concat());
            kernels.with_file_name(FOLDER).join(format!("{:.32x}", hash.finalize()))
        }))
    }
}

impl Mark {
    pub(super) fn is_set(&self) -> bool {
        self.0.as_ref().is_some_and(|path| path.is_file())
    }

    /// A pass that cannot be written only means that the check runs again next time.
    pub(super) fn set(&self) {
        if let Some((path, folder)) = self.0.as_ref().and_then(|path| Some((path, path.parent()?))) {
            let _ = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(path, []));
        }
    }
}
