//! JSON settings, read key by key so that every error names its file and key.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{CheckpointError, Result};

/// Far above any real width, and low enough that products of two cannot overflow.
const MAX_SIZE: usize = 1 << 24;

/// A JSON object, or one nested in it. A null reads as an absent key, and `32.0` as `32`.
#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    /// The keys that lead here, each followed by a dot.
    prefix: String,
    entries: Map<String, Value>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|error| CheckpointError::at(path, error))?;
        let entries = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| CheckpointError::at(path, format!("not a JSON object: {error}")))?;
        Ok(Self { path: path.into(), prefix: String::new(), entries })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.entries.get(key) else { return Ok(None) };
        serde_json::from_value(with_whole_numbers(value)).map_err(|error| self.error(key, format!("has an {error}")))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let prefix = format!("{}{key}.", self.prefix);
        Ok(self.optional(key)?.map(|entries| Self { path: self.path.clone(), prefix, entries }))
    }

    /// A width or a count of at least one.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.count(key, 1..=MAX_SIZE, None)
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.optional::<usize>(key)?.map(|_| self.size(key)).transpose()
    }

    pub fn count(&self, key: &str, range: RangeInclusive<usize>, default: Option<usize>) -> Result<usize> {
        let count = self.optional(key)?.or(default).ok_or_else(|| self.error(key, "is missing"))?;
        if !range.contains(&count) {
            return Err(self.error(key, format!("is {count}, but must be from {} to {}", range.start(), range.end())));
        }
        Ok(count)
    }

    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let number = self.optional(key)?.or(default).ok_or_else(|| self.error(key, "is missing"))?;
        if number > 0.0 { Ok(number) } else { Err(self.error(key, format!("is {number}, but must be above zero"))) }
    }

    /// Refuses any value but the one that is built. The key may be absent.
    pub fn only(&self, key: &str, served: impl Into<Value>) -> Result<()> {
        let served = served.into();
        match self.optional::<Value>(key)? {
            Some(value) if value != served => Err(self.error(key, format!("is {value}, but only {served} is served"))),
            _ => Ok(()),
        }
    }

    pub fn error(&self, key: &str, problem: impl Display) -> CheckpointError {
        CheckpointError::at(&self.path, format!("`{}{key}` {problem}", self.prefix))
    }
}

fn with_whole_numbers(value: &Value) -> Value {
    match (value, value.as_f64()) {
        (Value::Array(items), _) => items.iter().map(with_whole_numbers).collect(),
        (_, Some(number)) if number == (number as i64) as f64 => Value::from(number as i64),
        _ => value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Config> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), text).unwrap();
        Config::read(file.path())
    }

    #[test]
    fn files_read_alike_however_they_were_saved() {
        let config = read("\u{feff}{\r\n\"a\": 32.0, \"b\": 1e3, \"c\": null, \"d\": [128.0, 128]\r\n}\r\n").unwrap();
        assert_eq!((config.size("a").unwrap(), config.size("b").unwrap()), (32, 1000));
        assert_eq!(config.positive("a", None).unwrap(), 32.0);
        assert_eq!(config.optional_size("c").unwrap(), None);
        config.only("d", [128, 128]).unwrap();
    }

    #[test]
    fn errors_name_the_key() {
        let rope =
            read(r#"{"rope": {"zero": 0, "half": 0.5, "text": "x"}}"#).unwrap().section("rope").unwrap().unwrap();
        for key in ["zero", "half", "text", "absent"] {
            assert!(rope.size(key).unwrap_err().to_string().contains(&format!("`rope.{key}`")));
        }
        assert!(read("{\"a\": 1,}").unwrap_err().to_string().contains("line 1 column 9"));
    }
}
