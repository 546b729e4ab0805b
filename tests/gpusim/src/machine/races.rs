//! Finds races between warps, with vector clocks: an access must be ordered, by some chain of barriers, after the last
//! conflicting one.

/// What is known to lie in the past of a warp, or of a barrier.
#[derive(Clone, Default)]
pub(crate) struct Clock {
    cluster: u32,
    warp: usize,
    /// For each warp of the cluster, the last of its epochs that is over.
    epochs: Vec<u32>,
    /// A `griddepcontrol.wait`.
    pub predecessor_is_done: bool,
    /// An atomic or volatile read of global memory, which is taken to order everything that other clusters did.
    pub has_read_a_flag: bool,
}

impl Clock {
    pub(super) fn start(cluster: u32, warp: usize) -> Self {
        let mut epochs = vec![0; warp + 1];
        epochs[warp] = 1;
        Self { cluster, warp, epochs, ..Self::default() }
    }

    pub(crate) fn acquire(&mut self, other: &Clock) {
        self.epochs.resize(self.epochs.len().max(other.epochs.len()), 0);
        self.epochs.iter_mut().zip(&other.epochs).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
        self.predecessor_is_done |= other.predecessor_is_done;
        self.has_read_a_flag |= other.has_read_a_flag;
    }

    /// Publishes a warp's past, and starts its next epoch.
    pub(crate) fn release(&mut self, into: &mut Clock) {
        into.acquire(self);
        self.epochs[self.warp] += 1;
    }

    /// An access by this clock's warp.
    #[inline(always)]
    pub(super) fn stamp(&self, pc: usize, access: Access) -> Stamp {
        let (epoch, warp) = (self.epochs[self.warp], self.warp as u16);
        Stamp { epoch, cluster: self.cluster, pc: pc as u32, warp, bytes: 0, access }
    }

    pub(super) fn has_heard_from(&self, warp: usize) -> bool {
        self.epochs.get(warp).is_some_and(|&epoch| epoch > 0)
    }

    #[inline(always)]
    pub(super) fn has_seen(&self, stamp: Stamp) -> bool {
        self.epochs.get(usize::from(stamp.warp)).copied().unwrap_or(0) >= stamp.epoch
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Plain,
    /// `ld.global.nc`, which promises that nothing writes the data while the kernel runs.
    ReadOnly,
    /// Atomic or volatile: two of these never race.
    Atomic,
    /// By TMA or `wgmma`, which see plain writes only after a `fence.proxy.async`.
    Async,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    epoch: u32,
    pub cluster: u32,
    pub pc: u32,
    pub warp: u16,
    /// One bit for each byte of the word.
    bytes: u8,
    access: Access,
}

const NEVER: Stamp = Stamp { epoch: 0, cluster: 0, pc: 0, warp: 0, bytes: 0, access: Access::Plain };

impl Stamp {
    #[inline(always)]
    fn races_with(self, earlier: Stamp, clock: &Clock) -> bool {
        let is_ordered =
            || if earlier.cluster == self.cluster { clock.has_seen(earlier) } else { clock.has_read_a_flag };
        let both_atomic = self.access == Access::Atomic && earlier.access == Access::Atomic;
        self.bytes & earlier.bytes != 0 && !is_ordered() && !both_atomic
    }
}

pub(super) enum Race {
    WithRead(Stamp),
    WithWrite(Stamp),
    NoProxyFence(Stamp),
}

/// The last read and the last write of each word of some memory.
pub(crate) struct Shadow {
    reads: Vec<Stamp>,
    writes: Vec<Stamp>,
    /// What has passed through a `fence.proxy.async`.
    pub proxy_fenced: Clock,
}

impl Shadow {
    pub(super) fn new(bytes: usize) -> Self {
        let words = vec![NEVER; bytes.div_ceil(4)];
        Self { reads: words.clone(), writes: words, proxy_fenced: Clock::default() }
    }

    #[inline(always)]
    pub(super) fn read(&mut self, offset: usize, size: usize, now: Stamp, clock: &Clock) -> Result<(), Race> {
        let (words, now) = words(offset, size, now);
        let mut checked = NEVER;
        for &write in &self.writes[words.clone()] {
            // Neighbouring words were most often written together.
            if std::mem::replace(&mut checked, write) == write {
                continue;
            }
            if now.races_with(write, clock) {
                return Err(Race::WithWrite(write));
            }
            if now.access == Access::Async && write.access != Access::Async && !self.proxy_fenced.has_seen(write) {
                return Err(Race::NoProxyFence(write));
            }
        }
        self.reads[words].fill(now);
        Ok(())
    }

    /// A write that changes nothing harms nobody, as when every warp stores the same total.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        offset: usize,
        size: usize,
        now: Stamp,
        clock: &Clock,
        changes: bool,
    ) -> Result<(), Race> {
        let (words, now) = words(offset, size, now);
        for (write, &read) in self.writes[words.clone()].iter_mut().zip(&self.reads[words]) {
            *write = match (now.races_with(*write, clock), now.races_with(read, clock)) {
                (false, false) => now,
                _ if !changes => NEVER,
                (true, _) => return Err(Race::WithWrite(*write)),
                (_, true) => return Err(Race::WithRead(read)),
            };
        }
        Ok(())
    }
}

#[inline(always)]
fn words(offset: usize, size: usize, now: Stamp) -> (std::ops::Range<usize>, Stamp) {
    let bytes = if size < 4 { ((1 << size) - 1) << (offset % 4) } else { 0xF };
    (offset / 4..offset / 4 + size.div_ceil(4), Stamp { bytes, ..now })
}
