//! One executor over many ranks and nodes.
//!
//! [`FanOut`] repeats each step on every rank's thread and on every other node. Ranks exchange bytes on the host through
//! a [`HostGroup`], and a [`Cluster`] holds the connections between nodes.

mod fan_out;
mod host_group;
mod nodes;

pub use fan_out::{FanOut, catch_panic};
pub use host_group::{GroupError, HostGroup, NodeGroup, Parts};
pub use nodes::{Cluster, NodeSettings};
