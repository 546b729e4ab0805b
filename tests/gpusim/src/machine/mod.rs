//! Runs a launch: a grid of clusters, a cluster of blocks, a block of warps, a warp of 32 lanes in step.

mod barrier;
mod cluster;
mod copies;
mod global;
mod grid;
mod kernel;
mod memory;
mod races;
mod shared;
mod tensor_memory;
mod warp;

pub(crate) use copies::{CopyGroups, Piece};
pub(crate) use kernel::{Kernel, KernelCall};
pub(crate) use memory::{LOCAL_WINDOW, PARAM_WINDOW, SHARED_WINDOW, Space, aligned};
pub(crate) use races::Access;
pub(crate) use shared::{SHARED_START, shared_address};
pub(crate) use warp::{Context, Flow, POISON_ROW, lanes};
