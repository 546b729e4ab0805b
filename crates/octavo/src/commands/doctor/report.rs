//! The file that `doctor --report` writes: the machine, each check's result, and the kernels' times.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use octavo_cuda::{CheckOptions, Machine, Outcome, Timing, time_kernels};
use serde_json::{Value, json};

/// Keys may be added under the same version.
const VERSION: u32 = 1;

pub(super) struct DoctorReport {
    path: PathBuf,
    contents: Value,
}

impl DoctorReport {
    /// Writes the file at once, so that a bad path is refused before the checks run.
    pub(super) fn begin(path: &Path, machine: Option<&Machine>) -> Result<Self> {
        let contents = json!({
            "version": VERSION,
            "octavo": env!("CARGO_PKG_VERSION"),
            "machine": machine.map(describe),
            "checks": [],
            "timings": [],
        });
        let report = Self { path: path.into(), contents };
        report.save().map(|()| report)
    }

    /// Goes on with the file of a process that lost its GPU.
    pub(super) fn resume(path: &Path) -> Result<Self> {
        let contents: serde_json::Map<_, _> = serde_json::from_str(&crate::read_text(path)?)?;
        Ok(Self { path: path.into(), contents: contents.into() })
    }

    pub(super) fn add_check(&mut self, Outcome { name, result, time, .. }: &Outcome) {
        let seconds = time.as_millis() as f64 / 1e3;
        let entry = match result {
            Ok(error) => json!({"name": name, "seconds": seconds, "row_error": error}),
            Err(error) => json!({"name": name, "seconds": seconds, "failure": error.to_string()}),
        };
        self.push("checks", entry);
    }

    /// Leaves out the cases that failed their checks, since they may take the GPU with them.
    pub(super) fn add_timings(&mut self, options: CheckOptions) -> Result<()> {
        let checks = self.contents["checks"].as_array().into_iter().flatten();
        let failed = checks.filter(|check| check["failure"].is_string()).filter_map(|check| check["name"].as_str());
        let options = CheckOptions { except: failed.map(String::from).collect(), skip: 0, ..options };
        self.contents["read_bytes_per_second"] = Machine::measure_bandwidth(options.device)?.round().into();
        let ended = time_kernels(&options, |Timing { name, time, bytes, fp8_flops, bf16_flops, .. }| {
            let mut entry = json!({"name": name, "bytes": bytes, "fp8_flops": fp8_flops, "bf16_flops": bf16_flops});
            match time {
                Ok(time) => entry["micros"] = micros(time).into(),
                Err(error) => entry["failure"] = error.to_string().into(),
            }
            self.push("timings", entry);
        });
        self.save().and(ended.map_err(Into::into))
    }

    pub(super) fn save(&self) -> Result<()> {
        std::fs::write(&self.path, format!("{:#}\n", self.contents))
            .with_context(|| format!("cannot write the report {}", self.path.display()))
    }

    pub(super) fn push(&mut self, list: &str, entry: Value) {
        match &mut self.contents[list] {
            Value::Array(entries) => entries.push(entry),
            absent => *absent = json!([entry]),
        }
    }
}

pub(super) fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

fn describe(Machine { gpu_count, card, free_bytes, driver, nvrtc, .. }: &Machine) -> Value {
    json!({
        "gpus": gpu_count,
        "card": card,
        "free_bytes": free_bytes,
        "cuda": format!("{}.{}", driver.0, driver.1),
        "nvrtc": format!("{}.{}", nvrtc.0, nvrtc.1),
        "cublaslt": super::cublaslt_release(),
        "cpu": std::env::consts::ARCH,
        "cores": std::thread::available_parallelism().map_or(1, usize::from),
    })
}
