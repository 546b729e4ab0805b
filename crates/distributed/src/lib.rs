//! One executor over many ranks and nodes.

mod host_group;

pub use host_group::{GroupError, HostGroup, NodeGroup, Parts};
