//! The card, the model and the flags in; the whole kernel plan and its reasons out. Nothing here touches a GPU.
//!
//! `resolve` asks `gemm`, `attention`, `comm` and `constants` for their parts of the `plan`. Each prefers what is
//! measured in a `tuned` config to its own rule of thumb.

mod attention;
mod card;
mod comm;
mod constants;
mod gemm;
mod options;
mod plan;
mod resolve;
mod support;
mod tuned;

pub use attention::decode::{DecodeConfig, DecodeKernel};
pub use attention::short_prefills::ShortPrefills;
pub use attention::{AttentionBackend, AttentionPlan, AttentionProblem, AttentionShape};
pub use card::Card;
pub use comm::{AllReduceProblem, CommBackend, CommPlan};
pub use constants::{Constant, Constants};
pub use gemm::config::{Backend, GemmConfig, GemmProblem, Tile};
pub use gemm::deepgemm_layout::DeepGemmLayout;
pub use gemm::input::InputFormat;
pub use gemm::persistent::PersistentLayout;
pub use gemm::plan::GemmPlan;
pub use gemm::problem::LM_HEAD_TOKENS;
pub use gemm::tail::GemmPart;
pub use options::{Fault, KernelFamily, Override, PlanInputs, PlanOptions};
pub use plan::{BatchRange, Plan, PlannedKernel, PlannedSetting};
pub use resolve::{PlanError, resolve};
pub use tuned::TunedConfig;
