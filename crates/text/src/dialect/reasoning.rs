//! How a reply marks its reasoning.

use std::str::FromStr;

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";

/// Where one reply's reasoning is, given its prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Thinking {
    #[default]
    Never,
    /// The reply reasons if it opens with `<think>`.
    Maybe,
    /// As `Maybe`, and a newline may come before the tag.
    MaybeOnNewLine,
    /// The reply reasons from its first token.
    Already,
    /// The reply is Harmony's messages, and starts in a header.
    Channels,
}

impl Thinking {
    /// What a reply may open its reasoning with.
    pub(crate) fn openings(self) -> &'static [&'static str] {
        if self == Self::MaybeOnNewLine { &[THINK, "\n<think>"] } else { &[THINK] }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningFormat {
    /// Tags stay in the content.
    Off,
    /// Reasoning starts at a `<think>`, in the prompt's last words or the reply's first.
    Tagged,
    /// Everything before `</think>` is reasoning, even with no opening tag.
    Leading,
    /// Harmony's `analysis` channel.
    Channels,
}

/// vLLM's values of `--reasoning-parser`, and `none`.
const NAMES: [(&str, ReasoningFormat); 10] = [
    ("deepseek_r1", ReasoningFormat::Leading),
    ("deepseek_v3", ReasoningFormat::Tagged),
    ("deepseek_v4", ReasoningFormat::Tagged),
    ("glm45", ReasoningFormat::Tagged),
    ("glm47", ReasoningFormat::Tagged),
    ("kimi_k2", ReasoningFormat::Tagged),
    ("minimax_m2", ReasoningFormat::Tagged),
    ("openai_gptoss", ReasoningFormat::Channels),
    ("qwen3", ReasoningFormat::Tagged),
    ("none", ReasoningFormat::Off),
];

impl FromStr for ReasoningFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        NAMES.into_iter().find_map(|(known, format)| (known == name).then_some(format)).ok_or_else(|| {
            format!("unknown reasoning parser `{name}`; use one of {}", NAMES.map(|(known, _)| known).join(", "))
        })
    }
}
