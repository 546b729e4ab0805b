//! The flags that replace a checkpoint's chat template, parsers and sampling defaults.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use octavo_text::{Dialect, JsonWhitespace, ReasoningFormat, SamplingDefaults, TextOptions, built_in_templates};
use serde_json::{Map, Value};

use super::findings::Findings;

/// The settings of `generation_config.json` that act, with the least and the most that each may be.
const SAMPLING_KEYS: [(&str, f64, f64); 6] = [
    ("temperature", 0.0, 2.0),
    ("top_p", 1e-9, 1.0),
    ("top_k", -1.0, 1e9),
    ("min_p", 0.0, 1.0),
    ("repetition_penalty", 0.01, 100.0),
    ("max_new_tokens", 1.0, 1e9),
];

#[derive(clap::Args)]
#[command(next_help_heading = "Chat")]
pub(crate) struct TextArgs {
    /// A Jinja file, or the template itself, in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<String>,
    /// `deepseek_v32` or `deepseek_v4` takes octavo's own template for that model, even if the checkpoint has one
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = tokenizer_mode)]
    tokenizer_mode: TokenizerMode,
    /// Template variables that a request may replace, such as {"thinking":true}
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub(crate) default_chat_template_kwargs: Option<Map<String, Value>>,
    /// The work that a template may do for one request, in instructions
    #[arg(long, value_name = "UNITS", default_value_t = TextOptions::default().max_template_work)]
    pub(crate) max_template_work: u64,
    /// Keep the spelling of a control token in a user's message or a tool's result as text, so that it cannot forge a turn
    #[arg(long)]
    pub(crate) escape_control_tokens: bool,
    /// The format of tool calls [default: found from the tokenizer and template]
    #[arg(long, value_name = "NAME")]
    pub(crate) tool_call_parser: Option<Dialect>,
    /// The format of reasoning [default: found from the tokenizer and template]
    #[arg(long, value_name = "NAME")]
    pub(crate) reasoning_parser: Option<ReasoningFormat>,
    /// {"disable_any_whitespace":true} makes JSON under a schema compact
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true, value_parser = structured_outputs)]
    pub(crate) structured_outputs_config: StructuredOutputsConfig,
    /// Sampling defaults: `auto` for the model's, `vllm` for none, or a folder with a generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    generation_config: String,
    /// Sampling defaults that outrank --generation-config, such as {"temperature":0.6}; max_new_tokens is also a ceiling
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true, value_parser = overrides)]
    pub(crate) override_generation_config: SamplingDefaults,
}

#[derive(Clone)]
struct TokenizerMode {
    template: Option<&'static str>,
}

fn tokenizer_mode(mode: &str) -> Result<TokenizerMode> {
    let template = built_in_templates().find_map(|(name, source)| (name == mode).then_some(source));
    let names = Vec::from_iter(built_in_templates().map(|(name, _)| name)).join(", ");
    ensure!(
        template.is_some() || ["auto", "hf"].contains(&mode),
        "octavo reads the checkpoint's tokenizer as it is; use one of auto, hf, {names}"
    );
    Ok(TokenizerMode { template })
}

#[derive(Clone, Default)]
pub(crate) struct StructuredOutputsConfig {
    pub(crate) json_whitespace: JsonWhitespace,
    pub(crate) reasoning_parser: Option<ReasoningFormat>,
}

fn structured_outputs(text: &str) -> Result<StructuredOutputsConfig> {
    let mut config = StructuredOutputsConfig::default();
    for (key, value) in json_object(text)? {
        match (key.as_str(), &value) {
            // octavo has one grammar engine, and other keys may have the value that asks for nothing.
            ("backend" | "disable_fallback", _) | (_, Value::Bool(false) | Value::Null) => {}
            (_, Value::String(text)) if text.is_empty() => {}
            ("disable_any_whitespace", Value::Bool(true)) => config.json_whitespace = JsonWhitespace::Compact,
            ("reasoning_parser", Value::String(name)) => {
                config.reasoning_parser = Some(name.parse().map_err(anyhow::Error::msg)?);
            }
            _ => bail!("{key}={value} is not supported; only disable_any_whitespace and reasoning_parser act"),
        }
    }
    Ok(config)
}

fn json_object(text: &str) -> Result<Map<String, Value>> {
    serde_json::from_str(text).context("expected a JSON object")
}

fn overrides(text: &str) -> Result<SamplingDefaults> {
    let object = json_object(text)?;
    for (key, value) in &object {
        let Some(&(_, least, most)) = SAMPLING_KEYS.iter().find(|(known, ..)| known == key) else {
            bail!("{key:?} is not one of {}", SAMPLING_KEYS.map(|(key, ..)| key).join(", "));
        };
        let in_range = value.as_f64().is_some_and(|value| (least..=most).contains(&value));
        ensure!(in_range, "{key} must be a number from {least} to {most}");
    }
    Ok(serde_json::from_value(object.into())?)
}

impl TextArgs {
    pub(crate) fn chat_template(&self, findings: &mut Findings) -> Result<Option<String>> {
        Ok(self.given_template(findings)?.or(self.tokenizer_mode.template.map(String::from)))
    }

    fn given_template(&self, findings: &mut Findings) -> Result<Option<String>> {
        let Some(given) = &self.chat_template else { return Ok(None) };
        if given.contains("{{") || given.contains("{%") {
            return Ok(Some(given.clone()));
        }
        // vLLM's and SGLang's examples for DeepSeek only add the tools to the model's own template.
        if given.contains("tool_chat_template_deepseek") && !Path::new(given).exists() {
            findings.notes.push(format!(
                "--chat-template: {given} is not here, and is not needed: octavo uses the model's own template, and \
                 describes tools to DeepSeek by itself"
            ));
            return Ok(None);
        }
        ensure!(
            !given.contains("tool_chat_template_") || Path::new(given).exists(),
            "--chat-template: {given} is a file of vLLM's repository, and is not here; drop the flag, since octavo \
             describes tools to the model by itself"
        );
        crate::read_text(Path::new(given)).context("--chat-template").map(Some)
    }

    /// What replaces the model's own sampling defaults, if anything does.
    pub(crate) fn generation_config(&self) -> Result<Option<SamplingDefaults>> {
        let path = match self.generation_config.as_str() {
            "auto" => return Ok(None),
            "vllm" => return Ok(Some(SamplingDefaults::default())),
            folder => Path::new(folder).join("generation_config.json"),
        };
        let text = crate::read_text(&path).context("--generation-config")?;
        serde_json::from_str(&text).with_context(|| format!("--generation-config: {}", path.display()))
    }

    /// Fails on a default that would make every request that leaves it out fail.
    pub(crate) fn overridden(&self, defaults: &SamplingDefaults) -> Result<SamplingDefaults> {
        let given = &self.override_generation_config;
        let merged = SamplingDefaults {
            temperature: given.temperature.or(defaults.temperature),
            top_p: given.top_p.or(defaults.top_p),
            top_k: given.top_k.or(defaults.top_k),
            min_p: given.min_p.or(defaults.min_p),
            repetition_penalty: given.repetition_penalty.or(defaults.repetition_penalty),
            max_new_tokens: given.max_new_tokens.or(defaults.max_new_tokens),
        };
        let values = serde_json::to_value(&merged)?;
        for (key, least, most) in SAMPLING_KEYS {
            if let Some(value) = values[key].as_f64().filter(|value| !(least..=most).contains(value)) {
                bail!(
                    "generation_config.json: `{key}` is {value}, but must be from {least} to {most}; correct the file, or \
                     set it in --override-generation-config"
                );
            }
        }
        Ok(merged)
    }
}
