//! The flags of `serve`, `plan` and `tune`, each declared once, in groups that the commands put together.
//!
//! | Group | Decides | Taken by |
//! | --- | --- | --- |
//! | `HubArgs`, `ShapeArgs`, [`KvCacheArgs`] | Which model, and the shapes that one rank runs | `serve`, `plan`, `tune` |
//! | [`CardArgs`] | Which GPUs | `serve`, `tune` |
//! | [`CapacityArgs`], [`KernelArgs`], [`CommArgs`] | Memory, kernels and collectives | `serve`, `plan` |
//! | The rest of [`ServeArgs`] | | `serve` |
//!
//! Only `serve` is read by `command_line`, which also takes vLLM's other flags and spellings.

mod api;
mod capacity;
mod command_line;
mod config_file;
mod device;
mod findings;
mod kernels;
mod model;
mod nodes;
mod serve;
mod speculation;
mod text;
mod values;
mod variables;
mod vllm;

pub(crate) use self::capacity::{CapacityArgs, Sizes};
pub(crate) use self::command_line::{lengthen, parse_serve};
pub(crate) use self::device::{CardArgs, Device, Dtype};
pub(crate) use self::findings::Findings;
pub(crate) use self::kernels::{KernelArgs, KvCacheArgs, override_sources, read_tuned_config};
pub(crate) use self::model::ModelArgs;
pub(crate) use self::nodes::CommArgs;
pub(crate) use self::serve::ServeArgs;
pub(crate) use self::variables::Variables;
