//! How one process's ranks divide the host memory that their KV is offloaded to.

use crate::{Op, Program, Rank};

/// Equal pools of whole pages. Ranks whose KV is the same share a pool, and any other rank has its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostLayout {
    pub pools: usize,
    /// In each pool.
    pub pages: usize,
    /// One rank's page, with all its layers end to end.
    pub page_bytes: usize,
    /// This many consecutive ranks use each pool.
    sharers: usize,
}

impl HostLayout {
    /// `bytes` is for all ranks of a tensor-parallel group together, of which `programs` may have a part, or several.
    pub fn new(programs: &[&Program], page_bytes: usize, bytes: usize) -> Result<Self, String> {
        let mesh = programs[0].mesh;
        let is_latent = programs[0].all_ops().all(|op| !matches!(op, Op::Gqa(_)));
        let sharers = if is_latent && mesh.dcp == 1 { mesh.tp.min(programs.len()) } else { 1 };
        let least = page_bytes * mesh.tp / sharers;
        if bytes < least {
            return Err(format!("--kv-offloading-size is {bytes} bytes, but one page takes {least}; raise it"));
        }
        let pages = (bytes / least).min(u32::MAX as usize);
        Ok(Self { pools: programs.len() / sharers, pages, page_bytes, sharers })
    }

    pub fn pool_bytes(&self) -> usize {
        self.pages * self.page_bytes
    }

    /// The pool of the process's rank at `index`, and that rank's place among those that share it.
    pub fn pool_of(&self, index: usize) -> (usize, Rank) {
        (index / self.sharers, Rank { index: index % self.sharers, count: self.sharers })
    }
}
