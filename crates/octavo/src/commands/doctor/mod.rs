//! `octavo doctor`: the driver, the libraries and the card, then every kernel against the reference.

mod generated;
mod layouts;
mod ranks;
mod report;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use octavo_cuda::{CheckOptions, Machine, check_kernels};

use self::report::DoctorReport;

#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    #[command(flatten)]
    selection: Selection,
    /// Only the mini models' shapes
    #[arg(long)]
    small: bool,
    /// Time the kernels too, and write the machine, the checks and the times to this JSON file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// In place of the kernels, stress the collectives between this many GPUs; with --report, also serve a generated model under each layout [short: -tp]
    #[arg(long, value_name = "RANKS", conflicts_with = "only", value_parser = value_parser!(u8).range(1..))]
    tensor_parallel_size: Option<u8>,
}

/// Which kernels, on which GPU.
#[derive(clap::Args)]
pub(crate) struct Selection {
    /// The GPU's index, or with `doctor -tp` each rank's, such as 0,1 [default: the first]
    #[arg(long, value_name = "CARDS", value_delimiter = ',')]
    devices: Vec<usize>,
    /// Only the cases whose names hold one of these
    #[arg(long, num_args = 1.., value_name = "TEXT")]
    only: Vec<String>,
    /// How many cases an earlier process got through before one took the GPU from it
    #[arg(long, default_value_t = 0, hide = true)]
    skip: usize,
    /// How many of the skipped cases failed
    #[arg(long, default_value_t = 0, hide = true)]
    failed: usize,
}

impl Selection {
    pub(crate) fn device(&self) -> Result<usize> {
        ensure!(self.devices.len() <= 1, "--devices names {} cards, but kernels run on one", self.devices.len());
        Ok(self.devices.first().copied().unwrap_or(0))
    }

    /// Takes the first card, so call [`Self::device`] beforehand to refuse more than one.
    pub(crate) fn options(&self, small: bool) -> CheckOptions {
        let device = self.devices.first().copied().unwrap_or(0);
        CheckOptions { device, only: self.only.clone(), except: Vec::new(), small, skip: self.skip }
    }

    fn is_resumed(&self) -> bool {
        self.skip > 0
    }

    /// The cases that passed and failed in earlier processes.
    pub(crate) fn counts_so_far(&self) -> (usize, usize) {
        (self.skip.saturating_sub(self.failed), self.failed)
    }

    /// A kernel that traps leaves this process no usable GPU, so a new one runs the cases that are left and gives the
    /// verdict on all. This returns unless that process has reported a failure itself.
    pub(crate) fn resume_after(&self, passed: usize, failed: usize) -> Result<()> {
        let is_count =
            |word: &OsString| ["--skip=", "--failed="].iter().any(|it| word.to_string_lossy().starts_with(it));
        let mut rest = Command::new(std::env::current_exe()?);
        rest.args(std::env::args_os().skip(1).filter(|word| !is_count(word)));
        rest.args([format!("--skip={}", passed + failed), format!("--failed={failed}")]);
        if rest.status().context("cannot start a process for the remaining cases")?.code() == Some(1) {
            crate::exit(1);
        }
        Ok(())
    }
}

pub(crate) fn run(args: &DoctorArgs) -> Result<()> {
    let selection = &args.selection;
    if let Some(ranks) = args.tensor_parallel_size {
        return ranks::run(ranks.into(), &selection.devices, args.small, args.report.as_deref());
    }
    let device = selection.device()?;
    let machine = Machine::inspect(device)?;
    let open = |path| {
        if selection.is_resumed() { DoctorReport::resume(path) } else { DoctorReport::begin(path, machine.as_ref()) }
    };
    let mut report = args.report.as_deref().map(open).transpose()?;
    let Some(machine) = machine else {
        if device > 0 || !selection.only.is_empty() {
            bail!("there is no NVIDIA GPU to check; see nvidia-smi, and in Docker pass --gpus all");
        }
        println!("There is no NVIDIA GPU, so `octavo serve` will run on the CPU and there are no kernels to check.");
        return Ok(());
    };
    if !selection.is_resumed() {
        describe(&machine, device);
    }
    let (mut passed, mut failed) = selection.counts_so_far();
    let mut worst = 0f32;
    let ended = check_kernels(&selection.options(args.small), |outcome| {
        report.iter_mut().for_each(|report| report.add_check(&outcome));
        match outcome.result {
            Ok(error) => {
                passed += 1;
                worst = worst.max(error);
                println!("ok    {:5.2}%  {}", 100.0 * error, outcome.name);
            }
            Err(error) => {
                failed += 1;
                println!("FAIL          {}: {error}", outcome.name);
            }
        }
    });
    report.iter().try_for_each(DoctorReport::save)?;
    match ended {
        Err(_) if failed > selection.counts_so_far().1 => selection.resume_after(passed, failed)?,
        ended => {
            ended?;
            if let Some(report) = &mut report {
                println!("timing the kernels for the report");
                report.add_timings(selection.options(args.small))?;
            }
        }
    }
    if failed > 0 {
        bail!("{failed} of {} checks failed; do not serve with the kernels that they name", passed + failed);
    }
    if passed == 0 {
        bail!("no check's name holds any of {:?}", selection.only);
    }
    println!("{passed} checks passed; the worst row is {:.2}% from the reference", 100.0 * worst);
    Ok(())
}

fn describe(machine: &Machine, device: usize) {
    let Machine { gpu_count, card, free_bytes, driver, nvrtc, kernel_cache, .. } = machine;
    println!("GPU {device} of {gpu_count}: {card}, {:.1} GiB free", *free_bytes as f64 / f64::from(1 << 30));
    let cublaslt = cublaslt_release().map_or("no cuBLASLt".into(), |release| format!("cuBLASLt {release}"));
    println!("driver for CUDA {}.{}, NVRTC {}.{}, {cublaslt}", driver.0, driver.1, nvrtc.0, nvrtc.1);
    match kernel_cache {
        Some(folder) => println!("kernels are cached in {}", folder.display()),
        None => println!("kernels are not cached; set OCTAVO_CACHE_DIR"),
    }
}

fn cublaslt_release() -> Option<String> {
    octavo_cuda::cublaslt_version().map(|version| format!("{}.{}", version / 10_000, version / 100 % 100))
}
