//! Which card each rank of this process runs on, and how the ranks' threads act together while they start.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use octavo_distributed::{HostGroup, NodeGroup};

use crate::driver::Gpu;
use crate::error::{Error, Result};

/// Joining NCCL takes more stack the more GPUs there are.
const STACK_BYTES: usize = 8 << 20;

/// Where this process's ranks run, and how they reach the others.
#[derive(Clone)]
pub struct Placement {
    /// The card of each rank. A card may repeat.
    pub devices: Vec<usize>,
    pub nodes: Option<Arc<dyn NodeGroup>>,
    /// How long a kernel waits for another rank.
    pub peer_wait: Duration,
}

impl Placement {
    /// Ranks on one card divide it. Their streams are made one after another, so that each gets a hardware queue.
    pub(crate) fn open(&self) -> Result<Vec<Arc<Gpu>>> {
        let sharers = |device| self.devices.iter().filter(|&other| other == device).count();
        let gpus = self.devices.iter().map(|device| Gpu::open_share(*device, sharers(device)));
        let gpus = gpus.collect::<Result<Vec<_>>>()?;
        let kind = |gpu: &Gpu| (gpu.card.capability, gpu.card.sms, gpu.card.shared_bytes);
        match gpus.iter().find(|gpu| kind(gpu) != kind(&gpus[0])) {
            Some(other) => Err(Error::Setup(format!(
                "all ranks run the same kernels, but one has {} and another {}; with --devices, name cards of one \
                 kind, each equally often",
                gpus[0].card, other.card
            ))),
            None => Ok(gpus),
        }
    }

    /// What every node has contributed, node after node. All nodes must call it.
    pub(crate) fn gather_from_nodes(&self, own: Vec<String>) -> Result<Vec<String>> {
        let Some(nodes) = &self.nodes else { return Ok(own) };
        let parts = nodes.gather(own.into_iter().map(|part| Arc::new(part.into())).collect())?;
        Ok(parts.iter().map(|part| String::from_utf8_lossy(part).into()).collect())
    }

    /// Runs `work` for every rank at once, each on its own thread, and gives the results in the ranks' order.
    /// The first error ends the wait, since a rank inside NCCL may wait for ever for one that has failed.
    pub(crate) fn on_each_rank<T: Send + 'static>(
        &self,
        gpus: &[Arc<Gpu>],
        work: impl Fn(&RankContext) -> Result<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let (sender, results) = channel();
        for context in self.contexts(gpus) {
            let sender = sender.clone();
            let work = work.clone();
            // The result is sent before the context goes, so an error comes ahead of those that it causes in others.
            let run =
                move || sender.send(context.gpu.bind().and_then(|()| work(&context)).map(|it| (context.index, it)));
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(run()));
            thread.map_err(|error| Error::Setup(format!("cannot start a thread for a rank: {error}")))?;
        }
        drop(sender);
        let next = |_| results.recv().map_err(|_| Error::Setup("a rank has stopped while starting".into()))?;
        let mut results = gpus.iter().map(next).collect::<Result<Vec<_>>>()?;
        results.sort_by_key(|&(index, _)| index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    /// A context for each of the GPUs that [`Self::open`] gave.
    pub(crate) fn contexts(&self, gpus: &[Arc<Gpu>]) -> Vec<RankContext> {
        let host_groups = HostGroup::connect(gpus.len(), self.nodes.clone());
        let context = |(index, host_group)| RankContext {
            gpu: Arc::clone(&gpus[index]),
            index,
            is_first: index == 0,
            host_group,
        };
        host_groups.into_iter().enumerate().map(context).collect()
    }
}

/// Sets the variables that the driver and NCCL must find before ranks start. NCCL's are left as the user has set them.
///
/// # Safety
/// The process must have one thread.
pub unsafe fn export_group_variables(devices: &[usize]) {
    // With registered buffers, NCCL 2.28 can hang for ever in a CUDA graph across nodes. Connecting at first use would
    // allocate after the KV cache has been sized, or inside a capture.
    for name in ["NCCL_GRAPH_REGISTER", "NCCL_RUNTIME_CONNECT"].into_iter().filter(|it| std::env::var_os(it).is_none())
    {
        // SAFETY: the caller has one thread.
        unsafe { std::env::set_var(name, "0") };
    }
    // Two ranks on one card and in one hardware queue would wait for each other for ever.
    if devices.iter().enumerate().any(|(index, device)| devices[..index].contains(device)) {
        // SAFETY: the caller has one thread.
        unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
}

/// One rank's GPU, and its way to the other ranks' threads.
///
/// Allocating, freeing and loading a kernel can wait for all work on a card, and so for a peer that waits for this
/// rank. A barrier therefore stands between any of these and the next collective.
pub(crate) struct RankContext {
    pub(crate) gpu: Arc<Gpu>,
    /// Among the ranks of this process.
    pub(crate) index: usize,
    /// The first rank of a process logs for all of them.
    pub(crate) is_first: bool,
    pub(super) host_group: HostGroup,
}

impl RankContext {
    pub(crate) fn barrier(&self) -> Result<()> {
        Ok(self.host_group.meet()?)
    }

    /// The fault of the first rank that has one. Every rank gets the same.
    pub(crate) fn first_fault(&self, own: Option<String>) -> Result<Option<String>> {
        let faults = self.host_group.gather(own.unwrap_or_default().into())?;
        Ok(faults.iter().find(|fault| !fault.is_empty()).map(|fault| String::from_utf8_lossy(fault).into()))
    }

    /// Whether each `tp` consecutive ranks have given the same bytes.
    pub(crate) fn groups_agree(&self, tp: usize, own: impl Into<Vec<u8>>) -> Result<bool> {
        Ok(self.host_group.gather(own.into())?.chunks(tp).all(|group| group.iter().all(|it| *it == group[0])))
    }
}
