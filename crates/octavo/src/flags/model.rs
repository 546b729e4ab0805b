//! Where a model comes from, and what decides the shapes that each of its ranks runs.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use octavo_checkpoint::{Config, Files, HubOverrides, Snapshot};
use octavo_model::{Layout, Model};
use octavo_ops::Mesh;
use serde_json::{Map, Value};

use super::device::Device;
use super::findings::Findings;
use super::speculation::{Drafts, SpeculationArgs};
use super::values::{count_up_to, step_tokens};

#[derive(clap::Args)]
#[command(next_help_heading = "Files")]
pub(crate) struct HubArgs {
    /// A branch, tag or commit of the model [default: main]
    #[arg(long)]
    pub(crate) revision: Option<String>,
    /// Where downloads are kept [default: Hugging Face's cache]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<String>,
    /// A Hugging Face token, in place of HF_TOKEN
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Values that replace those of config.json, such as {"max_position_embeddings":65536}
    #[arg(long, value_name = "JSON", value_parser = config_overrides)]
    hf_overrides: Option<Map<String, Value>>,
}

fn config_overrides(text: &str) -> Result<Map<String, Value>> {
    let overrides: Map<String, Value> = serde_json::from_str(text).context("expected a JSON object")?;
    // The text side gathers end tokens from three files, so replacing one file's would not act as it does in vLLM.
    ensure!(!overrides.contains_key("eos_token_id"), "eos_token_id cannot be replaced; send `stop_token_ids`");
    Ok(overrides)
}

impl HubArgs {
    /// Resolves a folder or an id at `--revision`.
    pub(crate) fn resolve(&self, name: &str, needed: Files) -> Result<Snapshot> {
        self.resolve_at(name, self.revision.as_deref(), needed)
    }

    pub(crate) fn resolve_at(&self, name: &str, revision: Option<&str>, needed: Files) -> Result<Snapshot> {
        let overrides = HubOverrides { cache: self.download_dir.clone(), token: self.hf_token.clone() };
        Ok(Snapshot::resolve(name, revision, needed, &overrides)?)
    }

    /// The folder's `config.json`, with `--hf-overrides`.
    pub(crate) fn config(&self, folder: &Path) -> Result<Config> {
        let config = Config::read(&folder.join("config.json"))?;
        Ok(match &self.hf_overrides {
            Some(overrides) => config.overridden(overrides, "--hf-overrides"),
            None => config,
        })
    }

    /// A model that is known by its `config.json` alone.
    pub(crate) fn open_config(&self, name: &str) -> Result<Model> {
        let snapshot = self.resolve(name, Files::Config)?;
        let folder = snapshot.fetch(Files::Config)?;
        Ok(Model::with_config(folder, self.config(folder)?)?)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Scheduling")]
pub(crate) struct ShapeArgs {
    /// Spread the model over this many ranks, counting those of all nodes [short: -tp]
    #[arg(long, help_heading = "Devices", value_name = "RANKS", default_value_t = 1, value_parser = count_up_to(256))]
    pub(crate) tensor_parallel_size: usize,
    /// Give each rank whole experts, in place of a slice of every expert [short: -ep]
    #[arg(long, help_heading = "Devices")]
    enable_expert_parallel: bool,
    /// Tokens in one step [default: 8192 on a GPU, 512 on the CPU]
    #[arg(long, value_name = "TOKENS", value_parser = step_tokens)]
    pub(crate) max_num_batched_tokens: Option<usize>,
    #[command(flatten)]
    pub(crate) speculation: SpeculationArgs,
}

impl ShapeArgs {
    pub(crate) fn layout(&self, drafts: Drafts) -> Layout {
        let mesh =
            Mesh { expert_parallel: self.enable_expert_parallel, ..Mesh::tensor_parallel(self.tensor_parallel_size) };
        Layout { mesh, draft: drafts.need_mtp_layer() }
    }

    pub(crate) fn step_tokens(&self, device: Device) -> usize {
        self.max_num_batched_tokens.unwrap_or(device.defaults().step_tokens)
    }
}

/// A model that `tune` knows by its `config.json` alone.
#[derive(clap::Args)]
pub(crate) struct ModelArgs {
    /// A folder or a Hugging Face id; only its config.json is read
    model: String,
    #[command(flatten)]
    hub: HubArgs,
    #[command(flatten)]
    pub(crate) shape: ShapeArgs,
}

impl ModelArgs {
    pub(crate) fn open(&self) -> Result<Model> {
        self.hub.open_config(&self.model)
    }

    pub(crate) fn drafts(&self) -> Result<Drafts> {
        Findings::heed(|findings| self.shape.speculation.drafts(findings))
    }
}
