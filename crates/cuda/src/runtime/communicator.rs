//! Connects the ranks' GPUs: by our own kernels over peer memory where that passes its check, or else by NCCL.

use std::sync::Arc;
use std::time::Duration;

use octavo_distributed::{HostGroup, NodeGroup};

use crate::driver::Memory;
use crate::driver::{self, Gpu, NcclComm, NcclUniqueId, Pinned};
use crate::error::{Error, Result};
use crate::ops::comm::{CommShape, MAX_PEERS, PeerBuffers, TpGroup};
use crate::verify::cases::comm::{Exchange, new_inboxes};
use crate::verify::comm::stress::Stress;

/// About the fastest that any supported card's clock runs.
const CLOCKS_A_SECOND: f64 = 2e9;
/// The ranks start their check together, so a peer that is this late will never be heard.
const CHECK_PATIENCE: Duration = Duration::from_secs(3);
const ONE_RANK_ON_A_CARD: &str = "NCCL takes one rank on a card; name each card once in --devices";
const START_UP_CHECK: Stress = Stress {
    exchanges: &[
        Exchange::Sums { tokens: 1, terms: 2 },
        Exchange::Sums { tokens: 67, terms: 2 },
        Exchange::Logits { rows: 2 },
    ],
    repeats: 1,
    rounds: 2,
};

/// Where this process's ranks run, and how they reach the others.
#[derive(Clone)]
pub struct Placement {
    /// The card of each rank. A card may repeat.
    pub devices: Vec<usize>,
    pub nodes: Option<Arc<dyn NodeGroup>>,
    /// False leaves every exchange to NCCL.
    pub custom_all_reduce: bool,
    /// How long a kernel waits for another rank.
    pub peer_wait: Duration,
}

impl Placement {
    /// Ranks on one card divide it. Their streams are made one after another, so that each gets a hardware queue.
    pub(crate) fn open(&self) -> Result<Vec<Arc<Gpu>>> {
        let sharers = |device| self.devices.iter().filter(|&other| other == device).count();
        if (!self.custom_all_reduce || self.nodes.is_some()) && self.devices.iter().any(|device| sharers(device) > 1) {
            let askers = "--nnodes and --disable-custom-all-reduce need NCCL";
            return Err(Error::Setup(format!("{askers}, but {ONE_RANK_ON_A_CARD}")));
        }
        let gpus = self.devices.iter().map(|device| Gpu::open_share(*device, sharers(device)));
        let gpus = gpus.collect::<Result<Vec<_>>>()?;
        let shape = |gpu: &Gpu| (gpu.card.capability, gpu.card.sms, gpu.card.shared_bytes);
        match gpus.iter().find(|gpu| shape(gpu) != shape(&gpus[0])) {
            Some(other) => Err(Error::Setup(format!(
                "all ranks run the same kernels, but one has {} and another {}; with --devices, name cards of one \
                 kind, each equally often",
                gpus[0].card, other.card
            ))),
            None => Ok(gpus),
        }
    }
}

/// Sets the variables that the driver and NCCL must find before several ranks start.
///
/// # Safety
/// The process must have one thread.
pub unsafe fn export_group_variables(devices: &[usize]) {
    // Two ranks on one card and in one hardware queue would wait for each other for ever.
    let shares_cards = devices.iter().enumerate().any(|(index, device)| devices[..index].contains(device));
    let queues = shares_cards.then(|| ("CUDA_DEVICE_MAX_CONNECTIONS", "32".into()));
    for (name, value) in driver::log_variables().into_iter().chain(queues) {
        // SAFETY: the caller has one thread.
        unsafe { std::env::set_var(name, value) };
    }
}

/// One rank, on its own thread, as it starts.
///
/// Allocating, freeing and loading a kernel can wait for all work on a card, and so for a peer that waits for this
/// rank. The team therefore meets between any of these and the next exchange.
pub(crate) struct RankContext {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) host_group: HostGroup,
    pub(crate) shape: CommShape,
    /// Those of all ranks of this process.
    gpus: Vec<Arc<Gpu>>,
    placement: Placement,
}

/// A connection. Peers write into its memory, so it must outlast their work.
pub(crate) struct Communicator {
    pub(crate) group: TpGroup,
    pub(crate) nccl: Option<NcclComm>,
    report: Pinned,
    _memory: Memory,
}

impl Communicator {
    /// Fails if a kernel that has ended gave up on a peer.
    pub(crate) fn verify(&self) -> Result<()> {
        let Some(peers) = self.group.peers.filter(|_| self.report.as_slice::<u32>()[0] != 0) else { return Ok(()) };
        let (rank, seconds) = (peers.rank, peers.patience_clocks as f64 / CLOCKS_A_SECOND);
        let cause = format!("rank {rank} waited about {seconds:.0} s for another, which sent nothing");
        Err(Error::Driver { action: "an all-reduce".into(), cause })
    }

    pub(crate) fn describe(&self) -> String {
        self.nccl.map_or_else(|| "octavo's own all-reduce over peer memory".into(), |nccl| nccl.describe())
    }

    fn wait_at_most(&mut self, patience: Duration) {
        if let Some(peers) = &mut self.group.peers {
            peers.patience_clocks = (patience.as_secs_f64() * CLOCKS_A_SECOND) as u64;
        }
    }
}

