//! `--config`: a YAML file whose keys are flags.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::command_line::GivenFlag;

/// Flags that take a list as one JSON value, as they do on the command line.
const JSON_LISTS: [&str; 3] = ["allowed-origins", "allowed-methods", "allowed-headers"];

pub(super) fn read(path: &Path) -> Result<Vec<GivenFlag>> {
    let entries: Option<Map<String, Value>> = serde_norway::from_str(&crate::read_text(path)?)
        .with_context(|| format!("{} must be YAML, with one `flag: value` on each line", path.display()))?;
    let flag = |(key, value): (String, Value)| {
        let mut flag = GivenFlag::new(&key, value != false, Vec::new());
        flag.values = match value {
            Value::Null => return None,
            Value::Bool(_) => Vec::new(),
            Value::Array(items) if !JSON_LISTS.contains(&&*flag.name) => items.iter().map(plain).collect(),
            value => vec![plain(&value)],
        };
        Some(flag)
    };
    Ok(entries.into_iter().flatten().filter_map(flag).collect())
}

/// A value as it would be typed after a flag.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
