//! Tells a request that cannot be served from a device that can serve none.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use octavo_protocol::{DeviceError, Sampling};

use super::sequence::Sequence;

/// This many different prompts failing, with no good token between them, condemn the device.
pub(crate) const MAX_NOT_FINITE_PROMPTS: usize = 8;

#[derive(Default)]
pub(crate) struct NotFiniteGuard {
    prompts: HashSet<u64>,
    hasher: RandomState,
}

impl NotFiniteGuard {
    pub(crate) fn note_good_token(&mut self) {
        self.prompts.clear();
    }

    /// Gives the reason to tell the client, unless the fault is the device's.
    pub(crate) fn note_failure(&mut self, sequence: &Sequence) -> Result<&'static str, DeviceError> {
        // A client can forbid every token at will, so that must not count against the device.
        let Sampling { min_tokens, logit_bias, .. } = &*sequence.sampling;
        if sequence.allowance.mask().is_some()
            || *min_tokens > 0
            || logit_bias.iter().any(|(_, bias)| bias.is_infinite())
        {
            return Ok("the request's settings allow no next token, or the model's logits were not finite");
        }
        self.prompts.insert(self.hasher.hash_one(&sequence.tokens[..sequence.prompt_len]));
        if self.prompts.len() < MAX_NOT_FINITE_PROMPTS {
            return Ok("the model's logits were not finite");
        }
        Err(DeviceError(format!(
            "the logits were not finite for {MAX_NOT_FINITE_PROMPTS} different prompts in a row; \
             check the checkpoint's files, and the card with `octavo doctor`"
        )))
    }
}
