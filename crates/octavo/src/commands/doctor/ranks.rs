//! `octavo doctor -tp N`: the collectives between this node's GPUs and, for a report, a model under each layout.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use octavo_cuda::{GroupReport, Machine, check_group};
use serde_json::{Value, json};

use super::layouts::{self, LayoutResult};
use super::report::{DoctorReport, micros};

/// Call it before any thread starts.
pub(super) fn run(ranks: usize, devices: &[usize], small: bool, report: Option<&Path>) -> Result<()> {
    let devices = if devices.is_empty() { (0..ranks).collect() } else { devices.to_vec() };
    ensure!(devices.len() == ranks, "--devices names {} cards, but --tensor-parallel-size is {ranks}", devices.len());
    ensure!(ranks > 1 || report.is_none(), "one rank has no layouts to report on; drop --tensor-parallel-size");
    // SAFETY: the process has one thread.
    unsafe { octavo_cuda::export_group_variables(&devices) };
    let begin = |path| {
        let machine = Machine::inspect(devices[0])?.context("there is no NVIDIA GPU to check; see nvidia-smi")?;
        DoctorReport::begin(path, Some(&machine))
    };
    let mut report = report.map(begin).transpose()?;
    let connected = check_connections(&devices, small, |entry| {
        report.iter_mut().for_each(|it| it.push("connections", entry.clone()))
    });
    report.iter().try_for_each(DoctorReport::save)?;
    connected?;
    println!("{ranks} ranks, out of step, agree with each other and with the reference");
    let Some(mut report) = report else { return Ok(()) };
    let served = check_layouts(&devices, small, |entry| report.push("layouts", entry));
    report.save().and(served)
}

fn check_connections(devices: &[usize], small: bool, mut record: impl FnMut(Value)) -> Result<()> {
    let (mut passed, mut failed) = (0, 0);
    check_group(devices, small, |report| match report {
        GroupReport::Passed { name, worst_error, times } => {
            passed += 1;
            println!("ok    {:5.2}%  {name}", 100.0 * worst_error);
            times.iter().for_each(|(tokens, time)| println!("{tokens:18} tokens: {time:.1?} to sum, add and norm"));
            let times = times.iter().map(|&(tokens, time)| json!({"tokens": tokens, "micros": micros(time)}));
            record(json!({"name": name, "row_error": worst_error, "all_reduces": Value::from_iter(times)}));
        }
        GroupReport::Failed { name, fault } => {
            failed += 1;
            println!("FAIL          {name}: {fault}");
            record(json!({"name": name, "failure": fault}));
        }
        GroupReport::Unavailable { name, reason } => {
            println!("none          {name}: {reason}");
            record(json!({"name": name, "unavailable": reason}));
        }
    })?;
    ensure!(failed == 0, "a check failed; if NCCL passed, serve with --disable-custom-all-reduce");
    ensure!(passed > 0, "nothing can join these {} ranks", devices.len());
    Ok(())
}

fn check_layouts(devices: &[usize], small: bool, mut record: impl FnMut(Value)) -> Result<()> {
    let mut failed = Vec::new();
    let judged = |result: LayoutResult| {
        let LayoutResult { error, limit, .. } = result;
        ensure!(error <= limit, "its log-probabilities are {error:.3} from one rank's, and the limit is {limit:.3}");
        Ok(result)
    };
    crate::block_on(layouts::check(devices, small, |flags, result| match result.and_then(judged) {
        Ok(LayoutResult { error, limit, prefill, decode_step }) => {
            println!("ok    {error:6.3}  {flags}: {prefill:.1?} to the first token, then {decode_step:.1?} for each");
            let (prefill, decode_step) = (micros(prefill), micros(decode_step));
            record(
                json!({"flags": flags, "error": error, "limit": limit, "prefill_micros": prefill, "decode_micros": decode_step}),
            );
        }
        Err(error) => {
            println!("FAIL          {flags}: {error:#}");
            record(json!({"flags": flags, "failure": format!("{error:#}")}));
            failed.push(flags.to_string());
        }
    }))?;
    ensure!(failed.is_empty(), "do not serve on this node with {}", failed.join(", or with "));
    println!("a generated DeepSeek gives one rank's results under every layout");
    Ok(())
}
