//! Asynchronous copies. They are checked when issued, and move their bytes only when somebody waits for them.

use super::warp::lanes;

/// `size` bytes to write: `copied` from the source, then zeros.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub from: *const u8,
    pub to: *mut u8,
    pub copied: usize,
    pub size: usize,
    /// The address of whichever end is in shared memory.
    pub shared: u64,
}

impl Piece {
    #[inline(always)]
    pub(crate) fn land(self) {
        // SAFETY: both ends were checked at issue, and the launch keeps global and shared memory alive.
        unsafe {
            if (self.copied, self.size) == (16, 16) {
                // The usual case, which needs no call.
                return self.to.copy_from(self.from, 16);
            }
            if self.copied > 0 {
                self.to.copy_from(self.from, self.copied);
            }
            self.to.add(self.copied).write_bytes(0, self.size - self.copied);
        }
    }
}

/// Each lane's copies, with the number of the group that they belong to.
#[derive(Default)]
pub(crate) struct CopyGroups {
    committed: [u32; 32],
    pending: Vec<(u8, u32, Piece)>,
}

impl CopyGroups {
    #[inline(always)]
    pub(crate) fn push(&mut self, lane: usize, piece: Piece) {
        self.pending.push((lane as u8, self.committed[lane], piece));
    }

    pub(crate) fn commit(&mut self, mask: u32) {
        lanes(mask).for_each(|lane| self.committed[lane] += 1);
    }

    /// Removes these lanes' copies, but for the newest groups. The uncommitted group counts as one of them.
    pub(crate) fn take(&mut self, mask: u32, keep_groups: u32) -> Vec<Piece> {
        let is_due = |&mut (lane, group, _): &mut (u8, u32, Piece)| {
            mask >> lane & 1 == 1 && group + keep_groups <= self.committed[usize::from(lane)]
        };
        self.pending.extract_if(.., is_due).map(|(_, _, piece)| piece).collect()
    }
}
