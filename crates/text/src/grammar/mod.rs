//! Structured output: which tokens may come next, by llguidance.
//!
//! A grammar binds the answer only. Until the reasoning ends, a reply may hold anything but an end token.
//!
//! Nothing here bounds llguidance's time, memory or stack. A [`GrammarSetup`] and a [`Grammar`] are plain data, so that a
//! caller can hand them to a process that it can end.

mod flatten;
mod gbnf;
mod harmony;
mod lark;
mod schema;
mod sets;
mod tags;

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::TextModel;
use crate::chat::Chat;
use crate::dialect::{END_THINK, ReplyLayout, THINK, Thinking};
use crate::tokenizer::{TokenId, TokenTable};
pub use flatten::lark_to_regex;
use harmony::{Body, Channels};
use lark::Lark;
use schema::{MAX_PROPERTIES, Schema};
use sets::{SetTokens, SetWatch};

/// One bit a token, set where the token is allowed.
type Mask = Arc<[u32]>;

/// What a reply's content must be.
#[derive(Clone, Debug)]
pub enum Answer {
    /// JSON that fits this schema.
    Json(Map<String, Value>),
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in Lark's notation or in GBNF.
    Grammar(String),
    /// xgrammar's structural tag, in either of its forms.
    StructuralTag(Map<String, Value>),
}

/// What may stand between the tokens of JSON under a schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum JsonWhitespace {
    #[default]
    Free,
    Compact,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct GrammarError(String);

impl GrammarError {
    /// llguidance points into the grammar and quotes it, which is of no help where we wrote it.
    fn new(cause: impl ToString) -> Self {
        let cause = cause.to_string();
        if cause.contains("u16::MAX") {
            return Self("is too large to compile".into());
        }
        let first = cause.lines().next().unwrap_or_default();
        let first = first.split_once("failed to compile JSON schema: ").map_or(first, |(_, reason)| reason);
        let start = first.find("invalid regex").unwrap_or(0);
        let detail = cause.lines().skip(1).find_map(|line| line.strip_prefix("error:")).unwrap_or_default();
        Self([&first[start..], detail].concat())
    }
}

/// What a request demands of a reply, not yet compiled.
#[derive(Serialize, Deserialize)]
pub struct Grammar {
    lark: Lark,
    thinking: Thinking,
    /// The answer is free until one of these. With none, the grammar binds all of it.
    triggers: Arc<[String]>,
    channels: Option<Channels>,
}

impl Grammar {
    /// The grammar of a text completion, which has no reasoning and no calls.
    pub fn for_answer(answer: &Answer, model: &TextModel) -> Result<Self, GrammarError> {
        let lark = lark::answer(answer, &model.tokenizer, model.json_whitespace)?;
        Ok(Self { lark, thinking: Thinking::Never, triggers: Arc::default(), channels: None })
    }

    /// The grammar of a chat's reply, or none if the reply may be anything. A forced call outranks `answer`.
    pub fn for_chat(
        chat: &Chat,
        layout: ReplyLayout,
        answer: Option<&Answer>,
        model: &TextModel,
    ) -> Result<Option<Self>, GrammarError> {
        let is_picky = chat.allowed_tools.is_some() || chat.tools.iter().any(|tool| tool.strict);
        if answer.is_none() && !(layout.tools.is_some() && (layout.must_call || is_picky)) {
            return Ok(None);
        }
        if layout.thinking == Thinking::Channels {
            let (lark, channels) = Channels::grammar(chat, layout, answer, model)?;
            return Ok(Some(Self {
                lark,
                thinking: layout.thinking,
                triggers: Arc::default(),
                channels: Some(channels),
            }));
        }
        let grammar = |lark: Lark, triggers: &[&str]| {
            let triggers = triggers.iter().map(|&trigger| trigger.into()).collect();
            Ok(Some(Self { lark, thinking: layout.thinking, triggers, channels: None }))
        };
        let whitespace = model.json_whitespace;
        let alone = |answer| grammar(lark::answer(answer, &model.tokenizer, whitespace)?, &[]);
        let Some(syntax) = layout.tools.map(|dialect| dialect.syntax()) else { return answer.map_or(Ok(None), alone) };
        let calls = || lark::Calls::new(chat, syntax, &model.tokenizer);
        match answer {
            _ if layout.must_call => grammar(calls().alone(), &[]),
            // Such a tag is how a client spells out the calls itself.
            Some(tag @ Answer::StructuralTag(_)) => alone(tag),
            Some(answer) => grammar(calls().or(answer, whitespace)?, &[]),
            None if syntax.opener.is_empty() => {
                grammar(calls().or(&Answer::Regex(r"\s*[^\s{](?s:.*)".into()), whitespace)?, &[])
            }
            None => grammar(calls().after_opener(), syntax.openers),
        }
    }
}

