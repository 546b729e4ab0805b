//! The conversations that a benchmark sends: random ones, or those of a ShareGPT file.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::sharegpt::{self, Exchange};

/// Every real model has more tokens than this.
const USUAL_VOCABULARY: u32 = 16000;
/// Even a toy model has more tokens than this.
const TINY_VOCABULARY: u32 = 256;
const RANDOM_OUTPUT_TOKENS: usize = 128;
const RANDOM_TURNS: usize = 3;

/// Each of these words is one token in the usual vocabularies.
const WORDS: &str = "the of and to in is that for it as with was on be by at this have from or one had not but what \
                     all were when we there can an your which their said if do will each about how up out them then";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Endpoint {
    #[value(name = "/v1/completions")]
    Completions,
    #[value(name = "/v1/chat/completions")]
    Chat,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Backend {
    #[value(alias = "vllm")]
    Openai,
    OpenaiChat,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Dataset {
    Random,
    Sharegpt,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Prompts")]
pub(crate) struct PromptArgs {
    /// Random prompts are token ids for completions, and words for chats [default: /v1/completions]
    #[arg(long)]
    endpoint: Option<Endpoint>,
    /// vLLM's way to choose --endpoint
    #[arg(long, alias = "endpoint-type")]
    backend: Option<Backend>,
    /// [default: sharegpt with --dataset-path, or else random]
    #[arg(long, value_name = "NAME", requires_if("sharegpt", "dataset_path"))]
    dataset_name: Option<Dataset>,
    /// Take prompts from this ShareGPT-format JSON file
    #[arg(long, value_name = "FILE")]
    dataset_path: Option<PathBuf>,
    /// Tokens in each random prompt
    #[arg(long, alias = "input-len", value_name = "TOKENS", default_value = "1024", conflicts_with = "dataset_path")]
    random_input_len: NonZeroUsize,
    /// Further tokens, the same for all, that begin each random prompt
    #[arg(long, value_name = "TOKENS", default_value_t = 0, conflicts_with = "dataset_path")]
    random_prefix_len: usize,
    /// Vary the lengths of random prompts and their replies evenly, by up to this share each way
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = range_ratio, conflicts_with = "dataset_path")]
    random_range_ratio: f64,
    /// Random token ids stay below this [default: 16000, or 256 if the server refuses those]
    #[arg(long, value_name = "ID", value_parser = clap::value_parser!(u32).range(1..))]
    random_vocab_size: Option<u32>,
    /// Tokens in each reply [default: 128, or about as many as the data set's reply]
    #[arg(long, value_name = "TOKENS", visible_aliases = ["random-output-len", "sharegpt-output-len"])]
    output_len: Option<NonZeroUsize>,
    /// Send chats of several turns, each holding the replies so far; counts of requests then count chats
    #[arg(long)]
    multi_turn: bool,
    /// Turns in each chat [default: 3, or all of the data set's]
    #[arg(long, value_name = "COUNT", requires = "multi_turn")]
    multi_turn_num_turns: Option<NonZeroUsize>,
    /// Tokens in each random message after the first [default: --random-input-len]
    #[arg(long, value_name = "TOKENS", requires = "multi_turn", conflicts_with = "dataset_path")]
    per_turn_input_len: Option<NonZeroUsize>,
    /// Zero is greedy [default: the server's]
    #[arg(long)]
    temperature: Option<f64>,
    /// Further fields of each request, such as {"top_p":0.95}
    #[arg(long, value_name = "JSON", value_parser = extra_fields)]
    extra_body: Option<Map<String, Value>>,
}

fn range_ratio(text: &str) -> Result<f64, &'static str> {
    let ratio = text.parse().ok().filter(|ratio| (0.0..1.0).contains(ratio));
    ratio.ok_or("expected a number from 0, which keeps lengths fixed, to below 1")
}

fn extra_fields(text: &str) -> Result<Map<String, Value>> {
    let fields: Map<String, Value> = serde_json::from_str(text).context("expected a JSON object")?;
    for key in ["model", "prompt", "messages", "max_tokens", "stream", "stream_options"] {
        ensure!(!fields.contains_key(key), "the benchmark sets {key:?} itself");
    }
    Ok(fields)
}

