//! How each family of models marks its reasoning and writes its tool calls.
//!
//! The prompt writer, the parser and the grammars all take their spelling from here.

use std::str::FromStr;

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";

const CALLS_BEGIN: &str = "<｜tool▁calls▁begin｜>";
const CALLS_END: &str = "<｜tool▁calls▁end｜>";
const CALL_BEGIN: &str = "<｜tool▁call▁begin｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const CALL_SEP: &str = "<｜tool▁sep｜>";
const TOOL_CALLS: &str = "[TOOL_CALLS]";
const ARGS: &str = "[ARGS]";
const PYTHON_TAG: &str = "<|python_tag|>";
const GRANITE_CALL: &str = "<|tool_call|>";
const TOOL_CALL: &str = "<tool_call>";
const END_TOOL_CALL: &str = "</tool_call>";

/// What to look for in one reply. The default finds plain text only.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReplyLayout {
    pub(crate) thinking: Thinking,
    /// No tag has opened the reasoning, so a reply that never closes it was an answer all along.
    pub(crate) unopened: bool,
    pub(crate) tools: Option<ToolFormat>,
    /// Calls after the first are dropped.
    pub(crate) one_call: bool,
}

impl ReplyLayout {
    /// A reply may hold these as special tokens, which the parser must see.
    pub(crate) fn markers(&self) -> impl Iterator<Item = &'static str> {
        let thinking: &[_] = if self.thinking == Thinking::Never { &[] } else { &[THINK, END_THINK] };
        thinking.iter().chain(self.tools.map_or(&[][..], |format| format.syntax().markers)).copied()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Thinking {
    #[default]
    Never,
    /// The reply reasons if it opens with `<think>`.
    Maybe,
    /// The reply reasons from its first token.
    Already,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningFormat {
    /// Tags stay in the content.
    Off,
    /// Reasoning starts at a `<think>`, in the prompt's last words or the reply's first.
    Tagged,
    /// Everything before `</think>` is reasoning, even with no opening tag.
    Leading,
}

impl FromStr for ReasoningFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "none" => Ok(Self::Off),
            "deepseek_v3" | "qwen3" => Ok(Self::Tagged),
            "deepseek_r1" => Ok(Self::Leading),
            _ => Err(format!("unknown reasoning parser `{name}`; use deepseek_r1, deepseek_v3, qwen3 or none")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolFormat {
    /// DeepSeek-V3 and R1.
    DeepSeekV3,
    DeepSeekV31,
    Mistral,
    /// Mistral from tokenizer version 11 on, which has an `[ARGS]` token.
    MistralV11,
    Llama,
    Granite,
    Hermes,
}

impl FromStr for ToolFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "deepseek_v3" => Ok(Self::DeepSeekV3),
            "deepseek_v31" => Ok(Self::DeepSeekV31),
            "mistral" => Ok(Self::Mistral),
            "llama3_json" => Ok(Self::Llama),
            "granite" => Ok(Self::Granite),
            "hermes" => Ok(Self::Hermes),
            _ => Err(format!(
                "unknown tool call parser `{name}`; use deepseek_v3, deepseek_v31, mistral, llama3_json, granite \
                 or hermes"
            )),
        }
    }
}

/// Calls are written as `opener open CALL separator CALL … close`, and each `CALL` as
/// `before_name NAME before_arguments JSON after_arguments`.
pub(crate) struct Syntax {
    pub opener: &'static str,
    pub open: &'static str,
    pub before_name: &'static str,
    pub before_arguments: &'static str,
    pub after_arguments: &'static str,
    pub separator: &'static str,
    pub close: &'static str,
    /// The parts of this syntax that a vocabulary may hold as single tokens.
    pub markers: &'static [&'static str],
    /// The parser takes any of these as the start of calls, since models are looser than their templates.
    pub openers: &'static [&'static str],
    /// The parser skips these and whitespace between calls, in any order.
    pub filler: &'static [&'static str],
    /// How the parser finds a call's name.
    pub head: Head,
}

pub(crate) enum Head {
    /// A JSON object with a name and arguments.
    Object,
    /// A bare name between these words.
    Bare { before: &'static [&'static str], after: &'static str },
}

const JSON_LIST: Syntax = Syntax {
    opener: "",
    open: "[",
    before_name: "{\"name\": \"",
    before_arguments: "\", \"arguments\": ",
    after_arguments: "}",
    separator: ", ",
    close: "]",
    markers: &[],
    openers: &[],
    filler: &["[", ",", "]"],
    head: Head::Object,
};

