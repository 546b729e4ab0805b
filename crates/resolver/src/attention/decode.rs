//! The split-KV decode kernels of `kernels/attention`: what they can run, and a rule of thumb fitted on an H100.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{AttentionBackend, AttentionProblem, AttentionShape, Card};

/// The query heads that one `mma.sync` takes as its rows.
pub(super) const MMA_HEADS: usize = 16;
/// The query heads that one WGMMA takes as its rows.
const WIDE_HEADS: usize = 64;
const STAGES: RangeInclusive<usize> = 2..=3;
const MAX_BLOCKS_PER_SM: usize = 32;
/// More than the static shared memory of `mla_decode.cu`, through which its warps exchange scores.
const MLA_STATIC_BYTES: usize = 16 << 10;
const GQA_MERGE_WARPS: usize = 4;
const MLA_MERGE_WARPS: [usize; 2] = [16, 32];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DecodeKernel {
    /// `gqa_decode.cu` or `mla_decode.cu`.
    #[default]
    Mma,
    /// `mla_decode_wgmma.cu`, which reads the cache once for 64 queries: of one row's heads, or of a fold's.
    Wgmma,
    /// `mla_decode_tcgen05.cu`, which is the same on the sm_100 family, for one row's heads.
    Tcgen05,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DecodeConfig {
    pub kernel: DecodeKernel,
    /// The tiles of KV in a block's ring.
    pub stages: usize,
    /// Decides the number of KV splits; see [`AttentionShape::kv_splits`].
    pub blocks_per_sm: usize,
    /// The warps in a block of the kernel that merges the splits.
    pub merge_warps: usize,
}

impl DecodeConfig {
    fn wide(kernel: DecodeKernel, merge_warps: usize) -> Self {
        Self { kernel, stages: 3, blocks_per_sm: 1, merge_warps }
    }
}

impl DecodeKernel {
    /// The cached tokens in one stage of the ring.
    pub fn tile_tokens(self) -> usize {
        match self {
            Self::Mma => 32,
            Self::Wgmma | Self::Tcgen05 => 64,
        }
    }
}

impl AttentionShape {
    /// The blocks that read the same split of the KV, each for its own heads.
    pub fn head_groups(self, kernel: DecodeKernel) -> usize {
        match (self, kernel) {
            (Self::Gqa { kv_heads, .. }, _) => kv_heads,
            (Self::Mla { heads } | Self::SparseMla { heads } | Self::CompressedMqa { heads }, DecodeKernel::Mma) => {
                heads.div_ceil(MMA_HEADS)
            }
            (Self::Mla { heads } | Self::SparseMla { heads } | Self::CompressedMqa { heads }, _) => {
                heads.div_ceil(WIDE_HEADS)
            }
        }
    }

    /// The equal parts into which the contexts of all decode rows together are split.
    pub fn kv_splits(self, card: &Card, config: DecodeConfig) -> usize {
        (config.blocks_per_sm * card.sms / self.head_groups(config.kernel)).max(1)
    }

    /// A decode block's dynamic shared memory.
    pub fn decode_shared_bytes(self, config: DecodeConfig, fp8_kv_cache: bool) -> usize {
        let [kv_lora_rank, _, qk_rope_head_dim, _] = Self::MLA_DIMS;
        let tile_tokens = config.kernel.tile_tokens();
        if config.kernel != DecodeKernel::Mma {
            // An FP8 page is widened where it lands. The queries' last columns and the barriers follow the ring.
            let queries = 2 * WIDE_HEADS * (qk_rope_head_dim + 16);
            return config.stages * tile_tokens * 2 * (kv_lora_rank + qk_rope_head_dim) + queries + 1024;
        }
        let (quantised, always_bf16) = match self {
            Self::Gqa { head_dim, .. } => (2 * head_dim, 0),
            Self::Mla { .. } | Self::SparseMla { .. } | Self::CompressedMqa { .. } => (kv_lora_rank, qk_rope_head_dim),
        };
        let token_bytes = if fp8_kv_cache { quantised } else { 2 * quantised } + 2 * always_bf16;
        let widened_tile = if fp8_kv_cache { 2 * quantised * tile_tokens } else { 0 };
        config.stages * tile_tokens * token_bytes + widened_tile
    }
}

impl AttentionProblem {
    /// Whether the kernels can run a config, be it a candidate or not.
    pub(crate) fn accepts(&self, card: &Card, config: DecodeConfig) -> bool {
        let DecodeConfig { kernel, stages, blocks_per_sm, merge_warps } = config;
        if !STAGES.contains(&stages) || !(1..=MAX_BLOCKS_PER_SM).contains(&blocks_per_sm) {
            return false;
        }
        let fits = self.shared_bytes(config) <= card.shared_bytes;
        let has_kernel = kernel == DecodeKernel::Mma || self.wide_kernel() == Some(kernel) && stages == 3;
        fits && has_kernel
            && match self.shape {
                AttentionShape::Gqa { .. } | AttentionShape::CompressedMqa { .. } => merge_warps == GQA_MERGE_WARPS,
                AttentionShape::Mla { .. } | AttentionShape::SparseMla { .. } => MLA_MERGE_WARPS.contains(&merge_warps),
            }
    }

    /// The configs worth timing at that many rows: the best guess, then its neighbours.
    pub fn candidates(&self, card: &Card, rows: usize) -> Vec<DecodeConfig> {
        let rows = rows.next_power_of_two();
        let guess = match self.shape {
            AttentionShape::Gqa { .. } => self.guess_gqa(card, rows),
            AttentionShape::Mla { heads } | AttentionShape::SparseMla { heads } => self.guess_mla(card, heads, rows),
            AttentionShape::CompressedMqa { heads } => {
                DecodeConfig { merge_warps: GQA_MERGE_WARPS, ..self.guess_mla(card, heads, rows) }
            }
        };
        let DecodeConfig { stages, blocks_per_sm, .. } = guess;
        let other_stages = if stages == 2 { 3 } else { 2 };
        let mut neighbours = vec![
            guess,
            DecodeConfig { stages: other_stages, ..guess },
            DecodeConfig { blocks_per_sm: 2 * blocks_per_sm, ..guess },
            DecodeConfig { blocks_per_sm: 2 * blocks_per_sm, stages: 2, ..guess },
            DecodeConfig { blocks_per_sm: blocks_per_sm / 2, ..guess },
            DecodeConfig { kernel: DecodeKernel::Mma, ..guess },
        ];
        neighbours.extend(self.wide_kernel().map(|kernel| DecodeConfig::wide(kernel, guess.merge_warps)));
        neighbours.extend(MLA_MERGE_WARPS.map(|merge_warps| DecodeConfig { merge_warps, ..guess }));
        let mut seen = std::collections::HashSet::new();
        neighbours.retain(|&config| self.accepts(card, config) && seen.insert(config));
        neighbours
    }

    fn guess_gqa(&self, card: &Card, rows: usize) -> DecodeConfig {
        // Two tiles keep memory busy, and leave room on the SM for the next kernel's weights. Widening FP8 is
        // arithmetic, so there more blocks pay better than deeper rings.
        let is_deep = rows > 16 && card.shared_bytes > 200 << 10 && !self.fp8_kv_cache;
        let stages = if is_deep { 3 } else { 2 };
        let config = DecodeConfig { kernel: DecodeKernel::Mma, stages, blocks_per_sm: 1, merge_warps: GQA_MERGE_WARPS };
        let bytes_in_flight = if rows <= 4 { 96 << 10 } else { 192 << 10 };
        let room = card.shared_bytes.saturating_sub(8 << 10).min(bytes_in_flight);
        DecodeConfig { blocks_per_sm: room / self.shared_bytes(config), ..config }
    }

    fn guess_mla(&self, card: &Card, heads: usize, rows: usize) -> DecodeConfig {
        // Few warps take narrow slices of the outputs, which reach every SM; many repeat less of the merging.
        let merge_warps = MLA_MERGE_WARPS[usize::from(rows * heads > 256)];
        // A few rows' selections are too short for a block to fill its ring.
        if let Some(kernel) = self.wide_kernel().filter(|_| heads >= WIDE_HEADS && (rows > 4 || !self.shape.gathers()))
        {
            return DecodeConfig::wide(kernel, merge_warps);
        }
        let config =
            |blocks_per_sm, stages| DecodeConfig { kernel: DecodeKernel::Mma, stages, blocks_per_sm, merge_warps };
        let deepest = |blocks: usize| {
            STAGES.map(|stages| config(blocks, stages)).rfind(|&it| self.shared_bytes(it) <= card.shared_bytes / blocks)
        };
        // A second block hides the first's arithmetic, which pays once there is enough to read.
        let is_busy = rows * self.shape.head_groups(DecodeKernel::Mma) > 64;
        deepest(2).filter(|_| is_busy).or(deepest(1)).unwrap_or(config(1, 2))
    }

    /// The most neighbouring rows of one sequence whose queries fit one MMA, and so read their context once.
    pub fn max_fold_rows(&self) -> usize {
        match self.shape {
            AttentionShape::Gqa { heads, kv_heads, .. } => MMA_HEADS / (heads / kv_heads),
            AttentionShape::Mla { heads } if self.has_wgmma() => (WIDE_HEADS / heads).max(1),
            AttentionShape::Mla { .. } | AttentionShape::SparseMla { .. } | AttentionShape::CompressedMqa { .. } => 1,
        }
    }

    /// What takes the place of `config` in a step whose rows fold.
    pub fn folded(&self, config: DecodeConfig) -> DecodeConfig {
        if self.has_wgmma() { DecodeConfig::wide(DecodeKernel::Wgmma, config.merge_warps) } else { config }
    }

    pub(super) fn has_wgmma(&self) -> bool {
        matches!(self.shape, AttentionShape::Mla { .. }) && self.backend == AttentionBackend::Hopper
    }

    /// The kernel that takes 64 queries to a block. Only WGMMA's widens an FP8 cache, and only in whole pages.
    fn wide_kernel(&self) -> Option<DecodeKernel> {
        match self.shape {
            _ if self.has_wgmma() => Some(DecodeKernel::Wgmma),
            AttentionShape::Gqa { .. } => None,
            _ if self.fp8_kv_cache => None,
            _ if self.backend == AttentionBackend::Hopper => Some(DecodeKernel::Wgmma),
            _ => self.has_tcgen05.then_some(DecodeKernel::Tcgen05),
        }
    }

    /// A block's static and dynamic shared memory together.
    fn shared_bytes(&self, config: DecodeConfig) -> usize {
        let exchanges_scores = !matches!(self.shape, AttentionShape::Gqa { .. }) && config.kernel == DecodeKernel::Mma;
        let static_bytes = if exchanges_scores { MLA_STATIC_BYTES } else { 0 };
        static_bytes + self.shape.decode_shared_bytes(config, self.fp8_kv_cache)
    }
}

impl fmt::Display for DecodeKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
