//! Measured choices, as `octavo tune` writes them and `configs/` holds them.

use std::collections::BTreeMap;

use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::card::Card;
use crate::gemm::config::{Backend, GemmConfig, GemmProblem, Tile};
use crate::resolve::PlanError;

static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../configs");
const VERSION: u32 = 1;

/// One card's measurements, for any number of models.
#[derive(Clone, Debug, PartialEq)]
pub struct TunedConfig {
    /// For messages.
    file: String,
    card: Card,
    layers: BTreeMap<String, Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    #[serde(rename = "version")]
    _version: u32,
    card: Card,
    layers: BTreeMap<String, Vec<Entry>>,
}

/// A back end's fastest tiles at one batch size. A tile is `[tokens, rows, split_k, cluster, stages]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    tokens: usize,
    backend: Backend,
    tile: [usize; 5],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    down_tile: Option<[usize; 5]>,
    micros: f64,
}

impl Entry {
    fn new(tokens: usize, choice: GemmConfig, micros: f64) -> Self {
        let numbers = |Tile { tokens, rows, split_k, cluster, stages }| [tokens, rows, split_k, cluster, stages];
        let down_tile = (choice.down_tile != choice.tile).then(|| numbers(choice.down_tile));
        Self { tokens, backend: choice.backend, tile: numbers(choice.tile), down_tile, micros }
    }

    fn choice(&self) -> GemmConfig {
        let tile =
            |[tokens, rows, split_k, cluster, stages]: [usize; 5]| Tile { tokens, rows, split_k, cluster, stages };
        GemmConfig {
            backend: self.backend,
            tile: tile(self.tile),
            down_tile: tile(self.down_tile.unwrap_or(self.tile)),
        }
    }

    /// Only a back end's own candidates are known to compile and to fit the card.
    fn runs(&self, card: &Card, problem: &GemmProblem) -> bool {
        self.backend.accepts(card, problem, self.choice())
    }
}

impl TunedConfig {
    pub fn new(file: &str, card: Card) -> Self {
        Self { file: file.into(), card, layers: BTreeMap::new() }
    }

    /// `file` names the text in errors.
    pub fn parse(file: &str, text: &str) -> Result<Self, PlanError> {
        let text = text.trim_start_matches('\u{feff}');
        let value: Value = serde_json::from_str(text).map_err(|error| damaged(file, "its JSON", error))?;
        if value["version"] != VERSION {
            let problem = format!("it is {}, and this octavo reads version {VERSION}", value["version"]);
            return Err(damaged(file, "the key `version`", problem));
        }
        let Stored { card, layers, .. } = serde_path_to_error::deserialize(value)
            .map_err(|error| damaged(file, format_args!("the key `{}`", error.path()), error.inner()))?;
        if card.sms == 0 {
            return Err(damaged(file, "the key `card.sms`", "it is zero"));
        }
        let config = Self { file: file.into(), card, layers };
        for (key, entries) in &config.layers {
            let is_sound =
                |entry: &Entry| entry.tokens.is_power_of_two() && entry.tokens < 1 << 31 && entry.micros > 0.0;
            if let Some(index) = entries.iter().position(|entry| !is_sound(entry)) {
                return Err(config.bad_entry(key, index, "`tokens` must be a power of two, and `micros` positive"));
            }
        }
        Ok(config)
    }

    /// The card that was measured.
    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Replaces all that is known of this layer at this size with these choices and their microseconds.
    pub fn record(&mut self, problem: &GemmProblem, tokens: usize, timings: &[(GemmConfig, f64)]) {
        let entries = self.layers.entry(problem.to_string()).or_default();
        entries.retain(|entry| entry.tokens != tokens);
        let rounded = |micros: f64| (micros * 100.0).ceil().max(1.0) / 100.0;
        entries.extend(timings.iter().map(|&(choice, micros)| Entry::new(tokens, choice, rounded(micros))));
        entries.sort_by_key(|entry| entry.tokens);
    }

    /// With one entry on each line.
    pub fn to_json(&self) -> String {
        let problem = |(key, entries): (&String, &Vec<Entry>)| {
            let lines: Vec<_> = entries.iter().map(|entry| format!("      {}", json!(entry))).collect();
            format!("    {}: [\n{}\n    ]", json!(key), lines.join(",\n"))
        };
        let (card, layers) = (json!(self.card), self.layers.iter().map(problem).collect::<Vec<_>>().join(",\n"));
        format!("{{\n  \"version\": {VERSION},\n  \"card\": {card},\n  \"layers\": {{\n{layers}\n  }}\n}}\n")
    }

    /// This card's config, then those of the nearest cards. Timings say nothing about another architecture.
    pub(crate) fn built_in(card: &Card) -> Result<Vec<Self>, PlanError> {
        let parse = |file: &include_dir::File<'_>| {
            Self::parse(&format!("configs/{}", file.path().display()), &String::from_utf8_lossy(file.contents()))
        };
        let files = BUILT_IN.files().filter(|file| file.path().extension().is_some_and(|it| it == "json"));
        let mut configs = files.map(parse).collect::<Result<Vec<_>, _>>()?;
        configs.retain(|config| config.card.capability == card.capability);
        configs.sort_by_key(|Self { card: other, .. }| {
            (other.name != card.name, other.sms.abs_diff(card.sms), other.memory_bytes.abs_diff(card.memory_bytes))
        });
        Ok(configs)
    }

    /// Refuses an entry for this layer that could not have been measured on the config's own card.
    pub(crate) fn check(&self, problem: &GemmProblem) -> Result<(), PlanError> {
        let card = Card { has_cublaslt: true, ..self.card.clone() };
        match self.entries(problem).iter().enumerate().find(|(_, entry)| !entry.runs(&card, problem)) {
            Some((index, entry)) => {
                let problem = format!("{} has no such tiles at {} tokens", entry.backend, entry.tokens);
                Err(self.bad_entry(&problem.to_string(), index, &problem))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn fastest(
        &self,
        card: &Card,
        problem: &GemmProblem,
        tokens: usize,
        allowed: &[Backend],
    ) -> Option<GemmConfig> {
        let usable =
            |entry: &&Entry| entry.tokens == tokens && allowed.contains(&entry.backend) && entry.runs(card, problem);
        self.entries(problem).iter().filter(usable).min_by(|a, b| a.micros.total_cmp(&b.micros)).map(Entry::choice)
    }

    pub(crate) fn describe(&self, card: &Card) -> String {
        match self.card.name == card.name {
            true => format!("tuned in {}", self.file),
            false => format!("tuned in {} for another card, {}", self.file, self.card.name),
        }
    }

    fn entries(&self, problem: &GemmProblem) -> &[Entry] {
        self.layers.get(&problem.to_string()).map_or(&[], Vec::as_slice)
    }

    fn bad_entry(&self, key: &str, index: usize, problem: &str) -> PlanError {
        damaged(&self.file, format_args!("the key `layers.{key}[{index}]`"), problem)
    }
}

fn damaged(file: &str, place: impl std::fmt::Display, problem: impl std::fmt::Display) -> PlanError {
    PlanError(format!("the tuned config {file} is damaged at {place}: {problem}; write it again with `octavo tune`"))
}
