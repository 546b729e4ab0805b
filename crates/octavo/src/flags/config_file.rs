//! `--config`: a YAML file whose keys are flags.

use std::path::Path;

use anyhow::{Context, Result};
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use super::command_line::GivenFlag;

/// Flags that take a list as one JSON value, as they do on the command line.
const JSON_LISTS: [&str; 3] = ["allowed-origins", "allowed-methods", "allowed-headers"];
/// Flags whose values are text even where YAML sees a number, so that `3.10` does not become `3.1`.
const TEXT_FLAGS: [&str; 4] = ["api-key", "served-model-name", "model", "revision"];

pub(super) fn read(path: &Path) -> Result<Vec<GivenFlag>> {
    flags(&crate::read_text(path)?)
        .with_context(|| format!("{} must be YAML, with one `flag: value` on each line", path.display()))
}

fn flags(yaml: &str) -> serde_norway::Result<Vec<GivenFlag>> {
    let entries: Option<Map<String, Value>> = serde_norway::from_str(yaml)?;
    let has_key_variable = std::env::var_os("VLLM_API_KEY").is_some_and(|key| !key.is_empty());
    let mut flags = Vec::new();
    for (key, value) in entries.into_iter().flatten() {
        let mut flag = GivenFlag::new(&key, value != false, Vec::new());
        flag.values = match &value {
            // A secret that was never filled in must not leave the server open, so it is refused as an empty flag.
            Value::Null if flag.name == "api-key" && !has_key_variable => Vec::new(),
            Value::Null => continue,
            Value::Bool(_) => Vec::new(),
            Value::Number(_) | Value::Array(_) if TEXT_FLAGS.contains(&&*flag.name) => {
                let as_typed = AsTyped { key: &key, is_list: value.is_array() };
                serde_norway::Deserializer::from_str(yaml).deserialize_map(as_typed)?
            }
            Value::Array(items) if !JSON_LISTS.contains(&&*flag.name) => items.iter().map(plain).collect(),
            value => vec![plain(value)],
        };
        flags.push(flag);
    }
    Ok(flags)
}

/// A value as it would be typed after a flag.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Reads one key's values as strings, which is the only way to get their spelling from the parser.
struct AsTyped<'a> {
    key: &'a str,
    is_list: bool,
}

impl<'de> Visitor<'de> for AsTyped<'_> {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut values = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            if key != self.key {
                map.next_value::<IgnoredAny>()?;
            } else if self.is_list {
                values = map.next_value()?;
            } else {
                values = vec![map.next_value()?];
            }
        }
        Ok(values)
    }
}
