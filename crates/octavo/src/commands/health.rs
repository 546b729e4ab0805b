//! `octavo health`: a container's health check. It learns the server's address from the server's own command line, so
//! it follows `--port`, `--host` and `--config`.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::client;
use crate::flags::{self, Findings, ServeArgs};

const TIMEOUT: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
pub(crate) struct HealthArgs {
    /// The server's process [default: the first `octavo serve` in this container]
    #[arg(long)]
    pid: Option<u32>,
}

pub(crate) async fn run(args: HealthArgs) -> Result<()> {
    let pid = args.pid.map_or_else(first_server, Ok)?;
    let words = serve_words(pid).with_context(|| format!("process {pid} is not an `octavo serve`"))?;
    // For a relative `--config`.
    std::env::set_current_dir(process_file(pid, "cwd")).with_context(|| format!("cannot look into process {pid}"))?;
    let server: ServeArgs = flags::parse(&words, &mut Findings::default())?;
    if server.nodes.node_rank > 0 {
        println!("node {} is running; only node 0 answers requests", server.nodes.node_rank);
        return Ok(());
    }
    ensure!(server.api.port != 0, "the server has --port 0, so its port is not known; give it a fixed one");
    let host = match server.api.host.parse() {
        Ok(IpAddr::V4(address)) if address.is_unspecified() => "127.0.0.1",
        Ok(IpAddr::V6(address)) if address.is_unspecified() => "::1",
        _ => &server.api.host,
    };
    let url = client::url_of(host, server.api.port)?.join("health")?;
    let reply = client::http_builder().no_proxy().timeout(TIMEOUT).build()?.get(url.clone()).send().await;
    let status = reply.map_err(|error| anyhow!("cannot reach {url}: {}", client::root_cause(error)))?.status();
    ensure!(status.is_success(), "{url} answers {status}: the server is loading, stopping or has failed");
    println!("ready at {url}");
    Ok(())
}

fn first_server() -> Result<u32> {
    let entries = std::fs::read_dir("/proc").context("cannot list the processes in /proc")?;
    let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // Containers that share their processes, as with `--pid=host`, still have their own mounts.
    let mounts = |pid| std::fs::read_link(process_file(pid, "ns/mnt")).ok();
    let own_mounts = mounts(std::process::id());
    let servers = pids.filter(|&pid| serve_words(pid).is_some() && mounts(pid) == own_mounts);
    servers.min().context("no `octavo serve` is running")
}

/// What follows `octavo serve`, if that is the process's command.
fn serve_words(pid: u32) -> Option<Vec<String>> {
    let line = std::fs::read_to_string(process_file(pid, "cmdline")).ok()?;
    let mut words = line.split_terminator('\0');
    let is_server = Path::new(words.next()?).ends_with("octavo") && words.next()? == "serve";
    is_server.then(|| words.map(String::from).collect())
}

fn process_file(pid: u32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}
