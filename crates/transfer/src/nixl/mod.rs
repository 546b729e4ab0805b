//! NIXL, loaded at run time: its C `api`, an `agent` that makes that safe, and the `reader` thread that owns the agent.

mod agent;
mod api;
mod reader;

pub(crate) use agent::{Agent, Piece};
pub(crate) use reader::Reader;
