//! JSON settings, read key by key so that every error names its file and key.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{CheckpointError, Result};

/// Far above any real width, and low enough that products of two cannot overflow.
const MAX_SIZE: usize = 1 << 24;

/// A JSON object, or one nested in it. A null reads as an absent key, and `32.0` as `32`.
#[derive(Clone, Debug)]
pub struct Config {
    /// What errors call the file.
    origin: String,
    /// The keys that lead here, each followed by a dot.
    prefix: String,
    entries: Map<String, Value>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|error| CheckpointError::at(path, error))?;
        let entries = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| CheckpointError::at(path, format!("not a JSON object: {error}")))?;
        Ok(Self { origin: path.display().to_string(), prefix: String::new(), entries })
    }

    /// Replaces whole top-level values, as the flag named `source` asks.
    pub fn overridden(mut self, overrides: &Map<String, Value>, source: &str) -> Self {
        // RoPE's settings have several spellings, and the file's must not outrank an override in another.
        if overrides.contains_key("rope_parameters") {
            self.entries.remove("rope_scaling");
        }
        if overrides.contains_key("rope_theta") {
            let sections = self.entries.iter_mut().filter(|(key, _)| key.starts_with("rope_"));
            for section in sections.filter_map(|(_, value)| value.as_object_mut()) {
                section.remove("rope_theta");
            }
        }
        self.entries.extend(overrides.clone());
        Self { origin: format!("{} with {source}", self.origin), ..self }
    }

    /// Adds the keys of a section, such as a multimodal model's `text_config`, that have no value here.
    pub fn with_keys_of(mut self, section: &str) -> Result<Self> {
        for (key, value) in self.required::<Map<String, Value>>(section)? {
            if self.entries.get(&key).is_none_or(Value::is_null) {
                self.entries.insert(key, value);
            }
        }
        Ok(self)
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
        Ok(self.optional(key)?.map(|entries| Self { origin: self.origin.clone(), prefix, entries }))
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

    /// A number above zero that stays so, and finite, as the f32 that kernels take.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let number = self.optional(key)?.or(default).ok_or_else(|| self.error(key, "is missing"))?;
        if number <= 0.0 {
            return Err(self.error(key, format!("is {number}, but must be above zero")));
        }
        if !(number as f32).is_normal() {
            let (least, most) = (f32::MIN_POSITIVE, f32::MAX);
            return Err(self.error(key, format!("is {number:e}, but must fit an f32: from {least:.1e} to {most:.1e}")));
        }
        Ok(number)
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
        CheckpointError(format!("{}: `{}{key}` {problem}", self.origin, self.prefix))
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
    fn an_override_outranks_every_spelling_of_its_setting() {
        let file = r#"{"rope_scaling": {"factor": 2}, "rope_parameters": {"rope_theta": 5, "factor": 2}}"#;
        let with = |text| read(file).unwrap().overridden(&serde_json::from_str(text).unwrap(), "--flag");

        let config = with(r#"{"rope_theta": 7}"#);
        assert_eq!(config.size("rope_theta").unwrap(), 7);
        assert_eq!(Vec::from_iter(config.section("rope_parameters").unwrap().unwrap().keys()), ["factor"]);

        let config = with(r#"{"rope_parameters": {"factor": 0}}"#);
        assert!(config.section("rope_scaling").unwrap().is_none());
        let error = config.section("rope_parameters").unwrap().unwrap().size("factor").unwrap_err();
        assert!(error.to_string().contains(" with --flag: `rope_parameters.factor` is 0"), "{error}");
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
