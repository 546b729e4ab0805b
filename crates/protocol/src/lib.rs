//! The plain data between the scheduler and a device, and the [`Executor`] trait that carries it.

mod executor;
mod sampling;
mod transfer;

pub use executor::{
    Admission, Capacity, DeviceError, Executor, Guess, LayeredChunk, MAX_DRAFTS, PageDuplicate, Row, RowMasks,
    RowOutput, STEPS_IN_FLIGHT, Step, Work,
};
pub use sampling::{Logprobs, MAX_TOP_LOGPROBS, Sampling, Token, TokenId, TokenMask};
pub use transfer::{Direction, HostRegion, PageCopy, Transfer, TransferEnd, TransferId};
