//! `octavo serve`: from a command line to a server that answers, and from a signal to its end.
//!
//! The flags become a `setup`, which `validation` checks. Node 0 then runs the `server`, and any other node is a
//! `follower`. Each fetches the model's `files`, comes to an `agreement` with the other nodes, and starts its `ranks`
//! on the `cpu` or the `gpu`; node 0 puts an `engine` in front of them. A `dry_run` stops before the weights.

mod agreement;
mod cpu;
mod dry_run;
mod engine;
mod files;
mod follower;
mod gpu;
mod kv_events;
mod kv_transfer;
mod progress;
mod ranks;
mod server;
mod setup;
mod signals;
mod validation;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use octavo_transfer::IdleConnector;

use self::setup::Setup;
use self::signals::StopSignals;
use crate::flags::{self, Findings, ServeArgs, Variables};
use crate::logging;

pub(crate) fn run(words: &[String]) -> Result<()> {
    let began = Instant::now();
    let mut findings = Findings::default();
    let args = flags::parse::<ServeArgs>(words, &mut findings)?;
    logging::start(&args.log);
    let setup = Arc::new(Setup::new(args, Variables::of_process(), &mut findings));
    validation::check_flags(&setup, &mut findings);
    if setup.args.dry_run {
        let verdict = dry_run::check(&setup, &mut findings);
        findings.log_or_exit();
        println!("{verdict}");
        return Ok(());
    }
    findings.log_or_exit();
    if setup.ranks() > 1 {
        // SAFETY: the process has one thread.
        unsafe { octavo_cuda::export_group_variables(&setup.args.device.cards.devices) };
    }
    let stop = StopSignals::catch()?;
    // UCX patches the process's calls that map memory as it starts, so that comes before the threads that make them.
    let connector = setup.kv_transfer.clone().map(IdleConnector::open).transpose()?;
    logging::stop_blocking();
    let outcome = match setup.args.nodes.node_rank {
        0 => crate::block_on(server::run(setup.clone(), connector, stop, began)),
        _ => crate::block_on(follower::run(setup.clone(), stop)),
    };
    setup.cluster.leave(outcome.as_ref().err().map(|error| format!("{error:#}")));
    outcome
}
