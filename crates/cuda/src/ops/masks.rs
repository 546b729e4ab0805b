//! A step's grammar masks, which reach the device in one copy. `Masks` in `kernels/sampling/sample.cuh` reads them.

use bytemuck::{Pod, Zeroable};
use octavo_protocol::{Capacity, TokenMask};

use crate::driver::{Memory, Ptr};
use crate::error::Result;

/// What one place in the table says about the samples that name it.
#[derive(Clone)]
pub(crate) enum MaskPlace {
    /// The mask has not come, so the sample must not be used.
    Missing,
    AnyToken,
    Only(TokenMask),
}

/// `u32 [places, stride]`. A place holds a mask, and then a word that is zero if it is missing.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct MaskTable {
    pub(crate) start: Ptr,
    stride: u64,
}

impl MaskTable {
    pub(crate) fn new(memory: &mut Memory, capacity: &Capacity) -> Result<Self> {
        Ok(Self { start: memory.zeroed(Self::most_bytes(capacity))?, stride: stride(capacity) as u64 })
    }

    /// Room for a place for each sample of a step.
    pub(crate) fn most_bytes(capacity: &Capacity) -> usize {
        let places = capacity.step_tokens.min(capacity.max_num_seqs * (1 + capacity.draft_tokens));
        places * stride(capacity) * size_of::<u32>()
    }

    /// Writes the places at the front of `words`, and gives their size in bytes.
    pub(crate) fn encode(&self, places: &[MaskPlace], words: &mut [u32]) -> usize {
        let stride = self.stride as usize;
        let words = &mut words[..places.len() * stride];
        for (place, words) in places.iter().zip(words.chunks_exact_mut(stride)) {
            let (bits, present) = words.split_at_mut(stride - 1);
            present[0] = u32::from(!matches!(place, MaskPlace::Missing));
            match place {
                MaskPlace::Only(mask) => bits.copy_from_slice(&mask[..bits.len()]),
                MaskPlace::Missing | MaskPlace::AnyToken => bits.fill(u32::MAX),
            }
        }
        size_of_val(words)
    }
}

fn stride(capacity: &Capacity) -> usize {
    capacity.vocabulary.div_ceil(32) + 1
}
