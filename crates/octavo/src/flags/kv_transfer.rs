//! `--kv-transfer-config`, and the variables that go with it.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use octavo_transfer::{ConnectorSettings, Secret};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::findings::Findings;
use super::variables::Variables;

const SECRET: &str = "OCTAVO_KV_TRANSFER_SECRET";
/// A client sees what the secret signs, and could try short ones at leisure.
const LEAST_SECRET_BYTES: usize = 16;
const HOST: &str = "VLLM_NIXL_SIDE_CHANNEL_HOST";
const PORT: &str = "VLLM_NIXL_SIDE_CHANNEL_PORT";
const LEASE_SECONDS: f64 = 30.0;
const MOST_LEASE_SECONDS: f64 = 3600.0;
/// vLLM's keys that size its buffers or name its peers.
const NOT_NEEDED: [&str; 7] =
    ["engine_id", "kv_buffer_device", "kv_buffer_size", "kv_rank", "kv_parallel_size", "kv_ip", "kv_port"];

#[derive(clap::Args)]
#[command(next_help_heading = "Scheduling")]
pub(crate) struct KvTransferArgs {
    /// Prefill for other servers, or decode with their KV: {"kv_connector":"NixlConnector","kv_role":"kv_producer"},
    /// or "kv_consumer"; all need the same OCTAVO_KV_TRANSFER_SECRET
    #[arg(long, value_name = "JSON", value_parser = config)]
    kv_transfer_config: Option<Config>,
}

#[derive(Clone)]
struct Config {
    /// None without a connector.
    role: Option<Role>,
    lease_duration: Duration,
    not_needed: Vec<&'static str>,
}

/// vLLM's keys. A null is the same as a missing key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    kv_connector: Option<String>,
    kv_role: Option<Role>,
    kv_load_failure_policy: Option<String>,
    kv_connector_extra_config: Option<ExtraKeys>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ExtraKeys {
    kv_lease_duration: Option<f64>,
    backends: Option<Vec<String>>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
enum Role {
    #[serde(rename = "kv_producer")]
    Producer,
    #[serde(rename = "kv_consumer")]
    Consumer,
    #[serde(rename = "kv_both")]
    Both,
}

fn config(text: &str) -> Result<Config> {
    let mut object: Map<String, Value> = serde_json::from_str(text).map_err(|error| {
        anyhow!(r#"{error}; write it as '{{"kv_connector":"NixlConnector","kv_role":"kv_producer"}}'"#)
    })?;
    object.retain(|_, value| !value.is_null());
    if let Some(name) = object.get("kv_connector").filter(|name| *name != "NixlConnector") {
        bail!("the kv_connector {name} is not supported; use NixlConnector, or --kv-offloading-size");
    }
    let not_needed = NOT_NEEDED.into_iter().filter(|key| object.remove(*key).is_some()).collect();
    let keys: Keys = serde_path_to_error::deserialize(object)?;
    ensure!(keys.kv_connector.is_some() == keys.kv_role.is_some(), "kv_connector and kv_role need each other");
    ensure!(
        keys.kv_load_failure_policy.is_none_or(|policy| policy == "recompute"),
        "kv_load_failure_policy must be recompute, since a request whose KV does not come is always prefilled here"
    );
    let ExtraKeys { kv_lease_duration, backends } = keys.kv_connector_extra_config.unwrap_or_default();
    ensure!(
        backends.is_none_or(|names| names == ["UCX"]),
        r#"backends must be ["UCX"], the only one that is supported"#
    );
    let seconds = kv_lease_duration.unwrap_or(LEASE_SECONDS);
    ensure!(
        seconds > 0.0 && seconds <= MOST_LEASE_SECONDS,
        "kv_lease_duration must be above 0, and at most {MOST_LEASE_SECONDS} seconds"
    );
    Ok(Config { role: keys.kv_role, lease_duration: Duration::from_secs_f64(seconds), not_needed })
}

impl KvTransferArgs {
    pub(crate) fn is_on(&self) -> bool {
        self.kv_transfer_config.as_ref().is_some_and(|config| config.role.is_some())
    }

    /// None if transfers are off, or there is a problem.
    pub(crate) fn settings(&self, variables: &mut Variables, findings: &mut Findings) -> Option<ConnectorSettings> {
        let Config { role, lease_duration, not_needed } = self.kv_transfer_config.as_ref()?;
        let Some(role) = *role else {
            findings.notes.push("--kv-transfer-config has no effect, since it names no kv_connector".into());
            return None;
        };
        if !not_needed.is_empty() {
            let keys = not_needed.join(", ");
            findings
                .notes
                .push(format!("--kv-transfer-config needs no {keys}: KV passes between the servers' host pools"));
        }
        let side_channel = findings.keep((role != Role::Consumer).then(|| side_channel(variables)).transpose());
        let secret = findings.keep(secret());
        let consumes = role != Role::Producer;
        Some(ConnectorSettings {
            side_channel: side_channel?,
            consumes,
            lease_duration: *lease_duration,
            secret: secret?,
        })
    }
}

fn secret() -> Result<Secret> {
    let secret = std::env::var_os(SECRET).unwrap_or_default();
    ensure!(
        secret.len() >= LEAST_SECRET_BYTES,
        "--kv-transfer-config needs {SECRET}, of {LEAST_SECRET_BYTES} or more characters and the same on all prefill and \
         decode servers; `openssl rand -hex 16` makes one"
    );
    Ok(Secret::new(secret.as_encoded_bytes()))
}

fn side_channel(variables: &mut Variables) -> Result<SocketAddr> {
    let host = variables.take(HOST).unwrap_or_else(|| "127.0.0.1".into());
    let port = variables.take(PORT).unwrap_or_else(|| "5600".into());
    let port: u16 = port.parse().map_err(|_| anyhow!("{PORT} is {port:?}, but must be from 0 to 65535"))?;
    let addresses = (host.as_str(), port).to_socket_addrs().into_iter().flatten();
    let address = addresses.filter(|address| !address.ip().is_unspecified()).min_by_key(SocketAddr::is_ipv6);
    address
        .with_context(|| format!("{HOST} is {host:?}, but must be the address at which decode servers reach this one"))
}
