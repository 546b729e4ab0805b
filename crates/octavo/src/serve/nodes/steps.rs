//! Node 0's engine drives its own device, and every other node repeats each call on its own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use octavo_distributed::NodeGroup;
use octavo_protocol::{Capacity, DeviceError, Executor, RowOutput, Step};

use super::Cluster;
use super::wire::Message;

impl Cluster {
    /// Node 0's device, with the others' behind it. Waits until they have all loaded.
    pub(in crate::serve) fn lead(self: &Arc<Self>, device: Box<dyn Executor>) -> Result<Box<dyn Executor>> {
        if self.args.nnodes == 1 {
            return Ok(device);
        }
        let capacity = self.least_capacity(device.capacity())?;
        Ok(Box::new(Leader { cluster: self.clone(), device, capacity, digest: 0 }))
    }

    /// Runs node 0's steps until it goes.
    pub(in crate::serve) fn follow(&self, device: &mut dyn Executor, step_deadline: Duration) -> Result<()> {
        self.least_capacity(device.capacity())?;
        self.progress.stop_watching();
        tracing::info!("node {} is ready, and runs the steps of node 0", self.args.node_rank);
        let (first, mut own_digest) = (&self.peers()[0], 0);
        loop {
            match self.receive(first, &first.orders)? {
                Message::Submit(step) => device.submit(&step)?,
                Message::Collect(first_digest) => {
                    ensure!(first_digest == own_digest, "this node and node 0 drew different tokens");
                    own_digest = digest(&device.collect(step_deadline)?);
                }
                _ => unreachable!("only orders are passed on"),
            }
        }
    }

    fn least_capacity(&self, own: Capacity) -> Result<Capacity> {
        let all = self.gather(vec![Arc::new(own.pages.to_le_bytes().into())])?;
        let pages = all.iter().map(|pages| pages.as_slice().try_into().map_or(0, usize::from_le_bytes));
        Ok(Capacity { pages: pages.min().unwrap_or(0), ..own })
    }
}

struct Leader {
    cluster: Arc<Cluster>,
    device: Box<dyn Executor>,
    capacity: Capacity,
    /// Of the last step collected.
    digest: u64,
}

impl Executor for Leader {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.cluster.tell(&Message::Submit(step.clone()));
        self.device.submit(step)
    }

    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        self.cluster.tell(&Message::Collect(self.digest));
        self.device.collect(deadline).inspect(|outputs| self.digest = digest(outputs))
    }
}

fn digest(outputs: &[RowOutput]) -> u64 {
    let mut hasher = DefaultHasher::new();
    outputs.iter().flat_map(|row| &row.sampled).for_each(|token| token.id.hash(&mut hasher));
    hasher.finish()
}
