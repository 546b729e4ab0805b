//! Compiles kernels into the cache in the background, while whatever needs the first of them already runs.
//!
//! Worker processes do the work: NVRTC parses one program at a time in a process, which would leave most cores idle.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use octavo_resolver::Card;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Compiler;
use super::worker::{self, Worker};
use crate::driver::{Kernel, Launch};
use crate::error::Result;

pub(crate) const COMPILER_ROLE: &str = "compile";
const MOST_WORKERS: usize = 32;
const DEADLINE: Duration = Duration::from_secs(120);

/// A [`Kernel`] that owns its names, for a worker to read.
#[derive(Serialize, Deserialize)]
struct CompileRequest {
    capability: u32,
    file: String,
    constants: Vec<(String, i64)>,
    may_spill: bool,
}

/// The life of a worker process. It replies whether the kernel has compiled.
pub(crate) fn run_compiler() -> std::io::Result<()> {
    worker::serve(|CompileRequest { capability, file, constants, may_spill }| {
        let constants = constants.into_iter().map(|(name, value)| (&*name.leak(), value)).collect();
        let kernel = Kernel { file: file.leak(), constants, may_spill };
        Compiler::new(capability).and_then(|compiler| compiler.cubin(&kernel)).is_ok()
    })
}

pub(crate) struct CompilePool<'a> {
    pub(crate) compiler: Compiler,
    capability: u32,
    /// Each kernel's cubin's digest, once it is known. Empty if the cache cannot be written, since workers could then
    /// hand nothing over.
    digests: HashMap<&'a Kernel, OnceLock<Option<[u8; 32]>>>,
    idle: Mutex<Vec<Worker<CompileRequest, bool>>>,
}

impl<'a> CompilePool<'a> {
    /// Compiles the launches' kernels in order, until `work` ends.
    pub(crate) fn during<R>(
        card: &Card,
        launches: impl IntoIterator<Item = &'a Launch>,
        work: impl FnOnce(&Self) -> Result<R>,
    ) -> Result<R> {
        let compiler = Compiler::new(card.hardware())?;
        let can_write = |folder| std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).is_ok();
        let has_cache = compiler.cache.as_ref().is_some_and(can_write);
        let mut digests = HashMap::new();
        let kernels = launches.into_iter().map(|launch| &launch.kernel);
        let kernels = Vec::from_iter(kernels.filter(|&it| has_cache && digests.insert(it, OnceLock::new()).is_none()));
        let pool = Self { compiler, capability: card.hardware(), digests, idle: Mutex::default() };
        let next = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS) {
                scope.spawn(|| {
                    while let Some(kernel) = kernels.get(next.fetch_add(1, Relaxed)) {
                        pool.digest(kernel);
                    }
                });
            }
            let result = work(&pool);
            next.store(kernels.len(), Relaxed);
            result
        })
    }

    pub(crate) fn has_cache(&self) -> bool {
        !self.digests.is_empty()
    }

    /// Waits for the launches' cubins, and gives their digests; none if one does not compile, or cannot be cached.
    pub(crate) fn wait_for(&self, launches: &[Launch]) -> Option<Vec<[u8; 32]>> {
        launches.iter().map(|launch| self.digest(&launch.kernel)).collect()
    }

    fn digest(&self, kernel: &Kernel) -> Option<[u8; 32]> {
        *self.digests.get(kernel)?.get_or_init(|| {
            let cubin = self.compiler.cached(kernel).or_else(|| {
                self.ask_worker(kernel);
                // This compiles whatever the worker could not.
                self.compiler.cubin(kernel).ok()
            });
            cubin.map(|cubin| Sha256::digest(cubin).into())
        })
    }

    fn ask_worker(&self, kernel: &Kernel) {
        let request = CompileRequest {
            capability: self.capability,
            file: kernel.file.into(),
            constants: kernel.constants.iter().map(|&(name, value)| (name.into(), value)).collect(),
            may_spill: kernel.may_spill,
        };
        let idle = || self.idle.lock().expect("nothing panics under this lock");
        let worker = idle().pop();
        if let Some(worker) = worker.or_else(|| Worker::process(COMPILER_ROLE).ok())
            && worker.ask(request, DEADLINE).is_ok()
        {
            idle().push(worker);
        }
    }
}
