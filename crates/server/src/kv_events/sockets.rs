//! Finds peers, by listening or by calling, and gives each a task of its own.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::{Listener, ListenerExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;

use super::endpoint::{Endpoint, plain_host};
use super::feed::Feed;
use super::peers::{self, Role};
use super::zmtp::in_time;

/// Further peers wait, so that they cannot take the API's file descriptors.
const MAX_PEERS: usize = 256;
const CALL_INTERVAL: Duration = Duration::from_millis(250);

/// Gives the endpoint with the port that it got.
pub(super) async fn listen(endpoint: &Endpoint, role: Role, feed: Arc<Feed>) -> io::Result<Endpoint> {
    match endpoint {
        Endpoint::Tcp { host, port } => {
            let listener = TcpListener::bind((plain_host(host), *port)).await?;
            let bound = Endpoint::Tcp { host: host.clone(), port: listener.local_addr()?.port() };
            let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
            tokio::spawn(accept(listener, Warnings::about(&bound), role, feed));
            Ok(bound)
        }
        Endpoint::Ipc { path } => {
            remove_if_abandoned(path).await?;
            tokio::spawn(accept(UnixListener::bind(path)?, Warnings::about(endpoint), role, feed));
            Ok(endpoint.clone())
        }
    }
}

/// A socket's file outlives its process.
async fn remove_if_abandoned(path: &str) -> io::Result<()> {
    let is_socket = std::fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket && UnixStream::connect(path).await.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        std::fs::remove_file(path)?;
    }
    Ok(())
}

async fn accept(mut listener: impl Listener, mut warnings: Warnings, role: Role, feed: Arc<Feed>) {
    let mut peers = JoinSet::new();
    loop {
        tokio::select! {
            (stream, _) = listener.accept(), if peers.len() < MAX_PEERS => {
                let feed = feed.clone();
                peers.spawn(async move { peers::serve(stream, role, &feed).await });
            }
            Some(ending) = peers.join_next() => {
                if let Ok(Err(error)) = ending && matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::TimedOut) {
                    warnings.give(format!("dropped a peer, since {error}"));
                }
            }
        }
    }
}

/// Publishes to the subscriber at a TCP endpoint, whenever it is there.
pub(super) async fn call(endpoint: Endpoint, feed: Arc<Feed>) {
    let Endpoint::Tcp { host, port } = &endpoint else { return };
    let mut warnings = Warnings::about(&endpoint);
    loop {
        let session = async {
            let stream = in_time(TcpStream::connect((plain_host(host), *port))).await?;
            stream.set_nodelay(true)?;
            peers::serve(stream, Role::Publish, &feed).await
        };
        if let Err(error) = session.await {
            let fix = format!("to listen instead, write tcp://*:{port}");
            warnings.give(format!("no subscriber takes them ({error}), and octavo will keep calling; {fix}"));
        }
        tokio::time::sleep(CALL_INTERVAL).await;
    }
}

/// ZeroMQ tries again several times a second, so a warning is not repeated.
struct Warnings {
    endpoint: Endpoint,
    last: String,
}

impl Warnings {
    fn about(endpoint: &Endpoint) -> Self {
        Self { endpoint: endpoint.clone(), last: String::new() }
    }

    fn give(&mut self, warning: String) {
        if warning != self.last {
            tracing::warn!("KV events at {}: {warning}", self.endpoint);
            self.last = warning;
        }
    }
}
