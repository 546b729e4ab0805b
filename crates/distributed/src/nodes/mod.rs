//! One model on several nodes. Node 0 schedules and serves the API, and the others run the same `steps`.
//!
//! Each other node keeps one connection to node 0, from the `rendezvous` until either ends. It carries the steps, what
//! ranks exchange on the host, and heartbeats, so that one node's end is soon every node's.

mod message;
mod rendezvous;
mod steps;

use std::io::{BufReader, ErrorKind, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use octavo_protocol::TransferEnd;
use tokio::sync::{Notify, SetOnce};

use self::message::Message;
pub(crate) use self::steps::Followers;
use crate::{GroupError, NodeGroup, Parts};

const HEARTBEAT: Duration = Duration::from_millis(250);
/// A node that has said nothing for this long is paused or unreachable.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct NodeSettings {
    pub nnodes: usize,
    pub node_rank: usize,
    /// Where node 0 listens for the others.
    pub master_addr: String,
    pub master_port: u16,
    /// How long nodes wait for each other to join.
    pub timeout: Duration,
}

/// This node's connections to the others. With one node there are none, and nothing waits.
pub struct Cluster {
    settings: NodeSettings,
    on_wait: Box<dyn Fn() + Send + Sync>,
    /// Node 0's peers are all the other nodes. Every other node's only peer is node 0.
    peers: OnceLock<Vec<Peer>>,
    /// How the first peer to go has ended. Only node 0 may go without an error.
    ending: SetOnce<Result<(), GroupError>>,
    stop_request: Notify,
}

struct Peer {
    node: usize,
    stream: Mutex<TcpStream>,
    parts: Mutex<Receiver<Parts>>,
    /// Orders from node 0, or outputs from another.
    step_messages: Mutex<Receiver<Message>>,
    transfer_ends: Mutex<Receiver<Vec<TransferEnd>>>,
}

