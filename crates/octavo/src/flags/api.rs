//! The flags of the HTTP side, and the server's settings that they make.

use std::time::Duration;

use octavo_server::{Limits, ServerSettings};

use super::text::TextArgs;
use super::values::size;
use super::variables::Variables;

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub(crate) struct ApiArgs {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, default_value = "127.0.0.1", env = "OCTAVO_HOST")]
    pub(crate) host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8000)]
    pub(crate) port: u16,
    /// The names that clients may ask for; replies carry the first [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// Require one of these keys on every route but /health and /metrics
    #[arg(long, value_name = "KEY", num_args = 1.., env = "VLLM_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// The web origins that may call the server, such as '["https://example.com"]' or '*' [default: none]
    #[arg(long, value_name = "ORIGINS", value_parser = origins)]
    allowed_origins: Option<Origins>,
    /// Makes the seeds of requests that bring none repeatable
    #[arg(long)]
    seed: Option<u64>,
    /// Send a comment on a stream that has been silent for this long; 0 is never
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    sse_keep_alive_interval: Duration,
    /// How long running requests have to finish after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 25)]
    pub(crate) shutdown_timeout: u32,
    /// Log every prompt
    #[arg(long, help_heading = "Log")]
    enable_log_requests: bool,
    /// Log no status line under load
    #[arg(long, help_heading = "Log")]
    disable_log_stats: bool,
    #[command(flatten)]
    limits: LimitArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitArgs {
    /// The size of a request's body
    #[arg(long, value_name = "BYTES", value_parser = size, default_value_t = Limits::default().body_bytes)]
    max_body_bytes: usize,
    /// The memory that requests take together while they are read, parsed and tokenised, and their grammars compiled
    #[arg(long, value_name = "BYTES", value_parser = size, default_value_t = Limits::default().prepare_bytes)]
    max_prepare_bytes: usize,
    /// Arrays and objects inside each other
    #[arg(long, value_name = "DEPTH", value_parser = size, default_value_t = Limits::default().json_depth)]
    max_json_depth: usize,
    /// The text of one prompt, after the chat template
    #[arg(long, value_name = "BYTES", value_parser = size, default_value_t = Limits::default().prompt_bytes)]
    max_prompt_bytes: usize,
    /// Messages in one conversation
    #[arg(long, value_name = "COUNT", value_parser = size, default_value_t = Limits::default().messages)]
    max_messages: usize,
    /// A request's `n` times its prompts
    #[arg(long, value_name = "COUNT", value_parser = size, default_value_t = Limits::default().choices)]
    max_choices: usize,
    /// Stop strings in one request
    #[arg(long, value_name = "COUNT", default_value_t = Limits::default().stop_strings)]
    max_stop_strings: usize,
    /// A schema, regex or grammar, or all of a request's tools
    #[arg(long, value_name = "BYTES", value_parser = size, default_value_t = Limits::default().schema_bytes)]
    max_schema_bytes: usize,
    /// The CPU time to compile a grammar, or to make one token's mask
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = in_seconds(Limits::default().grammar_time))]
    max_grammar_seconds: Duration,
    /// The memory of one sequence's grammar
    #[arg(long, value_name = "BYTES", value_parser = size, default_value_t = Limits::default().grammar_bytes)]
    max_grammar_bytes: usize,
    /// Alternatives at each position
    #[arg(long, value_name = "COUNT", default_value_t = Limits::default().logprobs)]
    max_logprobs: usize,
    /// Requests that wait to start; more get a 429
    #[arg(long, value_name = "COUNT", value_parser = size, default_value_t = Limits::default().queued_requests)]
    max_num_queued_reqs: usize,
    /// The prompt tokens of all requests that wait to start
    #[arg(long, value_name = "TOKENS", value_parser = size, default_value_t = Limits::default().queued_tokens)]
    max_num_queued_tokens: usize,
    /// The time for a connection to bring the head of its next request
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = in_seconds(Limits::default().header_timeout))]
    header_timeout: Duration,
    /// The longest pause of a client that is sending a body, or that has a reply to read
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = in_seconds(Limits::default().idle_timeout))]
    idle_timeout: Duration,
}

#[derive(Clone)]
struct Origins(Vec<String>);

/// A JSON list, as vLLM takes it, or a list with commas.
fn origins(text: &str) -> Result<Origins, serde_json::Error> {
    let with_commas = || Ok(text.split(',').map(|origin| origin.trim().to_owned()).collect());
    if text.starts_with('[') { serde_json::from_str(text) } else { with_commas() }.map(Origins)
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok()).ok_or("expected a number of seconds")
}

fn in_seconds(time: Duration) -> String {
    time.as_secs_f64().to_string()
}

impl ApiArgs {
    pub(crate) fn settings(&self, model: &str, text: &TextArgs, variables: &mut Variables) -> ServerSettings {
        let limits = &self.limits;
        ServerSettings {
            model_names: if self.served_model_name.is_empty() {
                vec![model.into()]
            } else {
                self.served_model_name.clone()
            },
            model_root: model.into(),
            api_keys: self.api_key.clone(),
            dropped_log_lines: crate::logging::dropped_lines,
            allowed_origins: self.allowed_origins.clone().map_or(Vec::new(), |origins| origins.0),
            template_variables: text.default_chat_template_kwargs.clone().unwrap_or_default(),
            seed: self.seed,
            max_output_tokens: text.override_generation_config.max_new_tokens.map(|tokens| tokens as usize),
            sse_keep_alive: Some(self.sse_keep_alive_interval).filter(|interval| !interval.is_zero()),
            status_interval: ServerSettings::default().status_interval.filter(|_| !self.disable_log_stats),
            log_prompts: self.enable_log_requests,
            development_routes: variables.is_on("VLLM_SERVER_DEV_MODE"),
            grammar_processes: true,
            limits: Limits {
                body_bytes: limits.max_body_bytes,
                prepare_bytes: limits.max_prepare_bytes,
                json_depth: limits.max_json_depth,
                prompt_bytes: limits.max_prompt_bytes,
                messages: limits.max_messages,
                choices: limits.max_choices,
                stop_strings: limits.max_stop_strings,
                schema_bytes: limits.max_schema_bytes,
                grammar_time: limits.max_grammar_seconds,
                grammar_bytes: limits.max_grammar_bytes,
                logprobs: limits.max_logprobs,
                queued_requests: limits.max_num_queued_reqs,
                queued_tokens: limits.max_num_queued_tokens,
                header_timeout: limits.header_timeout,
                idle_timeout: limits.idle_timeout,
            },
        }
    }
}
