//! Harmony, which GPT-OSS speaks. A reply is a series of messages, `<|start|>` HEADER `<|message|>` TEXT `<|end|>`, and
//! the prompt ends inside the first header. A header's channel and recipient say what its text is.
//!
//! Since reasoning and calls are both messages, the parser, the grammar and the prompt each have a `harmony.rs`.

use super::{CallIds, Description, Head, Syntax};

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const END: &str = "<|end|>";
/// These two close a message and the turn.
pub(crate) const CALL: &str = "<|call|>";
pub(crate) const RETURN: &str = "<|return|>";
pub(crate) const MARKERS: [&str; 7] = [START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN];

pub(crate) const ROLE: &str = "assistant";
/// The channel of reasoning.
pub(crate) const ANALYSIS: &str = "analysis";
/// The channel of calls, and of what the model tells the user before them.
pub(crate) const COMMENTARY: &str = "commentary";
pub(crate) const FINAL: &str = "final";

pub(super) const HARMONY: Description = Description {
    names: &["openai"],
    is_shown_by: |clues| (clues.has)(CHANNEL) && (clues.has)(MESSAGE),
    successor: None,
    ids: CallIds::Any,
    // A call as the models write it. Their template puts the recipient before the channel.
    syntax: Syntax {
        opener: "",
        open: "",
        before_name: "<|channel|>commentary to=functions.",
        before_arguments: " <|constrain|>json<|message|>",
        after_arguments: "",
        separator: "<|call|><|start|>assistant",
        close: "",
        markers: &MARKERS,
        openers: &[],
        filler: &[],
        head: Head::Bare { before: &[], after: MESSAGE },
        name_ends: " ",
        parameters: None,
    },
};
