//! The flags of `serve`, `plan` and `tune`, each declared once, in groups that the commands put together.
//!
//! `serve` and `plan` take all of [`ServeArgs`]. They are read by `command_line`, which also knows the flags and
//! spellings of `vllm` and `sglang`. `tune` takes only the groups that act on it: [`ModelArgs`], [`KvCacheArgs`] and
//! [`CardArgs`].

mod api;
mod capacity;
mod command_line;
mod config_file;
mod device;
mod findings;
mod kernels;
mod kv_events;
mod kv_transfer;
mod mesh;
mod model;
mod nodes;
mod serve;
mod sglang;
mod speculation;
mod text;
mod values;
mod variables;
mod vllm;

pub(crate) use self::capacity::Sizes;
pub(crate) use self::command_line::{parse, respell};
pub(crate) use self::device::{CardArgs, Device, Dtype};
pub(crate) use self::findings::Findings;
pub(crate) use self::kernels::{KvCacheArgs, override_sources, read_tuned_config};
pub(crate) use self::mesh::{check_mesh, check_mesh_on_gpus, ranks_flag};
pub(crate) use self::model::ModelArgs;
pub(crate) use self::serve::ServeArgs;
pub(crate) use self::speculation::Drafts;
pub(crate) use self::values::size;
pub(crate) use self::variables::Variables;
