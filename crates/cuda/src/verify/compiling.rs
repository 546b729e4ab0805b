//! Compiles kernels into the cache while the checks that need them run.
//!
//! Helper processes do the work: NVRTC parses one program at a time in a process, which would leave most cores idle.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use octavo_resolver::Card;
use sha2::{Digest, Sha256};

use super::helper::{Helper, Reply, Request};
use crate::driver::{Kernel, Launch};
use crate::error::Result;
use crate::jit::Compiler;

const MOST_HELPERS: usize = 32;
const DEADLINE: Duration = Duration::from_secs(120);

pub(super) struct Compiling<'a> {
    pub(super) compiler: Compiler,
    capability: u32,
    /// Empty if the cache cannot be written, since nothing would be gained.
    hashes: HashMap<&'a Kernel, OnceLock<Option<[u8; 32]>>>,
    idle: Mutex<Vec<Helper>>,
}

impl<'a> Compiling<'a> {
    /// Compiles the launches' kernels in order, until `work` ends.
    pub(super) fn during<R>(
        card: &Card,
        launches: impl IntoIterator<Item = &'a Launch>,
        work: impl FnOnce(&Self) -> Result<R>,
    ) -> Result<R> {
        let (capability, mut hashes) = (card.hardware(), HashMap::new());
        let compiler = Compiler::new(capability)?;
        let can_write = |folder| std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).is_ok();
        let is_kept = compiler.cache.as_ref().is_some_and(can_write);
        let kernels = launches.into_iter().map(|launch| &launch.kernel);
        let kernels: Vec<_> = kernels.filter(|&it| is_kept && hashes.insert(it, OnceLock::new()).is_none()).collect();
        let (compiling, next) = (Self { compiler, capability, hashes, idle: Mutex::default() }, AtomicUsize::new(0));
        std::thread::scope(|scope| {
            for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(MOST_HELPERS) {
                scope.spawn(|| {
                    while let Some(kernel) = kernels.get(next.fetch_add(1, Relaxed)) {
                        compiling.hash(kernel);
                    }
                });
            }
            let result = work(&compiling);
            next.store(kernels.len(), Relaxed);
            result
        })
    }

    pub(super) fn has_cache(&self) -> bool {
        !self.hashes.is_empty()
    }

    /// Waits for the launches' cubins, and gives their hashes; none if one does not compile, or cannot be cached.
    pub(super) fn wait_for(&self, launches: &[Launch]) -> Option<Vec<[u8; 32]>> {
        launches.iter().map(|launch| self.hash(&launch.kernel)).collect()
    }

    fn hash(&self, kernel: &Kernel) -> Option<[u8; 32]> {
        *self.hashes.get(kernel)?.get_or_init(|| {
            let cubin = self.compiler.cached(kernel).or_else(|| {
                self.ask_helper(kernel);
                // This compiles whatever the helper could not.
                self.compiler.cubin(kernel).ok()
            });
            cubin.map(|cubin| Sha256::digest(cubin).into())
        })
    }

    fn ask_helper(&self, kernel: &Kernel) {
        let idle = || self.idle.lock().expect("nothing panics under this lock");
        let helper = idle().pop();
        if let Some(helper) = helper.or_else(|| Helper::process().ok())
            && let Reply::Done = helper.ask(Request::compile(self.capability, kernel), DEADLINE)
        {
            idle().push(helper);
        }
    }
}