/// What grammars need to know of a model.
#[derive(Serialize, Deserialize)]
pub struct GrammarSetup {
    table: TokenTable,
    end_tokens: Vec<TokenId>,
    think: Option<TokenId>,
    newline: Option<TokenId>,
    whitespace: JsonWhitespace,
}

impl GrammarSetup {
    /// `width` is that of the model's logits, which may differ from the tokenizer's size.
    pub fn new(model: &TextModel, width: usize) -> Self {
        let mut table = model.tokenizer.table.clone();
        table.0.resize(width, Vec::new());
        let end_tokens = model.end_tokens.iter().copied().filter(|&token| (token as usize) < width).collect();
        let newline = model.tokenizer.spell("\n").pop();
        Self { table, end_tokens, think: model.tokenizer.id_of(THINK), newline, whitespace: model.json_whitespace }
    }
}

/// Compiles grammars for one model. Making it takes some tenths of a second on a large vocabulary.
pub struct Grammars {
    factory: ParserFactory,
    whitespace: JsonWhitespace,
    think: Option<TokenId>,
    newline: Option<TokenId>,
    vocabulary: Arc<Vocabulary>,
}

struct Vocabulary {
    trie: TokTrie,
    table: Arc<TokenTable>,
    any_token: Mask,
    any_but_end: Mask,
    set_tokens: SetTokens,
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
    pub fn new(setup: GrammarSetup) -> Result<Self, GrammarError> {
        let GrammarSetup { table, end_tokens: ends, think, newline, whitespace } = setup;
        let end = *ends.first().ok_or_else(|| GrammarError::new("this model has no end-of-sequence token"))?;
        let trie = TokTrie::from(&TokRxInfo::new(table.0.len() as u32, end), &table.0).with_eos_tokens(&ends);

        let mut allowed = SimpleVob::from_slice(&table.0.iter().map(|bytes| !bytes.is_empty()).collect::<Vec<_>>());
        let any_token = to_mask(&allowed);
        ends.iter().for_each(|&token| allowed.disallow_token(token));
        let any_but_end = to_mask(&allowed);

        let table = Arc::new(table);
        let set_tokens = SetTokens::new(table.clone());
        let vocabulary = Arc::new(Vocabulary { trie, table, any_token, any_but_end, set_tokens });
        let mut factory = ParserFactory::new_simple(&(vocabulary.clone() as TokEnv)).map_err(GrammarError::new)?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // Each optional property takes four items, and a reply fails midway if they run out.
        limits.max_items_in_row = 8 * MAX_PROPERTIES;
        Ok(Self { factory, whitespace, think, newline, vocabulary })
    }

    /// A schema that does not compile is searched for the keywords at fault, until `is_late`.
    pub fn compile(&self, mut grammar: Grammar, is_late: &dyn Fn() -> bool) -> Result<Constraint, GrammarError> {
        grammar.lark.schemas.iter().try_for_each(Schema::check_width)?;
        let matcher = self.matcher(&mut grammar.lark, is_late)?;
        let with_sets = grammar.lark.schemas.into_iter().filter(|schema| schema.has_sets());
        let sets = with_sets.filter_map(|schema| Some(SetWatch::new(schema.source, &schema.head?))).collect();
        let phase = match (grammar.thinking, self.think) {
            _ if let Some(channels) = grammar.channels => Phase::Header(channels),
            (Thinking::Already, _) => Phase::Reasoning,
            (Thinking::Maybe, Some(think)) => Phase::First { think, newline: None },
            (Thinking::MaybeOnNewLine, Some(think)) if (think as usize) < self.vocabulary.table.0.len() => {
                Phase::First { think, newline: self.newline }
            }
            _ => Phase::answer(&grammar.triggers),
        };
        let vocabulary = self.vocabulary.clone();
        Ok(Constraint { vocabulary, matcher, sets, triggers: grammar.triggers, phase, recent: Vec::new() })
    }

    fn matcher(&self, lark: &mut Lark, is_late: &dyn Fn() -> bool) -> Result<Matcher, GrammarError> {
        let parse = |text: String| {
            let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(text)));
            // Brings out a bad grammar now, even if it will bind only after the reasoning.
            matcher.compute_mask_or_eos().map_err(GrammarError::new)?;
            Ok(matcher)
        };
        let first_try = lark.text(self.whitespace).and_then(parse);
        if first_try.is_ok() || lark.schemas.is_empty() {
            return first_try;
        }
        for schema in &mut lark.schemas {
            schema.repair(self.whitespace, is_late, |rule| parse(format!("start: {rule}")).map(drop))?;
        }
        lark.text(self.whitespace).and_then(parse)
    }
}

#[derive(Clone, Copy)]
enum Phase {
    /// The first token may open the reasoning, or be the newline before that.
    First {
        think: TokenId,
        newline: Option<TokenId>,
    },
    /// That newline has come in place of a bound answer, so the reasoning must open.
    Opening {
        think: TokenId,
    },
    Reasoning,
    /// The answer is free text until a trigger comes.
    Prose,
    Bound,
    /// The grammar binds one of Harmony's headers.
    Header(Channels),
    Aside(Channels),
    FreeAnswer(Channels),
    /// An end token has come, and the request asked to go on.
    Ended,
}

