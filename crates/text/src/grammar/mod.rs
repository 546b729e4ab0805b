//! Structured output: which tokens may come next, by llguidance.
//!
//! A grammar binds the answer only. Until the reasoning ends, a reply may hold anything but an end token.

mod lark;
mod size;

use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value};

use crate::TextModel;
use crate::chat::{Chat, ToolChoice};
use crate::format::{END_THINK, ReplyLayout, THINK, Thinking};
use crate::tokenizer::{TokenId, Tokenizer};

/// One bit a token, set where the token is allowed.
type Mask = Arc<[u32]>;

const BASE_STACK_BYTES: usize = 8 << 20;
const STACK_BYTES_PER_PART: usize = 32 << 10;

/// What a reply's content must be.
#[derive(Clone, Debug)]
pub enum Answer {
    /// JSON that fits this schema.
    Json(Map<String, Value>),
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in Lark's notation.
    Lark(String),
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct GrammarError(String);

impl GrammarError {
    /// llguidance points into the grammar and quotes it, which is of no help where we wrote it.
    fn new(cause: impl ToString) -> Self {
        let cause = cause.to_string();
        // Two of llguidance's messages speak of its insides, and of an option that requests cannot set.
        if cause.contains("u16::MAX") {
            return Self("is too large to compile".into());
        }
        if cause.contains("coerce_one_of") {
            return Self("has a oneOf whose branches may overlap; use anyOf".into());
        }
        let first = cause.lines().next().unwrap_or_default();
        let start = first.find("failed to compile JSON schema").or(first.find("invalid regex")).unwrap_or(0);
        let detail = cause.lines().skip(1).find_map(|line| line.strip_prefix("error:")).unwrap_or_default();
        Self([&first[start..], detail].concat())
    }
}

/// What a request demands of a reply, not yet compiled.
pub struct Grammar {
    lark: String,
    parts: usize,
    thinking: Thinking,
    /// The answer is free until one of these. With none, the grammar binds all of it.
    triggers: &'static [&'static str],
}

impl Grammar {
    /// The grammar of a text completion, which has no reasoning and no calls.
    pub fn for_answer(answer: &Answer) -> Result<Self, GrammarError> {
        let lark = lark::answer(answer);
        Ok(Self { parts: size::count_parts(&lark, Some(answer), &[])?, lark, thinking: Thinking::Never, triggers: &[] })
    }

    /// The grammar of a chat's reply, or none if the reply may be anything. A forced call outranks `answer`.
    pub fn for_chat(
        chat: &Chat,
        layout: ReplyLayout,
        answer: Option<&Answer>,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>, GrammarError> {
        let grammar = |lark: String, triggers| {
            let parts = size::count_parts(&lark, answer, layout.tools.map_or(&[][..], |_| &chat.tools))?;
            Ok(Some(Self { lark, parts, thinking: layout.thinking, triggers }))
        };
        let Some(syntax) = layout.tools.map(|format| format.syntax()) else {
            return answer.map_or(Ok(None), |answer| grammar(lark::answer(answer), &[]));
        };
        let calls = lark::Calls::new(chat, syntax, tokenizer);
        match answer {
            _ if chat.tool_choice != ToolChoice::Auto => grammar(calls.alone(), &[]),
            Some(Answer::Lark(_)) => Err(GrammarError::new("a Lark grammar cannot be combined with tools")),
            Some(answer) => grammar(calls.or(answer), &[]),
            None if chat.allowed_tools.is_none() && !chat.tools.iter().any(|tool| tool.strict) => Ok(None),
            None if syntax.opener.is_empty() => grammar(calls.or(&Answer::Regex(r"\s*[^\s{](?s:.*)".into())), &[]),
            None => grammar(calls.after_opener(), syntax.openers),
        }
    }
}

/// Compiles grammars for one model. Making it takes some tenths of a second on a large vocabulary.
pub struct Grammars {
    factory: ParserFactory,
    vocabulary: Arc<Vocabulary>,
}

struct Vocabulary {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
    any_token: Mask,
    any_but_end: Mask,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.trie.greedy_tokenize(bytes)
    }

    /// False, so that the model chooses how forced text is split into tokens.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

impl Grammars {
    /// `width` is that of the model's logits, which may differ from the tokenizer's size.
    pub fn new(model: &TextModel, width: usize) -> Result<Self, GrammarError> {
        let ends: Vec<_> = model.end_tokens.iter().copied().filter(|&token| (token as usize) < width).collect();
        let end = *ends.first().ok_or_else(|| GrammarError::new("this model has no end-of-sequence token"))?;
        let mut table = model.tokenizer.table().to_vec();
        table.resize(width, Vec::new());
        let trie = TokTrie::from(&TokRxInfo::new(width as u32, end), &table).with_eos_tokens(&ends);

        let mut allowed = SimpleVob::from_slice(&table.iter().map(|bytes| !bytes.is_empty()).collect::<Vec<_>>());
        let any_token = to_mask(&allowed);
        ends.iter().for_each(|&token| allowed.disallow_token(token));
        let any_but_end = to_mask(&allowed);

        let vocabulary = Arc::new(Vocabulary { trie, tokenizer: model.tokenizer.clone(), any_token, any_but_end });
        let mut factory = ParserFactory::new_simple(&(vocabulary.clone() as TokEnv)).map_err(GrammarError::new)?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // Each optional property takes four items, and a reply fails midway if they run out.
        limits.max_items_in_row = 8 * size::MAX_PROPERTIES;
        Ok(Self { factory, vocabulary })
    }

