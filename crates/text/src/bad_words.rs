//! vLLM's `bad_words`: a word's last token is banned wherever the reply ends with its other tokens.

use std::sync::Arc;

use crate::tokenizer::{TokenId, Tokenizer, TokenizerError};

/// One reply's place among the words.
#[derive(Clone)]
pub struct BadWords {
    /// None is empty.
    spellings: Arc<[Vec<TokenId>]>,
    longest: usize,
    recent: Vec<TokenId>,
}

impl BadWords {
    /// Each word counts with and without a space before it, since its tokens differ.
    pub fn new(tokenizer: &Tokenizer, words: &[String]) -> Result<Self, TokenizerError> {
        let texts = words.iter().flat_map(|word| [word.trim_start().into(), format!(" {}", word.trim_start())]);
        let mut spellings: Vec<_> = texts.map(|text| tokenizer.encode(&text, false)).collect::<Result<_, _>>()?;
        spellings.retain(|tokens| !tokens.is_empty());
        let longest = spellings.iter().map(Vec::len).max().unwrap_or(0);
        Ok(Self { spellings: spellings.into(), longest, recent: Vec::new() })
    }

    /// Whether the same tokens are banned at every place.
    pub fn are_single_tokens(&self) -> bool {
        self.longest <= 1
    }

    /// The tokens that may not come next.
    pub fn banned(&self) -> impl Iterator<Item = TokenId> {
        let split = self.spellings.iter().filter_map(|tokens| tokens.split_last());
        split.filter(|(_, before)| self.recent.ends_with(before)).map(|(&last, _)| last)
    }

    pub fn accept(&mut self, token: TokenId) {
        self.recent.push(token);
        self.recent.drain(..self.recent.len().saturating_sub(self.longest));
    }
}
