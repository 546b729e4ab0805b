//! Every node but node 0. It serves no API, and only repeats node 0's steps on its own ranks.

use std::sync::Arc;

use anyhow::Result;

use super::ranks;
use super::setup::Setup;
use super::signals::StopSignals;

/// A signal here stops node 0, whose running requests need this node until they have finished.
pub(super) async fn run(setup: Arc<Setup>, mut stop: StopSignals) -> Result<()> {
    let until_stopped = async {
        stop.next().await;
        if setup.cluster.ask_to_stop() {
            tracing::info!("stopping when node 0 does, or at a second signal");
            stop.next().await;
        }
    };
    let for_steps = setup.clone();
    let steps = async {
        let outcome = tokio::task::spawn_blocking(move || load_and_follow(&for_steps)).await?;
        // Where node 0 has gone, how it went says more than the error that its going caused here.
        setup.cluster.ending().map_or(outcome, |ending| Ok(ending?))
    };
    tokio::select! {
        ending = setup.cluster.ended() => Ok(ending?),
        outcome = steps => outcome,
        error = setup.stalled() => Err(error),
        () = until_stopped => Ok(()),
    }
}

fn load_and_follow(setup: &Setup) -> Result<()> {
    let (device, files) = ranks::prepare(setup)?;
    let sizes = setup.sizes(device, &files.model);
    let executor = ranks::start(setup, device, ranks::open(setup, device, &files)?, sizes)?;
    let on_ready = || {
        setup.progress.stop_watching();
        tracing::info!("node {} is ready, and runs the steps of node 0", setup.args.nodes.node_rank);
    };
    // Freeing a stuck GPU's memory never returns, and the process is about to end.
    let executor = Box::leak(executor);
    Ok(setup.cluster.follow(executor, setup.args.engine.step_deadline(device), on_ready)?)
}
