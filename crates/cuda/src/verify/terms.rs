//! The kinds of partial sum that the norm and the all-reduce are checked on.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Fixture;
use crate::driver::Kernel;
use crate::error::Result;
use crate::ops::tensor::PartialSum;

/// What each token has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) count: usize,
    pub(crate) is_int8: bool,
}

impl Terms {
    pub(crate) const fn bf16(count: usize) -> Self {
        Self { count, is_int8: false }
    }

    pub(crate) const fn int8(count: usize) -> Self {
        Self { count, is_int8: true }
    }

    /// Those that a kernel adds up, if it adds any.
    pub(super) fn of(kernel: &Kernel) -> Option<Self> {
        Some(Self { count: kernel.constant("TERMS")?, is_int8: kernel.constant("INT8_TERMS")? == 1 })
    }

    /// The first rank's partial sum, whose rows the other ranks' follow. Several terms lie in shuffled rows, and the
    /// first is absent, as when another rank holds its expert.
    pub(super) fn random(self, fixture: &mut Fixture, ranks: usize, tokens: usize, width: usize) -> Result<PartialSum> {
        let Self { count, is_int8 } = self;
        // Any bytes are INT8 values, of about 70, and any bf16 is a scale. Rows that are not packed are copied for
        // NCCL, which would otherwise sum in place and spoil the next run.
        let (stride, deviation) =
            if is_int8 { (PartialSum::int8_stride(width), 1.0 / 70.0) } else { (width + 64, 1.0) };
        let rows = fixture.random_rows(ranks * tokens * count, stride, deviation)?.columns(0, width);
        let mut places = Vec::from_iter(0..(tokens * count) as i32);
        fixture.rng.shuffle(&mut places);
        places[0] = -1;
        let places = (count > 1).then(|| fixture.upload(&places)).transpose()?;
        Ok(PartialSum { rows, terms: count, places, is_int8 })
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}terms", self.count, if self.is_int8 { "int8 " } else { "" })
    }
}
