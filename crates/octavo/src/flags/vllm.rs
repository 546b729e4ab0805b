//! A verdict on each flag of `vllm serve` that [`ServeArgs`](super::ServeArgs) does not act on.
//!
//! `docs/vllm-flags.md` shows this table. To build a flag, add it to `ServeArgs`, take it out of here, and run the tests
//! with `UPDATE_DOCS=1`.

use super::command_line::Arity;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    /// Leaving it out changes neither results nor capacity, so it gets one line in the log.
    NotNeeded,
    Refused,
}
use Verdict::{NotNeeded, Refused};

/// Rows of a verdict, its reason and its flags. `flag` is a switch, `flag=` takes a value and `flag=*` several.
/// In a refused row, `flag=a|b` lists the values that ask for nothing, and so are accepted, as `--no-flag` is.
const TABLE: &[(Verdict, &str, &str)] = &[
    (NotNeeded, "octavo runs no code from a checkpoint", "trust-remote-code code-revision= model-impl="),
    (
        NotNeeded,
        "octavo always does this",
        "enable-chunked-prefill async-scheduling enable-auto-tool-choice enable-prompt-tokens-details \
         enable-request-id-headers scheduler-reserve-full-isl enable-ep-weight-filter",
    ),
    (
        NotNeeded,
        "it changes only speed; in octavo every rank gathers all logits and samples every row",
        "enable-batch-sharded-sampling",
    ),
    (NotNeeded, "a request's `priority` always counts, and equal ones go in order of arrival", "scheduling-policy="),
    (
        NotNeeded,
        "octavo chooses its own kernels and graphs",
        "compilation-config= optimization-level= performance-mode= attention-backend= attention-config= \
         kernel-config= linear-backend= all2all-backend= cudagraph-capture-sizes=* max-cudagraph-capture-size= \
         ir-op-priority= enable-flashinfer-autotune monokernel use-fp64-gumbel guided-decoding-backend= \
         additional-config= disable-cascade-attn max-seq-len-to-capture=",
    ),
    (
        NotNeeded,
        "it tunes vLLM's scheduler or KV cache",
        "block-size= swap-space= watermark= async-scheduling-depth= stream-interval= long-prefill-token-threshold= \
         long-prefill-token-threshold-adaptive max-num-partial-prefills= max-long-partial-prefills= \
         prefill-schedule-interval= cache-aware-admission-window= cache-aware-admission-threshold= \
         disable-hybrid-kv-cache-manager enable-extensible-kv-cache prefix-caching-hash-algo= prefix-match-unit= \
         enable-cumem-allocator disable-sliding-window swa-bounded-replay prefix-cache-retention-interval=",
    ),
    (
        NotNeeded,
        "it tunes vLLM's processes or the traffic between them",
        "api-server-count= renderer-num-workers= \
         cpu-distributed-timeout-seconds= numa-bind numa-bind-nodes=* numa-bind-cpus=* enable-dbo ubatch-size= \
         dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= enable-eplb eplb-config= \
         expert-placement-strategy= enable-shm-tensor-arena watchdog-config= \
         h11-max-incomplete-event-size= h11-max-header-count= \
         data-parallel-address= data-parallel-rpc-port= data-parallel-backend= \
         data-parallel-supervisor-port= data-parallel-coordinator-startup-timeout-seconds= dp-sync-interval= \
         dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= \
         disable-nccl-for-dp-synchronization dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size= \
         cp-kv-cache-interleave-size=",
    ),
    (
        NotNeeded,
        "octavo runs a node's ranks as threads, and uses no Ray; for several nodes, start it on each with --nnodes, \
         --node-rank and --master-addr",
        "distributed-executor-backend= ray-workers-use-nsight",
    ),
    (
        NotNeeded,
        "it tunes SGLang's kernels, scheduler, drafts or metrics",
        "cuda-graph-max-bs= cuda-graph-bs=* disable-cuda-graph enable-torch-compile torch-compile-max-bs= \
         enable-flashinfer-allreduce-fusion enable-symm-mem page-size= schedule-policy= schedule-conservativeness= \
         max-prefill-tokens= scheduler-recv-interval= speculative-eagle-topk= speculative-num-draft-tokens= \
         enable-metrics enable-cache-report decode-log-interval=",
    ),
    (
        NotNeeded,
        "it tunes vLLM's loader",
        "safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size= \
         shuffle-safetensors-files model-loader-extra-config= ignore-patterns=* use-tqdm-on-load \
         pt-load-map-location= max-parallel-loading-workers= allow-deprecated-quantization",
    ),
    (
        NotNeeded,
        "it adjusts logs, metrics or pages that octavo does not have",
        "disable-log-requests max-log-len= enable-log-outputs enable-log-deltas log-error-stack logging-config= \
         uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= aggregate-engine-logging \
         enable-logging-iteration-details show-hidden-metrics-for-version= otlp-traces-endpoint= \
         collect-detailed-traces=* kv-cache-metrics kv-cache-metrics-sample= custom-histogram-buckets= \
         cudagraph-metrics enable-mfu-metrics enable-per-request-metrics per-request-spec-decode-metrics= \
         enable-layerwise-nvtx-tracing jit-monitor-mode= jit-monitor-verbose profiler-config= disable-fastapi-docs \
         enable-offline-docs fingerprint-mode= fingerprint-value= fail-on-environ-validation \
         enable-server-load-tracking enable-tokenizer-info-endpoint",
    ),
    (
        NotNeeded,
        "it concerns multimodal models",
        "language-model-only limit-mm-per-prompt= allowed-local-media-path= allowed-media-domains=* enable-mm-embeds \
         media-io-kwargs= mm-processor-kwargs= mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device= \
         mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-encoder-tp-mode= \
         mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= \
         mm-encoder-fp8-scale-save-margin= interleave-mm-strings skip-mm-profiling video-pruning-rate= \
         video-pruning-method= mm-tensor-ipc= mm-ipc-gpu-memory-gb= mm-device-do-normalize mm-tensor-refs-config= \
         trust-request-mm-kwargs disable-chunked-mm-input encoder-cache-size= ec-events-config= ec-manager-config=",
    ),
    (
        NotNeeded,
        "it concerns other families of models",
        "kv-sharing-fast-prefill \
         mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= mamba-cache-dtype= mamba-ssm-cache-dtype= \
         mamba-block-size= mamba-cache-philox-rounds= enable-mamba-cache-stochastic-rounding \
         enable-mamba-shared-prefix-checkpoint use-replayssm replayssm-buffer-len= gdn-prefill-backend= \
         kda-prefill-backend= kda-decode-backend= sparse-indexer-topk-backend= enable-hc-sp engram-config= \
         diffusion-config= pooler-config= enable-flash-late-interaction cohere-is-reasoning-model cohere-format=",
    ),
    (
        NotNeeded,
        "it has no effect without another flag, which octavo refuses",
        "max-loras= max-lora-rank= max-expert-lora-rank= max-cpu-loras= max-lora-cls-labels= lora-dtype= \
         lora-split-k-reduction= lora-target-modules=* fully-sharded-loras specialize-active-lora \
         enable-tower-connector-lora enable-lora-embedding-modules enable-mixed-moe-lora-format \
         enable-moe-shared-loras sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=* \
         enable-nccl-comm-suspend elastic-ep-max-dp-size= pp-microbatch-min-tokens= \
         offload-backend= cpu-offload-params=* offload-num-in-group= offload-prefetch-step= \
         offload-params=* kv-cache-dtype-skip-layers=* \
         headless-client-handshake-address= enable-ssl-refresh ssl-ciphers=",
    ),
    (
        Refused,
        "one server runs all of --data-parallel-size, and its nodes join with --nnodes, --node-rank and --master-addr",
        "data-parallel-size-local=1 data-parallel-rank=0 data-parallel-start-rank=0 \
         data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep \
         enable-dp-attention",
    ),
    (
        Refused,
        "octavo does not spread a model in this way; use --tensor-parallel-size",
        "pipeline-parallel-size=1 prefill-context-parallel-size=1",
    ),
    (Refused, "an FP8 KV cache uses the checkpoint's KV scales, or else scales of one", "calculate-kv-scales"),
    (
        Refused,
        "octavo keeps weights on the device, and shares only KV with other servers",
        "cpu-offload-gb=0|0.0 offload-group-size=0 \
         ec-transfer-config= weight-transfer-config= enable-sleep-mode checkpoint-prepare-on-startup",
    ),
    (
        NotNeeded,
        "--kv-offloading-size always uses octavo's own host pool, which paces its copies itself",
        "kv-offloading-backend= max-num-inflight-kv-loads= max-async-kv-loads-per-step=",
    ),
    (Refused, "use --max-prompt-bytes", "max-tokenize-tokens="),
    (Refused, "use --kv-cache-memory-bytes", "num-gpu-blocks-override="),
    (Refused, "use --max-num-seqs and --max-num-batched-tokens", "max-num-active-seqs= max-num-scheduled-tokens="),
    (
        Refused,
        "octavo serves no LoRA adapters; merge them into the weights",
        "enable-lora lora-modules=* default-mm-loras=",
    ),
    (
        Refused,
        "octavo loads no Python plug-ins",
        "middleware= tool-parser-plugin= reasoning-parser-plugin= logits-processors=* io-processor-plugin= \
         scheduler-cls= worker-cls=auto worker-extension-cls= model-class-overrides= tool-server=",
    ),
    (
        Refused,
        "octavo reads safetensors, config.json and tokenizer.json as they are; change those files instead",
        "load-format=auto|safetensors|fastsafetensors|runai_streamer config-format=auto|hf hf-config-path= \
         quantization-config=",
    ),
    (Refused, "use --hf-overrides", "rope-scaling= rope-theta="),
    (
        Refused,
        "octavo only generates text from text or tokens",
        "runner=auto|generate task=auto|generate convert=auto|none skip-tokenizer-init tokens-only \
         enable-prompt-embeds mm-encoder-only enable-scale-out",
    ),
    (
        Refused,
        "octavo cannot change its replies in this way",
        "logprobs-mode=raw_logprobs masked-token-ids=* watermark-config= enable-trace-replay return-sampling-mask \
         enable-return-routed-experts aux-output-config= reasoning-config= reasoning-effort-map= \
         response-role=assistant chat-template-content-format=auto|string trust-request-chat-template \
         exclude-tools-when-tool-choice-none tool-strict-level= anthropic-disabled-thinking-effort=auto \
         return-tokens-as-token-ids enable-force-include-usage",
    ),
    (
        Refused,
        "octavo speaks plain HTTP over TCP; put a proxy in front of it",
        "ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs=0 uds= root-path= grpc grpc-port= allow-credentials \
         allowed-methods=[\"*\"] allowed-headers=[\"*\"]",
    ),
    (
        Refused,
        "an engine that fails ends the process; let a supervisor restart it",
        "enable-fault-tolerance fault-tolerance-config=",
    ),
];

