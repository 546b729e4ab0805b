//! The decode server's side: it fills its host pool from a lease, before the request is queued.
//!
//! So the lease ends with the read, however long the request then waits for a slot.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use octavo_engine::{Engine, HashedPrompt, PinnedPages, Reservation};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::channel::{Channel, Confirm, Grant, LONG, Opening, SHORT};
use crate::metrics::{ConsumerMetrics, Counted};
use crate::nixl::{Piece, Reader};
use crate::warnings::Warnings;
use crate::{ConnectorSettings, Fingerprint, Secret, Ticket, TransferError, random_name};

/// Time for a lost SYN to be sent again. A machine that has gone sends no refusal.
const CONNECT_TIME: Duration = Duration::from_secs(4);

/// Why a request prefills here after all.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(
        "kv_transfer_params is not signed with this server's OCTAVO_KV_TRANSFER_SECRET; give all servers the same one"
    )]
    Unsigned,
    #[error("{0}")]
    Mismatched(String),
    #[error("the lease has ended, or its server has; if leases expire, raise kv_lease_duration there")]
    Expired,
    #[error(
        "the KV has not come within kv_lease_duration, {0:?}; if the host pool is full, raise --kv-offloading-size"
    )]
    Late(Duration),
    #[error("the side channel has failed: {0}")]
    Channel(#[from] io::Error),
    #[error(transparent)]
    Read(#[from] TransferError),
}

impl Failure {
    fn outcome(&self) -> &'static str {
        match self {
            Self::Unsigned => "unsigned",
            Self::Mismatched(_) => "mismatched",
            Self::Expired => "expired",
            Self::Late(_) => "late",
            Self::Channel(_) | Self::Read(_) => "failed",
        }
    }
}

pub struct Consumer {
    engine: Engine,
    secret: Secret,
    patience: Duration,
    fingerprint: Fingerprint,
    reader: Reader,
    runtime: Handle,
    warnings: Warnings,
    pub(crate) metrics: ConsumerMetrics,
}

impl Consumer {
    pub(crate) fn new(
        settings: &ConnectorSettings,
        engine: &Engine,
        fingerprint: Fingerprint,
        reader: Reader,
    ) -> Arc<Self> {
        Arc::new(Self {
            engine: engine.clone(),
            secret: settings.secret.clone(),
            patience: settings.lease_duration,
            fingerprint,
            reader,
            runtime: Handle::current(),
            warnings: Warnings::default(),
            metrics: ConsumerMetrics::new(),
        })
    }

    /// The requests that hold a [`Claim`].
    pub fn waiting(&self) -> usize {
        self.metrics.pulls.open()
    }

    /// None if the ticket is not genuine.
    pub fn accept(self: &Arc<Self>, ticket: Ticket) -> Option<Claim> {
        let mut counted = self.metrics.pulls.begin("cancelled");
        let Some(address) = ticket.verify(&self.secret) else {
            self.report(&Failure::Unsigned, "a prefill server", &mut counted);
            return None;
        };
        Some(Claim { consumer: self.clone(), address, lease: ticket.lease, is_opened: false, counted })
    }

    fn report(&self, failure: &Failure, server: &str, counted: &mut Counted) {
        counted.outcome = failure.outcome();
        self.warnings.log(counted.outcome, format_args!("prefilling here, with no KV from {server}: {failure}"));
    }

    async fn open(&self, address: SocketAddr, lease: String, claims: bool) -> io::Result<Channel<TcpStream>> {
        let stream = timeout(CONNECT_TIME, TcpStream::connect(address)).await??;
        stream.set_nodelay(true)?;
        let mut channel = Channel::new(stream, &self.secret);
        channel.send(&Opening { lease, claims, nonce: random_name() }).await?;
        Ok(channel)
    }

    /// Reads the pages that a reservation lacks, and gives their size.
    async fn read(&self, grant: &Grant, prompt: &HashedPrompt, reservation: &Reservation) -> Result<usize, Failure> {
        // The fingerprints agree on the number of parts, and on their one size.
        let bytes = self.engine.host_regions()[0].page_bytes;
        let pieces = reservation.lacking().iter().flat_map(|&index| {
            let parts = reservation.pinned().addresses(index).zip(&grant.pages[&prompt.hashes()[index]]);
            parts.map(move |(local, &remote)| Piece { local, remote, bytes })
        });
        let pieces = Vec::from_iter(pieces);
        let total = pieces.len() * bytes;
        self.reader.read(grant.metadata.clone(), pieces, reservation.pinned().clone()).await?;
        Ok(total)
    }
}

/// The right to read a lease. Dropping it releases the lease, whether or not it has been read.
pub struct Claim {
    consumer: Arc<Consumer>,
    address: SocketAddr,
    lease: String,
    /// From then on the lease ends with its connection.
    is_opened: bool,
    counted: Counted,
}

impl Claim {
    /// Gives the host pages of the first prompts, up to any failure. Each should be kept until its request has started.
    pub async fn pull(mut self, prompts: &[HashedPrompt]) -> Vec<PinnedPages> {
        let (began, patience) = (Instant::now(), self.consumer.patience);
        let mut pulled = Vec::new();
        match timeout(patience, self.try_pull(prompts, &mut pulled)).await.unwrap_or(Err(Failure::Late(patience))) {
            Ok(()) => self.counted.outcome = "done",
            Err(failure) => {
                self.consumer.report(&failure, &format!("the prefill server at {}", self.address), &mut self.counted);
            }
        }
        self.consumer.metrics.seconds.observe(began.elapsed().as_secs_f64());
        pulled
    }

    async fn try_pull(&mut self, prompts: &[HashedPrompt], pulled: &mut Vec<PinnedPages>) -> Result<(), Failure> {
        let consumer = &self.consumer;
        let mut channel = consumer.open(self.address, self.lease.clone(), true).await?;
        self.is_opened = true;
        if let Some(difference) = consumer.fingerprint.difference(&channel.receive(SHORT).await?) {
            return Err(Failure::Mismatched(difference));
        }
        let grant = channel.receive::<Option<Grant>>(LONG).await?.ok_or(Failure::Expired)?;
        for prompt in prompts {
            let leased = prompt.hashes().iter().take_while(|hash| grant.pages.contains_key(*hash)).count();
            let holds_pages = pulled.iter().any(|pages| pages.count() > 0);
            let reservation = consumer.engine.reserve_prefix(prompt, leased, holds_pages).await;
            consumer.warnings.check_room(reservation.pinned().count(), leased);
            if !reservation.lacking().is_empty() {
                let bytes = consumer.read(&grant, prompt, &reservation).await?;
                // Only now does an answer show that the pages were not given another use during the read.
                if !confirm(&mut channel).await? {
                    return Err(Failure::Expired);
                }
                consumer.metrics.bytes.inc_by(bytes as u64);
            }
            pulled.push(reservation.fill());
        }
        Ok(())
    }
}

/// A prefill server hangs up when a lease expires.
async fn confirm(channel: &mut Channel<TcpStream>) -> io::Result<bool> {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let answer = async {
        channel.send(&Confirm).await?;
        channel.receive(SHORT).await
    };
    match answer.await {
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => Ok(false),
        answer => answer,
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_opened {
            let (consumer, address, lease) = (self.consumer.clone(), self.address, std::mem::take(&mut self.lease));
            // If this fails too, the lease expires.
            self.consumer.runtime.spawn(async move { drop(consumer.open(address, lease, false).await) });
        }
    }
}
