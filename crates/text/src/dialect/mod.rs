//! One dialect for each way of writing reasoning and tool calls.
//!
//! A dialect's file says how it is recognised and how it is spelled. The prompt writer, the parser and the grammars all
//! work from that one description, so they cannot disagree.

mod deepseek;
mod dsml;
mod glm;
mod granite;
pub(crate) mod harmony;
mod hermes;
mod kimi;
mod llama;
mod minimax;
mod mistral;
mod qwen3_coder;
mod reasoning;
mod syntax;

use std::str::FromStr;

pub use reasoning::ReasoningFormat;
pub(crate) use reasoning::{END_THINK, THINK, Thinking};
pub(crate) use syntax::{
    FUNCTIONS, Head, MAX_NAME_BYTES, ParameterTags, Syntax, TypeMarks, is_key, is_name, numbered_id,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    /// DeepSeek-V3 and R1.
    DeepSeekV3,
    DeepSeekV31,
    DeepSeekV32,
    DeepSeekV4,
    Mistral,
    /// Mistral from tokenizer version 11 on, which has an `[ARGS]` token.
    MistralV11,
    Granite,
    Kimi,
    MiniMax,
    /// GLM-4.5 and 4.6.
    Glm45,
    /// GLM-4.7 and 5.
    Glm47,
    Qwen3Coder,
    /// Also Qwen2.5 and Qwen3.
    Hermes,
    Llama,
    /// GPT-OSS.
    Harmony,
}

pub(crate) struct Description {
    /// vLLM's values of `--tool-call-parser`.
    names: &'static [&'static str],
    is_shown_by: fn(&Clues) -> bool,
    /// A newer form that takes this one's place, also under its name, where the checkpoint shows it.
    successor: Option<Dialect>,
    pub ids: CallIds,
    pub syntax: Syntax,
}

/// The ids that a dialect's templates take for earlier calls.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallIds {
    Any,
    NineCharacters,
    /// `functions.NAME:INDEX`, counted through the conversation.
    Numbered,
    /// Any, since none is shown: results are put in the order of their calls.
    Positional,
}

/// What a checkpoint shows of its dialect.
struct Clues<'a> {
    template: &'a str,
    has_token: &'a dyn Fn(&str) -> bool,
    /// Looks for a marker: in the template, or on a second try in the vocabulary.
    has: &'a dyn Fn(&str) -> bool,
}

impl Dialect {
    /// In the order of detection: a dialect comes before any other whose markers it shares.
    pub(crate) const ALL: [Self; 15] = [
        Self::DeepSeekV32,
        Self::DeepSeekV4,
        Self::DeepSeekV3,
        Self::DeepSeekV31,
        Self::Mistral,
        Self::MistralV11,
        Self::Granite,
        Self::Kimi,
        Self::MiniMax,
        Self::Glm45,
        Self::Glm47,
        Self::Qwen3Coder,
        Self::Hermes,
        Self::Llama,
        Self::Harmony,
    ];

    pub(crate) fn description(self) -> &'static Description {
        match self {
            Self::DeepSeekV3 => &deepseek::V3,
            Self::DeepSeekV31 => &deepseek::V31,
            Self::DeepSeekV32 => &dsml::V32,
            Self::DeepSeekV4 => &dsml::V4,
            Self::Mistral => &mistral::MISTRAL,
            Self::MistralV11 => &mistral::V11,
            Self::Granite => &granite::GRANITE,
            Self::Kimi => &kimi::KIMI,
            Self::MiniMax => &minimax::MINIMAX,
            Self::Glm45 => &glm::GLM45,
            Self::Glm47 => &glm::GLM47,
            Self::Qwen3Coder => &qwen3_coder::QWEN3_CODER,
            Self::Hermes => &hermes::HERMES,
            Self::Llama => &llama::LLAMA,
            Self::Harmony => &harmony::HARMONY,
        }
    }

    pub(crate) fn syntax(self) -> &'static Syntax {
        &self.description().syntax
    }

    /// The dialect that the user named, or else the template's, or the vocabulary's if the template writes no call.
    pub(crate) fn find(named: Option<Self>, template: &str, has_token: &dyn Fn(&str) -> bool) -> Option<Self> {
        let in_template = Clues { template, has_token, has: &|marker| template.contains(marker) };
        let in_vocabulary = Clues { template, has_token, has: has_token };
        let shows = |clues: &Clues, dialect: &Self| (dialect.description().is_shown_by)(clues);
        let first_shown = |clues: &Clues| Self::ALL.into_iter().find(|dialect| shows(clues, dialect));
        let found = named.or_else(|| first_shown(&in_template)).or_else(|| first_shown(&in_vocabulary))?;
        let is_shown = |successor: &Self| shows(&in_template, successor) || shows(&in_vocabulary, successor);
        Some(found.description().successor.filter(is_shown).unwrap_or(found))
    }

    /// The id that the model itself gives a call, in a dialect that has such ids. `index` counts the earlier calls.
    pub fn own_call_id(self, name: &str, index: usize) -> Option<String> {
        (self.description().ids == CallIds::Numbered).then(|| numbered_id(name, index))
    }

    /// A random id for a new call.
    pub fn new_call_id(self) -> String {
        let random = |length| (0..length).map(|_| fastrand::alphanumeric()).collect::<String>();
        if self.description().ids == CallIds::NineCharacters { random(9) } else { format!("call_{}", random(24)) }
    }
}

impl FromStr for Dialect {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|dialect| dialect.description().names.contains(&name)).ok_or_else(|| {
            let names = Self::ALL.map(|dialect| dialect.description().names).concat();
            format!("unknown tool call parser `{name}`; use one of {}", names.join(", "))
        })
    }
}

/// What to look for in one reply. The default finds plain text only.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReplyLayout {
    pub(crate) thinking: Thinking,
    /// No tag has opened the reasoning, so a reply that never closes it was an answer all along.
    pub(crate) unopened: bool,
    pub(crate) tools: Option<Dialect>,
    /// Calls after the first are dropped.
    pub(crate) one_call: bool,
    /// A grammar allows no answer but calls.
    pub(crate) must_call: bool,
}

impl ReplyLayout {
    /// A reply may hold these as special tokens, which the parser must see.
    pub(crate) fn markers(&self) -> impl Iterator<Item = &'static str> {
        let thinking: &[_] = match self.thinking {
            Thinking::Never => &[],
            Thinking::Channels => &harmony::MARKERS,
            _ => &[THINK, END_THINK],
        };
        thinking.iter().chain(self.tools.map_or(&[][..], |dialect| dialect.syntax().markers)).copied()
    }
}
