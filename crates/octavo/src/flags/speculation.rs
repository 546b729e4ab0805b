//! `--speculative-config` and its shorthands.

use anyhow::anyhow;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::findings::Findings;

const MAX_DRAFT_TOKENS: usize = 3;

#[derive(Clone, Default, Deserialize)]
struct SpeculativeConfig {
    method: Option<String>,
    model: Option<String>,
    num_speculative_tokens: Option<usize>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(clap::Args)]
pub(crate) struct SpeculationArgs {
    /// Draft with the model's own MTP layer: {"method":"mtp","num_speculative_tokens":N}, N from 1 to 3
    #[arg(long, value_name = "JSON", value_parser = config)]
    speculative_config: Option<SpeculativeConfig>,
    #[arg(long, hide = true)]
    spec_method: Option<String>,
    #[arg(long, hide = true)]
    spec_model: Option<String>,
    #[arg(long, hide = true)]
    spec_tokens: Option<usize>,
}

fn config(text: &str) -> anyhow::Result<SpeculativeConfig> {
    serde_json::from_str(text)
        .map_err(|error| anyhow!(r#"{error}; write it as '{{"method":"mtp","num_speculative_tokens":1}}'"#))
}

impl SpeculationArgs {
    /// Drafts change only speed, so a method that octavo lacks is no reason to stop.
    pub(crate) fn draft_tokens(&self, findings: &mut Findings) -> usize {
        let config = self.speculative_config.clone().unwrap_or_default();
        let method = self.spec_method.clone().or(config.method);
        let model = self.spec_model.clone().or(config.model);
        let tokens = self.spec_tokens.or(config.num_speculative_tokens);
        let method = match (method.as_deref(), &model) {
            (None, None) if tokens.is_none() && self.speculative_config.is_none() => return 0,
            (None, None) | (Some("deepseek_mtp"), _) => "mtp",
            (None, Some(_)) => "draft_model",
            (Some(method), _) => method,
        };
        if method != "mtp" {
            let note =
                format!("--speculative-config: octavo has no method {method:?}, only \"mtp\", so it will not draft");
            findings.notes.push(note);
            return 0;
        }
        for key in config.others.keys().map(String::as_str).chain(model.map(|_| "model")) {
            findings.notes.push(format!("--speculative-config: {key:?} has no effect on the model's own MTP layer"));
        }
        let tokens = tokens.unwrap_or(1);
        if !(1..=MAX_DRAFT_TOKENS).contains(&tokens) {
            let range = format!("must be from 1 to {MAX_DRAFT_TOKENS}");
            findings.problems.push(format!("--speculative-config: num_speculative_tokens is {tokens}, but {range}"));
        }
        tokens
    }
}
