//! Steps across nodes. Node 0 leads: its [`FanOut`] sends each order to the followers, which repeat it on their own
//! ranks.
//!
//! Followers that run the same rows as node 0 never answer, so a step waits for no round trip. Each compares its tokens
//! with node 0's one step late. With data parallelism nodes run different rows, so each sends back its outputs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use octavo_protocol::{Capacity, DeviceError, Executor, RowOutput, TransferEnd};

use super::Cluster;
use super::message::Message;
use crate::fan_out::{Order, join_outputs, sampled_ids};
use crate::{FanOut, GroupError, NodeGroup};

/// The other nodes, as members of node 0's [`FanOut`].
pub(crate) struct Followers {
    cluster: Arc<Cluster>,
    dp_ranks: usize,
    last_digest: u64,
}

impl Followers {
    pub(crate) fn send(&self, order: &Order) {
        self.cluster.broadcast(&match order {
            Order::Submit(step) => Message::Submit(step.clone()),
            Order::SupplyMasks(masks) => Message::SupplyMasks(masks.clone()),
            Order::Collect(_) => Message::Collect { last_digest: self.last_digest },
            Order::Transfer(transfers) => Message::Transfer(transfers.clone()),
        });
    }

    pub(crate) fn count(&self) -> usize {
        self.cluster.peers().len()
    }

    /// What they have said of transfers since the last call.
    pub(crate) fn transfer_ends(&self) -> Vec<TransferEnd> {
        let queues = self.cluster.peers().iter().map(|peer| &peer.transfer_ends);
        let heard = queues.map(|queue| Vec::from_iter(queue.lock().unwrap_or_else(PoisonError::into_inner).try_iter()));
        heard.flatten().flatten().collect()
    }

    /// Adds the followers' outputs to node 0's, or else keeps a digest that goes out with the next order to collect.
    pub(crate) fn complete(&mut self, own: Vec<RowOutput>) -> Result<Vec<RowOutput>, DeviceError> {
        if self.dp_ranks == 1 {
            self.last_digest = digest(&own);
            return Ok(own);
        }
        let mut by_node = vec![own];
        for peer in self.cluster.peers() {
            match self.cluster.receive(peer, &peer.step_messages)? {
                Message::Outputs(theirs) => by_node.push(theirs),
                _ => unreachable!("only outputs are passed on"),
            }
        }
        join_outputs(by_node, self.cluster.settings.nnodes.div_ceil(self.dp_ranks))
    }
}

impl Cluster {
    /// Puts the other nodes behind node 0's own ranks, once they have all loaded.
    pub fn lead(self: &Arc<Self>, own_ranks: FanOut) -> Result<FanOut, GroupError> {
        if self.settings.nnodes == 1 {
            return Ok(own_ranks);
        }
        let capacity = self.least_capacity(own_ranks.capacity())?;
        let followers = Followers { cluster: self.clone(), dp_ranks: capacity.dp_ranks, last_digest: 0 };
        Ok(own_ranks.with_followers(followers, capacity))
    }

    /// Calls `on_ready` once all nodes have loaded, and then runs node 0's steps until that node goes.
    pub fn follow(
        &self,
        own_ranks: &mut dyn Executor,
        step_deadline: Duration,
        on_ready: impl FnOnce(),
    ) -> Result<(), DeviceError> {
        let has_own_rows = self.least_capacity(own_ranks.capacity())?.dp_ranks > 1;
        on_ready();
        let leader = &self.peers()[0];
        let mut own_digest = 0;
        loop {
            match self.receive(leader, &leader.step_messages)? {
                Message::Submit(step) => own_ranks.submit(&step)?,
                Message::SupplyMasks(masks) => own_ranks.supply_masks(&masks)?,
                Message::Transfer(transfers) => match own_ranks.transfer(&transfers)? {
                    ends if ends.is_empty() => {}
                    ends => self.broadcast(&Message::TransferEnds(ends)),
                },
                Message::Collect { .. } if has_own_rows => {
                    self.broadcast(&Message::Outputs(own_ranks.collect(step_deadline)?));
                }
                Message::Collect { last_digest } if last_digest != own_digest => {
                    return Err(DeviceError("this node and node 0 drew different tokens".into()));
                }
                Message::Collect { .. } => own_digest = digest(&own_ranks.collect(step_deadline)?),
                _ => unreachable!("only orders are passed on"),
            }
        }
    }

    fn least_capacity(&self, own: Capacity) -> Result<Capacity, GroupError> {
        let least = |own: usize| {
            let all = self.gather(vec![Arc::new(own.to_le_bytes().into())])?;
            let counts = all.iter().map(|count| count.as_slice().try_into().map_or(0, usize::from_le_bytes));
            Ok::<_, GroupError>(counts.min().unwrap_or(0))
        };
        Ok(Capacity { pages: least(own.pages)?, host_pages: least(own.host_pages)?, ..own })
    }
}

fn digest(outputs: &[RowOutput]) -> u64 {
    let mut hasher = DefaultHasher::new();
    sampled_ids(outputs).for_each(|id| id.hash(&mut hasher));
    hasher.finish()
}
