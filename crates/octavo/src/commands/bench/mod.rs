//! `octavo bench`: `load` sends `prompts` to a server, and their `timing` gives `results`, which `output` saves and
//! `report` draws. `kernels` times the GPU alone.

mod chart;
mod kernels;
mod load;
mod output;
mod prompts;
mod report;
mod results;
mod sharegpt;
mod timing;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub(crate) enum Bench {
    /// Measure any OpenAI-compatible server under load
    // vLLM's recipes shorten flags, as in `--random-input`.
    #[command(infer_long_args = true, args_override_self = true)]
    #[command(after_help = "Examples:
  octavo bench serve --max-concurrency 1,8,32,128 --output octavo.json --report octavo.html
  octavo bench serve --request-rate 2,4,8 --dataset-path sharegpt.json --endpoint /v1/chat/completions
  octavo bench serve --multi-turn --random-input-len 20000 --per-turn-input-len 500 --max-concurrency 8")]
    Serve(Box<load::LoadArgs>),
    /// Time each GPU kernel beside its floor, or a model's step launch by launch
    #[command(after_help = "Examples:
  octavo bench kernels --only mla-decode
  octavo bench kernels mistralai/Mixtral-8x7B-v0.1 --decode 1,32 --prefill 8192")]
    Kernels(kernels::KernelsArgs),
    /// Plot latency against throughput for saved results
    #[command(after_help = "Example:\n  octavo bench report octavo.json vllm.json --output report.html")]
    Report(report::ReportArgs),
}

pub(crate) fn run(bench: Bench) -> Result<()> {
    match bench {
        Bench::Serve(args) => crate::block_on(load::run(*args)),
        Bench::Kernels(args) => kernels::run(&args),
        Bench::Report(args) => report::run(&args),
    }
}
