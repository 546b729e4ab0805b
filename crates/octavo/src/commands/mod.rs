//! One module for each command. They wire the other crates together.

pub(crate) mod bench;
pub(crate) mod chat;
pub(crate) mod doctor;
pub(crate) mod health;
pub(crate) mod plan;
pub(crate) mod serve;
pub(crate) mod tune;
