//! What an operator may set. Each field names its flag.

use std::time::Duration;

use octavo_protocol::MAX_TOP_LOGPROBS;
use serde_json::{Map, Value};

#[derive(Clone, Debug)]
pub struct ServerSettings {
    /// `--served-model-name`: at least one. Replies carry the first.
    pub model_names: Vec<String>,
    /// The folder or Hugging Face id, from which clients load a tokenizer.
    pub model_root: String,
    /// `--api-key`. With none, no key is asked for.
    pub api_keys: Vec<String>,
    /// `--allowed-origins`: the web origins that may call the server, or `*`. With none, CORS is off.
    pub allowed_origins: Vec<String>,
    /// `--default-chat-template-kwargs`: template variables that a request may replace.
    pub template_variables: Map<String, Value>,
    /// `--seed`: makes the seeds of requests that bring none repeatable.
    pub seed: Option<u64>,
    /// `max_new_tokens` in `--override-generation-config`: ends every reply at this length.
    pub max_output_tokens: Option<usize>,
    /// `--sse-keep-alive-interval`: a stream that has been silent for this long gets a comment.
    pub sse_keep_alive: Option<Duration>,
    /// How often the status line is logged under load; `--disable-log-stats` makes it never.
    pub status_interval: Option<Duration>,
    /// `--enable-log-requests`: log every prompt.
    pub log_prompts: bool,
    /// Counts the lines that the log has lost, for the metrics.
    pub dropped_log_lines: fn() -> u64,
    /// `VLLM_SERVER_DEV_MODE=1`: serve `/reset_prefix_cache`.
    pub development_routes: bool,
    /// Run grammars in processes, by starting this program again with [`crate::GRAMMAR_COMMAND`]. Otherwise they run on
    /// threads, and nothing bounds them.
    pub grammar_processes: bool,
    pub limits: Limits,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            model_names: Vec::new(),
            model_root: String::new(),
            api_keys: Vec::new(),
            allowed_origins: Vec::new(),
            template_variables: Map::new(),
            seed: None,
            max_output_tokens: None,
            sse_keep_alive: None,
            status_interval: Some(Duration::from_secs(5)),
            log_prompts: false,
            dropped_log_lines: || 0,
            development_routes: false,
            grammar_processes: false,
            limits: Limits::default(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// `--max-body-bytes`: a request's body.
    pub body_bytes: usize,
    /// `--max-prepare-bytes`: the memory that requests take together before they are queued.
    pub prepare_bytes: usize,
    /// `--max-json-depth`: arrays and objects inside each other, up to 127.
    pub json_depth: usize,
    /// `--max-prompt-bytes`: the text of one prompt, after the chat template.
    pub prompt_bytes: usize,
    /// `--max-messages`: messages in one conversation.
    pub messages: usize,
    /// `--max-choices`: `n` times the number of prompts.
    pub choices: usize,
    /// `--max-stop-strings`: stop strings in one request.
    pub stop_strings: usize,
    /// `--max-schema-bytes`: a schema, regex or grammar, or all of a request's tools.
    pub schema_bytes: usize,
    /// `--max-grammar-seconds`: the CPU time to compile a grammar, or to make one token's mask.
    pub grammar_time: Duration,
    /// `--max-grammar-bytes`: the memory of one sequence's grammar.
    pub grammar_bytes: usize,
    /// `--max-logprobs`: alternatives at each position, up to 20.
    pub logprobs: usize,
    /// `--max-num-queued-reqs`: sequences that wait to start.
    pub queued_requests: usize,
    /// `--max-num-queued-tokens`: the prompt tokens of the sequences that wait to start.
    pub queued_tokens: usize,
    /// `--header-timeout`: the time for a connection to bring the head of its next request.
    pub header_timeout: Duration,
    /// `--idle-timeout`: the longest pause of a client that is sending a body, or that has a reply to read.
    pub idle_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body_bytes: 32 << 20,
            prepare_bytes: 2 << 30,
            json_depth: 64,
            prompt_bytes: 8 << 20,
            messages: 16_384,
            choices: 1024,
            stop_strings: 64,
            schema_bytes: 1 << 20,
            grammar_time: Duration::from_secs(1),
            grammar_bytes: 128 << 20,
            logprobs: MAX_TOP_LOGPROBS,
            queued_requests: 8192,
            queued_tokens: 32 << 20,
            // Longer than proxies keep an idle connection, so that they close first.
            header_timeout: Duration::from_secs(120),
            idle_timeout: Duration::from_secs(60),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SettingsError(pub(crate) String);

/// serde_json's own limit.
const MAX_JSON_DEPTH: usize = 127;

impl ServerSettings {
    /// Finds what [`crate::Server::start`] would refuse.
    pub fn check(&self) -> Result<(), SettingsError> {
        let Limits { json_depth, logprobs, header_timeout, idle_timeout, .. } = self.limits;
        let times = [self.sse_keep_alive, self.status_interval, Some(header_timeout), Some(idle_timeout)];
        let is_time = |time: &Duration| !time.is_zero() && time.as_secs() <= u64::from(u32::MAX);
        let is_origin = |origin: &str| {
            let host = origin.split_once("://").map(|(_, host)| host).filter(|host| !host.contains('/'));
            origin == "*" || host.is_some() && origin.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let fault = if self.model_names.is_empty() {
            "--served-model-name needs a name".into()
        } else if self.api_keys.iter().any(|key| key.is_empty() || key.trim() != key) {
            "--api-key must not be empty, or start or end with a space".into()
        } else if let Some(origin) = self.allowed_origins.iter().find(|origin| !is_origin(origin)) {
            format!("--allowed-origins takes `*` or origins such as https://example.com, with no path; got {origin:?}")
        } else if logprobs > MAX_TOP_LOGPROBS {
            format!("--max-logprobs can be at most {MAX_TOP_LOGPROBS}")
        } else if json_depth > MAX_JSON_DEPTH {
            format!("--max-json-depth can be at most {MAX_JSON_DEPTH}")
        } else if self.limits.grammar_time.is_zero() || self.limits.grammar_bytes == 0 {
            "--max-grammar-seconds and --max-grammar-bytes must be above 0".into()
        } else if !times.iter().flatten().all(is_time) {
            "--sse-keep-alive-interval, --header-timeout and --idle-timeout must be above 0 and below 2^32 s".into()
        } else {
            return Ok(());
        };
        Err(SettingsError(fault))
    }
}
