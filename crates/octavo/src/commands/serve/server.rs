//! Node 0: it listens at once, loads the model meanwhile, and serves until a signal comes or something fails.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use octavo_server::{Server, ServerSettings};
use octavo_transfer::IdleConnector;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};

use super::engine;
use super::setup::Setup;
use super::signals::StopSignals;

/// Room for a benchmark's clients to connect all at once.
const LISTEN_BACKLOG: u32 = 4096;

pub(super) async fn run(
    setup: Arc<Setup>,
    connector: Option<IdleConnector>,
    mut stop: StopSignals,
    began: Instant,
) -> Result<()> {
    let listener = listen(&setup.args.api.host, setup.args.api.port)?;
    let address = listener.local_addr()?;
    let server = Server::start(listener, setup.server.clone())?;
    tracing::info!("octavo {} listening on http://{address}", env!("CARGO_PKG_VERSION"));

    let model = tokio::select! {
        model = engine::load(&setup, connector) => model?,
        ending = setup.cluster.ended() => return Ok(ending?),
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
        ending = setup.cluster.ended() => {
            server.shut_down(Duration::ZERO).await;
            Ok(ending?)
        }
        error = engine.died() => {
            server.shut_down(Duration::ZERO).await;
            bail!("the engine has stopped: {error}")
        }
        () = until_stopped => Ok(()),
    }
}

async fn asked_to_stop(setup: &Setup, stop: &mut StopSignals) {
    tokio::select! {
        () = stop.next() => {}
        () = setup.cluster.asked_to_stop() => {}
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

fn curl_line(mut address: SocketAddr, settings: &ServerSettings) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let key = if settings.api_keys.is_empty() { "" } else { r#" -H "Authorization: Bearer $KEY""# };
    let body = json!({"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 100});
    format!("curl http://{address}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'")
}
