//! The thread that posts reads and polls them. A read keeps its pages pinned until it ends, even if nobody waits for it.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use octavo_engine::PinnedPages;
use tokio::sync::oneshot;

use super::agent::{Agent, Piece, Posted};
use crate::{Result, TransferError};

const POLL: Duration = Duration::from_micros(200);
/// How long a peer is left alone after a failure to connect. UCX leaks a socket for each, and may block meanwhile.
const RECONNECT_PAUSE: Duration = Duration::from_secs(60);

struct Read {
    /// The other agent's.
    metadata: Vec<u8>,
    pieces: Vec<Piece>,
    pages: PinnedPages,
    done: oneshot::Sender<Result<()>>,
}

pub(crate) struct Reader(Sender<Read>);

impl Reader {
    pub(crate) fn start(agent: Agent) -> Result<Self> {
        let (reads, queued) = channel();
        let run = move || {
            Reads { agent, peers: HashMap::new(), unreachable: HashMap::new(), under_way: Vec::new() }.run(&queued)
        };
        let spawned = std::thread::Builder::new().name("kv-reads".into()).spawn(run);
        spawned.map(|_| Self(reads)).map_err(|error| TransferError(format!("cannot start NIXL's thread: {error}")))
    }

    /// Each piece must lie in one of `pages` that a reservation lacks.
    pub(crate) async fn read(&self, metadata: Vec<u8>, pieces: Vec<Piece>, pages: PinnedPages) -> Result<()> {
        let (done, outcome) = oneshot::channel();
        drop(self.0.send(Read { metadata, pieces, pages, done }));
        outcome.await.unwrap_or_else(|_| Err(TransferError("NIXL's thread has stopped".into())))
    }
}

struct Reads {
    agent: Agent,
    /// Their names, by their metadata.
    peers: HashMap<Vec<u8>, CString>,
    /// When others could last not be reached. A server that restarts has new metadata.
    unreachable: HashMap<Vec<u8>, Instant>,
    under_way: Vec<(Read, Posted)>,
}

impl Reads {
    fn run(mut self, queued: &Receiver<Read>) {
        loop {
            if self.under_way.is_empty() {
                let Ok(read) = queued.recv() else { return };
                self.begin(read);
            } else {
                std::thread::sleep(POLL);
            }
            queued.try_iter().for_each(|read| self.begin(read));
            for index in (0..self.under_way.len()).rev() {
                if let Some(outcome) = self.agent.poll(&mut self.under_way[index].1) {
                    let (read, _) = self.under_way.swap_remove(index);
                    self.end(read, outcome);
                }
            }
        }
    }

    fn begin(&mut self, read: Read) {
        match self.post(&read) {
            Ok(posted) => self.under_way.push((read, posted)),
            Err(error) => self.end(read, Err(error)),
        }
    }

    fn post(&mut self, Read { metadata, pieces, .. }: &Read) -> Result<Posted> {
        if !self.peers.contains_key(metadata) {
            self.connect(metadata)?;
        }
        // SAFETY: nothing loads pages that a reservation lacks, and they stay pinned until the read has ended.
        unsafe { self.agent.post_read(&self.peers[metadata], pieces) }
    }

    fn connect(&mut self, metadata: &[u8]) -> Result<()> {
        self.unreachable.retain(|_, failed| failed.elapsed() < RECONNECT_PAUSE);
        if self.unreachable.contains_key(metadata) {
            return Err(TransferError(format!("NIXL has failed to connect to it within the last {RECONNECT_PAUSE:?}")));
        }
        let name = self.agent.add_peer(metadata).inspect_err(|_| {
            self.unreachable.insert(metadata.into(), Instant::now());
        })?;
        self.peers.insert(metadata.into(), name);
        Ok(())
    }

    fn end(&mut self, Read { metadata, pages, done, .. }: Read, outcome: Result<()>) {
        // The next read then connects afresh. NIXL would report the end of a removed peer's reads while they still ran.
        if outcome.is_err()
            && self.under_way.iter().all(|(other, _)| other.metadata != metadata)
            && let Some(peer) = self.peers.remove(&metadata)
        {
            self.agent.remove_peer(&peer);
        }
        drop(pages);
        drop(done.send(outcome));
    }
}
