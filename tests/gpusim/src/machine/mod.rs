//! Runs a launch: a grid of clusters, a cluster of blocks, a block of warps, a warp of 32 lanes in step.

mod barrier;
mod cluster;
mod copies;
mod grid;
mod memory;
mod races;
mod warp;

pub(crate) use barrier::Mbarrier;
pub(crate) use copies::{CopyGroups, Piece};
pub(crate) use grid::{Kernel, Launch};
pub(crate) use memory::{LOCAL_WINDOW, PARAM_WINDOW, SHARED_START, SHARED_WINDOW, Space, aligned, shared_address};
pub(crate) use races::Access;
pub(crate) use warp::{Context, Flow, POISON_ROW, lanes};
