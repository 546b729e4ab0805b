//! The prefill server's side: it leases host pages, and answers the side channel.
//!
//! Each lease has a timer of its own, which runs whether or not the engine does.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use octavo_engine::{Engine, HashedPrompt, PageHash, PinnedPages};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use crate::channel::{Channel, Confirm, Grant, Opening, SHORT};
use crate::metrics::{Counted, ProducerMetrics};
use crate::warnings::Warnings;
use crate::{ConnectorSettings, Fingerprint, Result, Secret, Ticket, TransferError, random_name};

const LISTEN_BACKLOG: u32 = 4096;
/// How long a connection has to show that it knows the secret.
const OPENING_TIME: Duration = Duration::from_secs(10);
/// The pause after a failure to accept, such as for a lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

struct Lease {
    prompts: Vec<(Vec<PageHash>, PinnedPages)>,
    counted: Counted,
}

pub struct Producer {
    engine: Engine,
    address: SocketAddr,
    secret: Secret,
    duration: Duration,
    fingerprint: Fingerprint,
    metadata: Vec<u8>,
    /// A claimed lease belongs to its connection.
    unclaimed: Mutex<HashMap<String, Lease>>,
    warnings: Warnings,
    pub(crate) metrics: ProducerMetrics,
}

/// It does not listen yet, so a ticket of an earlier process is refused at once while the model loads.
pub(crate) fn bind(address: SocketAddr) -> Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
    let bound = socket.and_then(|socket| socket.set_reuseaddr(true).and(socket.bind(address)).map(|()| socket));
    bound.map_err(|error| cannot_listen(address, &error))
}

fn cannot_listen(address: SocketAddr, error: &io::Error) -> TransferError {
    TransferError(format!(
        "cannot listen for decode servers on {address} ({error}); \
         choose another VLLM_NIXL_SIDE_CHANNEL_HOST or VLLM_NIXL_SIDE_CHANNEL_PORT"
    ))
}

impl Producer {
    pub(crate) fn start(
        socket: TcpSocket,
        settings: &ConnectorSettings,
        engine: &Engine,
        fingerprint: &Fingerprint,
        metadata: Vec<u8>,
    ) -> Result<Arc<Self>> {
        let address = socket.local_addr().map_err(|error| TransferError(format!("the side channel: {error}")))?;
        let listener = socket.listen(LISTEN_BACKLOG).map_err(|error| cannot_listen(address, &error))?;
        tracing::info!("decode servers can claim KV at {address}");
        let producer = Arc::new(Self {
            engine: engine.clone(),
            address,
            secret: settings.secret.clone(),
            duration: settings.lease_duration,
            fingerprint: fingerprint.clone(),
            metadata,
            unclaimed: Mutex::default(),
            warnings: Warnings::default(),
            metrics: ProducerMetrics::new(),
        });
        tokio::spawn(producer.clone().listen(listener));
        Ok(producer)
    }

    /// The leases that have not ended.
    pub fn leases(&self) -> usize {
        self.metrics.leases.open()
    }

    /// Leases what the host has of prompts that have just been computed, if that is anything.
    pub async fn lease(self: &Arc<Self>, prompts: &[HashedPrompt]) -> Option<Ticket> {
        let mut pinned = Vec::new();
        let pin_all = async {
            for prompt in prompts {
                let pages = self.engine.pin_prefix(prompt).await;
                self.warnings.check_room(pages.count(), prompt.hashes().len());
                pinned.extend((pages.count() > 0).then(|| (prompt.hashes()[..pages.count()].to_vec(), pages)));
            }
        };
        if timeout(self.duration, pin_all).await.is_err() {
            let message =
                format_args!("KV has not reached the host pool within kv_lease_duration, so a decode server prefills");
            self.warnings.log("late", message);
        }
        if pinned.is_empty() {
            return None;
        }
        let name = random_name();
        let lease = Lease { prompts: pinned, counted: self.metrics.leases.begin("expired") };
        self.unclaimed.lock().unwrap_or_else(PoisonError::into_inner).insert(name.clone(), lease);
        let (producer, expiring) = (self.clone(), name.clone());
        tokio::spawn(async move {
            sleep(producer.duration).await;
            drop(producer.take(&expiring));
        });
        Some(Ticket::sign(&self.secret, self.address, name))
    }

    fn take(&self, name: &str) -> Option<Lease> {
        self.unclaimed.lock().unwrap_or_else(PoisonError::into_inner).remove(name)
    }

    async fn listen(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                // The decode server reports what goes wrong with a connection.
                Ok((stream, _)) => drop(tokio::spawn(self.clone().answer(stream))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn answer(self: Arc<Self>, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut channel = Channel::new(stream, &self.secret);
        let Opening { lease, claims, .. } = timeout(OPENING_TIME, channel.receive(SHORT)).await??;
        let mut lease = self.take(&lease);
        lease.iter_mut().for_each(|lease| lease.counted.outcome = "released");
        if claims && timeout(self.duration, self.serve(&mut channel, lease.as_mut())).await.is_err() {
            lease.iter_mut().for_each(|lease| lease.counted.outcome = "expired");
        }
        Ok(())
    }

    /// Ends when the decode server hangs up.
    async fn serve(&self, channel: &mut Channel<TcpStream>, lease: Option<&mut Lease>) -> io::Result<()> {
        channel.send(&self.fingerprint).await?;
        let grant = lease.as_deref().map(|lease| self.grant(lease));
        channel.send(&grant).await?;
        let Some(lease) = lease else { return Ok(()) };
        loop {
            let Confirm = channel.receive(SHORT).await?;
            lease.counted.outcome = "read";
            let is_valid = lease.prompts.iter().all(|(_, pages)| pages.are_valid());
            channel.send(&is_valid).await?;
        }
    }

    fn grant(&self, lease: &Lease) -> Grant {
        let pages = lease.prompts.iter().flat_map(|(hashes, pages)| {
            hashes.iter().enumerate().map(|(index, &hash)| (hash, pages.addresses(index).collect()))
        });
        Grant { metadata: self.metadata.clone(), pages: pages.collect() }
    }
}
