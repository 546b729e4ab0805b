//! Continuous batching over a paged KV cache, on any [`Executor`](octavo_protocol::Executor).
//!
//! Clients hold an [`Engine`] (`handle`). The engine's thread (`step_loop`) asks the `scheduler` for a step, gives it
//! to the device and commits what comes back. The scheduler takes its pages and cached prefixes from `kv`.
//! An `exchange` of pages with another server goes through the host pool.

mod exchange;
mod handle;
mod kv;
mod request;
mod scheduler;
mod stats;
mod step_loop;
#[cfg(test)]
mod tests;

pub use exchange::{HashedPrompt, PinnedPages, Reservation};
pub use handle::{Engine, EngineSettings, Generation};
pub use kv::{KvEvent, KvEventQueue, PageHash, PageName, Tier};
pub use request::{Allowed, Event, Finish, Request};
pub use scheduler::drafts::Lookup;
pub use stats::{HostStats, STEP_TIME_BUCKETS, STEP_TOKEN_BUCKETS, Stats, StepStats};
