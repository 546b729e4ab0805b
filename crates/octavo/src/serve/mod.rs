//! `octavo serve`: from a command line to a server that answers, and from a signal to its end.
//!
//! `command_line` reads the flags into `args`, `setup` checks them and loads the model onto a `device`, and this
//! module runs the server around that. Of several `nodes`, only the first has a server.

mod api;
mod args;
mod command_line;
mod config_file;
mod device;
mod moe;
mod nodes;
mod progress;
mod setup;
mod signals;
mod sizing;
mod speculation;
mod text;
mod variables;
mod vllm;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use octavo_server::Server;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};

pub(crate) use self::args::ServeArgs;
use self::command_line::Findings;
pub(crate) use self::command_line::lengthen;
use self::setup::Setup;
use self::signals::StopSignals;
pub(crate) use self::sizing::{LimitArgs, Rank, RankArgs};
use self::variables::Variables;
use crate::logging;

/// Room for a benchmark's clients to connect all at once.
const LISTEN_BACKLOG: u32 = 4096;

pub(crate) fn run(words: &[String]) -> Result<()> {
    let began = Instant::now();
    let mut findings = Findings::default();
    let args = command_line::parse(words, &mut findings)?;
    logging::start(&args.log);
    args.files.export();
    let setup = Setup::new(args, Variables::of_process(), &mut findings);
    if setup.args.dry_run {
        setup.check_without_loading(&mut findings);
    }
    findings.notes.iter().for_each(|note| tracing::warn!("{note}"));
    if !findings.problems.is_empty() {
        findings.problems.iter().for_each(|problem| logging::fatal(problem));
        crate::exit(2);
    }
    if setup.args.dry_run {
        println!("no problem found");
        return Ok(());
    }
    if setup.layout().ranks > 1 {
        // SAFETY: the process has one thread.
        unsafe { octavo_cuda::export_group_variables(&setup.args.device.devices) };
    }
    let (setup, stop) = (Arc::new(setup), StopSignals::catch()?);
    let outcome = match setup.args.nodes.node_rank {
        0 => crate::block_on(serve(setup.clone(), stop, began)),
        _ => crate::block_on(follow(setup.clone(), stop)),
    };
    setup.cluster.leave(&outcome);
    outcome
}

/// A signal here stops node 0, whose running requests need this node until they have finished.
async fn follow(setup: Arc<Setup>, mut stop: StopSignals) -> Result<()> {
    let until_stopped = async {
        stop.next().await;
        if setup.cluster.ask_to_stop() {
            tracing::info!("stopping when node 0 does, or at a second signal");
            stop.next().await;
        }
    };
    let follower = setup.clone();
    let steps = async {
        let outcome = tokio::task::spawn_blocking(move || follower.follow()).await?;
        setup.cluster.ending().unwrap_or(outcome)
    };
    tokio::select! {
        outcome = setup.cluster.ended() => outcome,
        outcome = steps => outcome,
        error = setup.stalled() => Err(error),
        () = until_stopped => Ok(()),
    }
}

async fn asked_to_stop(setup: &Setup, stop: &mut StopSignals) {
    tokio::select! {
        () = stop.next() => {}
        () = setup.cluster.asked_to_stop() => {}
    }
}

async fn serve(setup: Arc<Setup>, mut stop: StopSignals, began: Instant) -> Result<()> {
    let listener = listen(&setup.args.api.host, setup.args.api.port)?;
    let address = listener.local_addr()?;
    let server = Server::start(listener, setup.server.clone())?;
    tracing::info!("octavo {} listening on http://{address}", env!("CARGO_PKG_VERSION"));

    let model = tokio::select! {
        model = setup.load() => model?,
        outcome = setup.cluster.ended() => return outcome,
        error = setup.stalled() => return Err(error),
        () = asked_to_stop(&setup, &mut stop) => {
            tracing::info!("stopped while loading");
            return Ok(());
        }
    };
    let engine = model.engine.clone();
    server.serve(model);
    tracing::info!("ready after {:.1} s; try: {}", began.elapsed().as_secs_f64(), curl_line(address, &setup.server));

    let grace = Duration::from_secs(setup.args.api.shutdown_timeout.into());
    let until_stopped = async {
        asked_to_stop(&setup, &mut stop).await;
        tracing::info!("stopping: running requests have {grace:?} to finish, or until a second signal");
        tokio::select! {
            () = server.shut_down(grace) => {}
            () = stop.next() => server.shut_down(Duration::ZERO).await,
        }
    };
    tokio::select! {
        biased;
        outcome = setup.cluster.ended() => {
            server.shut_down(Duration::ZERO).await;
            outcome
        }
        error = engine.died() => {
            server.shut_down(Duration::ZERO).await;
            bail!("the engine has stopped: {error}")
        }
        () = until_stopped => Ok(()),
    }
}

fn listen(host: &str, port: u16) -> Result<TcpListener> {
    // Where a name has both kinds of address, clients are likelier to try IPv4.
    let addresses = (host, port).to_socket_addrs().into_iter().flatten();
    let address =
        addresses.min_by_key(SocketAddr::is_ipv6).with_context(|| format!("--host {host:?} is not an address"))?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
    let listener = socket.and_then(|socket| {
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    });
    listener.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is in use; stop the program that holds it, or choose another --port")
        }
        _ => anyhow!("cannot listen on {address} ({error}); choose another --host or --port"),
    })
}

fn curl_line(mut address: SocketAddr, settings: &octavo_server::ServerSettings) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let key = if settings.api_keys.is_empty() { "" } else { r#" -H "Authorization: Bearer $KEY""# };
    let body = json!({"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 100});
    format!("curl http://{address}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'")
}
