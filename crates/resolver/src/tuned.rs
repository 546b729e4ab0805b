//! Measured choices, as `octavo tune` writes them and `configs/` holds them.

use std::collections::BTreeMap;
use std::fmt::Display;

use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    AllReduceProblem, AttentionProblem, Backend, Card, Constant, DecodeConfig, GemmConfig, GemmProblem, PlanError, Tile,
};

static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../configs");
/// Version 1 had only `card` and `layers`, so it reads as a version 2 with nothing under the other keys.
const VERSION: u64 = 2;

/// One card's measurements, for any number of models.
#[derive(Clone, Debug, PartialEq)]
pub struct TunedConfig {
    /// The file's name, for messages.
    file: String,
    stored: Stored,
}

/// Each map's keys are its problems, as they print.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    card: Card,
    layers: BTreeMap<String, Vec<GemmEntry>>,
    #[serde(default)]
    attention: BTreeMap<String, Vec<AttentionEntry>>,
    #[serde(default)]
    all_reduce: BTreeMap<String, AllReduceEntry>,
    #[serde(default)]
    constants: BTreeMap<Constant, usize>,
}

/// A back end's fastest tiles at one batch size. A tile is `[tokens, rows, split_k, cluster, stages]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct GemmEntry {
    tokens: usize,
    backend: Backend,
    tile: [usize; 5],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    down_tile: Option<[usize; 5]>,
    micros: f64,
}

/// The fastest decode kernel at one number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct AttentionEntry {
    tokens: usize,
    decode: DecodeConfig,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct AllReduceEntry {
    one_shot_max_tokens: usize,
}

impl GemmEntry {
    fn new(tokens: usize, choice: GemmConfig, micros: f64) -> Self {
        let down_tile = (choice.down_tile != choice.tile).then(|| choice.down_tile.into());
        let micros = (micros * 100.0).ceil().max(1.0) / 100.0;
        Self { tokens, backend: choice.backend, tile: choice.tile.into(), down_tile, micros }
    }

    fn choice(&self) -> GemmConfig {
        let down_tile = Tile::from(self.down_tile.unwrap_or(self.tile));
        GemmConfig { backend: self.backend, tile: self.tile.into(), down_tile }
    }

    fn runs(&self, card: &Card, problem: &GemmProblem) -> bool {
        self.backend.accepts(card, problem, self.choice())
    }
}

/// Reading and writing.
impl TunedConfig {
    pub fn new(file: &str, card: Card) -> Self {
        let stored = Stored {
            card,
            layers: BTreeMap::new(),
            attention: BTreeMap::new(),
            all_reduce: BTreeMap::new(),
            constants: BTreeMap::new(),
        };
        Self { file: file.into(), stored }
    }

    /// `file` names the text in errors.
    pub fn parse(file: &str, text: &str) -> Result<Self, PlanError> {
        let text = text.trim_start_matches('\u{feff}');
        let mut value: Value = serde_json::from_str(text).map_err(|error| damaged(file, "its JSON", error))?;
        let version = value.as_object_mut().and_then(|keys| keys.remove("version")).unwrap_or_default();
        if !version.as_u64().is_some_and(|version| (1..=VERSION).contains(&version)) {
            let problem = format!("it is {version}, and this octavo reads versions 1 to {VERSION}");
            return Err(damaged(file, "the key `version`", problem));
        }
        let stored = serde_path_to_error::deserialize(value)
            .map_err(|error| damaged(file, format_args!("the key `{}`", error.path()), error.inner()))?;
        let config = Self { file: file.into(), stored };
        config.check_numbers().map(|()| config)
    }

