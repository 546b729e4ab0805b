//! How ranks and nodes reach each other.

use std::time::Duration;

use anyhow::{Result, ensure};
use octavo_distributed::NodeSettings;

use super::values::count_up_to;

/// What decides the collectives that join the ranks.
#[derive(clap::Args)]
#[command(next_help_heading = "Several nodes")]
pub(crate) struct CommArgs {
    /// Leave all traffic between GPUs to NCCL
    #[arg(long, help_heading = "Devices")]
    pub(crate) disable_custom_all_reduce: bool,
    /// Spread the ranks evenly over this many nodes, with one process on each
    #[arg(short, long, value_name = "COUNT", default_value_t = 1, value_parser = count_up_to(256))]
    pub(crate) nnodes: usize,
}

impl CommArgs {
    /// Why these flags leave every collective to NCCL, if they do.
    pub(super) fn no_custom_all_reduce(&self) -> Option<String> {
        let by_flag = self.disable_custom_all_reduce.then(|| "--disable-custom-all-reduce was given".into());
        by_flag.or_else(|| (self.nnodes > 1).then(|| format!("the ranks span {} nodes", self.nnodes)))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Several nodes")]
pub(crate) struct NodeArgs {
    /// This node's index; node 0 serves the API
    #[arg(short = 'r', long, value_name = "INDEX", default_value_t = 0)]
    pub(crate) node_rank: usize,
    /// Node 0's address, on a network that only trusted hosts reach
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    master_addr: String,
    /// The port at which the other nodes join node 0
    #[arg(long, value_name = "PORT", default_value_t = 29501)]
    master_port: u16,
    /// Serve no API, as is already so on every node but node 0
    #[arg(long, hide = true)]
    headless: bool,
    /// How long nodes wait for each other to join, and how long several ranks may load with no progress
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    distributed_timeout_seconds: u32,
}

impl NodeArgs {
    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.distributed_timeout_seconds.into())
    }

    pub(crate) fn settings(&self, nnodes: usize) -> NodeSettings {
        NodeSettings {
            nnodes,
            node_rank: self.node_rank,
            master_addr: self.master_addr.clone(),
            master_port: self.master_port,
            timeout: self.timeout(),
        }
    }

    pub(crate) fn check(&self, nnodes: usize) -> Result<()> {
        let node_rank = self.node_rank;
        ensure!(node_rank < nnodes, "--node-rank is {node_rank}, but must be below --nnodes, which is {nnodes}");
        ensure!(!self.headless || node_rank > 0, "--headless needs a --node-rank above 0, as node 0 serves the API");
        Ok(())
    }
}