impl Cluster {
    /// `on_wait` is called a few times a second while this node waits for a peer that is alive.
    pub fn new(settings: NodeSettings, on_wait: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            settings,
            on_wait: Box::new(on_wait),
            peers: OnceLock::new(),
            ending: SetOnce::new(),
            stop_request: Notify::new(),
        })
    }

    /// The ranks that this node runs, out of `ranks` on all nodes.
    pub fn own_ranks(&self, ranks: usize) -> Range<usize> {
        let each = ranks / self.settings.nnodes;
        self.settings.node_rank * each..(self.settings.node_rank + 1) * each
    }

    /// How this node's ranks reach those of other nodes, if there are any.
    pub fn node_group(self: &Arc<Self>) -> Option<Arc<dyn NodeGroup>> {
        (self.settings.nnodes > 1).then(|| self.clone() as _)
    }

    /// Waits for all nodes, and starts the heartbeat.
    pub fn join(self: &Arc<Self>) -> Result<(), GroupError> {
        if self.settings.nnodes == 1 {
            return Ok(());
        }
        let first_peer = usize::from(self.settings.node_rank == 0);
        let streams = rendezvous::connect(&self.settings)?.into_iter().zip(first_peer..);
        let peers = streams.map(|(stream, node)| self.start_peer(node, stream)).collect::<Result<_, _>>()?;
        self.peers.get_or_init(|| peers);
        let cluster = self.clone();
        std::thread::Builder::new().name("heartbeat".into()).spawn(move || {
            loop {
                cluster.broadcast(&Message::Heartbeat);
                std::thread::sleep(HEARTBEAT);
            }
        })?;
        Ok(())
    }

    fn start_peer(self: &Arc<Self>, node: usize, stream: TcpStream) -> Result<Peer, GroupError> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(self.longest_silence()))?;
        stream.set_write_timeout(Some(self.longest_silence()))?;
        let (to_parts, parts) = channel();
        let (to_steps, step_messages) = channel();
        let (to_ends, ends) = channel();
        let incoming = stream.try_clone()?;
        let cluster = self.clone();
        std::thread::Builder::new().name(format!("node-{node}")).spawn(move || {
            let ending = cluster.listen(node, incoming, &to_parts, &to_steps, &to_ends);
            let _ = cluster.ending.set(ending.map_err(GroupError));
        })?;
        Ok(Peer {
            node,
            stream: stream.into(),
            parts: parts.into(),
            step_messages: step_messages.into(),
            transfer_ends: ends.into(),
        })
    }

    fn longest_silence(&self) -> Duration {
        self.settings.timeout.min(LONGEST_SILENCE)
    }

    /// Sorts a peer's messages until that peer goes, and says how it went.
    fn listen(
        &self,
        node: usize,
        stream: TcpStream,
        parts: &Sender<Parts>,
        steps: &Sender<Message>,
        transfer_ends: &Sender<Vec<TransferEnd>>,
    ) -> Result<(), String> {
        let mut stream = BufReader::new(stream);
        loop {
            match message::read(&mut stream).map_err(|error| error.kind()) {
                Ok(Message::Heartbeat) => {}
                Ok(Message::Parts(new)) => drop(parts.send(new)),
                Ok(order @ (Message::Submit(_) | Message::SupplyMasks(_) | Message::Collect { .. })) if node == 0 => {
                    drop(steps.send(order))
                }
                Ok(order @ Message::Transfer(_)) if node == 0 => drop(steps.send(order)),
                Ok(Message::TransferEnds(ends)) if node > 0 => drop(transfer_ends.send(ends)),
                Ok(outputs @ Message::Outputs(_)) if node > 0 => drop(steps.send(outputs)),
                Ok(Message::StopRequest) => self.stop_request.notify_one(),
                Ok(Message::Stopped) if node == 0 => return Ok(()),
                Ok(Message::Stopped) => return Err(format!("node {node} was stopped")),
                Ok(Message::Failed(error)) => return Err(format!("node {node} has failed: {error}")),
                Ok(_) | Err(ErrorKind::InvalidData) => {
                    return Err(format!("node {node} sent a message that is not valid"));
                }
                Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                    return Err(format!("node {node} has been silent for {:?}", self.longest_silence()));
                }
                Err(_) => return Err(format!("node {node} has died, or the connection to it is lost")),
            }
        }
    }

    fn peers(&self) -> &[Peer] {
        self.peers.get().map_or(&[], Vec::as_slice)
    }

    /// A peer that cannot be written to cannot be heard either, which `listen` reports.
    fn broadcast(&self, message: &Message) {
        let bytes = message::encode(message);
        for peer in self.peers() {
            let _ = peer.stream.lock().unwrap_or_else(PoisonError::into_inner).write_all(&bytes);
        }
    }

    /// Waits for as long as the peer is alive, since that peer keeps its own deadlines.
    fn receive<T>(&self, peer: &Peer, queue: &Mutex<Receiver<T>>) -> Result<T, GroupError> {
        let queue = queue.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            match queue.recv_timeout(HEARTBEAT) {
                Ok(received) => return Ok(received),
                Err(RecvTimeoutError::Timeout) => (self.on_wait)(),
                Err(RecvTimeoutError::Disconnected) => {
                    let reason = self.ending().and_then(Result::err);
                    return Err(reason.unwrap_or_else(|| GroupError(format!("node {} has stopped", peer.node))));
                }
            }
        }
    }

    /// Fails on every node unless all have the same value for each name.
    pub fn agree(&self, facts: &[(&str, String)]) -> Result<(), GroupError> {
        let all = self.gather(facts.iter().map(|(_, value)| Arc::new(value.clone().into())).collect())?;
        for (index, value) in all.iter().enumerate() {
            let (node, fact) = (index / facts.len(), index % facts.len());
            let name = facts[fact].0;
            let [theirs, first] = [value, &all[fact]].map(|bytes| String::from_utf8_lossy(bytes));
            if theirs != first {
                return Err(GroupError(format!(
                    "all nodes need the same {name}, but node {node} has {theirs} and node 0 has {first}"
                )));
            }
        }
        Ok(())
    }

    /// How another node has gone, if one has.
    pub fn ending(&self) -> Option<Result<(), GroupError>> {
        self.ending.get().cloned()
    }

    /// Waits until another node has gone, and says how.
    pub async fn ended(&self) -> Result<(), GroupError> {
        self.ending.wait().await.clone()
    }

    /// Waits until another node calls [`Self::ask_to_stop`].
    pub async fn asked_to_stop(&self) {
        self.stop_request.notified().await;
    }

    /// Asks node 0 to let running requests finish and then stop. False if the nodes have not met yet.
    pub fn ask_to_stop(&self) -> bool {
        self.broadcast(&Message::StopRequest);
        !self.peers().is_empty()
    }

    /// Tells the other nodes that this one is ending, and with what error, if any.
    pub fn leave(&self, error: Option<String>) {
        self.broadcast(&error.map_or(Message::Stopped, Message::Failed));
    }
}

impl NodeGroup for Cluster {
    fn gather(&self, mut parts: Parts) -> Result<Parts, GroupError> {
        if self.settings.node_rank > 0 {
            self.broadcast(&Message::Parts(std::mem::take(&mut parts)));
        }
        for peer in self.peers() {
            parts.extend(self.receive(peer, &peer.parts)?);
        }
        if self.settings.node_rank == 0 {
            self.broadcast(&Message::Parts(parts.clone()));
        }
        Ok(parts)
    }
}
