//! Which checks have passed before. A pass is an empty file in the cache, named by a hash of all that it depends on.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use octavo_resolver::Card;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::subjects::Listed;
use crate::driver::{Compiler, Gpu};
use crate::error::Result;

/// Beside the compiled kernels. Another way of naming passes, or a stricter judge, takes another version.
const FOLDER: &str = "passed-v1";
/// The driver's own release; CUDA only tells which versions of itself it supports.
const DRIVER_RELEASE: &str = "/proc/driver/nvidia/version";

pub(super) struct Passes {
    folder: Option<PathBuf>,
    /// For each check, a hash of its cubins and launch parameters; none if one of its kernels does not compile.
    hashes: Vec<Option<Sha256>>,
}

/// Where one pass is noted, if it can be.
pub(super) struct Mark(Option<PathBuf>);

impl Passes {
    /// Compiles the checks' kernels into the cache, where the child process and the server will find them.
    pub(super) fn new(card: &Card, listed: &[Listed]) -> Result<Self> {
        let compiler = Compiler::new(card.hardware())?;
        let folder = compiler.cache.as_ref().map(|kernels| kernels.with_file_name(FOLDER));
        let kernels: HashSet<_> = listed.iter().flat_map(|it| &it.launches).map(|launch| &launch.kernel).collect();
        let kernels = Vec::from_iter(kernels.into_iter().filter(|_| folder.is_some()));
        let hashed = |kernel| Some((kernel, Sha256::digest(compiler.cubin(kernel).ok()?)));
        let cubins: HashMap<_, _> = kernels.into_par_iter().with_max_len(1).filter_map(hashed).collect();
        let hash = |Listed { subject, launches }: &Listed| {
            let start = Sha256::new_with_prefix(format!("{subject:?} {launches:?}"));
            launches.iter().try_fold(start, |hash, launch| Some(hash.chain_update(cubins.get(&launch.kernel)?)))
        };
        Ok(Self { hashes: listed.iter().map(hash).collect(), folder })
    }

    /// One for each check, on this card under this driver.
    pub(super) fn marks(&self, gpu: &Gpu) -> Result<Vec<Mark>> {
        let release = std::fs::read_to_string(DRIVER_RELEASE).unwrap_or_default();
        let machine = format!("{:?}", (gpu.uuid()?, gpu.driver_version()?, release));
        let path = |hash: &Option<Sha256>| {
            Some(self.folder.as_ref()?.join(format!("{:.32x}", hash.clone()?.chain_update(&machine).finalize())))
        };
        Ok(self.hashes.iter().map(path).map(Mark).collect())
    }
}

impl Mark {
    pub(super) fn is_set(&self) -> bool {
        self.0.as_ref().is_some_and(|path| path.is_file())
    }

    /// Where the cache cannot be written, the compiler has said so, and the check runs again next time.
    pub(super) fn set(&self) {
        if let Some((path, folder)) = self.0.as_ref().and_then(|path| Some((path, path.parent()?))) {
            let _ = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(path, []));
        }
    }
}
