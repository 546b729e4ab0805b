//! The scheduler, KV pages, the prefix cache and the step loop. Devices plug in through [`Executor`].

mod executor;
mod request;
mod sampling;

pub use executor::{Admission, Capacity, DeviceError, Executor, Row, RowOutput, Step, Work};
pub use request::{Event, Finish, Request};
pub use sampling::{Logprobs, MAX_TOP_LOGPROBS, Sampling, Token, TokenId, TokenMask};