impl PromptArgs {
    pub(super) fn dataset_path(&self) -> Option<&Path> {
        self.dataset_path.as_deref()
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let of_backend = |backend| if backend == Backend::OpenaiChat { Endpoint::Chat } else { Endpoint::Completions };
        let endpoint = match (self.endpoint, self.backend.map(of_backend)) {
            (Some(one), Some(other)) if one != other => {
                bail!("--backend and --endpoint name different routes; drop one")
            }
            (one, other) => one.or(other),
        };
        ensure!(
            !self.multi_turn || endpoint != Some(Endpoint::Completions),
            "--multi-turn sends chats; drop --endpoint and --backend"
        );
        Ok(endpoint.unwrap_or(if self.multi_turn { Endpoint::Chat } else { Endpoint::Completions }))
    }
}

/// One client's requests, which it sends one after another. Each is a body that holds only its own turn.
pub(super) type Conversation = Vec<Value>;

pub(super) struct Prompts {
    args: PromptArgs,
    endpoint: Endpoint,
    rng: Rng,
    prefix_seed: u64,
    /// Shuffled and taken in turn, so that none repeats before all have been sent. Empty for random prompts.
    dataset: Vec<Vec<Exchange>>,
    taken: usize,
}

impl Prompts {
    pub(super) fn new(args: PromptArgs, mut rng: Rng) -> Result<Self> {
        ensure!(
            args.dataset_name != Some(Dataset::Random) || args.dataset_path.is_none(),
            "--dataset-name random reads no file; drop it, or --dataset-path"
        );
        let endpoint = args.endpoint()?;
        let prefix_seed = !rng.get_seed();
        let mut dataset = args.dataset_path().map_or(Ok(Vec::new()), sharegpt::read)?;
        rng.shuffle(&mut dataset);
        Ok(Self { args, endpoint, rng, prefix_seed, dataset, taken: 0 })
    }