impl Phase {
    fn answer(triggers: &[String]) -> Self {
        if triggers.is_empty() { Self::Bound } else { Self::Prose }
    }
}

/// One reply's place in a grammar. Its methods compute, for a millisecond or more on a hard grammar.
/// Copies share their lexer, and a lock on it.
#[derive(Clone)]
pub struct Constraint {
    vocabulary: Arc<Vocabulary>,
    matcher: Matcher,
    sets: Vec<SetWatch>,
    triggers: Arc<[String]>,
    phase: Phase,
    /// The last free bytes, in which the marker that ends the phase may have begun.
    recent: Vec<u8>,
}

impl Constraint {
    /// The tokens that may come next: token `t` is bit `t % 32` of word `t / 32`.
    pub fn mask(&mut self) -> Result<Mask, GrammarError> {
        Ok(match self.phase {
            Phase::Reasoning => self.vocabulary.any_but_end.clone(),
            Phase::Prose => self.vocabulary.any_token.clone(),
            Phase::First { .. } if !self.triggers.is_empty() => self.vocabulary.any_token.clone(),
            Phase::Opening { think } => {
                let mut allowed = self.vocabulary.trie.alloc_token_set();
                allowed.allow_token(think);
                to_mask(&allowed)
            }
            Phase::Ended => to_mask(&self.vocabulary.trie.eos_token_set()),
            Phase::Aside(channels) => channels.restrict(&self.vocabulary.any_but_end, true),
            Phase::FreeAnswer(channels) => channels.restrict(&self.vocabulary.any_token, false),
            Phase::First { .. } | Phase::Header(_) | Phase::Bound => {
                let mut allowed = self.matcher.compute_mask_or_eos().map_err(GrammarError::new)?;
                for set in &self.sets {
                    set.restrict(&mut allowed, &self.matcher, &self.vocabulary.set_tokens)?;
                }
                if let Phase::First { think, newline } = self.phase
                    && (think as usize) < allowed.len()
                {
                    newline.into_iter().chain([think]).for_each(|token| allowed.allow_token(token));
                }
                to_mask(&allowed)
            }
        })
    }

    pub fn accept(&mut self, token: TokenId) -> Result<(), GrammarError> {
        match self.phase {
            Phase::First { think, .. } if token == think => self.phase = Phase::Reasoning,
            Phase::First { think, newline } if newline == Some(token) => {
                let is_bound = self.triggers.is_empty();
                self.phase = if is_bound { Phase::Opening { think } } else { Phase::First { think, newline: None } };
            }
            Phase::Opening { .. } => self.phase = Phase::Reasoning,
            Phase::First { .. } => {
                self.phase = Phase::answer(&self.triggers);
                return self.accept(token);
            }
            Phase::Ended => {}
            Phase::Bound if self.vocabulary.trie.eos_tokens().contains(&token) => self.phase = Phase::Ended,
            Phase::Bound => self.consume(token)?,
            Phase::Header(channels) if token == channels.message => {
                self.consume(token)?;
                self.phase = match channels.body_after(&std::mem::take(&mut self.recent)) {
                    Body::Aside => Phase::Aside(channels),
                    Body::FreeAnswer => Phase::FreeAnswer(channels),
                    Body::Bound => Phase::Bound,
                };
            }
            Phase::Header(_) => {
                self.consume(token)?;
                self.recent.extend_from_slice(self.vocabulary.table.bytes(token));
            }
            Phase::Aside(channels) if token == channels.end => {
                self.consume(token)?;
                self.phase = Phase::Header(channels);
            }
            Phase::Aside(_) | Phase::FreeAnswer(_) => {}
            Phase::Reasoning => self.watch(token, &[END_THINK], Phase::answer(&self.triggers))?,
            Phase::Prose => self.watch(token, &self.triggers.clone(), Phase::Bound)?,
        }
        Ok(())
    }

    fn consume(&mut self, token: TokenId) -> Result<(), GrammarError> {
        self.matcher.consume_token(token).map_err(GrammarError::new)?;
        self.sets.iter_mut().try_for_each(|set| set.accept(self.vocabulary.table.bytes(token)))
    }

    /// Markers are found in the text, as the parser finds them, since a model may spell one with several tokens.
    fn watch(&mut self, token: TokenId, markers: &[impl AsRef<[u8]>], next: Phase) -> Result<(), GrammarError> {
        self.recent.extend_from_slice(self.vocabulary.table.bytes(token));
        let ends_a_marker = |&end: &usize| markers.iter().any(|marker| self.recent[..end].ends_with(marker.as_ref()));
        let Some(end) = (1..=self.recent.len()).find(ends_a_marker) else {
            let longest = markers.iter().map(|marker| marker.as_ref().len()).max().unwrap_or(0);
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
