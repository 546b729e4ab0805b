//! How the ranks' threads talk to each other on the host, within a process and across nodes.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use octavo_protocol::DeviceError;

/// What a rank's error says when its cause is the failure of another rank of this process.
pub(crate) const PEER_STOPPED: &str = "another rank has stopped";

/// What each rank, or each node, has contributed, in their order.
pub type Parts = Vec<Arc<Vec<u8>>>;

/// Ranks or nodes cannot work together: one is gone, cannot be reached, or differs from the others.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct GroupError(pub String);

impl From<std::io::Error> for GroupError {
    fn from(error: std::io::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<GroupError> for DeviceError {
    fn from(error: GroupError) -> Self {
        Self(error.0)
    }
}

/// The other processes of a model that spans several nodes.
pub trait NodeGroup: Send + Sync {
    /// Waits until every node has called it, and gives all their parts, node after node.
    fn gather(&self, own: Parts) -> Result<Parts, GroupError>;
}

/// One rank's connection to all the others. Once it is dropped, they fail instead of waiting for it.
pub struct HostGroup(Role);

enum Role {
    /// The first rank of this process gathers for the others.
    First {
        others: Vec<(Receiver<Vec<u8>>, Sender<Parts>)>,
        nodes: Option<Arc<dyn NodeGroup>>,
    },
    Other(Sender<Vec<u8>>, Receiver<Parts>),
}

impl HostGroup {
    /// Makes one for each of this process's ranks.
    pub fn connect(ranks: usize, nodes: Option<Arc<dyn NodeGroup>>) -> Vec<Self> {
        let pair = |_| {
            let (to_first, from_other) = channel();
            let (to_other, from_first) = channel();
            ((from_other, to_other), Self(Role::Other(to_first, from_first)))
        };
        let (others, ends): (_, Vec<_>) = (1..ranks).map(pair).unzip();
        std::iter::once(Self(Role::First { others, nodes })).chain(ends).collect()
    }

    /// An all-gather: waits until every rank has called it, and gives each rank all their parts.
    pub fn gather(&self, own: Vec<u8>) -> Result<Parts, GroupError> {
        let stopped = || GroupError(PEER_STOPPED.into());
        match &self.0 {
            Role::First { others, nodes } => {
                let parts = others.iter().map(|(from, _)| from.recv().map_err(|_| stopped()));
                let mut parts =
                    std::iter::once(Ok(own)).chain(parts).map(|part| part.map(Arc::new)).collect::<Result<_, _>>()?;
                if let Some(nodes) = nodes {
                    parts = nodes.gather(parts)?;
                }
                others.iter().try_for_each(|(_, to)| to.send(Parts::clone(&parts)).map_err(|_| stopped()))?;
                Ok(parts)
            }
            Role::Other(to, from) => to.send(own).ok().and_then(|()| from.recv().ok()).ok_or_else(stopped),
        }
    }

    /// A barrier: waits until every rank has called it.
    pub fn meet(&self) -> Result<(), GroupError> {
        self.gather(Vec::new()).map(drop)
    }
}