    fn check_numbers(&self) -> Result<(), PlanError> {
        let Stored { card, layers, attention, constants, .. } = &self.stored;
        if card.sms == 0 {
            return Err(self.bad_key("card.sms", "it is zero"));
        }
        let is_size = |tokens: usize| tokens.is_power_of_two() && tokens < 1 << 31;
        for (key, entries) in layers {
            if let Some(index) = entries.iter().position(|entry| !is_size(entry.tokens) || entry.micros <= 0.0) {
                let problem = "`tokens` must be a power of two, and `micros` positive";
                return Err(self.bad_key(format_args!("layers.{key}[{index}]"), problem));
            }
        }
        for (key, entries) in attention {
            if let Some(index) = entries.iter().position(|entry| !is_size(entry.tokens)) {
                return Err(self.bad_key(format_args!("attention.{key}[{index}]"), "`tokens` must be a power of two"));
            }
        }
        for (constant, value) in constants {
            let allowed = constant.allowed();
            if !allowed.contains(value) {
                let problem = format!("it is {value}, and must be from {} to {}", allowed.start(), allowed.end());
                return Err(self.bad_key(format_args!("constants.{}", constant.name()), problem));
            }
        }
        Ok(())
    }

    /// The file's text, with one entry on each line.
    pub fn to_json(&self) -> String {
        fn lists<Entry: Serialize>(lists: &BTreeMap<String, Vec<Entry>>) -> String {
            let list = |(key, entries): (&String, &Vec<Entry>)| {
                let lines = Vec::from_iter(entries.iter().map(|entry| format!("      {}", json!(entry))));
                format!("\n    {}: [\n{}\n    ]", json!(key), lines.join(",\n"))
            };
            format!("{{{}\n  }}", Vec::from_iter(lists.iter().map(list)).join(","))
        }
        let Stored { card, layers, attention, all_reduce, constants } = &self.stored;
        let keys = [
            format!("\"version\": {VERSION}"),
            format!("\"card\": {}", json!(card)),
            format!("\"layers\": {}", lists(layers)),
            format!("\"attention\": {}", lists(attention)),
            format!("\"all_reduce\": {}", json!(all_reduce)),
            format!("\"constants\": {}", json!(constants)),
        ];
        format!("{{\n  {}\n}}\n", keys.join(",\n  "))
    }

    /// This card's config, then those of the nearest cards. Timings say nothing about another architecture.
    pub(crate) fn built_in(card: &Card) -> Result<Vec<Self>, PlanError> {
        let parse = |file: &include_dir::File<'_>| {
            Self::parse(&format!("configs/{}", file.path().display()), &String::from_utf8_lossy(file.contents()))
        };
        let files = BUILT_IN.files().filter(|file| file.path().extension().is_some_and(|it| it == "json"));
        let mut configs = files.map(parse).collect::<Result<Vec<_>, _>>()?;
        configs.retain(|config| config.card().capability == card.capability);
        configs.sort_by_key(|config| {
            let other = config.card();
            (other.name != card.name, other.sms.abs_diff(card.sms), other.memory_bytes.abs_diff(card.memory_bytes))
        });
        Ok(configs)
    }

    /// The card that was measured.
    pub fn card(&self) -> &Card {
        &self.stored.card
    }

    /// The source that a plan for `card` gives for a choice from this config.
    pub(crate) fn describe(&self, card: &Card) -> String {
        match self.card().name == card.name {
            true => format!("tuned in {}", self.file),
            false => format!("tuned in {} for another card, {}", self.file, self.card().name),
        }
    }

    /// A problem that the config's card runs on block-scaled MMAs has other kernels than its shape has otherwise.
    fn gemm_key(&self, problem: &GemmProblem) -> String {
        let as_stored = Card { stand_in: None, ..self.card().clone() };
        let is_block_scaled = Backend::DeepGemm.input_format(&as_stored, problem.matrices()).is_block_scaled();
        format!("{problem}{}", if is_block_scaled { ", block-scaled" } else { "" })
    }

    fn bad_key(&self, key: impl Display, problem: impl Display) -> PlanError {
        damaged(&self.file, format_args!("the key `{key}`"), problem)
    }
}

/// Recording. Each call replaces what was known of its problem at its size.
impl TunedConfig {
    /// `timings` has each back end's best choice, with its microseconds.
    pub fn record_gemm(&mut self, problem: &GemmProblem, tokens: usize, timings: &[(GemmConfig, f64)]) {
        let entries = self.stored.layers.entry(self.gemm_key(problem)).or_default();
        entries.retain(|entry| entry.tokens != tokens);
        entries.extend(timings.iter().map(|&(choice, micros)| GemmEntry::new(tokens, choice, micros)));
        entries.sort_by_key(|entry| entry.tokens);
    }

