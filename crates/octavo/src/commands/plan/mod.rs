//! `octavo plan`: the kernels and the memory that `serve` would use, from `config.json` alone.

mod layouts;

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use octavo_cuda::Footprint;
use octavo_model::{Layout, Model};
use octavo_ops::Mesh;
use octavo_resolver::{
    AttentionPlan, BatchRange, Card, CommBackend, CommPlan, DecodeConfig, GemmConfig, GemmPlan, Plan, PlanInputs,
    PlanOptions, resolve,
};
use serde_json::{Value, json};

use self::layouts::Layouts;
use crate::flags::{
    self, Device, Drafts, Dtype, Findings, ServeArgs, Sizes, Variables, check_mesh, check_mesh_on_gpus,
};
use crate::logging;

const FALLBACK_GPU: &str = "h100";
const MAX_SUGGESTED_RANKS: usize = 32;
const SERVERS: [&str; 3] = ["octavo", "vllm", "sglang"];

#[derive(clap::Args)]
#[command(mut_args = hide_unless_it_changes_the_plan)]
#[command(after_help = "It takes every flag of `octavo serve`, so a launch command can be pasted after it.

Examples:
  octavo plan deepseek-ai/DeepSeek-R1 --gpu h200 -tp 8
  octavo plan ./my-checkpoint --moe-backend cutlass --json")]
pub(crate) struct PlanArgs {
    /// The card to plan for [default: this machine's first, or else h100]
    #[arg(long, value_name = "CARD", ignore_case = true, value_parser = PossibleValuesParser::new(Card::names()))]
    gpu: Option<String>,
    /// Count the users that each layout holds at this many tokens each
    #[arg(long, value_name = "TOKENS", default_value = "32k", value_parser = flags::size)]
    user_context: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    serve: ServeArgs,
}

fn hide_unless_it_changes_the_plan(flag: clap::Arg) -> clap::Arg {
    let is_for_serving = matches!(flag.get_help_heading(), Some("Server" | "Limits" | "Chat" | "Log"));
    if is_for_serving || flag.get_id() == "dry_run" { flag.hide(true) } else { flag }
}

/// Plans one model under one set of flags, for any card and number of ranks.
struct Planner<'a> {
    args: &'a ServeArgs,
    model: Model,
    options: PlanOptions,
    sizes: Sizes,
    drafts: Drafts,
}

struct PlanReport {
    mesh: Mesh,
    plan: Plan,
    footprint: Footprint,
    /// On each data-parallel rank.
    kv_tokens: usize,
    /// What each request takes beyond its context.
    window_tokens: usize,
    /// The context that the flags and the model ask for, and the part of it that the KV cache holds.
    context_wanted: usize,
    context_tokens: usize,
    fits: bool,
    /// Flags with which the model would fit, if it does not.
    would_fit: Vec<String>,
    layouts: Layouts,
}

