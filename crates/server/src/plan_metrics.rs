//! The GPU's kernel plan, as `/metrics` shows it.

use prometheus_client::registry::Registry;

use crate::metrics::facts;

/// Empty on the CPU.
#[derive(Clone, Debug, Default)]
pub struct PlanMetrics {
    pub kernels: Vec<KernelChoice>,
    pub settings: Vec<PlanSetting>,
    pub fallbacks: Vec<Fallback>,
}

/// The kernel that runs an operation.
#[derive(Clone, Debug)]
pub struct KernelChoice {
    pub operation: String,
    pub kernel: String,
    /// The largest step that it serves.
    pub max_tokens: usize,
}

/// A number that the plan has fixed for an operation, such as its KV splits.
#[derive(Clone, Debug)]
pub struct PlanSetting {
    pub operation: String,
    pub name: &'static str,
    pub value: usize,
    /// The largest step that it serves.
    pub max_tokens: usize,
}

/// A kernel that would have been in the plan but for a fault.
#[derive(Clone, Debug)]
pub struct Fallback {
    pub kernel: String,
    pub reason: String,
}

impl PlanMetrics {
    pub(crate) fn register(&self, registry: &mut Registry) {
        let kernels = self.kernels.iter().cloned().map(|KernelChoice { operation, kernel, max_tokens }| {
            vec![("operation", operation), ("kernel", kernel), ("max_tokens", max_tokens.to_string())]
        });
        registry.register("octavo_kernel_info", "The kernel plan", facts(kernels));
        let settings = self.settings.iter().cloned().map(|PlanSetting { operation, name, value, max_tokens }| {
            vec![
                ("operation", operation),
                ("setting", name.into()),
                ("value", value.to_string()),
                ("max_tokens", max_tokens.to_string()),
            ]
        });
        registry.register("octavo_kernel_setting_info", "The kernel plan's splits and constants", facts(settings));
        let fallbacks = self.fallbacks.iter().cloned();
        let fallbacks = fallbacks.map(|Fallback { kernel, reason }| vec![("kernel", kernel), ("reason", reason)]);
        registry.register("octavo_kernel_fallback_info", "Kernels left out of the plan for a fault", facts(fallbacks));
    }
}
