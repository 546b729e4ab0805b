//! The tokens of recent prompts' segments. An agent sends its whole history with each turn, and tokenising that again
//! would take longer than the GPU takes for what is new.

use std::sync::Arc;

use octavo_text::TokenId;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};
use sha2::{Digest, Sha256};

/// A shorter segment is tokenised about as fast as it is looked up.
const SHORTEST_SEGMENT_BYTES: usize = 256;
/// What an entry takes beside its tokens, counted in tokens.
const ENTRY_TOKENS: usize = 32;
const USUAL_SEGMENT_TOKENS: usize = 512;

/// The SHA-256 of a salt and a segment.
type Key = [u8; 32];

/// As in the prefix cache, requests share nothing unless they share a `cache_salt`.
#[derive(Default)]
pub(super) struct Salt([u8; 32]);

impl Salt {
    pub(super) fn new(text: &str) -> Self {
        Self(Sha256::digest(text).into())
    }
}

pub(crate) struct TokenCache(Cache<Key, Arc<[TokenId]>, ByTokens>);

#[derive(Clone)]
struct ByTokens;

impl Weighter<Key, Arc<[TokenId]>> for ByTokens {
    fn weight(&self, _: &Key, tokens: &Arc<[TokenId]>) -> u64 {
        (tokens.len() + ENTRY_TOKENS) as u64
    }
}

impl TokenCache {
    pub(crate) fn new(tokens: usize) -> Self {
        // A segment larger than a shard would never be kept.
        let mut options = OptionsBuilder::new();
        options.shards(1).weight_capacity(tokens as u64).estimated_items_capacity(tokens / USUAL_SEGMENT_TOKENS);
        let options = options.build().expect("both capacities are set");
        Self(Cache::with_options(options, ByTokens, DefaultHashBuilder::default(), DefaultLifecycle::default()))
    }

    /// The segments' tokens, end to end.
    pub(super) fn encode<'a, E>(
        &self,
        salt: &Salt,
        segments: impl Iterator<Item = &'a str>,
        mut encode: impl FnMut(&str) -> Result<Vec<TokenId>, E>,
    ) -> Result<Vec<TokenId>, E> {
        let mut tokens = Vec::new();
        for segment in segments {
            if segment.len() < SHORTEST_SEGMENT_BYTES {
                tokens.extend(encode(segment)?);
                continue;
            }
            let key: Key = Sha256::new_with_prefix(salt.0).chain_update(segment).finalize().into();
            tokens.extend_from_slice(&self.0.get_or_insert_with(&key, || encode(segment).map(Arc::from))?);
        }
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The letters of the segments that had to be tokenised, each of which is one letter 300 times.
    fn missed(cache: &TokenCache, salt: &str, letters: &str) -> String {
        let segments = Vec::from_iter(letters.chars().map(|letter| letter.to_string().repeat(300)));
        let mut missed = String::new();
        let tokens = cache.encode(&Salt::new(salt), segments.iter().map(String::as_str), |segment| {
            missed.push_str(&segment[..1]);
            Ok::<_, ()>(segment.bytes().map(TokenId::from).collect())
        });
        assert_eq!(tokens, Ok(segments.concat().bytes().map(TokenId::from).collect()));
        missed
    }

    #[test]
    fn only_a_turns_new_segments_are_tokenised_and_salts_share_none() {
        let cache = TokenCache::new(10_000);
        assert_eq!(missed(&cache, "", "ab"), "ab");
        assert_eq!(missed(&cache, "", "abcd"), "cd");
        assert_eq!(missed(&cache, "other", "abcd"), "abcd");
    }

    #[test]
    fn it_keeps_no_more_tokens_than_it_may() {
        for (tokens, least_missed) in [(0, 4), (700, 2)] {
            let cache = TokenCache::new(tokens);
            missed(&cache, "", "abcd");
            assert!(missed(&cache, "", "abcd").len() >= least_missed);
        }
    }
}
