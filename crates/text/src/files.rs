//! The files of a checkpoint that concern text, in the spellings that published checkpoints use.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::tiktoken::Ranks;
use crate::tokenizer::{TokenId, Tokenizer};

#[derive(Debug, thiserror::Error)]
#[error("cannot load {what}: {cause}")]
pub struct LoadError {
    what: String,
    cause: String,
}

impl LoadError {
    pub(crate) fn new(what: impl Display, cause: impl Display) -> Self {
        Self { what: what.to_string(), cause: cause.to_string() }
    }
}

/// What `generation_config.json` recommends for the fields that a request leaves out.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub max_new_tokens: Option<f64>,
}

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TIKTOKEN: &str = "tiktoken.model";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// An absent file reads as null, so every key in it is absent too.
pub(crate) struct TextFiles {
    folder: PathBuf,
    config: Value,
    generation_config: Value,
    tokenizer_config: Value,
    special_tokens_map: Value,
}

impl TextFiles {
    pub(crate) fn read(folder: &Path) -> Result<Self, LoadError> {
        let json = |name: &str| {
            let path = folder.join(name);
            let Some(text) = read_text(&path)? else { return Ok(Value::Null) };
            let object = serde_json::from_str(&text).map(Value::Object);
            object.map_err(|error| LoadError::new(path.display(), format!("not a JSON object: {error}")))
        };
        Ok(Self {
            folder: folder.to_owned(),
            config: json(CONFIG)?,
            generation_config: json(GENERATION_CONFIG)?,
            tokenizer_config: json(TOKENIZER_CONFIG)?,
            special_tokens_map: json("special_tokens_map.json")?,
        })
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer, LoadError> {
        let (name, json) = match read_text(&self.folder.join(TOKENIZER))? {
            Some(json) => (TOKENIZER, json),
            None => (TIKTOKEN, self.tiktoken_as_json()?),
        };
        let bos = self.special_token("bos_token");
        let adds_bos = self.setting(TOKENIZER_CONFIG, &self.tokenizer_config, "add_bos_token")?;
        Tokenizer::new(&json, bos, adds_bos == Some(true)).map_err(|error| self.error(name, error))
    }

    fn tiktoken_as_json(&self) -> Result<String, LoadError> {
        let missing = "there is no such file, nor Kimi's tiktoken.model, and no other tokenizer format is read";
        let text = read_text(&self.folder.join(TIKTOKEN))?.ok_or_else(|| self.error(TOKENIZER, missing))?;
        let class = &self.tokenizer_config["tokenizer_class"];
        if class != "TikTokenTokenizer" {
            let problem = format!(
                "tokenizer_class is {class}, and only Kimi's TikTokenTokenizer is read from {TIKTOKEN}; add a {TOKENIZER}"
            );
            return Err(self.error(TOKENIZER_CONFIG, problem));
        }
        let named = &self.tokenizer_config["added_tokens_decoder"];
        Ranks::parse(&text)
            .and_then(|ranks| ranks.to_tokenizer_json(named))
            .map_err(|error| self.error(TIKTOKEN, error))
    }

    /// The default chat template, and the one for requests with tools if that is another.
    pub(crate) fn templates(&self) -> Result<Option<(String, Option<String>)>, LoadError> {
        if let Some(default) = read_text(&self.folder.join("chat_template.jinja"))? {
            let for_tools = read_text(&self.folder.join("additional_chat_templates/tool_use.jinja"))?;
            return Ok(Some((default, for_tools)));
        }
        Ok(match &self.tokenizer_config["chat_template"] {
            Value::String(source) => Some((source.clone(), None)),
            Value::Array(list) => {
                let named = |name: &str| {
                    let entry = list.iter().find(|entry| entry["name"] == name)?;
                    entry["template"].as_str().map(str::to_owned)
                };
                named("default").map(|default| (default, named("tool_use")))
            }
            _ => None,
        })
    }

    pub(crate) fn architectures(&self) -> impl Iterator<Item = &str> {
        self.config["architectures"].as_array().into_iter().flatten().filter_map(Value::as_str)
    }

    /// The special tokens, under the names by which templates read them.
    pub(crate) fn special_tokens(&self) -> Map<String, Value> {
        ["bos_token", "eos_token", "unk_token", "pad_token"]
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), self.special_token(name)?.into())))
            .collect()
    }

    /// Gathers the end tokens of three sources, since each may name one that the others leave out.
    pub(crate) fn end_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<TokenId>, LoadError> {
        let mut tokens = Vec::from_iter(self.special_token("eos_token").and_then(|text| tokenizer.id_of(text)));
        for (name, file) in [(CONFIG, &self.config), (GENERATION_CONFIG, &self.generation_config)] {
            let listed = match &file["eos_token_id"] {
                Value::Null => &[],
                Value::Array(list) => list.as_slice(),
                one => std::slice::from_ref(one),
            };
            for value in listed {
                let id = value.as_f64().filter(|id| f64::from(*id as TokenId) == *id);
                let id = id.ok_or_else(|| self.error(name, format!("eos_token_id {value} is not a token id")))?;
                if !tokens.contains(&(id as TokenId)) {
                    tokens.push(id as TokenId);
                }
            }
        }
        Ok(tokens)
    }

    pub(crate) fn sampling_defaults(&self) -> Result<SamplingDefaults, LoadError> {
        let number = |key| self.setting(GENERATION_CONFIG, &self.generation_config, key);
        Ok(SamplingDefaults {
            temperature: number("temperature")?,
            top_p: number("top_p")?,
            top_k: number("top_k")?,
            min_p: number("min_p")?,
            repetition_penalty: number("repetition_penalty")?,
            max_new_tokens: number("max_new_tokens")?,
        })
    }

    fn setting<T: DeserializeOwned>(&self, name: &str, file: &Value, key: &str) -> Result<Option<T>, LoadError> {
        Option::deserialize(&file[key]).map_err(|error| self.error(name, format!("`{key}` has an {error}")))
    }

    fn special_token(&self, name: &str) -> Option<&str> {
        [&self.tokenizer_config[name], &self.special_tokens_map[name]]
            .into_iter()
            .find_map(|token| token.as_str().or_else(|| token["content"].as_str()))
    }

    fn error(&self, name: &str, cause: impl Display) -> LoadError {
        LoadError::new(self.folder.join(name).display(), cause)
    }
}

fn read_text(path: &Path) -> Result<Option<String>, LoadError> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(LoadError::new(path.display(), error)),
    }
}