    pub fn record_decode(&mut self, problem: &AttentionProblem, tokens: usize, decode: DecodeConfig) {
        let entries = self.stored.attention.entry(problem.to_string()).or_default();
        entries.retain(|entry| entry.tokens != tokens);
        entries.push(AttentionEntry { tokens, decode });
        entries.sort_by_key(|entry| entry.tokens);
    }

    pub fn record_all_reduce(&mut self, problem: &AllReduceProblem, one_shot_max_tokens: usize) {
        self.stored.all_reduce.insert(problem.to_string(), AllReduceEntry { one_shot_max_tokens });
    }

    pub fn record_constant(&mut self, constant: Constant, value: usize) {
        self.stored.constants.insert(constant, value);
    }
}

/// Looking up. An entry that `card` cannot run is passed over, since the config may be another card's.
impl TunedConfig {
    pub(crate) fn gemm(
        &self,
        card: &Card,
        problem: &GemmProblem,
        tokens: usize,
        allowed: &[Backend],
    ) -> Option<GemmConfig> {
        let at_size =
            entries(&self.stored.layers, &self.gemm_key(problem)).iter().filter(|entry| entry.tokens == tokens);
        let usable = at_size.filter(|entry| allowed.contains(&entry.backend) && entry.runs(card, problem));
        usable.min_by(|a, b| a.micros.total_cmp(&b.micros)).map(GemmEntry::choice)
    }

    pub(crate) fn knows(&self, problem: &GemmProblem) -> bool {
        !entries(&self.stored.layers, &self.gemm_key(problem)).is_empty()
    }

    pub(crate) fn decode(&self, card: &Card, problem: &AttentionProblem, tokens: usize) -> Option<DecodeConfig> {
        let at_size = entries(&self.stored.attention, problem).iter().filter(|entry| entry.tokens == tokens);
        at_size.map(|entry| entry.decode).find(|&config| problem.accepts(card, config))
    }

    pub(crate) fn one_shot_max_tokens(&self, problem: &AllReduceProblem) -> Option<usize> {
        self.stored.all_reduce.get(&problem.to_string()).map(|entry| entry.one_shot_max_tokens)
    }

    pub(crate) fn constant(&self, constant: Constant) -> Option<usize> {
        self.stored.constants.get(&constant).copied()
    }

    /// Refuses a GEMM's entry that could not have been measured on the config's own card.
    pub(crate) fn check_gemm(&self, problem: &GemmProblem) -> Result<(), PlanError> {
        let card = Card { has_cublaslt: true, ..self.card().clone() };
        let mut entries = entries(&self.stored.layers, &self.gemm_key(problem)).iter().enumerate();
        let Some((index, entry)) = entries.find(|(_, entry)| !entry.runs(&card, problem)) else { return Ok(()) };
        let fault = format!("{} has no such tiles at {} tokens", entry.backend, entry.tokens);
        Err(self.bad_key(format_args!("layers.{}[{index}]", self.gemm_key(problem)), fault))
    }

    /// Refuses an attention's entry that could not have been measured on the config's own card.
    pub(crate) fn check_attention(&self, problem: &AttentionProblem) -> Result<(), PlanError> {
        let entries = entries(&self.stored.attention, problem);
        match entries.iter().position(|entry| !problem.accepts(self.card(), entry.decode)) {
            Some(index) => Err(self.bad_key(format_args!("attention.{problem}[{index}]"), "there is no such kernel")),
            None => Ok(()),
        }
    }
}

fn entries<'a, Entry>(lists: &'a BTreeMap<String, Vec<Entry>>, problem: &impl Display) -> &'a [Entry] {
    lists.get(&problem.to_string()).map_or(&[], Vec::as_slice)
}

fn damaged(file: &str, place: impl Display, problem: impl Display) -> PlanError {
    PlanError(format!("the tuned config {file} is damaged at {place}: {problem}; write it again with `octavo tune`"))
}
