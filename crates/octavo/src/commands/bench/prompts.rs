//! The requests that a benchmark sends: random ones, or conversations from a ShareGPT file.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde::Deserialize;
use serde_json::{Value, json};

/// A ShareGPT text's length in tokens is estimated, since the client has no tokenizer.
const BYTES_A_TOKEN: usize = 4;

/// Every real model has more tokens than this.
const USUAL_VOCABULARY: u32 = 16000;
/// Even a toy model has more tokens than this.
const TINY_VOCABULARY: u32 = 256;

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

#[derive(clap::Args)]
#[command(next_help_heading = "Prompts")]
pub(crate) struct PromptArgs {
    /// Random prompts are token ids for completions, and words for chats
    #[arg(long, default_value = "/v1/completions")]
    endpoint: Endpoint,
    /// Tokens in each random prompt
    #[arg(long, value_name = "TOKENS", default_value = "1024", conflicts_with = "dataset_path")]
    random_input_len: NonZeroUsize,
    /// Random token ids stay below this [default: 16000, or 256 if the server refuses those]
    #[arg(long, value_name = "ID", value_parser = clap::value_parser!(u32).range(1..))]
    random_vocab_size: Option<u32>,
    /// Take prompts from this ShareGPT-format JSON file
    #[arg(long, value_name = "FILE")]
    dataset_path: Option<PathBuf>,
    /// Tokens in each reply [default: 128, or about as many as the data set's reply]
    #[arg(long, value_name = "TOKENS", visible_aliases = ["random-output-len", "sharegpt-output-len"])]
    output_len: Option<NonZeroUsize>,
    /// Zero is greedy [default: the server's]
    #[arg(long)]
    temperature: Option<f64>,
}

struct Exchange {
    question: String,
    answer_tokens: usize,
}

pub(crate) struct Prompts {
    args: PromptArgs,
    rng: Rng,
    /// Shuffled and taken in turn, so that no prompt repeats before all have been sent. Empty for random prompts.
    exchanges: Vec<Exchange>,
    taken: usize,
}

impl Prompts {
    pub(crate) fn new(args: PromptArgs, mut rng: Rng) -> Result<Self> {
        let mut exchanges = args.dataset_path.as_deref().map_or(Ok(Vec::new()), read_sharegpt)?;
        rng.shuffle(&mut exchanges);
        Ok(Self { args, rng, exchanges, taken: 0 })
    }

    pub(crate) fn path(&self) -> &'static str {
        if self.args.endpoint == Endpoint::Chat { "/v1/chat/completions" } else { "/v1/completions" }
    }

    /// Switches to token ids that any model has. False if that would change nothing, or the user chose the ids.
    pub(crate) fn narrow_ids(&mut self) -> bool {
        let narrows = self.sends_ids() && self.args.random_vocab_size.is_none();
        if narrows {
            self.args.random_vocab_size = Some(TINY_VOCABULARY);
        }
        narrows
    }

    fn sends_ids(&self) -> bool {
        self.args.endpoint == Endpoint::Completions && self.exchanges.is_empty()
    }

    fn vocabulary(&self) -> u32 {
        self.args.random_vocab_size.unwrap_or(USUAL_VOCABULARY)
    }

    pub(crate) fn describe(&self) -> String {
        let length = self.args.random_input_len;
        let input = match &self.args.dataset_path {
            Some(path) => format!("prompts from {}", path.file_name().unwrap_or_default().display()),
            None if self.sends_ids() => format!("prompts of {length} random ids below {}", self.vocabulary()),
            None => format!("prompts of {length} random words"),
        };
        let output = self.output_len().map_or("as long as the data set's".into(), |len| format!("of {len} tokens"));
        format!("{input}, replies {output}, on {}", self.path())
    }

    fn output_len(&self) -> Option<usize> {
        self.args.output_len.map(usize::from).or(self.exchanges.is_empty().then_some(128))
    }

    pub(crate) fn next_body(&mut self) -> Value {
        let (prompt, answer_tokens) = match self.taken.checked_rem(self.exchanges.len()) {
            Some(index) => (self.exchanges[index].question.as_str().into(), Some(self.exchanges[index].answer_tokens)),
            None => (self.random_prompt(), None),
        };
        self.taken += 1;
        let mut body = match self.args.endpoint {
            Endpoint::Completions => json!({"prompt": prompt}),
            Endpoint::Chat => json!({"messages": [{"role": "user", "content": prompt}]}),
        };
        body["max_tokens"] = self.output_len().or(answer_tokens).into();
        body["ignore_eos"] = true.into();
        if let Some(temperature) = self.args.temperature {
            body["temperature"] = temperature.into();
        }
        body
    }

    fn random_prompt(&mut self) -> Value {
        let positions = 0..self.args.random_input_len.get();
        let vocabulary = self.vocabulary();
        if self.sends_ids() {
            // Special tokens have the lowest ids.
            return positions.map(|_| self.rng.u32(vocabulary / 16..vocabulary)).collect();
        }
        let words: Vec<_> = WORDS.split(' ').collect();
        positions.map(|_| words[self.rng.usize(..words.len())]).collect::<Vec<_>>().join(" ").into()
    }
}

/// The first exchange of each conversation, within the lengths that vLLM's benchmark keeps.
fn read_sharegpt(path: &Path) -> Result<Vec<Exchange>> {
    #[derive(Deserialize)]
    struct Record {
        conversations: Vec<Turn>,
    }
    #[derive(Deserialize)]
    struct Turn {
        value: String,
    }

    let name = path.display();
    let records: Vec<Record> = serde_json::from_str(&crate::read_text(path)?).with_context(|| {
        format!(r#"{name} is not ShareGPT's format, [{{"conversations": [{{"value": "..."}}, ...]}}, ...]"#)
    })?;
    let exchange = |record: Record| {
        let mut turns = record.conversations.into_iter().map(|turn| turn.value);
        let question = turns.next()?;
        let answer = turns.next()?;
        let [question_tokens, answer_tokens] = [&question, &answer].map(|text| text.len().div_ceil(BYTES_A_TOKEN));
        let fits = (4..=1024).contains(&question_tokens) && (4..=2048 - question_tokens).contains(&answer_tokens);
        fits.then_some(Exchange { question, answer_tokens })
    };
    let exchanges: Vec<_> = records.into_iter().filter_map(exchange).collect();
    ensure!(!exchanges.is_empty(), "{name} has no conversation whose first two turns have from 4 to 1,024 tokens");
    Ok(exchanges)
}
