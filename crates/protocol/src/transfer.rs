//! Copies of whole pages, between a device's KV cache and its host pool.

use std::any::Any;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, Serialize)]
pub struct TransferId {
    /// Each data-parallel rank counts its own transfers.
    pub number: u64,
    pub dp_rank: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Direction {
    /// Fills pages of the KV cache.
    Load,
    /// Copies them out.
    Store,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PageCopy {
    pub page: u32,
    pub host_page: u32,
}

/// Copies that end together. They run beside the steps and other transfers, in any order. So from before a transfer
/// starts until it has ended, nothing else in flight may write the pages that it reads, or use those that it writes.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Transfer {
    pub id: TransferId,
    pub direction: Direction,
    pub copies: Vec<PageCopy>,
}

/// A transfer will touch its pages no more.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct TransferEnd {
    pub id: TransferId,
    /// If not, the pages that it was to write hold rubbish.
    pub succeeded: bool,
}

/// Where a host pool lies, so that other servers can read and fill its pages. Ranks whose KV differs each have a region,
/// and a host page is then its part in each of them.
#[derive(Clone, Debug)]
pub struct HostRegion {
    pub dp_rank: usize,
    /// That of the first of [`Capacity::host_pages`](crate::Capacity::host_pages), which lie end to end.
    pub address: usize,
    pub page_bytes: usize,
    /// Keeps the memory mapped.
    pub owner: Arc<dyn Any + Send + Sync>,
}
