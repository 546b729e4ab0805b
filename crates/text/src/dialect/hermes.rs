//! Hermes, which Qwen2.5 and Qwen3 speak too: each call is a JSON object in a `<tool_call>` element.

use super::{CallIds, Description, Syntax};

pub(super) const TOOL_CALL: &str = "<tool_call>";
pub(super) const END_TOOL_CALL: &str = "</tool_call>";

pub(super) const HERMES: Description = Description {
    names: &["hermes"],
    is_shown_by: |clues| (clues.has)(TOOL_CALL),
    successor: None,
    ids: CallIds::Any,
    syntax: Syntax {
        opener: TOOL_CALL,
        open: "\n",
        after_arguments: "}\n</tool_call>",
        separator: "\n<tool_call>\n",
        close: "",
        markers: &[TOOL_CALL, END_TOOL_CALL],
        openers: &[TOOL_CALL],
        filler: &[TOOL_CALL, END_TOOL_CALL],
        ..Syntax::JSON_LIST
    },
};
