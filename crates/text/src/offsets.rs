//! Where each token begins in a text, counted in characters. A token that begins inside a character has that one's place.

use crate::tokenizer::{TokenId, Tokenizer};

/// The places of a prompt's tokens in its text, which may lack a BOS or a leading space that they have.
pub fn prompt_offsets(tokenizer: &Tokenizer, text: &str, tokens: &[TokenId]) -> Vec<usize> {
    /// How far past a token that the text lacks, as after normalising, the next one is looked for.
    const MAX_GAP: usize = 64;
    let (mut rest, mut characters, mut gap) = (text.as_bytes(), 0, 0);
    let is_continuation = |byte: &u8| byte & 0xC0 == 0x80;
    let count = |bytes: &[u8]| bytes.iter().filter(|byte| !is_continuation(byte)).count();
    let place = |&token: &TokenId| {
        let whole = tokenizer.bytes(token);
        let find = |bytes: &[u8]| {
            let start = (0..=gap.min(rest.len())).find(|&start| rest[start..].starts_with(bytes))?;
            Some((start, start + bytes.len()))
        };
        let found = find(whole).or_else(|| find(whole.strip_prefix(b" ")?));
        gap = match found {
            Some(_) => 0,
            None if tokenizer.is_special(token) => gap,
            None => (gap + 3 * whole.len()).min(MAX_GAP),
        };
        let (start, end) = found.unwrap_or_default();
        let offset = characters + count(&rest[..start]) - usize::from(rest.get(start).is_some_and(is_continuation));
        characters += count(&rest[..end]);
        rest = &rest[end..];
        offset
    };
    tokens.iter().map(place).collect()
}

/// The places of a reply's tokens in the text that a [`crate::ReplyReader`] makes of them.
#[derive(Clone, Default)]
pub struct ReplyOffsets {
    /// The characters before `last`.
    characters: usize,
    /// The bytes of the latest character, which may be incomplete or invalid.
    last: Vec<u8>,
}

impl ReplyOffsets {
    pub fn after(prefix: &str) -> Self {
        Self { characters: prefix.chars().count(), last: Vec::new() }
    }

    pub fn next(&mut self, tokenizer: &Tokenizer, token: TokenId, keep_special_tokens: bool) -> usize {
        let bytes = if keep_special_tokens || !tokenizer.is_special(token) { tokenizer.bytes(token) } else { &[] };
        let mut offset = None;
        for &byte in bytes {
            self.last.push(byte);
            if String::from_utf8_lossy(&self.last).chars().count() > 1 {
                self.characters += 1;
                self.last = vec![byte];
            }
            offset.get_or_insert(self.characters);
        }
        offset.unwrap_or(self.characters + usize::from(!self.last.is_empty()))
    }
}
