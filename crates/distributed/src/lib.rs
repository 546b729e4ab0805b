//! One executor over many ranks and nodes.

mod fan_out;
mod host_group;

pub use fan_out::{FanOut, catch_panic};
pub use host_group::{GroupError, HostGroup, NodeGroup, Parts};
