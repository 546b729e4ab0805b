//! Moves a prompt's KV from a prefill server's host pool to a decode server's.
//!
//! The `producer` leases the prompt's pages and signs a `ticket`, which a router hands to the `consumer`. That claims
//! the lease over the side `channel`, compares `fingerprint`s, reads the pages that it lacks with `nixl`, and confirms
//! that the lease still holds. The engine then finds them in its host pool, or else prefills as it would have anyway.

mod channel;
mod consumer;
mod fingerprint;
mod metrics;
mod nixl;
mod producer;
mod ticket;
mod warnings;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use octavo_engine::Engine;
use prometheus_client::registry::Registry;
use tokio::net::TcpSocket;

pub use self::consumer::{Claim, Consumer};
pub use self::fingerprint::Fingerprint;
use self::nixl::{Agent, Reader};
pub use self::producer::Producer;
pub use self::ticket::{Secret, Ticket};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TransferError(String);

type Result<T, E = TransferError> = std::result::Result<T, E>;

#[derive(Clone)]
pub struct ConnectorSettings {
    /// Where decode servers reach this one, if it prefills for them.
    pub side_channel: Option<SocketAddr>,
    /// Whether it reads KV from prefill servers.
    pub consumes: bool,
    /// A lease lasts this long until it is claimed, and as long again from then. So may a decode server's pull.
    pub lease_duration: Duration,
    pub secret: Secret,
}

/// NIXL and the side channel's port, which are taken before the model loads so that a mistake costs no wait.
pub struct IdleConnector {
    settings: ConnectorSettings,
    agent: Agent,
    socket: Option<TcpSocket>,
}

impl IdleConnector {
    pub fn open(settings: ConnectorSettings) -> Result<Self> {
        let socket = settings.side_channel.map(producer::bind).transpose()?;
        Ok(Self { agent: Agent::start()?, settings, socket })
    }

    /// Registers the engine's host pool with NIXL, and serves on the current runtime.
    pub fn connect(self, engine: &Engine, mut fingerprint: Fingerprint) -> Result<Connector> {
        let Self { settings, mut agent, socket } = self;
        fingerprint.add_pages(engine);
        agent.register(engine.host_regions(), engine.capacity().host_pages)?;
        let metadata = agent.metadata()?;
        let reader = Reader::start(agent)?;
        let producer = socket.map(|socket| Producer::start(socket, &settings, engine, &fingerprint, metadata));
        let consumer = settings.consumes.then(|| Consumer::new(&settings, engine, fingerprint, reader));
        Ok(Connector { producer: producer.transpose()?, consumer })
    }
}

/// A server's roles. The default has none.
#[derive(Default)]
pub struct Connector {
    pub producer: Option<Arc<Producer>>,
    pub consumer: Option<Arc<Consumer>>,
}

impl Connector {
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.producer.iter().for_each(|producer| producer.metrics.register(registry));
        self.consumer.iter().for_each(|consumer| consumer.metrics.register(registry));
    }
}

fn random_name() -> String {
    let bytes = ring::rand::generate::<[u8; 16]>(&ring::rand::SystemRandom::new());
    hex::encode(bytes.expect("the system has random numbers").expose())
}
