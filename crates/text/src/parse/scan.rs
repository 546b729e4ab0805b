//! Reading text that may stop anywhere.

use crate::dialect::{MAX_NAME_BYTES, ParameterTags, Syntax, is_key};

/// The length of the longest end of `text` that `marker` starts with, short of all of it.
pub(crate) fn partial_suffix(text: &str, marker: &str) -> usize {
    let longest = text.len().min(marker.len().saturating_sub(1));
    (1..=longest).rev().find(|&length| text.as_bytes().ends_with(&marker.as_bytes()[..length])).unwrap_or(0)
}

pub(super) enum Halt {
    /// More text will decide.
    Incomplete,
    /// No more text can help.
    Mismatch,
}

/// The text still to be read. Each method first skips whitespace.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub(super) fn one_of(&mut self, words: &[&str]) -> Result<(), Halt> {
        self.peek()?;
        match words.iter().find_map(|word| self.0.strip_prefix(word)) {
            Some(rest) => self.0 = rest,
            None if words.iter().any(|word| word.starts_with(self.0)) => return Err(Halt::Incomplete),
            None => return Err(Halt::Mismatch),
        }
        Ok(())
    }

    pub(super) fn all_of(&mut self, words: &[&str]) -> Result<(), Halt> {
        words.iter().try_for_each(|word| self.one_of(&[word]))
    }

    pub(super) fn name(&mut self, syntax: &Syntax, max_bytes: usize) -> Result<&'a str, Halt> {
        self.peek()?;
        let (name, rest) =
            self.0.split_at(self.0.find(|character| syntax.ends_name(character)).unwrap_or(self.0.len()));
        if name.is_empty() || name.len() > max_bytes {
            return Err(Halt::Mismatch);
        }
        self.0 = rest;
        if rest.is_empty() { Err(Halt::Incomplete) } else { Ok(name.trim_end()) }
    }

    /// Reads a parameter's key and the word after it, and skips no whitespace.
    pub(super) fn key_before(&mut self, word: &str) -> Result<&'a str, Halt> {
        let Some((key, rest)) = self.0.split_once(word) else {
            let may_be_key = self.0.len() < MAX_NAME_BYTES + word.len() && !self.0.contains(char::is_control);
            return Err(if may_be_key { Halt::Incomplete } else { Halt::Mismatch });
        };
        self.0 = rest;
        if is_key(key) { Ok(key) } else { Err(Halt::Mismatch) }
    }

    /// Whether a parameter or the end of a call comes next.
    pub(super) fn is_at_parameter_or_end(mut self, tags: &ParameterTags) -> Result<(), Halt> {
        self.one_of(&[&[tags.before_key], tags.call_ends].concat())
    }

    pub(super) fn peek(&mut self) -> Result<char, Halt> {
        self.0 = self.0.trim_start();
        self.0.chars().next().ok_or(Halt::Incomplete)
    }
}

/// Finds where a JSON object ends, without checking what is in it.
#[derive(Clone, Copy, Default)]
pub(super) struct ObjectEnd {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl ObjectEnd {
    /// Starts inside an object whose opening brace has been read.
    pub(super) fn inside() -> Self {
        Self { depth: 1, ..Self::default() }
    }

    /// Reads on. If the object ends in `text`, gives the length of its part there.
    pub(super) fn find(&mut self, text: &str) -> Option<usize> {
        for (index, byte) in text.bytes().enumerate() {
            match byte {
                _ if self.escaped => self.escaped = false,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.escaped = byte == b'\\',
                b'{' => self.depth += 1,
                b'}' if self.depth <= 1 => return Some(index + 1),
                b'}' => self.depth -= 1,
                // A marker or a code fence ends an object that the model left open.
                b'<' | b'`' => return Some(index),
                _ => {}
            }
        }
        None
    }
}
