//! From a kernel to its cubin, for one architecture.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Mutex, Once, PoisonError};

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::{cache, sources};
use crate::driver::{Compiled, Kernel, Launch, Launcher, Nvrtc, driver_version, versions};
use crate::error::{Error, Result};

const OPTIONS: [&str; 3] = ["--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v"];

pub(crate) struct Compiler {
    pub(crate) nvrtc: &'static Nvrtc,
    /// The folder of the kernel cache, unless the environment names no home for it.
    pub(crate) cache: Option<PathBuf>,
    /// Such as `sm_90a`.
    pub(crate) target: String,
}

impl Compiler {
    pub(crate) fn new(capability: u32) -> Result<Self> {
        let nvrtc = Nvrtc::open()?;
        // WGMMA exists only under an `a` target, and tcgen05 under that or a family's `f`, which came with CUDA 12.9.
        let target = match capability {
            100 | 103 if nvrtc.version >= (12, 9) && driver_version().is_none_or(|it| it >= (12, 9)) => {
                "sm_100f".into()
            }
            90 | 100 | 103 => format!("sm_{capability}a"),
            _ => format!("sm_{capability}"),
        };
        Ok(Self { nvrtc, cache: cache::folder(), target })
    }

    /// Fails unless this machine's driver can run what it compiles for such a card.
    pub(crate) fn ensure_suits(&self, capability: u32) -> Result<()> {
        let check = |driver| versions::check_nvrtc(self.nvrtc.version, &self.nvrtc.path, driver, capability);
        driver_version().into_iter().try_for_each(check)
    }

    /// Compiles, in parallel, whichever of these launches' kernels the launcher lacks, and loads them into it.
    pub(crate) fn load<'a>(
        &self,
        launcher: &mut Launcher,
        launches: impl IntoIterator<Item = &'a Launch>,
    ) -> Result<()> {
        let mut seen = HashSet::new();
        let is_new = |launch: &&'a Launch| !launcher.has(&launch.kernel) && seen.insert(&launch.kernel);
        let launches = Vec::from_iter(launches.into_iter().filter(is_new));
        if launches.is_empty() {
            return Ok(());
        }
        // Ranks need the same kernels, so one compiles and the others then find them in the cache.
        static COMPILING: Mutex<()> = Mutex::new(());
        let turn = COMPILING.lock().unwrap_or_else(PoisonError::into_inner);
        let cubins: Vec<_> = launches.par_iter().with_max_len(1).map(|launch| self.cubin(&launch.kernel)).collect();
        drop(turn);
        launches.into_iter().zip(cubins).try_for_each(|(launch, cubin)| launcher.load(launch, &cubin?))
    }

    /// The kernel's name in the cache, with a digest of all that its cubin follows from.
    pub(crate) fn key(&self, kernel: &Kernel) -> Result<String> {
        let inputs = (self.nvrtc.version, &self.target, OPTIONS, kernel.may_spill, sources::translation_unit(kernel)?);
        Ok(format!("{}-{:.32x}.cubin", kernel.entry(), Sha256::digest(format!("{inputs:?}"))))
    }

    pub(super) fn cached(&self, kernel: &Kernel) -> Option<Vec<u8>> {
        cache::read_entry(&self.cache.as_ref()?.join(self.key(kernel).ok()?))
    }

    /// The cached cubin if it is whole, or else a new one.
    pub(super) fn cubin(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        let Some(folder) = &self.cache else { return Ok(self.compile(kernel)?.cubin) };
        let path = folder.join(self.key(kernel)?);
        if let Some(cubin) = cache::read_entry(&path) {
            return Ok(cubin);
        }
        let Compiled { cubin, log } = self.compile(kernel)?;
        tracing::trace!("compiled {kernel}: {log}");
        if let Err(error) = cache::write_entry(folder, &path, &cubin) {
            static WARNED: Once = Once::new();
            let fix = "set OCTAVO_CACHE_DIR to a writable folder";
            WARNED.call_once(|| tracing::warn!("kernels cannot be cached in {}: {error}; {fix}", folder.display()));
        }
        Ok(cubin)
    }

    /// The assembler may spill registers so that an SM holds one more block. A second try forbids that trade.
    pub(crate) fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        let compiled = self.compile_with(kernel, None)?;
        if kernel.may_spill || compiled.reported(" bytes spill stores").unwrap_or(0) == 0 {
            return Ok(compiled);
        }
        self.compile_with(kernel, Some("--ptxas-options=--minnctapersm=1"))
    }

    fn compile_with(&self, kernel: &Kernel, option: Option<&str>) -> Result<Compiled> {
        let architecture = format!("--gpu-architecture={}", self.target);
        let options = Vec::from_iter([architecture.as_str()].into_iter().chain(OPTIONS).chain(option));
        let compiled = self.nvrtc.compile(&sources::translation_unit(kernel)?, &options);
        compiled.map_err(|log| Error::Compile { kernel: kernel.to_string(), log })
    }
}
