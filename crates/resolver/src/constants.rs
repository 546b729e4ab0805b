//! The numbers, fitted on an H100, that decide how launches are put together. A tuned config may replace each.

use std::ops::{Index, IndexMut, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::{Card, TunedConfig};

/// A threshold that nothing passes.
pub(crate) const NEVER: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constant {
    /// Under PDL, a small step's GEMM starts about this long before its input is ready, and spreads its weight loads
    /// over that time so as not to slow the kernel that it waits for.
    PdlWaitNanos,
    /// A prefill of at most this many tokens runs on the decode kernels, since a prefill tile would be mostly empty.
    ShortPrefillTokens,
    /// After a long context, so does a prefill of at most this many under MLA on Hopper, which spares expanding it.
    AbsorbedPrefillTokens,
    /// Gathering tokens as it loads them slows a grouped GEMM by about a tenth. With more gate and up rows than this,
    /// a permuted copy of the input costs less.
    PermuteAboveRows,
    /// In a step of more tokens than this, `deepgemm` stores narrow FP8 experts' outputs as INT8, which halves the
    /// traffic from the down GEMM to their sum.
    Int8OutputsAboveTokens,
    /// Prefill attention orders its work so that what runs together reads at most this much KV, which L2 then holds.
    L2SectionMib,
    /// 1 lets the `latency` experts' gate and up kernels spill registers outside their main loops, so that an SM holds
    /// one more block.
    ExpertsMaySpill,
    /// In a step of more tokens than this, each tensor-parallel rank runs the norms, the router and the unsharded
    /// projections on its share of them. That sends fewer bytes, in more launches.
    SharesAboveTokens,
}

impl Constant {
    pub const ALL: [Self; 8] = [
        Self::PdlWaitNanos,
        Self::ShortPrefillTokens,
        Self::AbsorbedPrefillTokens,
        Self::PermuteAboveRows,
        Self::Int8OutputsAboveTokens,
        Self::L2SectionMib,
        Self::ExpertsMaySpill,
        Self::SharesAboveTokens,
    ];

    /// As a tuned config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::PdlWaitNanos => "pdl_wait_nanos",
            Self::ShortPrefillTokens => "short_prefill_tokens",
            Self::AbsorbedPrefillTokens => "absorbed_prefill_tokens",
            Self::PermuteAboveRows => "permute_above_rows",
            Self::Int8OutputsAboveTokens => "int8_outputs_above_tokens",
            Self::L2SectionMib => "l2_section_mib",
            Self::ExpertsMaySpill => "experts_may_spill",
            Self::SharesAboveTokens => "shares_above_tokens",
        }
    }

    /// The values that `octavo tune` tries, in rising order.
    pub fn candidates(self) -> &'static [usize] {
        match self {
            Self::PdlWaitNanos => &[0, 1000, 2000, 3000, 4000],
            Self::ShortPrefillTokens => &[4, 8, 16, 32],
            Self::AbsorbedPrefillTokens => &[0, 64, 128, 192, 256],
            Self::PermuteAboveRows => &[0, 3072, NEVER],
            Self::Int8OutputsAboveTokens => &[512, 1024, 2048, 4096, NEVER],
            Self::L2SectionMib => &[12, 24, 48, 96],
            Self::ExpertsMaySpill => &[0, 1],
            Self::SharesAboveTokens => &[32, 1024, NEVER],
        }
    }

    /// The values that a tuned config may hold.
    pub(crate) fn allowed(self) -> RangeInclusive<usize> {
        let candidates = self.candidates();
        candidates[0]..=candidates[candidates.len() - 1]
    }

    fn fitted(self, card: &Card) -> usize {
        match self {
            Self::PdlWaitNanos => 2000,
            Self::ShortPrefillTokens => 8,
            Self::AbsorbedPrefillTokens => 128,
            Self::PermuteAboveRows => 3072,
            Self::Int8OutputsAboveTokens => 1024,
            Self::L2SectionMib => 24,
            // Only Hopper's machine code is known to keep the spills out of the main loops.
            Self::ExpertsMaySpill => (card.hardware() == 90).into(),
            Self::SharesAboveTokens => 1024,
        }
    }
}

/// A value for each [`Constant`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constants([usize; Constant::ALL.len()]);

impl Constants {
    /// What a card gets with no tuned config.
    pub fn fitted(card: &Card) -> Self {
        Self::resolve(card, &[])
    }

    pub(crate) fn resolve(card: &Card, configs: &[&TunedConfig]) -> Self {
        let tuned = |constant| configs.iter().find_map(|config| config.constant(constant));
        Self(Constant::ALL.map(|constant| tuned(constant).unwrap_or(constant.fitted(card))))
    }

    pub(crate) fn sources(card: &Card, configs: &[&TunedConfig]) -> Vec<String> {
        let source = |constant| match configs.iter().find(|config| config.constant(constant).is_some()) {
            Some(config) => config.describe(card),
            None => "fitted on an H100".into(),
        };
        Constant::ALL.map(source).into()
    }
}

impl Index<Constant> for Constants {
    type Output = usize;

    fn index(&self, constant: Constant) -> &usize {
        &self.0[constant as usize]
    }
}

impl IndexMut<Constant> for Constants {
    fn index_mut(&mut self, constant: Constant) -> &mut usize {
        &mut self.0[constant as usize]
    }
}
