//! Serves a generated model under each parallel layout, and holds its log-probabilities to those of one rank.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use octavo_cuda::{GpuSettings, Placement};
use octavo_engine::{Engine, EngineSettings, Event, Finish, Request};
use octavo_model::{Layout, Model};
use octavo_ops::Mesh;
use octavo_protocol::{Sampling, TokenId};
use octavo_resolver::PlanOptions;

use super::generated;

/// One rank's decode and prefill kernels round differently. A layout may be off by this, and by that difference thrice.
const LEAST_LIMIT: f32 = 0.03;
/// The logits' deviation is one, so beyond this difference a wrong layout could pass.
const MOST_NOISE: f32 = 0.15;
const KV_BYTES_A_LAYER: usize = 4 << 20;

#[derive(Clone, Copy)]
struct Size {
    layers: usize,
    prompt_tokens: usize,
    output_tokens: usize,
}

/// The prompt takes two pieces of an all-reduce.
const FULL: Size = Size { layers: 61, prompt_tokens: 1500, output_tokens: 128 };
const SMALL: Size = Size { layers: 3, prompt_tokens: 10, output_tokens: 3 };

pub(super) struct LayoutResult {
    /// The mean error of the log-probabilities, in the worse of prefill and decode on the worst data-parallel rank.
    pub(super) error: f32,
    pub(super) limit: f32,
    pub(super) prefill: Duration,
    pub(super) decode_step: Duration,
}

/// The tokens of a prompt and its output, and the log-probability of each but the first.
struct Reply {
    tokens: Vec<TokenId>,
    logprobs: Vec<f32>,
    first_token: Duration,
    whole: Duration,
}

/// Runs a rank on each of `devices`, and reports each layout by its flags.
pub(super) async fn check(
    devices: &[usize],
    small: bool,
    mut report: impl FnMut(&str, Result<LayoutResult>),
) -> Result<()> {
    let size = if small { SMALL } else { FULL };
    let ranks = devices.len();
    let unwritable = "cannot write a model to the temporary folder; set TMPDIR to one with 1 GB free";
    let folder = tempfile::tempdir().context(unwritable)?;
    generated::write(folder.path(), size.layers, ranks).context(unwritable)?;

    let judge = start(folder.path(), Mesh::tensor_parallel(1), &devices[..1], size)?;
    let noise = error_of(&generate(&judge, prompt(0, size), size.output_tokens, 0).await?, &judge, size).await?;
    ensure!(noise < MOST_NOISE, "one rank's prefill and decode differ by {noise:.3}; run `octavo doctor` on each card");
    let mut layouts = vec![(format!("-tp {ranks}"), [1, 1], false), (format!("-tp {ranks} -ep"), [1, 1], true)];
    layouts.push((format!("-tp {ranks} -dcp {ranks}"), [1, ranks], false));
    layouts.push((format!("-dp {ranks} -ep"), [ranks, 1], true));
    layouts
        .extend((ranks > 2 && ranks.is_multiple_of(2)).then(|| (format!("-dp 2 -tp {} -ep", ranks / 2), [2, 1], true)));
    for (flags, [dp, dcp], expert_parallel) in layouts {
        let run = async {
            let engine = start(folder.path(), Mesh { dp, tp: ranks / dp, dcp, expert_parallel }, devices, size)?;
            let on_rank = |dp_rank| generate(&engine, prompt(dp_rank, size), size.output_tokens, dp_rank);
            let replies = try_join_all((0..dp).map(on_rank)).await?;
            let errors = try_join_all(replies.iter().map(|reply| error_of(reply, &judge, size))).await?;
            let Reply { first_token, whole, .. } = replies[dp - 1];
            Ok(LayoutResult {
                error: errors.into_iter().fold(0.0, f32::max),
                limit: LEAST_LIMIT + 3.0 * noise,
                prefill: first_token,
                decode_step: (whole - first_token) / (size.output_tokens as u32 - 1),
            })
        };
        report(&flags, run.await);
    }
    Ok(())
}

fn start(folder: &Path, mesh: Mesh, devices: &[usize], size: Size) -> Result<Engine> {
    let ranks = Model::open(folder)?.load(Layout { mesh, draft: false })?;
    let engine_settings = EngineSettings { prefix_caching: false, ..EngineSettings::default() };
    let placement = Placement { devices: devices.into(), nodes: None, peer_wait: engine_settings.step_deadline / 2 };
    let tokens = size.prompt_tokens + size.output_tokens;
    let settings = GpuSettings {
        max_num_seqs: 1,
        step_tokens: tokens.max(mesh.ranks()).next_power_of_two(),
        context_tokens: tokens,
        draft_tokens: 0,
        memory_utilization: 1.0,
        kv_cache_bytes: Some(size.layers * KV_BYTES_A_LAYER),
        enforce_eager: false,
        offload_bytes: 0,
    };
    let options = PlanOptions { strict_kernels: true, ..PlanOptions::default() };
    Engine::start(engine_settings, move || Ok(octavo_cuda::start(ranks, &placement, &settings, &options)?.executor))
}

fn prompt(seed: usize, size: Size) -> Vec<TokenId> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..size.prompt_tokens).map(|_| rng.u32(..generated::VOCABULARY as u32)).collect()
}

async fn generate(engine: &Engine, prompt: Vec<TokenId>, max_tokens: usize, dp_rank: usize) -> Result<Reply> {
    let started = Instant::now();
    let mut reply =
        Reply { tokens: prompt.clone(), logprobs: Vec::new(), first_token: Duration::MAX, whole: Duration::MAX };
    let sampling = Sampling { logprobs: Some(0), ..Sampling::default() };
    let request = Request {
        prompt,
        sampling,
        max_tokens,
        prompt_logprobs: Some(0),
        dp_rank: Some(dp_rank),
        ..Request::default()
    };
    let mut generation = engine.submit(request);
    while let Some(event) = generation.recv().await {
        match event {
            Event::PromptScores(scores) => reply.logprobs.extend(scores.iter().map(|score| score.logprob)),
            Event::Token(token) => {
                reply.first_token = reply.first_token.min(started.elapsed());
                reply.tokens.push(token.id);
                reply.logprobs.extend(token.logprobs.map(|score| score.logprob));
            }
            Event::Finished(Finish::Failed(reason)) => bail!("{reason}"),
            Event::Started { .. } | Event::MaskWanted { .. } | Event::Finished(_) => {}
        }
    }
    Ok(Reply { whole: started.elapsed(), ..reply })
}

/// The larger of the mean errors of a reply's prompt and of its output, by the `judge`'s prefill of both.
async fn error_of(reply: &Reply, judge: &Engine, size: Size) -> Result<f32> {
    let expected = generate(judge, reply.tokens.clone(), 0, 0).await?.logprobs;
    ensure!(
        expected.len() == reply.logprobs.len(),
        "{} of {} tokens were scored",
        reply.logprobs.len(),
        expected.len()
    );
    let errors = Vec::from_iter(reply.logprobs.iter().zip(expected).map(|(got, expected)| (got - expected).abs()));
    let (prompt, output) = errors.split_at(size.prompt_tokens);
    let mean = |errors: &[f32]| errors.iter().sum::<f32>() / errors.len() as f32;
    Ok(mean(prompt).max(mean(output)))
}