    pub(super) fn path(&self) -> &'static str {
        if self.endpoint == Endpoint::Chat { "/v1/chat/completions" } else { "/v1/completions" }
    }

    /// Switches to token ids that any model has. False if that would change nothing, or the user chose the ids.
    pub(super) fn narrow_ids(&mut self) -> bool {
        let narrows = self.sends_ids() && self.args.random_vocab_size.is_none();
        if narrows {
            self.args.random_vocab_size = Some(TINY_VOCABULARY);
        }
        narrows
    }

    fn sends_ids(&self) -> bool {
        self.endpoint == Endpoint::Completions && self.dataset.is_empty()
    }

    fn vocabulary(&self) -> u32 {
        self.args.random_vocab_size.unwrap_or(USUAL_VOCABULARY)
    }

    fn output_len(&self) -> Option<usize> {
        self.args.output_len.map(usize::from).or(self.dataset.is_empty().then_some(RANDOM_OUTPUT_TOKENS))
    }

    fn later_input_len(&self) -> usize {
        self.args.per_turn_input_len.unwrap_or(self.args.random_input_len).get()
    }

    /// None lets a data set's conversations run to their ends.
    fn turns(&self) -> Option<usize> {
        let chosen = if self.args.multi_turn { self.args.multi_turn_num_turns.map(usize::from) } else { Some(1) };
        chosen.or(self.dataset.is_empty().then_some(RANDOM_TURNS))
    }

    pub(super) fn describe(&self) -> String {
        let args = &self.args;
        let length = args.random_input_len;
        let mut text = match args.dataset_path() {
            Some(path) => format!("prompts from {}", path.file_name().unwrap_or_default().display()),
            None if self.sends_ids() => format!("prompts of {length} random ids below {}", self.vocabulary()),
            None => format!("prompts of {length} random words"),
        };
        if args.random_prefix_len > 0 {
            text += &format!(" after {} shared ones", args.random_prefix_len);
        }
        text += &match self.turns() {
            Some(1) => String::new(),
            Some(turns) if self.dataset.is_empty() => format!(", {turns} turns that add {}", self.later_input_len()),
            Some(turns) => format!(", up to {turns} turns"),
            None => ", every turn".into(),
        };
        text += &self
            .output_len()
            .map_or(", replies as long as the data set's".into(), |len| format!(", replies of {len} tokens"));
        if args.random_range_ratio > 0.0 {
            text += &format!(", lengths within {:.0}%", args.random_range_ratio * 100.0);
        }
        if let Some(fields) = &args.extra_body {
            text += &format!(", with {}", Value::from(fields.clone()));
        }
        format!("{text}, on {}", self.path())
    }

    pub(super) fn next_conversation(&mut self) -> Conversation {
        let turns = 0..self.turns().unwrap_or(usize::MAX);
        let Some(index) = self.taken.checked_rem(self.dataset.len()) else {
            return turns.map(|turn| self.random_turn(turn == 0)).collect();
        };
        self.taken += 1;
        let body =
            |it: &Exchange| self.body(it.question.as_str().into(), self.output_len().unwrap_or(it.answer_tokens));
        self.dataset[index].iter().take(turns.end).map(body).collect()
    }

    fn body(&self, prompt: Value, max_tokens: usize) -> Value {
        let mut body = match self.endpoint {
            Endpoint::Completions => json!({"prompt": prompt}),
            Endpoint::Chat => json!({"messages": [{"role": "user", "content": prompt}]}),
        };
        body["max_tokens"] = max_tokens.into();
        body["ignore_eos"] = true.into();
        if let Some(temperature) = self.args.temperature {
            body["temperature"] = temperature.into();
        }
        for (key, value) in self.args.extra_body.iter().flatten() {
            body[key] = value.clone();
        }
        body
    }

    fn random_turn(&mut self, is_first: bool) -> Value {
        let (shared, own) = match is_first {
            true => (self.args.random_prefix_len, self.args.random_input_len.get()),
            false => (0, self.later_input_len()),
        };
        let own = self.varied(own);
        let max_tokens = self.varied(self.output_len().unwrap_or(RANDOM_OUTPUT_TOKENS));
        let (sends_ids, vocabulary) = (self.sends_ids(), self.vocabulary());
        let words: Vec<_> = WORDS.split(' ').collect();
        // Special tokens have the lowest ids.
        let draw = |rng: &mut Rng| {
            if sends_ids { rng.u32(vocabulary / 16..vocabulary) as usize } else { rng.usize(..words.len()) }
        };
        let mut prefix_rng = Rng::with_seed(self.prefix_seed);
        let draws = (0..shared + own).map(|at| draw(if at < shared { &mut prefix_rng } else { &mut self.rng }));
        let prompt = match sends_ids {
            true => draws.collect(),
            false => draws.map(|word| words[word]).collect::<Vec<_>>().join(" ").into(),
        };
        self.body(prompt, max_tokens)
    }

    fn varied(&mut self, length: usize) -> usize {
        match (length as f64 * self.args.random_range_ratio) as usize {
            0 => length,
            spread => self.rng.usize(length - spread..=length + spread),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn random_prompts_share_only_their_prefix_and_their_lengths_fill_the_range() {
        let flags = "bench --random-input-len 10 --output-len 20 --random-range-ratio 0.5 --random-prefix-len 4";
        let matches = PromptArgs::augment_args(Command::new("bench")).get_matches_from(flags.split(' '));
        let mut prompts = Prompts::new(PromptArgs::from_arg_matches(&matches).unwrap(), Rng::with_seed(1)).unwrap();
        let bodies: Vec<_> = (0..500).flat_map(|_| prompts.next_conversation()).collect();
        let ids = || bodies.iter().map(|body| body["prompt"].as_array().unwrap());
        let replies = || bodies.iter().map(|body| body["max_tokens"].as_u64().unwrap());
        assert_eq!((ids().map(Vec::len).min(), ids().map(Vec::len).max()), (Some(4 + 5), Some(4 + 15)));
        assert_eq!((replies().min(), replies().max()), (Some(10), Some(30)));
        let first = ids().next().unwrap();
        assert!(ids().skip(1).all(|other| other[..4] == first[..4] && other[4..9] != first[4..9]));
    }
}
