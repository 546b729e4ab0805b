//! The cases, with a module for each of `ops`.

pub(crate) mod attention;
mod comm;
pub(crate) mod gemm;
mod gemm_shapes;
mod gemm_tail;
pub(super) mod moe;
pub(super) mod norm;
pub(super) mod sampling;
pub(super) mod step;
pub(super) mod streams;

use octavo_resolver::Card;

use super::Case;

/// Every case that this card can run.
pub(crate) fn all(card: &Card) -> Vec<Case> {
    let families = [
        norm::cases(card),
        streams::cases(),
        attention::cases(card),
        moe::cases(card),
        gemm::cases(card),
        gemm_tail::cases(card),
        sampling::cases(),
        step::cases(),
        comm::cases(),
    ];
    families.into_iter().flatten().collect()
}
