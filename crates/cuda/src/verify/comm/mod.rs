//! Checks of the collectives, which all ranks run together.

pub(super) mod doctor;
pub(crate) mod stress;