impl RankContext {
    /// One for each of `shapes`, on the GPUs that the placement opened.
    pub(crate) fn all(placement: &Placement, gpus: &[Arc<Gpu>], shapes: impl Iterator<Item = CommShape>) -> Vec<Self> {
        let member = |((gpu, host_group), shape): ((&Arc<Gpu>, _), _)| Self {
            gpu: gpu.clone(),
            host_group,
            shape,
            gpus: gpus.to_vec(),
            placement: placement.clone(),
        };
        gpus.iter().zip(HostGroup::connect(gpus.len(), placement.nodes.clone())).zip(shapes).map(member).collect()
    }

    /// It logs for all ranks of this process.
    pub(crate) fn is_first(&self) -> bool {
        Arc::ptr_eq(&self.gpu, &self.gpus[0])
    }

    /// The best connection that passes its check.
    pub(crate) fn connect(&self) -> Result<Communicator> {
        let checked = |communicator: Communicator| {
            START_UP_CHECK.run(self, &communicator).map(|verdict| verdict.map(|_| communicator))
        };
        let own = match self.over_peer_memory()? {
            Ok(communicator) => {
                checked(communicator)?.map_err(|fault| format!("our own all-reduce failed its check: {fault}"))
            }
            unusable => unusable,
        };
        let mut communicator = match own {
            Ok(communicator) => communicator,
            Err(reason) => {
                if self.is_first() && self.placement.custom_all_reduce && self.placement.nodes.is_none() {
                    tracing::warn!("NCCL takes over, since {reason}");
                }
                let needed = |error| Error::Setup(format!("NCCL is needed, since {reason}; but {error}"));
                let fault = |fault| Error::Wrong(format!("NCCL failed its check: {fault}; run with NCCL_DEBUG=INFO"));
                checked(self.over_nccl().map_err(needed)?)?.map_err(fault)?
            }
        };
        if self.is_first() {
            tracing::info!("{} ranks are joined by {}", self.shape.rank.count, communicator.describe());
        }
        communicator.wait_at_most(self.placement.peer_wait);
        Ok(communicator)
    }

    /// The inner error is the reason that there is no such connection, and all ranks get the same.
    pub(crate) fn over_peer_memory(&self) -> Result<Result<Communicator, String>> {
        let obstacles = [
            (!self.placement.custom_all_reduce, "--disable-custom-all-reduce was given"),
            (self.placement.nodes.is_some(), "the ranks span several nodes"),
            (self.gpus.len() > MAX_PEERS, "there are more than eight ranks"),
        ];
        if let Some((_, reason)) = obstacles.into_iter().find(|&(stands, _)| stands) {
            return Ok(Err(reason.into()));
        }
        let access = self.gpus.iter().try_for_each(|peer| self.gpu.reach(peer));
        if let Some(reason) = self.first_fault(access.err().map(|error| error.to_string()))? {
            return Ok(Err(reason));
        }
        let (mut memory, report) = (Memory::on(&self.gpu), self.gpu.pinned(size_of::<u32>())?);
        let (own, gave_up) = (new_inboxes(&mut memory, self.shape)?, memory.zeroed(size_of::<u32>())?);
        self.gpu.stream().finish()?;
        let rank = self.shape.rank.index as u64;
        let mut peers = PeerBuffers { gave_up, report: report.device_ptr(), rank, ..PeerBuffers::default() };
        for (inbox, address) in peers.inboxes.iter_mut().zip(self.host_group.gather(bytemuck::bytes_of(&own).into())?) {
            *inbox = bytemuck::pod_read_unaligned(&address);
        }
        let mut communicator = Communicator { group: self.group(Some(peers)), nccl: None, report, _memory: memory };
        communicator.wait_at_most(CHECK_PATIENCE);
        Ok(Ok(communicator))
    }

    pub(crate) fn over_nccl(&self) -> Result<Communicator> {
        if self.gpu.sharers > 1 {
            return Err(Error::Setup(ONE_RANK_ON_A_CARD.into()));
        }
        // Each node makes a ticket, which shows that it has NCCL before any other waits for it there.
        let unique_id = self.is_first().then(NcclUniqueId::new).transpose()?;
        let unique_ids = self.host_group.gather(unique_id.map_or(Vec::new(), |unique_id| unique_id.0.into()))?;
        let unique_id =
            unique_ids[0].as_slice().try_into().map_err(|_| Error::Setup("NCCL's ticket is damaged".into()))?;
        let nccl = Some(NcclComm::join(NcclUniqueId(unique_id), self.shape.rank)?);
        Ok(Communicator {
            group: self.group(None),
            nccl,
            report: self.gpu.pinned(size_of::<u32>())?,
            _memory: Memory::dry(),
        })
    }

    fn group(&self, peers: Option<PeerBuffers>) -> TpGroup {
        TpGroup { shape: self.shape, peers, shares_card: self.gpu.sharers > 1 }
    }

    /// The fault of the first rank that has one, for all ranks.
    pub(crate) fn first_fault(&self, own: Option<String>) -> Result<Option<String>> {
        let faults = self.host_group.gather(own.unwrap_or_default().into())?;
        Ok(faults.iter().find(|fault| !fault.is_empty()).map(|fault| String::from_utf8_lossy(fault).into()))
    }

    /// Whether all ranks have the same.
    pub(crate) fn all_agree(&self, own: impl Into<Vec<u8>>) -> Result<bool> {
        Ok(self.host_group.gather(own.into())?.windows(2).all(|pair| pair[0] == pair[1]))
    }
}
