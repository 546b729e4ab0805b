//! `--speculative-config` and its shorthands.

use anyhow::anyhow;
use octavo_engine::Lookup;
use octavo_protocol::MAX_DRAFTS;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::findings::Findings;

/// vLLM's defaults for the length of an n-gram, and for the longest suffix.
const NGRAM_TOKENS: usize = 5;
const SUFFIX_TOKENS: usize = 24;
/// A longer match says no more, and takes longer to find.
const LONGEST_MATCH: usize = 64;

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
    /// Draft up to N tokens, from 1 to 7: {"method":"mtp","num_speculative_tokens":N}; "suffix" and "ngram" need no
    /// MTP layer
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

#[derive(Clone, Copy, Default)]
pub(crate) struct Drafts {
    /// The most in a step.
    pub(crate) tokens: usize,
    /// How they are found in a request's own tokens, if the MTP layer does not make them.
    pub(crate) lookup: Option<Lookup>,
}

impl Drafts {
    pub(crate) fn need_mtp_layer(self) -> bool {
        self.tokens > 0 && self.lookup.is_none()
    }
}

impl SpeculationArgs {
    /// Drafts change only speed, so a method that octavo lacks is no reason to stop.
    pub(crate) fn drafts(&self, findings: &mut Findings) -> Drafts {
        let SpeculativeConfig { method, model, num_speculative_tokens, mut others } =
            self.speculative_config.clone().unwrap_or_default();
        let method = self.spec_method.clone().or(method);
        let mut model = self.spec_model.clone().or(model);
        let names_ngram = model.take_if(|model| matches!(model.as_str(), "ngram" | "[ngram]")).is_some();
        let tokens = self.spec_tokens.or(num_speculative_tokens);
        let method = match (method.as_deref(), &model) {
            (None, _) if names_ngram => "ngram",
            (None, None) if tokens.is_none() && self.speculative_config.is_none() => return Drafts::default(),
            (None, None) | (Some("deepseek_mtp"), _) => "mtp",
            (None, Some(_)) => "draft_model",
            (Some(method), _) => method,
        };
        let mut length = |key| match_length(&mut others, key, findings);
        let lookup = match method {
            "mtp" => None,
            "ngram" | "ngram_gpu" => {
                let (least, most) = (length("prompt_lookup_min"), length("prompt_lookup_max"));
                let longest = most.or(least).unwrap_or(NGRAM_TOKENS);
                Some(Lookup { shortest: least.unwrap_or(longest), longest })
            }
            "suffix" => {
                Some(Lookup { shortest: 1, longest: length("suffix_decoding_max_tree_depth").unwrap_or(SUFFIX_TOKENS) })
            }
            _ => {
                let known = r#""mtp", "ngram" and "suffix""#;
                findings
                    .notes
                    .push(about(&format!("octavo has no method {method:?}, only {known}, so it will not draft")));
                return Drafts::default();
            }
        };
        if lookup.is_some_and(|lookup| lookup.shortest > lookup.longest) {
            findings.problems.push(about("prompt_lookup_min must not be above prompt_lookup_max"));
        }
        for key in others.keys().map(String::as_str).chain(model.map(|_| "model")) {
            findings.notes.push(about(&format!("{key:?} has no effect on octavo's method {method:?}")));
        }
        let tokens = tokens.unwrap_or(if lookup.is_some() { MAX_DRAFTS } else { 1 });
        if lookup.is_some() && tokens > MAX_DRAFTS {
            findings
                .notes
                .push(about(&format!("num_speculative_tokens is {tokens}; octavo drafts up to {MAX_DRAFTS}")));
        } else if !(1..=MAX_DRAFTS).contains(&tokens) {
            let problem = format!("num_speculative_tokens is {tokens}, but must be from 1 to {MAX_DRAFTS}");
            findings.problems.push(about(&problem));
        }
        Drafts { tokens: tokens.min(MAX_DRAFTS), lookup }
    }
}

/// Takes a key that gives the length of a match.
fn match_length(keys: &mut Map<String, Value>, key: &str, findings: &mut Findings) -> Option<usize> {
    let value = keys.remove(key).filter(|value| !value.is_null())?;
    let length = value.as_u64().filter(|&length| length > 0);
    if length.is_none() {
        findings.problems.push(about(&format!("{key} is {value}, but must be a whole number from 1 up")));
    } else if length > Some(LONGEST_MATCH as u64) {
        findings.notes.push(about(&format!("{key} is {value}; octavo compares up to {LONGEST_MATCH} tokens")));
    }
    Some(length?.min(LONGEST_MATCH as u64) as usize)
}

fn about(finding: &str) -> String {
    format!("--speculative-config: {finding}")
}
