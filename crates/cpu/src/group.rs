//! How ranks exchange tensors. When one stops its channels close, so no other waits for it.

use std::sync::mpsc::{Receiver, Sender, channel};

use candle_core::{Error, Result, Tensor};

/// One rank's channels to and from every rank, itself included.
#[derive(Default)]
pub(crate) struct Group {
    to: Vec<Sender<Tensor>>,
    from: Vec<Receiver<Tensor>>,
}

impl Group {
    pub(crate) fn connect(ranks: usize) -> Vec<Self> {
        let mut members: Vec<Self> = (0..ranks).map(|_| Self::default()).collect();
        for source in 0..ranks {
            for target in 0..ranks {
                let (sender, receiver) = channel();
                members[source].to.push(sender);
                members[target].from.push(receiver);
            }
        }
        members
    }

    /// Every rank's tensor, in the order of the ranks.
    pub(crate) fn gather(&self, own: &Tensor) -> Result<Vec<Tensor>> {
        let stopped = |rank| Error::Msg(format!("rank {rank} has stopped"));
        self.to.iter().enumerate().try_for_each(|(rank, to)| to.send(own.clone()).map_err(|_| stopped(rank)))?;
        self.from.iter().enumerate().map(|(rank, from)| from.recv().map_err(|_| stopped(rank))).collect()
    }
}