const DEEPSEEK: Syntax = Syntax {
    opener: CALLS_BEGIN,
    open: "",
    before_name: CALL_BEGIN,
    before_arguments: CALL_SEP,
    after_arguments: CALL_END,
    separator: "",
    close: CALLS_END,
    markers: &[CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, CALL_SEP],
    openers: &[CALLS_BEGIN],
    filler: &[CALL_BEGIN, CALL_END, CALLS_END, "```"],
    head: Head::Bare { before: &[], after: CALL_SEP },
};

impl ToolFormat {
    /// Finds the format from the template, or from the vocabulary where the template never writes a call.
    pub(crate) fn detect(template: &str, has_token: impl Fn(&str) -> bool) -> Option<Self> {
        let by_marker = |has: &dyn Fn(&str) -> bool| match () {
            () if has(CALLS_BEGIN) && template.contains("```json") => Some(Self::DeepSeekV3),
            () if has(CALLS_BEGIN) => Some(Self::DeepSeekV31),
            () if has(TOOL_CALLS) => Some(Self::Mistral),
            () if has(GRANITE_CALL) => Some(Self::Granite),
            () if has(TOOL_CALL) => Some(Self::Hermes),
            () if has(PYTHON_TAG) || has("Environment: ipython") => Some(Self::Llama),
            () => None,
        };
        by_marker(&|marker| template.contains(marker)).or_else(|| by_marker(&has_token))
    }

    /// Chooses between Mistral's two formats, which share one parser name.
    pub(crate) fn for_vocabulary(self, has_token: impl Fn(&str) -> bool) -> Self {
        if self == Self::Mistral && has_token(ARGS) { Self::MistralV11 } else { self }
    }

    pub(crate) fn is_mistral(self) -> bool {
        matches!(self, Self::Mistral | Self::MistralV11)
    }

    /// A random id for a new call. Mistral's templates take only nine letters or digits.
    pub fn new_call_id(self) -> String {
        let random = |length| (0..length).map(|_| fastrand::alphanumeric()).collect::<String>();
        if self.is_mistral() { random(9) } else { format!("call_{}", random(24)) }
    }

    pub(crate) fn syntax(self) -> &'static Syntax {
        match self {
            Self::DeepSeekV3 => &Syntax {
                before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                before_arguments: "\n```json\n",
                after_arguments: "\n```<｜tool▁call▁end｜>",
                separator: "\n",
                head: Head::Bare { before: &["function", CALL_SEP], after: "```json" },
                ..DEEPSEEK
            },
            Self::DeepSeekV31 => &DEEPSEEK,
            Self::Mistral => {
                &Syntax { opener: TOOL_CALLS, markers: &[TOOL_CALLS], openers: &[TOOL_CALLS], ..JSON_LIST }
            }
            Self::MistralV11 => &Syntax {
                opener: TOOL_CALLS,
                open: "",
                before_name: "",
                before_arguments: ARGS,
                after_arguments: "",
                separator: TOOL_CALLS,
                close: "",
                markers: &[TOOL_CALLS, ARGS],
                openers: &[TOOL_CALLS],
                filler: &[TOOL_CALLS],
                head: Head::Bare { before: &[], after: ARGS },
            },
            Self::Llama => &Syntax {
                open: "",
                before_arguments: "\", \"parameters\": ",
                separator: "; ",
                close: "",
                markers: &[PYTHON_TAG],
                openers: &[PYTHON_TAG],
                filler: &[";"],
                ..JSON_LIST
            },
            Self::Granite => &Syntax {
                opener: GRANITE_CALL,
                markers: &[GRANITE_CALL],
                openers: &[GRANITE_CALL, TOOL_CALL],
                ..JSON_LIST
            },
            Self::Hermes => &Syntax {
                opener: TOOL_CALL,
                open: "\n",
                after_arguments: "}\n</tool_call>",
                separator: "\n<tool_call>\n",
                close: "",
                markers: &[TOOL_CALL, END_TOOL_CALL],
                openers: &[TOOL_CALL],
                filler: &[TOOL_CALL, END_TOOL_CALL],
                ..JSON_LIST
            },
        }
    }
}

impl Syntax {
    /// Pairs of a name and its arguments, as the model would write them.
    pub(crate) fn write<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
        let Self { opener, open, before_name, before_arguments, after_arguments, separator, close, .. } = self;
        let write = |(name, arguments)| format!("{before_name}{name}{before_arguments}{arguments}{after_arguments}");
        let calls = calls.into_iter().map(write).collect::<Vec<_>>().join(separator);
        format!("{opener}{open}{calls}{close}")
    }
}

/// The longest name of a tool, in bytes.
pub(crate) const MAX_NAME_BYTES: usize = 256;

/// Whether every format can write this as a tool's name and read it back.
pub(crate) fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.trim() == name && !name.contains(ends_name)
}

/// Whether a character ends a tool's name in some format.
pub(crate) fn ends_name(character: char) -> bool {
    character.is_control() || "<[{\"`\\".contains(character)
}