/// vLLM's flags of one dash.
const SHORT_NAMES: &str = "tp=tensor-parallel-size ep=enable-expert-parallel sc=speculative-config q=quantization \
    pp=pipeline-parallel-size dp=data-parallel-size dpn=data-parallel-rank dpr=data-parallel-start-rank \
    dpl=data-parallel-size-local dpa=data-parallel-address dpp=data-parallel-rpc-port dpb=data-parallel-backend \
    dph=data-parallel-hybrid-lb dpe=data-parallel-external-lb dpm=data-parallel-multi-port-external-lb \
    dcp=decode-context-parallel-size pcp=prefill-context-parallel-size n=nnodes r=node-rank asc=api-server-count \
    cc=compilation-config ac=attention-config dc=diffusion-config O=optimization-level";

pub(super) fn long_name(short: &str) -> Option<&'static str> {
    SHORT_NAMES.split(' ').find_map(|pair| pair.strip_prefix(short)?.strip_prefix('='))
}

pub(super) struct VllmFlag {
    name: &'static str,
    pub(super) arity: Arity,
    verdict: Verdict,
    reason: &'static str,
    harmless_values: &'static str,
}

impl VllmFlag {
    fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().flat_map(|&(verdict, reason, flags)| {
            flags.split(' ').map(move |flag| {
                let (name, arity, harmless_values) = match flag.split_once('=') {
                    None => (flag, Arity::Switch, ""),
                    Some((name, "*")) => (name, Arity::Several, ""),
                    Some((name, values)) => (name, Arity::One, values),
                };
                Self { name, arity, verdict, reason, harmless_values }
            })
        })
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::all().find(|flag| flag.name == name)
    }

    /// A line for the log, or the reason to stop. `on` is false for `--no-flag`.
    pub(super) fn judge(&self, on: bool, values: &[String]) -> Result<String, String> {
        let Self { name, reason, .. } = self;
        let harmless = |value: &String| self.harmless_values.split('|').any(|harmless| harmless == value);
        match self.verdict {
            _ if !on => Ok(format!("--no-{name} has no effect: {reason}")),
            NotNeeded => Ok(format!("--{name} is not needed: {reason}")),
            Refused if values.first().is_some_and(harmless) => Ok(format!("--{name} {} is not needed", values[0])),
            Refused => Err(format!("--{name} is not supported: {reason}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::path::Path;

    use super::*;
    use crate::flags::{ServeArgs, command_line};

    const VLLM_FLAGS: &str = include_str!("../../../../tests/vllm-0.35.0-flags.txt");

    #[test]
    fn every_flag_of_vllm_has_exactly_one_verdict() {
        let command = command_line::command::<ServeArgs>();
        let acting = command
            .get_arguments()
            .flat_map(|arg| arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default()));
        let mut judged = HashSet::new();
        for name in acting.chain(VllmFlag::all().map(|flag| flag.name)) {
            assert!(judged.insert(name), "--{name} has two verdicts");
        }
        for spellings in VLLM_FLAGS.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
            let name = &spellings[0][2..];
            assert!(judged.contains(name), "--{name} has no verdict");
            assert!(spellings[1..].iter().all(|short| long_name(&short[1..]) == Some(name)), "{spellings:?}");
        }
    }

    #[test]
    fn the_manual_shows_the_table() {
        let acting = VLLM_FLAGS
            .lines()
            .filter_map(|line| line.split(' ').next())
            .filter(|it| VllmFlag::named(&it[2..]).is_none());
        let acting: Vec<_> = acting.map(|flag| format!("`{flag}`")).collect();
        let mut table = format!("| Acts | See `octavo serve --help` | {} |\n", acting.join(", "));
        for verdict in [Refused, NotNeeded] {
            for (_, reason, _) in TABLE.iter().filter(|row| row.0 == verdict) {
                let show = |flag: VllmFlag| match flag.harmless_values {
                    "" => format!("`--{}`", flag.name),
                    values => format!("`--{}` (unless `{}`)", flag.name, values.replace('|', "` or `")),
                };
                let flags: Vec<_> = VllmFlag::all().filter(|flag| flag.reason == *reason).map(show).collect();
                let verdict = if verdict == Refused { "Refused" } else { "Not needed" };
                table += &format!("| {verdict} | {reason} | {} |\n", flags.join(", "));
            }
        }
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/vllm-flags.md");
        let page = std::fs::read_to_string(&path).unwrap();
        let (prose, shown) = page.split_at(page.find("| Acts |").expect("the page ends with the table"));
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(&path, format!("{prose}{table}")).unwrap();
        } else {
            assert!(shown == table, "docs/vllm-flags.md is out of date; run this test with UPDATE_DOCS=1");
        }
    }
}
