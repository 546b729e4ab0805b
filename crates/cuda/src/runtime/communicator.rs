//! Connects the ranks' GPUs: by peer memory for our own collectives, or by NCCL.

use std::sync::Arc;
use std::time::Duration;

use super::RankContext;
use crate::driver::{Gpu, Memory, NcclComm, NcclUniqueId, Pinned};
use crate::error::{Error, Result};
use crate::ops::comm::{CommShape, PeerBuffers, RankGroup};

/// About the fastest that any supported card's clock runs.
const CLOCKS_A_SECOND: f64 = 2e9;
/// Ranks that have just connected are in step, so a peer that is this late will never be heard.
const FIRST_PEER_WAIT: Duration = Duration::from_secs(3);

/// Peers write into its memory, so it must outlast their work.
pub(crate) struct Communicator {
    pub(crate) group: RankGroup,
    pub(crate) nccl: Option<NcclComm>,
    pub(super) peer_wait: Duration,
    /// The word that a kernel sets when it gives up on a peer.
    timed_out: Pinned,
    _memory: Memory,
}

impl Communicator {
    /// Lets each of the GPUs use the others' memory, or says why they cannot.
    pub(crate) fn enable_peer_access(gpus: &[Arc<Gpu>]) -> Result<(), String> {
        let reach_all = |gpu: &Arc<Gpu>| gpu.bind().and_then(|()| gpus.iter().try_for_each(|peer| gpu.reach(peer)));
        gpus.iter().try_for_each(reach_all).map_err(|error| error.to_string())
    }

    /// Our own collectives store to every peer at once, which may be slower than NCCL's rings over PCIe.
    pub(crate) fn warn_of_slow_links(gpus: &[Arc<Gpu>]) {
        let mut pairs = gpus.iter().flat_map(|gpu| gpus.iter().map(move |peer| (gpu, peer)));
        if let Some((gpu, peer)) = pairs.find(|(gpu, peer)| gpus.len() > 2 && gpu.lacks_nvlink_to(peer)) {
            tracing::warn!(
                "GPUs {} and {} have no NVLink between them; if `octavo doctor -tp {}` shows NCCL to be faster, pass \
                 --disable-custom-all-reduce",
                gpu.ordinal,
                peer.ordinal,
                gpus.len()
            );
        }
    }

    /// Fails if NCCL cannot run on this GPU.
    pub(crate) fn ensure_suits_nccl(gpu: &Gpu) -> Result<()> {
        match gpu.sharers {
            1 => NcclComm::ensure_installed(),
            _ => Err(Error::Setup("NCCL takes one rank on a card; name each card once in --devices".into())),
        }
    }

    /// Connects a group that is [`RankGroup::unconnected`], in the way that it names. Every rank must call it.
    pub(crate) fn connect(context: &RankContext, group: RankGroup) -> Result<Self> {
        let timed_out = context.gpu.pinned(size_of::<u32>())?;
        let mut memory = Memory::on(&context.gpu);
        let mut communicator = match group.peers {
            Some(_) => {
                let peers = exchange_buffers(context, &group, &mut memory, &timed_out)?;
                Self {
                    group: RankGroup { peers: Some(peers), ..group },
                    nccl: None,
                    peer_wait: FIRST_PEER_WAIT,
                    timed_out,
                    _memory: memory,
                }
            }
            None => Self {
                group,
                nccl: Some(join_nccl(context, &group)?),
                peer_wait: FIRST_PEER_WAIT,
                timed_out,
                _memory: memory,
            },
        };
        communicator.set_peer_wait(FIRST_PEER_WAIT);
        Ok(communicator)
    }

    /// How long the kernels that are queued from now on wait for a peer.
    pub(crate) fn set_peer_wait(&mut self, wait: Duration) {
        self.peer_wait = wait;
        if let Some(peers) = &mut self.group.peers {
            peers.patience_clocks = (wait.as_secs_f64() * CLOCKS_A_SECOND) as u64;
        }
    }

    /// Fails if a kernel that has ended gave up on a peer.
    pub(crate) fn ensure_peers_answered(&self) -> Result<()> {
        let Some(peers) = self.group.peers.filter(|_| self.timed_out.as_slice::<u32>()[0] != 0) else { return Ok(()) };
        let seconds = peers.patience_clocks as f64 / CLOCKS_A_SECOND;
        let cause = format!("rank {} waited about {seconds:.0} s for another, which sent nothing", peers.rank);
        let action = self.collectives(["an all-reduce", "a dispatch to the experts", "a dispatch or an all-reduce"]);
        Err(Error::Driver { action: action.into(), cause })
    }

    pub(crate) fn describe(&self) -> String {
        let collective = self.collectives(["all-reduce", "dispatch", "dispatch and all-reduce"]);
        self.nccl.map_or_else(|| format!("octavo's own {collective} over peer memory"), |nccl| nccl.describe())
    }

    fn collectives<'a>(&self, [all_reduce, dispatch, both]: [&'a str; 3]) -> &'a str {
        match self.group.shape {
            CommShape { dispatched_experts: None, .. } => all_reduce,
            CommShape { tp: 1, .. } => dispatch,
            _ => both,
        }
    }
}

/// Allocates this rank's inboxes, and learns where the others' are.
fn exchange_buffers(
    context: &RankContext,
    group: &RankGroup,
    memory: &mut Memory,
    timed_out: &Pinned,
) -> Result<PeerBuffers> {
    let own = group.shape.new_inboxes(memory)?;
    let mut peers = PeerBuffers {
        gave_up: memory.zeroed(size_of::<u32>())?,
        report: timed_out.device_ptr(),
        rank: group.shape.rank.index as u64,
        ..PeerBuffers::default()
    };
    context.gpu.stream().finish()?;
    for (inbox, address) in peers.inboxes.iter_mut().zip(context.host_group.gather(bytemuck::bytes_of(&own).into())?) {
        *inbox = bytemuck::pod_read_unaligned(&address);
    }
    Ok(peers)
}

fn join_nccl(context: &RankContext, group: &RankGroup) -> Result<NcclComm> {
    Communicator::ensure_suits_nccl(&context.gpu)?;
    // Each node makes an id, which shows that it has NCCL before any other waits for it there. The first one is used.
    let CommShape { rank, tp, .. } = group.shape;
    let nccl = NcclComm::join(id_of(context, 0, context.is_first)?, rank)?;
    if tp == 1 || tp == rank.count {
        return Ok(nccl);
    }
    let tp_rank = group.shape.tp_rank();
    nccl.join_part(id_of(context, rank.index - tp_rank.index, tp_rank.index == 0)?, tp_rank)
}

/// The id that rank `maker` has made. Every rank must call it.
fn id_of(context: &RankContext, maker: usize, makes_one: bool) -> Result<NcclUniqueId> {
    let own_id = makes_one.then(NcclUniqueId::new).transpose()?;
    let ids = context.host_group.gather(own_id.map_or(Vec::new(), |id| id.0.into()))?;
    ids[maker].as_slice().try_into().map(NcclUniqueId).map_err(|_| Error::Setup("NCCL's unique id is damaged".into()))
}
