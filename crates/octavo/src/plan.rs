//! `octavo plan`: the kernels and the memory that `serve` would use, from `config.json` alone.

use std::io::Write;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use octavo_cuda::Footprint;
use octavo_resolver::{BatchRange, Card, GemmPlan, Plan, PlanInputs, PlanOptions, Tile, resolve};
use serde_json::{Value, json};

use crate::serve::{LimitArgs, Rank, RankArgs};

const FALLBACK_GPU: &str = "h100";
const MAX_SUGGESTED_RANKS: usize = 32;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  octavo plan deepseek-ai/DeepSeek-R1 --gpu h200 -tp 8
  octavo plan ./my-checkpoint --moe-backend cutlass --json")]
pub(crate) struct PlanArgs {
    #[command(flatten)]
    rank: RankArgs,
    /// The card to plan for [default: this machine's first, or else h100]
    #[arg(long, value_name = "CARD", ignore_case = true, value_parser = PossibleValuesParser::new(Card::names()))]
    gpu: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    limits: LimitArgs,
}

struct Report {
    plan: Plan,
    footprint: Footprint,
    kv_tokens: usize,
    fits: bool,
    /// Flags with which it would fit, if it does not.
    would_fit: Vec<String>,
}

pub(crate) fn run(args: &PlanArgs) -> Result<()> {
    let (rank, options) = (args.rank.open()?, &args.limits.options()?);
    let card = &match args.gpu.as_deref() {
        None if octavo_cuda::gpu_count()? > 0 => octavo_cuda::describe_gpu(0)?,
        name => Card {
            has_cublaslt: octavo_cuda::cublaslt_version().is_some(),
            ..Card::named(name.unwrap_or(FALLBACK_GPU)).context("--gpu names no known card")?
        },
    };
    let mut report = Report::new(&rank, card, &args.limits, options)?;
    if !report.fits {
        let fits = |rank: &Rank, card: &Card| Report::new(rank, card, &args.limits, options).is_ok_and(|it| it.fits);
        let is_enough = |&ranks: &usize| args.rank.open_among(ranks).is_ok_and(|rank| fits(&rank, card));
        let more_ranks = (rank.program.rank.count + 1..=MAX_SUGGESTED_RANKS).find(is_enough);
        let is_larger = |other: &Card| other.memory_bytes > card.memory_bytes;
        let cards = Card::names().filter(|name| Card::named(name).is_some_and(|it| is_larger(&it) && fits(&rank, &it)));
        report.would_fit.extend(more_ranks.map(|ranks| format!("-tp {ranks}")));
        report.would_fit.extend(cards.map(|name| format!("--gpu {name}")));
    }
    let text = if args.json { format!("{:#}", report.json()) } else { report.text() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

impl Report {
    fn new(rank: &Rank, card: &Card, limits: &LimitArgs, options: &PlanOptions) -> Result<Self> {
        let settings = limits.settings(rank)?;
        let plan = resolve(PlanInputs { card, program: &rank.program, step_tokens: rank.step_tokens, options })?;
        let footprint = Footprint::of(&rank.program, &plan, &settings)?;
        let kv_tokens = footprint.kv_tokens(card, &settings);
        let fits = kv_tokens >= limits.context_tokens().unwrap_or(1) + 2 * settings.draft_tokens;
        Ok(Self { plan, footprint, kv_tokens, fits, would_fit: Vec::new() })
    }

    fn text(&self) -> String {
        let Self { plan, footprint, kv_tokens, fits, would_fit } = self;
        let gibibytes = |bytes: usize| format!("{:8.2} GiB", bytes as f64 / f64::from(1 << 30));
        let (weights, working) = (gibibytes(footprint.weight_bytes), gibibytes(footprint.working_bytes));
        let kv = gibibytes(kv_tokens * footprint.kv_bytes_per_token);
        let verdict = match (fits, kv_tokens) {
            (true, _) => "the model fits",
            (false, 0) => "the model does not fit; it needs more GPUs, a larger one, or other memory flags",
            (false, _) => "the model does not fit with this --max-model-len, which is more than the KV cache holds",
        };
        let advice =
            if would_fit.is_empty() { String::new() } else { format!("\nit fits with {}", would_fit.join(", or ")) };
        format!(
            "{plan}memory of each GPU\n  weights  {weights}\n  working  {working}\n  KV cache {kv}, {kv_tokens} tokens\n{verdict}{advice}"
        )
    }

    fn json(&self) -> Value {
        let Self { plan, footprint, kv_tokens, fits, .. } = self;
        let moe = plan.experts().into_iter().flat_map(GemmPlan::backends);
        json!({
            "moe": Value::from_iter(moe.map(|(tokens, backend)| json!({"max_tokens": tokens, "backend": backend}))),
            "fits": fits,
            "card": plan.card,
            "memory": {
                "weight_bytes": footprint.weight_bytes,
                "working_bytes": footprint.working_bytes,
                "kv_bytes_per_token": footprint.kv_bytes_per_token,
                "kv_tokens": kv_tokens,
            },
            "layers": Value::from_iter(plan.gemms.iter().map(layer_json)),
            "notes": plan.notes,
        })
    }
}

fn layer_json(planned: &GemmPlan) -> Value {
    let numbers = |Tile { tokens, rows, split_k, cluster, stages }| [tokens, rows, split_k, cluster, stages];
    let range = |BatchRange { max_tokens, choice, source, .. }: &BatchRange<octavo_resolver::GemmConfig>| {
        let (backend, tile, down_tile) = (choice.backend, numbers(choice.tile), numbers(choice.down_tile));
        json!({"max_tokens": max_tokens, "backend": backend, "tile": tile, "down_tile": down_tile, "source": source})
    };
    let unused = planned.unused.iter().map(|(backend, reason)| json!({"backend": backend, "reason": reason}));
    json!({
        "layer": planned.problem.to_string(),
        "ranges": Value::from_iter(planned.ranges.iter().map(range)),
        "unused": Value::from_iter(unused),
    })
}
