//! The books of the paged KV cache; the device holds its contents.
//!
//! A page (vLLM's block) holds the KV of a fixed number of tokens, and a sequence's block table lists its pages in
//! order. The `pool` hands pages out, and finds cached ones by their `prefix` hashes.

mod pool;
mod prefix;

pub(crate) use pool::PagePool;
pub(crate) use prefix::{HashChain, PageHash};
