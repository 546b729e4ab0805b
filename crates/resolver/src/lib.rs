//! Facts in, kernel plan and reasons out. Nothing here touches a GPU.

mod card;
mod gemm;
mod plan;
mod resolve;
mod tuned;

pub use card::Card;
pub use gemm::config::{Backend, GemmConfig, GemmProblem, Tile};
pub use gemm::problem::LM_HEAD_TOKENS;
pub use plan::{Attention, BatchRange, Fault, GemmPlan, KernelFamily, Plan};
pub use resolve::{Override, PlanError, PlanInputs, PlanOptions, resolve};
pub use tuned::TunedConfig;
