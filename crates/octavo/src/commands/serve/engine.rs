//! Node 0's start: the tokenizer and the engine load side by side, and make the model that the server serves.

use std::num::NonZero;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use octavo_distributed::FanOut;
use octavo_engine::{Engine, EngineSettings, KvEventQueue};
use octavo_protocol::{Capacity, DeviceError, Executor};
use octavo_server::{KvPublisher, LoadedModel};
use octavo_transfer::{Connector, IdleConnector};
use tokio::task::spawn_blocking;

use super::files::{self, ModelFiles};
use super::ranks::{self, Ranks};
use super::setup::Setup;
use super::{kv_events, kv_transfer};
use crate::flags::{Device, Sizes};

pub(super) async fn load(setup: &Arc<Setup>, connector: Option<IdleConnector>) -> Result<LoadedModel> {
    let kv_publishers = kv_events::start(setup).await?;
    let queues = kv_publishers.iter().map(KvPublisher::queue).collect();
    let [for_files, for_text, for_engine] = std::array::from_fn(|_| setup.clone());
    let (device, model_files) = spawn_blocking(move || ranks::prepare(&for_files)).await??;
    let text_folder = model_files.text_folder.clone();
    let text = async { spawn_blocking(move || files::load_text(&for_text, &text_folder)).await? };
    let start = move || {
        let engine = start_engine(&for_engine, device, &model_files, queues)?;
        let connector = match connector {
            Some(idle) => idle.connect(&engine, kv_transfer::fingerprint(&for_engine, device, &model_files.model)?)?,
            None => Connector::default(),
        };
        anyhow::Ok((engine, connector))
    };
    let (text, (engine, connector)) = tokio::try_join!(text, async { spawn_blocking(start).await? })?;
    let plan = setup.plan_metrics.get().cloned().unwrap_or_default();
    Ok(LoadedModel { plan, kv_publishers, connector, ..LoadedModel::new(text, engine) })
}

fn start_engine(
    setup: &Arc<Setup>,
    device: Device,
    files: &ModelFiles,
    kv_events: Vec<KvEventQueue>,
) -> Result<Engine> {
    let ranks = ranks::open(setup, device, files)?;
    let sizes = setup.sizes(device, &files.model);
    let settings = EngineSettings {
        prefix_caching: !setup.args.engine.no_enable_prefix_caching,
        prefill_hold: !setup.args.engine.no_enable_prefill_hold,
        pause_after_layers: pause_after_layers()?,
        step_deadline: setup.args.engine.step_deadline(device),
        lookup: setup.drafts.lookup,
        kv_events,
    };
    let for_engine = setup.clone();
    let engine = Engine::start(settings, move || start_executor(for_engine, device, ranks, sizes))?;
    setup.progress.stop_watching();
    report_capacity(setup, engine.capacity(), sizes.context_tokens)?;
    Ok(engine)
}

/// Only a development build can be told to pause every chunk.
fn pause_after_layers() -> Result<Option<NonZero<usize>>> {
    const VARIABLE: &str = "OCTAVO_PAUSE_AFTER_LAYERS";
    let value = std::env::var(VARIABLE).ok().filter(|_| cfg!(debug_assertions));
    value.map(|value| value.parse().with_context(|| format!("{VARIABLE} is {value:?}"))).transpose()
}

/// This node's ranks, with those of any other nodes behind them.
fn start_executor(setup: Arc<Setup>, device: Device, ranks: Ranks, sizes: Sizes) -> Result<Box<dyn Executor>> {
    if setup.args.comm.nnodes == 1 {
        return ranks::start(&setup, device, ranks, sizes);
    }
    let cluster = setup.cluster.clone();
    let start = move || ranks::start(&setup, device, ranks, sizes).map_err(|error| DeviceError(format!("{error:#}")));
    Ok(Box::new(cluster.lead(FanOut::spawn(vec![(0, start)])?)?))
}

fn report_capacity(setup: &Setup, capacity: Capacity, context_wanted: usize) -> Result<()> {
    let Capacity { dp_ranks, pages, page_tokens, max_num_seqs, step_tokens, context_tokens, .. } = capacity;
    if context_tokens < context_wanted {
        let fix = "give it more with --kv-cache-memory-bytes, --gpu-memory-utilization or --tensor-parallel-size";
        ensure!(
            setup.args.capacity.max_model_len().is_none(),
            "--max-model-len is {context_wanted}, but the KV cache holds {context_tokens} tokens; lower the flag, or {fix}"
        );
        tracing::warn!(
            "the context is {context_tokens} tokens, not the model's {context_wanted}, since the KV cache holds no more; {fix}"
        );
    }
    let kv_tokens = pages * page_tokens;
    let each = if dp_ranks > 1 { format!(", on each of {dp_ranks} data-parallel ranks") } else { String::new() };
    tracing::info!(
        "KV cache of {kv_tokens} tokens; context {context_tokens}, {max_num_seqs} requests at once, {step_tokens} tokens a step{each}"
    );
    if capacity.host_pages > 0 {
        let host_tokens = capacity.host_pages * page_tokens;
        tracing::info!("host pool of {host_tokens} tokens{each}");
        if host_tokens <= kv_tokens && setup.kv_transfer.is_none() {
            tracing::warn!(
                "the host pool repeats the KV cache, and helps little unless it is larger; raise --kv-offloading-size"
            );
        }
    }
    Ok(())
}
