//! Reads one reply token by token: bytes, then characters, then stop strings, then the parser.

use std::sync::Arc;

use crate::dialect::ReplyLayout;
use crate::parse::{Delta, Parser, ToolSchemas, partial_suffix};
use crate::tokenizer::{TokenId, Tokenizer};

#[derive(Clone, Debug, Default)]
pub struct ReaderOptions {
    pub layout: ReplyLayout,
    pub tools: ToolSchemas,
    /// No stop string may be empty.
    pub stop_strings: Arc<[String]>,
    /// The stop string that ends the reply is part of it.
    pub keep_stop_string: bool,
    /// Stop strings count only from this many tokens on.
    pub min_tokens: usize,
    pub keep_special_tokens: bool,
}

pub struct ReplyReader {
    tokenizer: Arc<Tokenizer>,
    options: ReaderOptions,
    /// Special tokens that the parser must see and the client must not.
    hidden_markers: Vec<&'static str>,
    /// The start of a character whose end is in a later token.
    bytes: Vec<u8>,
    /// Text that may be the start of a stop string.
    text: String,
    parser: Parser,
    tokens: usize,
    reasoning_tokens: usize,
}

impl ReplyReader {
    pub fn new(tokenizer: Arc<Tokenizer>, options: ReaderOptions) -> Self {
        let is_hidden = |marker: &&str| {
            !options.keep_special_tokens && tokenizer.id_of(marker).is_some_and(|id| tokenizer.is_special(id))
        };
        Self {
            hidden_markers: options.layout.markers().filter(is_hidden).collect(),
            parser: Parser::new(options.layout, options.tools.clone()),
            tokenizer,
            options,
            bytes: Vec::new(),
            text: String::new(),
            tokens: 0,
            reasoning_tokens: 0,
        }
    }

    /// Adds to `deltas` whatever the token makes certain. Gives the stop string that it completes, if any.
    pub fn push(&mut self, token: TokenId, deltas: &mut Vec<Delta>) -> Option<String> {
        self.tokens += 1;
        self.decode(token);
        let stop = self.cut_at_stop_string();
        let stops = if stop.is_some() { &[] } else { &*self.options.stop_strings };
        let undecided = stops.iter().map(|stop| partial_suffix(&self.text, stop)).max().unwrap_or(0);
        let certain = self.text.len() - undecided;

        let was_reasoning = self.parser.is_reasoning();
        self.parser.push(&self.text[..certain], deltas);
        self.reasoning_tokens += usize::from(was_reasoning || self.parser.is_reasoning());
        self.text.drain(..certain);
        self.hide_markers(deltas);
        stop
    }

    /// Adds to `deltas` all that was held back. An incomplete character becomes U+FFFD.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        self.finish_with(false, deltas);
    }

    /// As [`Self::finish`], for a reply that the model ended itself. A call in reasoning that is still open then counts.
    pub fn finish_turn(&mut self, deltas: &mut Vec<Delta>) {
        self.finish_with(true, deltas);
    }

    fn finish_with(&mut self, ended_turn: bool, deltas: &mut Vec<Delta>) {
        let text = std::mem::take(&mut self.text) + &String::from_utf8_lossy(&std::mem::take(&mut self.bytes));
        self.parser.push(&text, deltas);
        self.parser.finish(ended_turn, deltas);
        self.hide_markers(deltas);
    }

    /// How many of the tokens were reasoning or its tags.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    fn decode(&mut self, token: TokenId) {
        let bytes = self.tokenizer.bytes(token);
        let is_marker = || self.hidden_markers.iter().any(|marker| marker.as_bytes() == bytes);
        if self.options.keep_special_tokens || !self.tokenizer.is_special(token) || is_marker() {
            self.bytes.extend_from_slice(bytes);
        }
        let last_invalid = self.bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(last_invalid).is_err_and(|error| error.error_len().is_none());
        let finished = self.bytes.len() - if is_unfinished { last_invalid.len() } else { 0 };
        self.text += &String::from_utf8_lossy(&self.bytes[..finished]);
        self.bytes.drain(..finished);
    }

    /// The stop string that ends first wins, as it would if the text came a character at a time.
    fn cut_at_stop_string(&mut self) -> Option<String> {
        let stops = self.options.stop_strings.iter().filter(|_| self.tokens > self.options.min_tokens);
        let found = stops.filter_map(|stop| self.text.find(stop).map(|start| (start + stop.len(), start)));
        let (end, start) = found.min()?;
        let stop = self.text[start..end].to_owned();
        self.text.truncate(if self.options.keep_stop_string { end } else { start });
        self.bytes.clear();
        Some(stop)
    }

    /// Removes the special tokens that the parser left in the text because they led to no call.
    fn hide_markers(&self, deltas: &mut Vec<Delta>) {
        for marker in &self.hidden_markers {
            deltas.retain_mut(|delta| match delta {
                Delta::Reasoning(text) | Delta::Content(text) if text.contains(marker) => {
                    *text = text.replace(marker, "");
                    !text.is_empty()
                }
                _ => true,
            });
        }
    }
}
