//! A model's files: fetching them, `config.json`, and the tensors in safetensors shards. What the tensors mean is
//! the model crate's business.

mod config;
mod hub;
mod tensors;

use std::fmt::Display;
use std::path::Path;

pub use config::Config;
pub use hub::{Files, HubOverrides, ResolveError, Snapshot, locate};
pub use safetensors::Dtype;
pub use tensors::{Tensor, Tensors};

/// One line that names the file, key or tensor at fault.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct CheckpointError(String);

impl CheckpointError {
    fn at(path: &Path, problem: impl Display) -> Self {
        Self(format!("{}: {problem}", path.display()))
    }
}

type Result<T, E = CheckpointError> = std::result::Result<T, E>;

/// Whether a name that came from an index or a server stays inside the folder that it is joined to.
fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)))
}
