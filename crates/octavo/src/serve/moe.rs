//! `--moe-backend`, with vLLM's and TensorRT-LLM's names and vLLM's variables mapped to our three back ends.

use std::path::PathBuf;

use octavo_resolver::{Backend, Override, PlanOptions};

use super::command_line::Findings;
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

/// A name as the user wrote it, and our back end for it. `auto` has none.
#[derive(Clone)]
struct Named(String, Option<Backend>);

fn named(text: &str) -> Result<Named, &'static str> {
    let name = text.to_lowercase().replace('-', "_");
    match NAMES.iter().find(|(_, names)| names.split(' ').any(|known| known == name)) {
        None if name != "auto" => Err("octavo has no back end like it; use auto, latency, deepgemm or cutlass"),
        found => Ok(Named(text.into(), found.map(|&(backend, _)| backend))),
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum CacheDtype {
    #[value(alias = "bfloat16")]
    Auto,
    #[value(alias = "fp8_e4m3")]
    Fp8,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Kernels")]
pub(crate) struct MoeArgs {
    /// Run the experts on latency, deepgemm or cutlass at every batch size; vLLM's names map to the nearest
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = named)]
    moe_backend: Named,
    /// Kernel choices from `octavo tune`, which outrank the built-in ones
    #[arg(long, value_name = "FILE")]
    tuned_config: Option<PathBuf>,
    /// Keep dense layers on octavo's own kernels, even if cuBLASLt is present
    #[arg(long)]
    disable_cublaslt: bool,
    /// The KV cache's numbers; fp8 holds nearly twice the tokens, less accurately
    #[arg(long, value_name = "TYPE", value_enum, default_value = "auto")]
    kv_cache_dtype: CacheDtype,
}

impl MoeArgs {
    pub(super) fn is_forced(&self) -> bool {
        self.moe_backend.1.is_some()
    }

    /// A forced back end outranks the variables.
    pub(crate) fn options(&self, variables: &mut Variables, findings: &mut Findings) -> PlanOptions {
        let tuned = self.tuned_config.as_deref().and_then(|path| findings.keep(crate::tune::read_config(path)));
        let library =
            self.disable_cublaslt.then(|| Override { backend: Backend::CublasLt, by: "--disable-cublaslt".into() });
        let (not_at_all, fp8_kv_cache) = (Vec::from_iter(library), self.kv_cache_dtype == CacheDtype::Fp8);
        if let Named(name, Some(backend)) = &self.moe_backend {
            let forced = Override { backend: *backend, by: format!("--moe-backend {name}") };
            return PlanOptions { forced: Some(forced), not_at_all, tuned, fp8_kv_cache, ..PlanOptions::default() };
        }
        let mut rules_out_deepgemm = |name| {
            Vec::from_iter(
                variables.is_off(name).then(|| Override { backend: Backend::DeepGemm, by: format!("{name}=0") }),
            )
        };
        PlanOptions {
            not_at_all: [not_at_all, rules_out_deepgemm("VLLM_USE_DEEP_GEMM")].concat(),
            not_for_experts: rules_out_deepgemm("VLLM_MOE_USE_DEEP_GEMM"),
            forced: flashinfer_wish(variables, findings),
            tuned,
            fp8_kv_cache,
            ..PlanOptions::default()
        }
    }
}

fn flashinfer_wish(variables: &mut Variables, findings: &mut Findings) -> Option<Override> {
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

/// The flags and variables behind some preferences.
pub(super) fn askers(options: &PlanOptions) -> impl Iterator<Item = &str> {
    let wishes = options.forced.iter().chain(&options.not_for_experts).chain(&options.not_at_all);
    wishes.map(|wish| wish.by.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(flag: &str, variables: &str) -> (PlanOptions, Findings) {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let mut variables = Variables::of(pairs.map(|(name, value)| (name.into(), value.into())));
        let mut findings = Findings::default();
        (
            MoeArgs {
                moe_backend: named(flag).unwrap(),
                tuned_config: None,
                disable_cublaslt: false,
                kv_cache_dtype: CacheDtype::Auto,
            }
            .options(&mut variables, &mut findings),
            findings,
        )
    }

    fn forced(flag: &str, variables: &str) -> Option<Backend> {
        options(flag, variables).0.forced.map(|wish| wish.backend)
    }

    #[test]
    fn other_servers_names_map_to_the_nearest_back_end() {
        let backends = ["TRTLLM", "deep_gemm", "flashinfer-cutlass", "AUTO"].map(|name| forced(name, ""));
        assert_eq!(backends, [Some(Backend::Latency), Some(Backend::DeepGemm), Some(Backend::Cutlass), None]);
        assert!(named("aiter").is_err());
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
        let (wishes, _) = options("auto", "VLLM_USE_DEEP_GEMM=1 VLLM_MOE_USE_DEEP_GEMM=0");
        assert_eq!(
            (wishes.not_for_experts.len(), askers(&wishes).collect::<Vec<_>>()),
            (1, vec!["VLLM_MOE_USE_DEEP_GEMM=0"])
        );
    }
}
