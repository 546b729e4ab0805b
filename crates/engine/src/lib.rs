//! The scheduler, KV pages, the prefix cache and the step loop. Devices plug in through [`Executor`](octavo_protocol::Executor).
//!
//! Clients hold an [`Engine`] (`handle`). Its thread (`step_loop`) asks the `scheduler` for a step, gives it to the
//! device and commits what comes back. The scheduler moves each `sequence` between its queue and a slot (`running`),
//! and takes KV from the `pages` pool.

mod guard;
mod handle;
mod pages;
mod request;
mod running;
mod scheduler;
mod sequence;
mod stats;
mod step_loop;
#[cfg(test)]
mod tests;

pub use handle::{Engine, EngineSettings, Generation};
pub use request::{Event, Finish, Request};
pub use stats::{STEP_TOKEN_BUCKETS, Stats};
