use octavo_distributed::GroupError;
use octavo_ops::WeightError;
use octavo_resolver::PlanError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine lacks something; the message names the fix.
    #[error("{0}")]
    Setup(String),
    #[error("{action} failed: {cause}")]
    Driver { action: String, cause: String },
    #[error("the kernel {kernel} does not compile: {log}")]
    Compile { kernel: String, log: String },
    /// A kernel's result differs from the reference's.
    #[error("{0}")]
    Wrong(String),
    #[error("the reference could not be computed: {0}")]
    Reference(#[from] candle_core::Error),
    #[error(transparent)]
    Weight(#[from] WeightError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Group(#[from] GroupError),
}
