//! Enforces `uniqueItems`, which no context-free grammar can, by taking tokens out of the grammar's mask.
//!
//! A token goes if it completes a repeated item, or if the grammar leaves nothing but a repeat after it: the `"r` of a
//! second `"red"`, or the comma after an enum's last unused value.

mod scan;

use std::collections::HashMap;
use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use serde_json::Value;

use super::GrammarError;
use crate::json_schema::tree::Node;
use crate::tokenizer::{TokenId, TokenTable};
use scan::Scan;

/// Bounds on the look-ahead for one mask, in bytes and in states. Beyond them a token is allowed, and a reply that
/// then has no way on fails.
const MAX_DEPTH: usize = 128;
const MAX_STATES: usize = 4096;

/// Equality as JSON Schema has it, in which `1` is `1.0`.
pub(super) fn are_equal(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => one.as_f64() == other.as_f64(),
        (Value::Array(ones), Value::Array(others)) => {
            ones.len() == others.len() && ones.iter().zip(others).all(|(one, other)| are_equal(one, other))
        }
        (Value::Object(ones), Value::Object(others)) => {
            let is_shared = |(key, one)| others.get::<String>(key).is_some_and(|other| are_equal(one, other));
            ones.len() == others.len() && ones.iter().all(is_shared)
        }
        _ => one == other,
    }
}

/// The few tokens that can matter at most places, so that a mask seldom takes a pass over the vocabulary.
pub(super) struct SetTokens {
    table: Arc<TokenTable>,
    /// Tokens that may end a string.
    quoting: Vec<TokenId>,
    /// Tokens that may open an array and get to its second item.
    listing: Vec<TokenId>,
    single_bytes: Vec<TokenId>,
}

impl SetTokens {
    pub(super) fn new(table: Arc<TokenTable>) -> Self {
        let width = table.0.len();
        let such_that =
            |test: fn(&[u8]) -> bool| (0..width as TokenId).filter(|&token| test(table.bytes(token))).collect();
        Self {
            quoting: such_that(|bytes| bytes.contains(&b'"')),
            listing: such_that(|bytes| bytes.contains(&b'[') && bytes.contains(&b',')),
            single_bytes: such_that(|bytes| bytes.len() == 1),
            table,
        }
    }
}

/// Watches the instances of one schema in a reply.
#[derive(Clone)]
pub(super) struct SetWatch {
    schema: Arc<Node>,
    /// An instance follows each occurrence of this text. If it is empty, one begins the reply.
    head: Arc<str>,
    recent: Vec<u8>,
    scan: Option<Scan>,
}

impl SetWatch {
    pub(super) fn new(schema: Node, head: &str) -> Self {
        let schema = Arc::new(schema);
        Self { scan: head.is_empty().then(|| Scan::new(schema.clone())), schema, head: head.into(), recent: Vec::new() }
    }

    pub(super) fn accept(&mut self, bytes: &[u8]) -> Result<(), GrammarError> {
        for &byte in bytes {
            if let Some(scan) = &mut self.scan {
                if !scan.push(byte) {
                    return Err(GrammarError("an array with `uniqueItems` repeats an item".into()));
                }
                self.scan.take_if(|scan| scan.is_done);
            } else if !self.head.is_empty() {
                self.recent.push(byte);
                self.recent.drain(..self.recent.len().saturating_sub(self.head.len()));
                if self.recent == self.head.as_bytes() {
                    self.recent.clear();
                    self.scan = Some(Scan::new(self.schema.clone()));
                }
            }
        }
        Ok(())
    }

    /// `allowed` is the mask of `matcher`.
    pub(super) fn restrict(
        &self,
        allowed: &mut SimpleVob,
        matcher: &Matcher,
        tokens: &SetTokens,
    ) -> Result<(), GrammarError> {
        let Some(scan) = &self.scan else { return Ok(()) };
        let repeats: Vec<_> = scan.repeats().collect();
        let suspects = match (scan.is_in_set(), scan.is_in_string()) {
            (false, _) => tokens.listing.clone(),
            (true, false) => allowed.to_list(),
            (true, true) if repeats.is_empty() => tokens.quoting.clone(),
            (true, true) => {
                let may_repeat = |bytes: &[u8]| bytes.contains(&b'"') || repeats.iter().any(|it| it.starts_with(bytes));
                allowed.iter().filter(|&token| may_repeat(tokens.table.bytes(token))).collect()
            }
        };
        let mut search = Search { tokens, known: HashMap::new() };
        for token in suspects {
            if allowed.is_allowed(token) && !search.leads_on(scan, matcher, token, 0) {
                allowed.disallow_token(token);
            }
        }
        if allowed.is_zero() {
            return Err(GrammarError("an array with `uniqueItems` needs another item, and none is left".into()));
        }
        Ok(())
    }
}

struct Search<'a> {
    tokens: &'a SetTokens,
    /// Whether there is a way on from each text that has been tried.
    known: HashMap<Vec<u8>, bool>,
}

impl Search<'_> {
    /// Whether the grammar allows something after `token` that is no repeat.
    fn leads_on(&mut self, scan: &Scan, matcher: &Matcher, token: TokenId, depth: usize) -> bool {
        let SetTokens { table, single_bytes, .. } = self.tokens;
        let mut scan = scan.clone();
        if !table.bytes(token).iter().all(|&byte| scan.push(byte)) {
            return false;
        }
        if let Some(&known) = self.known.get(&scan.text) {
            return known;
        }
        if scan.repeats().next().is_none() || depth == MAX_DEPTH || self.known.len() >= MAX_STATES {
            return true;
        }
        let mut matcher = Box::new(matcher.clone());
        // A failed matcher gives no mask below, which rules the token out.
        drop(matcher.consume_token(token));
        // Free text takes any letter, which is far cheaper to try than its mask is to compute.
        let letter = single_bytes.iter().copied().find(|&token| table.bytes(token) == b"q");
        let letter = letter.filter(|&letter| matcher.validate_tokens(&[letter]).is_ok_and(|valid| valid == 1));
        let leads_on = letter.is_some_and(|letter| self.leads_on(&scan, &matcher, letter, depth + 1))
            || matcher.compute_mask_or_eos().is_ok_and(|allowed| {
                let is_filler = |token| !scan.is_in_string() && table.bytes(token)[0].is_ascii_whitespace();
                let mut next = single_bytes.iter().filter(|&&token| allowed.is_allowed(token) && !is_filler(token));
                next.any(|&token| self.leads_on(&scan, &matcher, token, depth + 1))
            });
        self.known.insert(scan.text, leads_on);
        leads_on
    }
}
