//! `--kv-events-config`.

use std::num::NonZeroU32;

use anyhow::{Result, anyhow};
use octavo_server::{Endpoint, KvEventSettings};
use serde::Deserialize;

use super::findings::Findings;

#[derive(clap::Args)]
#[command(next_help_heading = "Scheduling")]
pub(crate) struct KvEventArgs {
    /// Tell routers what the prefix cache holds, over ZeroMQ: {"enable_kv_cache_events":true,"endpoint":"tcp://*:5557"}
    #[arg(long, value_name = "JSON", value_parser = config)]
    kv_events_config: Option<Config>,
}

#[derive(Clone)]
enum Config {
    On(KvEventSettings),
    Off { reason: &'static str },
}

/// vLLM's keys. A null is the same as a missing key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    enable_kv_cache_events: Option<bool>,
    publisher: Option<Publisher>,
    endpoint: Option<String>,
    replay_endpoint: Option<String>,
    topic: Option<String>,
    buffer_steps: Option<u32>,
    hwm: Option<NonZeroU32>,
    max_queue_size: Option<NonZeroU32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Publisher {
    Zmq,
    Null,
}

fn config(text: &str) -> Result<Config> {
    let object: serde_json::Map<_, _> = serde_json::from_str(text)
        .map_err(|error| anyhow!(r#"{error}; write it as '{{"enable_kv_cache_events":true}}'"#))?;
    let keys: Keys = serde_path_to_error::deserialize(object)?;
    let endpoint = |key, text: &str| text.parse::<Endpoint>().map_err(|error| anyhow!("{key}: {error}"));
    let batches = |count: Option<NonZeroU32>| count.map_or(100_000, NonZeroU32::get) as usize;
    let settings = KvEventSettings {
        endpoint: endpoint("endpoint", keys.endpoint.as_deref().unwrap_or("tcp://*:5557"))?,
        replay_endpoint: keys.replay_endpoint.map(|text| endpoint("replay_endpoint", &text)).transpose()?,
        topic: keys.topic.unwrap_or_default(),
        buffer_steps: keys.buffer_steps.unwrap_or(10_000) as usize,
        hwm: batches(keys.hwm),
        max_queue_size: batches(keys.max_queue_size),
    };
    Ok(match (keys.enable_kv_cache_events, keys.publisher) {
        (None | Some(false), _) => Config::Off { reason: "enable_kv_cache_events is not true" },
        (_, Some(Publisher::Null)) => Config::Off { reason: r#"its publisher is "null""# },
        _ => Config::On(settings),
    })
}

impl KvEventArgs {
    /// None if events are off.
    pub(crate) fn settings(&self, prefix_caching: bool, findings: &mut Findings) -> Option<KvEventSettings> {
        let reason = match self.kv_events_config.as_ref()? {
            Config::On(settings) if prefix_caching => return Some(settings.clone()),
            Config::On(_) => "--no-enable-prefix-caching leaves nothing to tell",
            Config::Off { reason } => reason,
        };
        findings.notes.push(format!("--kv-events-config publishes nothing, since {reason}"));
        None
    }
}
