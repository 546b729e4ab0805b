//! How a card's memory is divided among weights, working memory and the KV cache.

use octavo_ops::Program;
use octavo_resolver::{Card, Plan};

use super::{GpuSettings, RankPlan};
use crate::driver::Gpu;
use crate::error::{Error, Result};

/// The CUDA context, loaded kernels and CUDA graphs.
const DRIVER_BYTES: usize = 768 << 20;
/// More would only slow the scheduler, for a model whose pages are tiny.
pub(super) const MAX_PAGES: usize = 1 << 18;

/// The memory that one rank of a model takes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Footprint {
    pub weight_bytes: usize,
    /// Activations, scratch and each slot's state.
    pub working_bytes: usize,
    pub(crate) page_bytes: usize,
    pub(crate) page_tokens: usize,
}

impl Footprint {
    /// Needs no GPU.
    pub fn of(program: &Program, plan: &Plan, settings: &GpuSettings) -> Result<Self> {
        Ok(RankPlan::new(program, plan.clone(), settings)?.footprint)
    }

    /// The tokens of KV that fit on an idle card; zero if the model does not.
    pub fn kv_tokens(&self, card: &Card, settings: &GpuSettings) -> usize {
        let free_bytes = card.memory_bytes.saturating_sub(DRIVER_BYTES);
        self.pages(card, settings, free_bytes.saturating_sub(self.fixed_bytes())) * self.page_tokens
    }

    pub fn kv_bytes_per_token(&self) -> usize {
        self.page_bytes.div_ceil(self.page_tokens)
    }

    /// All but the KV cache.
    pub(crate) fn fixed_bytes(&self) -> usize {
        self.weight_bytes + self.working_bytes
    }

    /// Fails unless a GPU that holds nothing of the model yet has room for it and for some KV.
    pub(crate) fn ensure_fits(&self, gpu: &Gpu, settings: &GpuSettings) -> Result<()> {
        self.pages_on(gpu, settings, self.fixed_bytes()).map(drop)
    }

    /// The KV pages that will fit once `coming_bytes` more are taken, or an error if none will.
    pub(super) fn pages_on(&self, gpu: &Gpu, settings: &GpuSettings, coming_bytes: usize) -> Result<usize> {
        let free_bytes = gpu.free_bytes()?;
        let pages = self.pages(&gpu.card, settings, free_bytes.saturating_sub(coming_bytes));
        if pages > 0 {
            return Ok(pages);
        }
        let limit = match settings.kv_cache_bytes {
            Some(bytes) => format!("--kv-cache-memory-bytes {bytes}"),
            None => format!("--gpu-memory-utilization {}", settings.memory_utilization),
        };
        Err(Error::Setup(format!(
            "the model does not fit on {} with {limit}: weights take {}, working memory {} and each page of KV {} \
             bytes, and {} is free for them; change that flag, lower --max-num-batched-tokens and --max-num-seqs, or \
             use a GPU with more free memory",
            gpu.card,
            gibibytes(self.weight_bytes),
            gibibytes(self.working_bytes),
            self.page_bytes,
            gibibytes(free_bytes + self.fixed_bytes() - coming_bytes),
        )))
    }

    /// The KV pages that the settings give, when this much is free with all else in place; zero if they do not fit.
    fn pages(&self, card: &Card, settings: &GpuSettings, free_bytes: usize) -> usize {
        // Some is left for CUDA graphs, and for the rounding of each allocation.
        let usable = free_bytes.saturating_sub(card.memory_bytes / 128);
        let share = (settings.memory_utilization * card.memory_bytes as f64) as usize;
        let bytes = match settings.kv_cache_bytes {
            Some(bytes) if bytes > usable => 0,
            Some(bytes) => bytes,
            None => share.saturating_sub(self.fixed_bytes()).min(usable),
        };
        (bytes / self.page_bytes).min(MAX_PAGES)
    }
}

pub(super) fn gibibytes(bytes: usize) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}
