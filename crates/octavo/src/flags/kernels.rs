//! The flags and variables that steer the resolver's choice of kernels. vLLM's and TensorRT-LLM's names for MoE back
//! ends map to our three.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use octavo_resolver::{Backend, Override, PlanOptions, TunedConfig};

use super::findings::Findings;
use super::nodes::CommArgs;
use super::variables::Variables;

/// Our name comes first, then those of the kernels that are most like it.
const NAMES: [(Backend, &str); 3] = [
    (Backend::Latency, "latency flashinfer_trtllm trtllm marlin"),
    (Backend::DeepGemm, "deepgemm deep_gemm deep_gemm_mega_moe megamoe_deepgemm flashinfer_moe_ep_mega_deep_gemm"),
    (
        Backend::Cutlass,
        "cutlass flashinfer_cutlass triton batched_triton triton_unfused cutedsl cutedsl_fc12 flashinfer_cutedsl \
         flashinfer_moe_ep_cutedsl megamoe_cutedsl densegemm vanilla wideep",
    ),
];

#[derive(Clone)]
struct BackendName {
    /// As the user wrote it.
    name: String,
    /// None for `auto`.
    backend: Option<Backend>,
}

fn backend_name(text: &str) -> Result<BackendName, &'static str> {
    let name = text.to_lowercase().replace('-', "_");
    match NAMES.iter().find(|(_, names)| names.split(' ').any(|known| known == name)) {
        None if name != "auto" => Err("octavo has no back end like it; use auto, latency, deepgemm or cutlass"),
        found => Ok(BackendName { name: text.into(), backend: found.map(|&(backend, _)| backend) }),
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum KvCacheDtype {
    #[value(alias = "bfloat16")]
    Auto,
    #[value(alias = "fp8_e4m3")]
    Fp8,
}

#[derive(clap::Args)]
pub(crate) struct KvCacheArgs {
    /// The KV cache's numbers; fp8 holds nearly twice the tokens, less accurately
    #[arg(long, value_name = "TYPE", value_enum, default_value = "auto")]
    kv_cache_dtype: KvCacheDtype,
}

impl KvCacheArgs {
    pub(crate) fn is_fp8(&self) -> bool {
        self.kv_cache_dtype == KvCacheDtype::Fp8
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Kernels")]
pub(crate) struct KernelArgs {
    /// Run the experts on latency, deepgemm or cutlass at every batch size; vLLM's names map to the nearest
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = backend_name)]
    moe_backend: BackendName,
    /// Kernel choices from `octavo tune`, which outrank the built-in ones
    #[arg(long, value_name = "FILE")]
    tuned_config: Option<PathBuf>,
    /// How long the first start may measure kernels, if the model is not tuned for the card; 0 turns that off
    #[arg(long, value_name = "SECONDS", default_value_t = 20, env = "OCTAVO_TUNE_SECONDS")]
    tune_seconds: u16,
    /// Keep dense layers on octavo's own kernels, even if cuBLASLt is present
    #[arg(long)]
    disable_cublaslt: bool,
    #[command(flatten)]
    kv_cache: KvCacheArgs,
    /// Give a request the same bits whatever else is running
    #[arg(long)]
    batch_invariant: bool,
    /// Stop if a GPU kernel fails the start-up check or has none, even where another could stand in
    #[arg(long)]
    strict_kernels: bool,
}

impl KernelArgs {
    pub(crate) fn forces_moe_backend(&self) -> bool {
        self.moe_backend.backend.is_some()
    }

    pub(crate) fn plan_options(
        &self,
        comm: &CommArgs,
        variables: &mut Variables,
        findings: &mut Findings,
    ) -> PlanOptions {
        let no_cublaslt = || Override { backend: Backend::CublasLt, by: "--disable-cublaslt".into() };
        let mut options = PlanOptions {
            not_at_all: Vec::from_iter(self.disable_cublaslt.then(no_cublaslt)),
            tuned: self.tuned_config.as_deref().and_then(|path| findings.keep(read_tuned_config(path))),
            tune_limit: Duration::from_secs(self.tune_seconds.into()),
            batch_invariant: variables.is_on("VLLM_BATCH_INVARIANT") || self.batch_invariant,
            fp8_kv_cache: self.kv_cache.is_fp8(),
            strict_kernels: self.strict_kernels,
            no_custom_all_reduce: comm.no_custom_all_reduce(),
            ..PlanOptions::default()
        };
        // A forced back end outranks the variables that choose one.
        if let BackendName { name, backend: Some(backend) } = &self.moe_backend {
            options.forced = Some(Override { backend: *backend, by: format!("--moe-backend {name}") });
            return options;
        }
        let mut no_deepgemm =
            |name| variables.is_off(name).then(|| Override { backend: Backend::DeepGemm, by: format!("{name}=0") });
        options.not_at_all.extend(no_deepgemm("VLLM_USE_DEEP_GEMM"));
        options.not_for_experts.extend(no_deepgemm("VLLM_MOE_USE_DEEP_GEMM"));
        options.forced = flashinfer_override(variables, findings);
        options
    }
}

pub(crate) fn read_tuned_config(path: &Path) -> Result<TunedConfig> {
    Ok(TunedConfig::parse(&path.display().to_string(), &crate::read_text(path)?)?)
}

fn flashinfer_override(variables: &mut Variables, findings: &mut Findings) -> Option<Override> {
    const SWITCH: &str = "VLLM_USE_FLASHINFER_MOE_FP8";
    const CHOICE: &str = "VLLM_FLASHINFER_MOE_BACKEND";
    if !variables.is_on(SWITCH) {
        return None;
    }
    let Some(name) = variables.take(CHOICE) else {
        findings.notes.push(format!("{SWITCH} is not needed: without {CHOICE}, octavo chooses the MoE back ends"));
        return None;
    };
    let backend = match name.as_str() {
        "latency" => Backend::Latency,
        "throughput" | "masked_gemm" => Backend::Cutlass,
        _ => {
            findings.problems.push(format!("{CHOICE} is {name:?}, but must be latency or throughput"));
            return None;
        }
    };
    Some(Override { backend, by: format!("{SWITCH}=1 with {CHOICE}={name}") })
}

/// The flags and variables that force a back end or rule one out.
pub(crate) fn override_sources(options: &PlanOptions) -> impl Iterator<Item = &str> {
    let overrides = options.forced.iter().chain(&options.not_for_experts).chain(&options.not_at_all);
    overrides.map(|it| it.by.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(flag: &str, variables: &str) -> (PlanOptions, Findings) {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let mut variables = Variables::of(pairs.map(|(name, value)| (name.into(), value.into())));
        let mut findings = Findings::default();
        let args = KernelArgs {
            moe_backend: backend_name(flag).unwrap(),
            tuned_config: None,
            tune_seconds: 0,
            disable_cublaslt: false,
            kv_cache: KvCacheArgs { kv_cache_dtype: KvCacheDtype::Auto },
            batch_invariant: false,
            strict_kernels: false,
        };
        let comm = CommArgs { disable_custom_all_reduce: false, nnodes: 1 };
        (args.plan_options(&comm, &mut variables, &mut findings), findings)
    }

    fn forced(flag: &str, variables: &str) -> Option<Backend> {
        options(flag, variables).0.forced.map(|forced| forced.backend)
    }

    #[test]
    fn other_servers_names_map_to_the_nearest_back_end() {
        let backends = ["TRTLLM", "deep_gemm", "flashinfer-cutlass", "AUTO"].map(|name| forced(name, ""));
        assert_eq!(backends, [Some(Backend::Latency), Some(Backend::DeepGemm), Some(Backend::Cutlass), None]);
        assert!(backend_name("aiter").is_err());
    }

    #[test]
    fn flashinfer_s_variables_force_a_back_end_only_together_and_yield_to_the_flag() {
        let both = "VLLM_USE_FLASHINFER_MOE_FP8=1 VLLM_FLASHINFER_MOE_BACKEND=latency";
        assert_eq!([forced("auto", both), forced("cutlass", both)], [Some(Backend::Latency), Some(Backend::Cutlass)]);
        assert!(both.split(' ').all(|one| forced("auto", one).is_none()));
        assert_eq!(options("auto", &both.replace("latency", "fast")).1.problems.len(), 1);
    }

    #[test]
    fn deepgemm_s_variables_act_only_when_off() {
        let (options, _) = options("auto", "VLLM_USE_DEEP_GEMM=1 VLLM_MOE_USE_DEEP_GEMM=0");
        assert_eq!(options.not_for_experts.len(), 1);
        assert_eq!(Vec::from_iter(override_sources(&options)), ["VLLM_MOE_USE_DEEP_GEMM=0"]);
    }
}
