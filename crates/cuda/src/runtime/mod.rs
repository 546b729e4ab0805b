//! One rank's GPU behind the engine's `Executor` seam.
//!
//! `input_batch` flattens a step, `model_runner` turns that into launches, and `executor` keeps two steps in flight.
//! `step_sizes` tells it how many rows the other ranks have.
//! `dry_run` finds, with no GPU, all that steps will need, and `load` provides it. `placement` puts ranks on cards,
//! and a `communicator` joins them. `offload` moves KV to and from the host.

mod communicator;
mod dry_run;
mod executor;
mod footprint;
pub(crate) mod input_batch;
mod load;
mod model_runner;
mod offload;
mod placement;
mod settings;
mod step_sizes;
mod throttle;

pub(crate) use communicator::Communicator;
pub(crate) use dry_run::RankPlan;
#[cfg(test)]
pub(crate) use dry_run::{DryModel, graph_sizes};
pub(crate) use executor::GpuExecutor;
pub use footprint::Footprint;
pub(crate) use offload::HostPool;
pub(crate) use placement::RankContext;
pub use placement::{Placement, export_group_variables};
pub use settings::GpuSettings;