pub(crate) fn run(words: &[String]) -> Result<()> {
    let mut findings = Findings::default();
    let PlanArgs { gpu, user_context, json, serve: args } = &flags::parse(without_serve_command(words), &mut findings)?;
    logging::start(&args.log);
    findings.log_or_exit();
    ensure!(
        args.device.named() != Some(Device::Cpu) && args.device.dtype != Dtype::Float32,
        "--device cpu and --dtype float32 serve on the CPU, which has no plan; drop them to plan for a GPU"
    );
    let cards = &args.device.cards.devices;
    if cards.iter().enumerate().any(|(rank, card)| cards[..rank].contains(card)) {
        tracing::warn!("--devices repeats a card, but this plan is for a whole card on each rank");
    }
    let drafts = Findings::heed(|findings| args.shape.speculation.drafts(findings))?;
    let mesh = args.layout(drafts).mesh;
    check_mesh(mesh, args.comm.nnodes)?;
    check_mesh_on_gpus(mesh)?;
    let model = args.hub.open_config(args.model())?;
    let options =
        Findings::heed(|findings| args.kernels.plan_options(&args.comm, &mut Variables::of_process(), findings))?;
    args.capacity.check_context(&model)?;
    let sizes = args.capacity.sizes(Device::Gpu, &model, &args.shape, drafts.tokens);
    let planner = Planner { args, model, options, sizes, drafts };
    let card = match gpu.as_deref() {
        None if octavo_cuda::gpu_count()? > 0 => octavo_cuda::describe_gpu(args.device.cards.first())?,
        name => Card {
            has_cublaslt: octavo_cuda::cublaslt_version().is_some(),
            ..Card::named(name.unwrap_or(FALLBACK_GPU)).context("--gpu names no known card")?
        },
    };
    let mut report = planner.report(&card, mesh)?;
    report.layouts = planner.compare_layouts(&card, mesh.ranks(), *user_context);
    if !report.fits {
        report.would_fit = planner.flags_that_fit(&card, mesh);
    }
    let text = if *json { format!("{:#}", report.json()) } else { report.text() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// A pasted line may still begin with the command that launches the server.
fn without_serve_command(words: &[String]) -> &[String] {
    match words {
        [program, serve, rest @ ..] if serve == "serve" && SERVERS.contains(&program.as_str()) => rest,
        [python, flag, _module, rest @ ..] if python.starts_with("python") && flag == "-m" => rest,
        [serve, rest @ ..] if serve == "serve" && !Path::new(serve).is_dir() => rest,
        _ => words,
    }
}

impl Planner<'_> {
    /// Plans rank 0, whose shard of the model is never smaller than another rank's.
    fn report(&self, card: &Card, mesh: Mesh) -> Result<PlanReport> {
        let Self { args, model, options, sizes, drafts } = self;
        let program = model.program(Layout { mesh, ..args.layout(*drafts) }, 0)?;
        let settings = args.capacity.gpu_settings(*sizes);
        let plan = resolve(PlanInputs { card, program: &program, step_tokens: sizes.step_tokens, options })?;
        let footprint = Footprint::of(&program, &plan, &settings)?;
        let kv_tokens = footprint.kv_tokens(card, &settings);
        let context_wanted = sizes.context_tokens;
        let context_tokens = settings.context_tokens_with(&program, kv_tokens)?;
        let fits = context_tokens >= args.capacity.max_model_len().unwrap_or(1);
        Ok(PlanReport {
            mesh,
            layouts: Layouts::default(),
            plan,
            footprint,
            kv_tokens,
            window_tokens: settings.window_tokens(&program)?,
            context_wanted,
            context_tokens,
            fits,
            would_fit: Vec::new(),
        })
    }

    /// The fewest ranks that would do on this card, and the larger cards that would do with these ranks.
    fn flags_that_fit(&self, card: &Card, mesh: Mesh) -> Vec<String> {
        let fits = |card: &Card, mesh| self.report(card, mesh).is_ok_and(|report| report.fits);
        let grown = |ranks| if mesh.dp > 1 { Mesh { dp: ranks, ..mesh } } else { Mesh { tp: ranks, ..mesh } };
        let is_enough = |&ranks: &usize| ranks.is_multiple_of(self.args.comm.nnodes) && fits(card, grown(ranks));
        let flag = if mesh.dp > 1 { "-dp" } else { "-tp" };
        let more_ranks =
            (mesh.ranks() + 1..=MAX_SUGGESTED_RANKS).find(is_enough).map(|ranks| format!("{flag} {ranks}"));
        let would_do = |other: Card| other.memory_bytes > card.memory_bytes && fits(&other, mesh);
        let larger_cards = Card::names().filter(|name| Card::named(name).is_some_and(would_do));
        more_ranks.into_iter().chain(larger_cards.map(|name| format!("--gpu {name}"))).collect()
    }
}

impl PlanReport {
    fn text(&self) -> String {
        let Self { plan, footprint, kv_tokens, context_wanted, context_tokens, fits, would_fit, layouts, .. } = self;
        let gibibytes = |bytes: usize| format!("{:8.2} GiB", bytes as f64 / f64::from(1 << 30));
        let weights = gibibytes(footprint.weight_bytes);
        let working = gibibytes(footprint.working_bytes);
        let kv = gibibytes(kv_tokens * footprint.kv_bytes_per_token());
        let verdict = match (fits, kv_tokens) {
            (true, _) if context_tokens < context_wanted => &format!(
                "the model fits, but its context is cut from {context_wanted} tokens to the {context_tokens} that the \
                 KV cache holds"
            ),
            (true, _) => "the model fits",
            (false, 0) => "the model does not fit; it needs more GPUs, a larger one, or other memory flags",
            (false, _) => "the model does not fit with this --max-model-len, which is more than the KV cache holds",
        };
        let advice =
            if would_fit.is_empty() { String::new() } else { format!("\nit fits with {}", would_fit.join(", or ")) };
        format!(
            "{plan}{layouts}memory of each GPU\n  weights  {weights}\n  working  {working}\n  KV cache {kv}, {kv_tokens} tokens\n{verdict}{advice}"
        )
    }

    fn json(&self) -> Value {
        let Self { mesh, plan, footprint, kv_tokens, context_wanted, context_tokens, fits, layouts, .. } = self;
        let moe = plan.experts().into_iter().flat_map(GemmPlan::backends);
        let constants = plan
            .constants()
            .map(|(constant, value, source)| (constant.name(), json!({"value": value, "source": source})));
        json!({
            "moe": Value::from_iter(moe.map(|(tokens, backend)| json!({"max_tokens": tokens, "backend": backend}))),
            "fits": fits,
            "context": {"wanted_tokens": context_wanted, "tokens": context_tokens},
            "card": plan.card,
            "memory": {
                "weight_bytes": footprint.weight_bytes,
                "working_bytes": footprint.working_bytes,
                "kv_bytes_per_token": footprint.kv_bytes_per_token(),
                "kv_tokens": mesh.dp * kv_tokens,
            },
            "layers": Value::from_iter(plan.gemms.iter().map(layer_json)),
            "attention": Value::from_iter(plan.attention.iter().map(|planned| attention_json(planned, plan))),
            "collectives": plan.comm.as_ref().map(collectives_json),
            "constants": Value::from_iter(constants),
            "layouts": layouts.json(),
            "notes": plan.notes,
        })
    }
}

fn layer_json(planned: &GemmPlan) -> Value {
    let range = |BatchRange { max_tokens, choice, source, .. }: &BatchRange<GemmConfig>| {
        json!({
            "max_tokens": max_tokens,
            "backend": choice.backend,
            "tile": <[usize; 5]>::from(choice.tile),
            "down_tile": <[usize; 5]>::from(choice.down_tile),
            "source": source,
        })
    };
    let unused = planned.unused.iter().map(|(backend, reason)| json!({"backend": backend, "reason": reason}));
    json!({
        "layer": planned.problem.to_string(),
        "ranges": Value::from_iter(planned.ranges.iter().map(range)),
        "unused": Value::from_iter(unused),
    })
}

fn attention_json(planned: &AttentionPlan, plan: &Plan) -> Value {
    let shape = planned.problem.shape;
    let range = |BatchRange { max_tokens, choice, source, .. }: &BatchRange<DecodeConfig>| {
        json!({
            "max_tokens": max_tokens,
            "kernel": choice.kernel,
            "kv_splits": (!plan.batch_invariant).then(|| shape.kv_splits(&plan.card, *choice)),
            "stages": choice.stages,
            "merge_warps": choice.merge_warps,
            "source": source,
        })
    };
    json!({
        "attention": shape.to_string(),
        "backend": planned.problem.backend,
        "decode": Value::from_iter(planned.decode.iter().map(range)),
    })
}

fn collectives_json(planned: &CommPlan) -> Value {
    json!({
        "backend": planned.backend,
        "one_shot_max_tokens": (planned.backend == CommBackend::Custom && planned.all_reduce.is_some()).then_some(planned.one_shot_max_tokens),
        "source": planned.source,
    })
}
