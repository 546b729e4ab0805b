//! `octavo doctor -tp N`: the all-reduce between this node's GPUs.

use anyhow::{Result, ensure};
use octavo_cuda::{GroupReport, check_group};

/// Call it before any thread starts.
pub(super) fn run(ranks: usize, devices: &[usize], small: bool) -> Result<()> {
    let devices = if devices.is_empty() { (0..ranks).collect() } else { devices.to_vec() };
    ensure!(devices.len() == ranks, "--devices names {} cards, but --tensor-parallel-size is {ranks}", devices.len());
    // SAFETY: the process has one thread.
    unsafe { octavo_cuda::export_group_variables(&devices) };
    let (mut passed, mut failed) = (0, 0);
    check_group(&devices, small, |report| match report {
        GroupReport::Passed { name, worst_error, times } => {
            passed += 1;
            println!("ok    {:5.2}%  {name}", 100.0 * worst_error);
            times.iter().for_each(|(tokens, time)| println!("{tokens:18} tokens: {time:.1?} to sum, add and norm"));
        }
        GroupReport::Failed { name, fault } => {
            failed += 1;
            println!("FAIL          {name}: {fault}");
        }
        GroupReport::Unavailable { name, reason } => println!("none          {name}: {reason}"),
    })?;
    ensure!(failed == 0, "a check failed; if NCCL passed, serve with --disable-custom-all-reduce");
    ensure!(passed > 0, "nothing can join these {ranks} ranks");
    println!("{ranks} ranks, out of step, agree with each other and with the reference");
    Ok(())
}
