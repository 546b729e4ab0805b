//! One model on several nodes. Node 0 schedules and serves the API, and the others run the same `steps`.
//!
//! Each other node keeps one connection to node 0, from the `rendezvous` until either ends. It carries the steps, what
//! ranks exchange on the host, and signs of life, so that one node's end is soon every node's.

mod args;
mod rendezvous;
mod steps;
mod wire;

use std::io::{BufReader, ErrorKind, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use octavo_distributed::{GroupError, NodeGroup, Parts};
use tokio::sync::{Notify, watch};

pub(super) use self::args::NodeArgs;
use self::wire::Message;
use super::progress::Progress;

const HEARTBEAT: Duration = Duration::from_millis(250);
/// A node that has said nothing for this long is paused or cut off.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// With one node, none of its methods does anything.
pub(super) struct Cluster {
    args: NodeArgs,
    progress: Arc<Progress>,
    /// Node 0 has one for each other node, and those have one for node 0.
    peers: OnceLock<Vec<Peer>>,
    /// What the first peer to go has said or shown. Only node 0 may go without an error.
    ending: watch::Sender<Option<Result<(), String>>>,
    leaving: Notify,
}

struct Peer {
    node: usize,
    to: Mutex<TcpStream>,
    parts: Mutex<Receiver<Parts>>,
    orders: Mutex<Receiver<Message>>,
}

impl Cluster {
    pub(super) fn new(args: NodeArgs, progress: Arc<Progress>) -> Arc<Self> {
        let (peers, ending) = (OnceLock::new(), watch::Sender::new(None));
        Arc::new(Self { args, progress, peers, ending, leaving: Notify::new() })
    }

    /// This node's part of all the ranks.
    pub(super) fn own_ranks(&self, ranks: usize) -> Range<usize> {
        let each = ranks / self.args.nnodes;
        self.args.node_rank * each..(self.args.node_rank + 1) * each
    }

    /// For the device's ranks.
    pub(super) fn nodes(self: &Arc<Self>) -> Option<Arc<dyn NodeGroup>> {
        (self.args.nnodes > 1).then(|| self.clone() as _)
    }

    /// Waits for all nodes.
    pub(super) fn join(self: &Arc<Self>) -> Result<()> {
        if self.args.nnodes == 1 {
            return Ok(());
        }
        let (silence, mut peers) = (self.args.timeout().min(LONGEST_SILENCE), Vec::new());
        for (stream, node) in rendezvous::meet(&self.args)?.into_iter().zip(usize::from(self.args.node_rank == 0)..) {
            stream.set_nodelay(true).and(stream.set_read_timeout(Some(silence)))?;
            stream.set_write_timeout(Some(silence))?;
            let ((to_parts, parts), (to_orders, orders), from) = (channel(), channel(), stream.try_clone()?);
            let cluster = self.clone();
            std::thread::Builder::new().name(format!("node-{node}")).spawn(move || {
                let ending = cluster.listen(node, from, silence, &to_parts, &to_orders);
                cluster.ending.send_modify(|first| _ = first.get_or_insert(ending));
            })?;
            peers.push(Peer { node, to: stream.into(), parts: parts.into(), orders: orders.into() });
        }
        self.peers.get_or_init(|| peers);
        let cluster = self.clone();
        std::thread::Builder::new().name("heartbeat".into()).spawn(move || {
            loop {
                cluster.tell(&Message::Alive);
                std::thread::sleep(HEARTBEAT);
            }
        })?;
        Ok(())
    }

    /// Until the node goes.
    fn listen(
        &self,
        node: usize,
        from: TcpStream,
        silence: Duration,
        parts: &Sender<Parts>,
        orders: &Sender<Message>,
    ) -> Result<(), String> {
        let mut from = BufReader::new(from);
        loop {
            match Message::read(&mut from).map_err(|error| error.kind()) {
                Ok(Message::Alive) => {}
                Ok(Message::Parts(new)) => drop(parts.send(new)),
                Ok(order @ (Message::Submit(_) | Message::Collect(_))) if node == 0 => drop(orders.send(order)),
                Ok(Message::Leaving) => self.leaving.notify_one(),
                Ok(Message::Stopped) if node == 0 => return Ok(()),
                Ok(Message::Stopped) => return Err(format!("node {node} was stopped")),
                Ok(Message::Failed(error)) => return Err(format!("node {node} has failed: {error}")),
                Ok(_) | Err(ErrorKind::InvalidData) => {
                    return Err(format!("node {node} sent a message that is not valid"));
                }
                Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                    return Err(format!("node {node} has been silent for {silence:?}"));
                }
                Err(_) => return Err(format!("node {node} has died, or the connection to it is lost")),
            }
        }
    }

    fn peers(&self) -> &[Peer] {
        self.peers.get().map_or(&[], Vec::as_slice)
    }

    /// A peer that cannot be written to cannot be heard either, which `listen` reports.
    fn tell(&self, message: &Message) {
        let bytes = message.encode();
        for peer in self.peers() {
            let _ = peer.to.lock().unwrap_or_else(PoisonError::into_inner).write_all(&bytes);
        }
    }

    /// Waiting for a live node counts as progress, since that node watches its own.
    fn receive<T>(&self, peer: &Peer, from: &Mutex<Receiver<T>>) -> Result<T, GroupError> {
        let from = from.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            match from.recv_timeout(HEARTBEAT) {
                Ok(received) => return Ok(received),
                Err(RecvTimeoutError::Timeout) => self.progress.tick(),
                Err(RecvTimeoutError::Disconnected) => {
                    let reason = self.ending.borrow().clone().and_then(Result::err);
                    return Err(GroupError(reason.unwrap_or_else(|| format!("node {} has stopped", peer.node))));
                }
            }
        }
    }

    /// Fails on every node unless all have the same value for each name.
    pub(super) fn agree(&self, facts: &[(&str, String)]) -> Result<()> {
        let all = self.gather(facts.iter().map(|(_, value)| Arc::new(value.clone().into())).collect())?;
        for (index, value) in all.iter().enumerate() {
            let (node, fact) = (index / facts.len(), index % facts.len());
            let (name, [own, first]) = (facts[fact].0, [value, &all[fact]].map(|it| String::from_utf8_lossy(it)));
            if own != first {
                bail!("all nodes need the same {name}, but node {node} has {own} and node 0 has {first}");
            }
        }
        Ok(())
    }

    /// How another node has gone, if one has.
    pub(super) fn ending(&self) -> Option<Result<()>> {
        self.ending.borrow().clone().map(|ending| ending.map_err(|error| anyhow!(error)))
    }

    /// When another node has gone.
    pub(super) async fn ended(&self) -> Result<()> {
        self.ending.subscribe().wait_for(Option::is_some).await?;
        self.ending().unwrap_or(Ok(()))
    }

    /// When another node has had a signal to stop.
    pub(super) async fn asked_to_stop(&self) {
        self.leaving.notified().await;
    }

    /// Asks node 0 to let running requests finish and then stop. False if the nodes have not met yet.
    pub(super) fn ask_to_stop(&self) -> bool {
        self.tell(&Message::Leaving);
        !self.peers().is_empty()
    }

    /// Tells the other nodes how this one is ending.
    pub(super) fn leave(&self, outcome: &Result<()>) {
        self.tell(&outcome.as_ref().map_or_else(|error| Message::Failed(format!("{error:#}")), |()| Message::Stopped));
    }
}

impl NodeGroup for Cluster {
    fn gather(&self, mut parts: Parts) -> Result<Parts, GroupError> {
        if self.args.node_rank > 0 {
            self.tell(&Message::Parts(std::mem::take(&mut parts)));
        }
        for peer in self.peers() {
            parts.extend(self.receive(peer, &peer.parts)?);
        }
        if self.args.node_rank == 0 {
            self.tell(&Message::Parts(parts.clone()));
        }
        Ok(parts)
    }
}
