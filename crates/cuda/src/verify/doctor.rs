//! What `doctor` and `bench kernels` call.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use octavo_resolver::Card;

use super::harness::{Harness, dry_run};
use super::{Case, Cost, Size, cases};
use crate::driver::{Gpu, driver_version};
use crate::error::Result;
use crate::jit::{CompilePool, Compiler};

#[derive(Clone, Debug, Default)]
pub struct CheckOptions {
    pub device: usize,
    /// Runs only the cases whose names contain one of these; all cases when empty.
    pub only: Vec<String>,
    /// Leaves out the cases with these names.
    pub except: Vec<String>,
    /// Runs only the cases at a mini model's shapes.
    pub small: bool,
    /// How many of the first cases to pass over. A trap loses the GPU to its process, and this lets another go on.
    pub skip: usize,
}

/// One GPU and the libraries that drive it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Machine {
    pub gpu_count: usize,
    pub card: Card,
    pub free_bytes: usize,
    /// The newest CUDA version that the driver supports, as (major, minor).
    pub driver: (i32, i32),
    pub nvrtc: (i32, i32),
    pub kernel_cache: Option<PathBuf>,
}

impl Machine {
    /// Gives `None` on a machine with no GPU, and an error on one whose GPU cannot be used.
    pub fn inspect(device: usize) -> Result<Option<Self>> {
        let gpu_count = Gpu::count()?;
        if gpu_count == 0 {
            return Ok(None);
        }
        let gpu = Gpu::open(device)?;
        let Compiler { nvrtc, cache: kernel_cache, .. } = Compiler::new(gpu.card.capability)?;
        let free_bytes = gpu.free_bytes()?;
        let driver = driver_version().unwrap_or_default();
        Ok(Some(Self { gpu_count, card: gpu.card.clone(), free_bytes, driver, nvrtc: nvrtc.version, kernel_cache }))
    }

    /// The bytes a second at which a kernel that does nothing else reads the GPU's memory.
    pub fn measure_bandwidth(device: usize) -> Result<f64> {
        Harness::new(Gpu::open(device)?)?.bandwidth()
    }
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    pub name: String,
    /// The worst sampled row's error, which is within the limit; or what went wrong.
    pub result: Result<f32>,
    pub time: Duration,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Timing {
    pub name: String,
    pub time: Result<Duration>,
    pub bytes: usize,
    pub fp8_flops: usize,
    pub bf16_flops: usize,
}

/// Checks kernels against the reference. Fails, after reporting the case at fault, if the GPU is lost.
pub fn check_kernels(options: &CheckOptions, mut report: impl FnMut(Outcome)) -> Result<()> {
    let (mut harness, cases) = select(options, |_| true)?;
    let launches = harness.launches_of(&cases)?;
    let gpu = harness.gpu.clone();
    CompilePool::during(&gpu.card, launches.iter().flatten(), |pool| {
        cases.into_iter().zip(&launches).try_for_each(|(case, launches)| {
            pool.wait_for(launches);
            let started = Instant::now();
            report(Outcome { result: harness.check(&case), time: started.elapsed(), name: case.name });
            gpu.stream().finish()
        })
    })
}

/// Times kernels at real models' shapes. Fails, after reporting the case at fault, if the GPU is lost.
pub fn time_kernels(options: &CheckOptions, mut report: impl FnMut(Timing)) -> Result<()> {
    let (mut harness, cases) = select(options, |case| case.size == Size::Timed)?;
    harness.compile_ahead(&cases)?;
    for case in cases {
        let Cost { bytes, fp8_flops, bf16_flops } = dry_run(&harness.gpu.card, &case.build)?.result.cost;
        report(Timing { time: harness.time(&case), name: case.name, bytes, fp8_flops, bf16_flops });
        harness.gpu.stream().finish()?;
    }
    Ok(())
}

fn select(options: &CheckOptions, wanted: impl Fn(&Case) -> bool) -> Result<(Harness, Vec<Case>)> {
    let harness = Harness::new(Gpu::open(options.device)?)?;
    let named = |case: &Case| options.only.is_empty() || options.only.iter().any(|part| case.name.contains(part));
    let allowed = |case: &Case| !options.except.contains(&case.name) && (!options.small || case.size == Size::Small);
    let cases = cases::all(&harness.gpu.card).into_iter().filter(|case| named(case) && allowed(case) && wanted(case));
    let cases = cases.skip(options.skip).collect();
    Ok((harness, cases))
}