    pub fn compile(&self, grammar: Grammar) -> Result<Constraint, GrammarError> {
        let matcher = self.matcher(grammar.lark, grammar.parts)?;
        let phase = match (grammar.thinking, self.vocabulary.tokenizer.id_of(THINK)) {
            (Thinking::Already, _) => Phase::Reasoning,
            (Thinking::Maybe, Some(think)) => Phase::First { think },
            _ => Phase::answer(grammar.triggers),
        };
        let vocabulary = self.vocabulary.clone();
        Ok(Constraint { vocabulary, matcher, triggers: grammar.triggers, phase, recent: Vec::new() })
    }

    /// llguidance recurses along a chain of rules, `$ref`s or properties, and running out of stack would end the
    /// process. Each level takes a part of the grammar, so it compiles on a thread with room for them all.
    fn matcher(&self, lark: String, parts: usize) -> Result<Matcher, GrammarError> {
        let compile = || {
            let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark)));
            // Brings out a bad grammar now, even if it will bind only after the reasoning.
            matcher.compute_mask_or_eos().map_err(GrammarError::new)?;
            Ok(matcher)
        };
        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(BASE_STACK_BYTES + parts * STACK_BYTES_PER_PART);
            let compiler = builder.spawn_scoped(scope, compile).map_err(GrammarError::new)?;
            compiler.join().map_err(|_| GrammarError::new("the grammar compiler panicked"))?
        })
    }
}

#[derive(Clone, Copy)]
enum Phase {
    /// The first token may open the reasoning.
    First {
        think: TokenId,
    },
    Reasoning,
    /// The answer is free text until a trigger comes.
    Prose,
    Bound,
    /// An end token has come, and the request asked to go on.
    Ended,
}

impl Phase {
    fn answer(triggers: &[&str]) -> Self {
        if triggers.is_empty() { Self::Bound } else { Self::Prose }
    }
}

/// One reply's place in a grammar. Its methods compute, for a millisecond or more on a hard grammar.
pub struct Constraint {
    vocabulary: Arc<Vocabulary>,
    matcher: Matcher,
    triggers: &'static [&'static str],
    phase: Phase,
    /// The last free bytes, in which the marker that ends the phase may have begun.
    recent: Vec<u8>,
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        // A plain clone would share its lexer, and a lock on it.
        let matcher = self.matcher.deep_clone();
        Self { vocabulary: self.vocabulary.clone(), matcher, recent: self.recent.clone(), ..*self }
    }
}

impl Constraint {
    /// The tokens that may come next: token `t` is bit `t % 32` of word `t / 32`.
    pub fn mask(&mut self) -> Result<Mask, GrammarError> {
        Ok(match self.phase {
            Phase::Reasoning => self.vocabulary.any_but_end.clone(),
            Phase::Prose => self.vocabulary.any_token.clone(),
            Phase::First { .. } if !self.triggers.is_empty() => self.vocabulary.any_token.clone(),
            Phase::Ended => to_mask(&self.vocabulary.trie.eos_token_set()),
            Phase::First { .. } | Phase::Bound => {
                let mut allowed = self.matcher.compute_mask_or_eos().map_err(GrammarError::new)?;
                if let Phase::First { think } = self.phase
                    && (think as usize) < allowed.len()
                {
                    allowed.allow_token(think);
                }
                to_mask(&allowed)
            }
        })
    }

    pub fn accept(&mut self, token: TokenId) -> Result<(), GrammarError> {
        match self.phase {
            Phase::First { think } if token == think => self.phase = Phase::Reasoning,
            Phase::First { .. } => {
                self.phase = Phase::answer(self.triggers);
                return self.accept(token);
            }
            Phase::Ended => {}
            Phase::Bound if self.vocabulary.trie.eos_tokens().contains(&token) => self.phase = Phase::Ended,
            Phase::Bound => self.matcher.consume_token(token).map_err(GrammarError::new)?,
            Phase::Reasoning => self.watch(token, &[END_THINK], Phase::answer(self.triggers))?,
            Phase::Prose => self.watch(token, self.triggers, Phase::Bound)?,
        }
        Ok(())
    }

    /// Markers are found in the text, as the parser finds them, since a model may spell one with several tokens.
    fn watch(&mut self, token: TokenId, markers: &[&str], next: Phase) -> Result<(), GrammarError> {
        self.recent.extend_from_slice(self.vocabulary.tokenizer.bytes(token));
        let ends_a_marker = |&end: &usize| markers.iter().any(|marker| self.recent[..end].ends_with(marker.as_bytes()));
        let Some(end) = (1..=self.recent.len()).find(ends_a_marker) else {
            let longest = markers.iter().map(|marker| marker.len()).max().unwrap_or(0);
            self.recent.drain(..self.recent.len().saturating_sub(longest));
            return Ok(());
        };
        self.phase = next;
        let after_marker = std::mem::take(&mut self.recent).split_off(end);
        self.vocabulary.trie.greedy_tokenize(&after_marker).into_iter().try_for_each(|token| self.accept(token))
    }
}

fn to_mask(allowed: &SimpleVob) -> Mask {
    allowed.as_slice()[..allowed.len().div_ceil(32)].into()
}
