//! The books of the paged KV cache; the device holds its contents.
//!
//! A page (vLLM's block) holds the KV of a fixed number of tokens, and a sequence's block table lists its pages in
//! order. Layers with a sliding `window` have a second table. The `pool` hands pages out, and finds a `hit` among
//! cached ones by their `prefix` hashes, and a `partial` one in the next page. Its `journal` tells routers what is cached,
//! as `events`.
//!
//! With offloading, `transfers` copy pages to the `host` under the same names, and back.
//! `pins` keep them there while another server reads or fills them. Both tiers keep their names in an `lru`.

mod events;
mod hit;
mod host;
mod journal;
mod lru;
mod partial;
mod pins;
mod pool;
mod prefix;
mod transfers;
mod window;

pub use events::{KvEvent, KvEventQueue, PageName, Tier};
pub(crate) use hit::Hit;
#[cfg(test)]
pub(crate) use journal::name_of;
pub(crate) use partial::{PartialHit, Successor};
pub(crate) use pins::{Busy, Reserved};
pub(crate) use pool::PagePool;
pub(crate) use prefix::HashChain;
pub use prefix::PageHash;
pub(crate) use window::{WindowTable, window_hashes, window_pages, with_window};
