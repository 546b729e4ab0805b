//! vLLM's flags for several nodes.

use std::time::Duration;

use crate::serve::args::count_up_to;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Several nodes")]
pub(in crate::serve) struct NodeArgs {
    /// Spread the ranks evenly over this many nodes, with one process on each [short: -n]
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = count_up_to(256))]
    pub(in crate::serve) nnodes: usize,
    /// This node's index; node 0 serves the API [short: -r]
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    pub(in crate::serve) node_rank: usize,
    /// Node 0's address, on a network that only trusted hosts reach
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub(super) master_addr: String,
    /// The port at which the other nodes join node 0
    #[arg(long, value_name = "PORT", default_value_t = 29501)]
    pub(super) master_port: u16,
    /// What every node but the first is anyway
    #[arg(long, hide = true)]
    headless: bool,
    /// How long nodes wait for each other to join, and how long several ranks may load with no progress
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    distributed_timeout_seconds: u32,
}

impl NodeArgs {
    pub(in crate::serve) fn timeout(&self) -> Duration {
        Duration::from_secs(self.distributed_timeout_seconds.into())
    }

    pub(in crate::serve) fn problems(&self, ranks: usize) -> impl Iterator<Item = String> {
        let Self { nnodes, node_rank, .. } = *self;
        let rules = [
            (node_rank >= nnodes, format!("--node-rank is {node_rank}, but must be below --nnodes, which is {nnodes}")),
            (
                !ranks.is_multiple_of(nnodes),
                format!(
                    "--tensor-parallel-size counts all nodes' ranks, so it must be a multiple of --nnodes {nnodes}"
                ),
            ),
            (
                self.headless && node_rank == 0,
                "--headless needs a --node-rank above 0, as node 0 serves the API".into(),
            ),
        ];
        rules.into_iter().filter(|(broken, _)| *broken).map(|(_, problem)| problem)
    }
}
