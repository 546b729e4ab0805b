//! One executor over many ranks and nodes.
//!
//! [`FanOut`] repeats each step on every rank's thread and on every other node. Ranks exchange bytes on the host through
//! a [`HostGroup`], and a [`Cluster`] holds the connections between nodes. [`Offloading`] gives a rank a host pool.

mod fan_out;
mod host_group;
mod nodes;
mod offloading;
mod tally;

pub use fan_out::{FanOut, catch_panic};
pub use host_group::{GroupError, HostGroup, NodeGroup, Parts};
pub use nodes::{Cluster, NodeSettings};
pub use offloading::{Offloading, PageMover, PoolShare};
