//! The books of the paged KV cache; the device holds its contents.
//!
//! A page (vLLM's block) holds the KV of a fixed number of tokens, and a sequence's block table lists its pages in
//! order. The `pool` hands pages out, and finds cached ones by their `prefix` hashes. Its `journal` tells routers
//! what is cached, as `events`. With offloading, `transfers` copy pages to the `host` under the same names, and back.
//! `pins` keep them there while another server reads or fills them. Both tiers keep their names in an `lru`.

mod events;
mod host;
mod journal;
mod lru;
mod pins;
mod pool;
mod prefix;
mod transfers;

pub use events::{KvEvent, KvEventQueue, PageName, Tier};
#[cfg(test)]
pub(crate) use journal::name_of;
pub(crate) use pins::{Busy, Reserved};
pub(crate) use pool::PagePool;
pub(crate) use prefix::HashChain;
pub use prefix::PageHash;
