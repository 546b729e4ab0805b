//! The GPU behind the engine's `Executor` seam.

pub(crate) mod checks;
mod lists;
pub(crate) mod slots;
