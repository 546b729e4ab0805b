//! The settings that the flags and variables make, and the state that the parts of `serve` share.

use std::sync::{Arc, OnceLock};

use octavo_distributed::Cluster;
use octavo_model::{Layout, Model};
use octavo_resolver::PlanOptions;
use octavo_server::{KvEventSettings, PlanMetrics, ServerSettings};
use octavo_text::SamplingDefaults;
use octavo_transfer::ConnectorSettings;

use super::kv_transfer;
use super::progress::Progress;
use crate::flags::{Device, Drafts, Findings, ServeArgs, Sizes, Variables};

pub(super) struct Setup {
    pub(super) args: ServeArgs,
    pub(super) server: ServerSettings,
    pub(super) plan_options: PlanOptions,
    pub(super) drafts: Drafts,
    pub(super) kv_events: Option<KvEventSettings>,
    pub(super) kv_transfer: Option<ConnectorSettings>,
    pub(super) chat_template: Option<String>,
    pub(super) generation_config: Option<SamplingDefaults>,
    pub(super) cluster: Arc<Cluster>,
    pub(super) progress: Arc<Progress>,
    /// The GPU's plan as `/metrics` shows it, once the GPU has started.
    pub(super) plan_metrics: OnceLock<PlanMetrics>,
}

impl Setup {
    pub(super) fn new(mut args: ServeArgs, mut variables: Variables, findings: &mut Findings) -> Self {
        kv_transfer::provide_host_pool(&mut args, findings);
        let progress = Arc::<Progress>::default();
        // Waiting for a live node counts as progress, since that node watches its own.
        let waiting = progress.clone();
        let chat_template = args.text.chat_template(findings);
        let setup = Self {
            server: args.api.settings(args.model(), &args.text, &mut variables),
            plan_options: args.kernels.plan_options(&args.comm, &mut variables, findings),
            drafts: args.shape.speculation.drafts(findings),
            kv_events: args.kv_events.settings(!args.engine.no_enable_prefix_caching, findings),
            kv_transfer: args.kv_transfer.settings(&mut variables, findings),
            chat_template: findings.keep(chat_template).flatten(),
            generation_config: findings.keep(args.text.generation_config()).flatten(),
            cluster: Cluster::new(args.nodes.settings(args.comm.nnodes), move || waiting.tick()),
            progress,
            plan_metrics: OnceLock::new(),
            args,
        };
        variables.judge_the_rest(findings);
        setup
    }

    pub(super) fn layout(&self) -> Layout {
        self.args.layout(self.drafts)
    }

    /// Those of all nodes.
    pub(super) fn ranks(&self) -> usize {
        self.layout().mesh.ranks()
    }

    pub(super) fn sizes(&self, device: Device, model: &Model) -> Sizes {
        self.args.capacity.sizes(device, model, &self.args.shape, self.drafts.tokens)
    }

    /// Waits until ranks that are loading have made no progress for too long.
    pub(super) async fn stalled(&self) -> anyhow::Error {
        self.progress.stalled(self.args.nodes.timeout()).await
    }
}
