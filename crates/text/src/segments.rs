//! Where a prompt can be cut so that its segments, tokenised apart, give the tokens of the whole.
//!
//! A tokenizer finds its added tokens first, and treats the text between them piece by piece. So the start of an added
//! token is such a place, as long as no text around it can change whether it is found.

use std::collections::HashSet;

use aho_corasick::{AhoCorasick, BuildError};
use tokenizers::{AddedToken, NormalizerWrapper, Tokenizer};

pub(crate) struct Segmenter(AhoCorasick);

impl Segmenter {
    pub(crate) fn new(tokenizer: &Tokenizer) -> Result<Self, BuildError> {
        let added = Vec::from_iter(tokenizer.get_added_tokens_decoder().into_values());
        let openers: HashSet<char> = added.iter().filter_map(|token| token.content.chars().next()).collect();
        let is_entangled = |token: &AddedToken| {
            let may_overlap = token.content.chars().skip(1).any(|character| openers.contains(&character));
            may_overlap || token.lstrip || token.single_word || token.content.starts_with(char::is_whitespace)
        };
        let normalises = match tokenizer.get_normalizer() {
            Some(NormalizerWrapper::Sequence(steps)) => !steps.as_ref().is_empty(),
            normaliser => normaliser.is_some(),
        };
        let can_cut = !added.iter().any(is_entangled);
        let cuts = added.iter().filter(|token| can_cut && !(token.normalized && normalises));
        AhoCorasick::new(cuts.map(|token| &token.content)).map(Self)
    }

    pub(crate) fn split<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let ends = self.0.find_iter(text).map(|token| token.start()).chain([text.len()]);
        ends.scan(0, |start, end| Some(&text[std::mem::replace(start, end)..end])).filter(|segment| !segment.is_empty())
    }
}
