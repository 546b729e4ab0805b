//! The model's files: `config.json` and the tokenizer first, and the weights only once those have passed.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use octavo_checkpoint::{Files, Snapshot};
use octavo_model::Model;
use octavo_text::{TextModel, TextOptions};

use super::setup::Setup;
use super::validation;

pub(super) struct ModelFiles {
    pub(super) model: Model,
    /// Holds the tokenizer and the chat templates.
    pub(super) text_folder: PathBuf,
    snapshot: Snapshot,
}

impl ModelFiles {
    /// Fetches everything but the weights, which come too if they replace a cached commit's.
    pub(super) fn open(setup: &Setup) -> Result<Self> {
        let args = &setup.args;
        let snapshot = args.hub.resolve(args.model(), Files::All)?;
        let model = validation::open_model(setup, snapshot.fetch(Files::Config)?);
        let model = model.map_err(|problems| anyhow!(problems.join("; ")))?;
        snapshot.ensure_weights_listed()?;
        let other = args
            .other_tokenizer()
            .map(|(name, revision)| args.hub.resolve_at(name, revision, Files::Text))
            .transpose()?;
        let text_folder = other.as_ref().unwrap_or(&snapshot).fetch(Files::Text)?.to_owned();
        Ok(Self { model, text_folder, snapshot })
    }

    pub(super) fn lacks_weights(&self) -> bool {
        self.snapshot.must_download(Files::All)
    }

    pub(super) fn fetch_weights(&self) -> Result<()> {
        self.snapshot.fetch(Files::All)?;
        Ok(())
    }
}

pub(super) fn load_text(setup: &Setup, folder: &Path) -> Result<TextModel> {
    let args = &setup.args.text;
    let options = TextOptions {
        chat_template: setup.chat_template.clone(),
        tool_format: args.tool_call_parser,
        reasoning: args.reasoning_parser.or(args.structured_outputs_config.reasoning_parser),
        json_whitespace: args.structured_outputs_config.json_whitespace,
        max_template_work: args.max_template_work,
        escape_control_tokens: args.escape_control_tokens,
    };
    let mut text = TextModel::load(folder, options)?;
    text.sampling_defaults = args.overridden(setup.generation_config.as_ref().unwrap_or(&text.sampling_defaults))?;
    Ok(text)
}
