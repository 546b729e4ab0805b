//! Mistral: `[TOOL_CALLS]` and a JSON list, or from tokenizer version 11 on `[TOOL_CALLS]NAME[ARGS]{…}` for each call.

use super::{CallIds, Description, Dialect, Head, Syntax};

const TOOL_CALLS: &str = "[TOOL_CALLS]";
const ARGS: &str = "[ARGS]";

pub(super) const MISTRAL: Description = Description {
    names: &["mistral"],
    is_shown_by: |clues| (clues.has)(TOOL_CALLS),
    successor: Some(Dialect::MistralV11),
    ids: CallIds::NineCharacters,
    syntax: Syntax { opener: TOOL_CALLS, markers: &[TOOL_CALLS], openers: &[TOOL_CALLS], ..Syntax::JSON_LIST },
};

pub(super) const V11: Description = Description {
    names: &[],
    is_shown_by: |clues| (clues.has)(TOOL_CALLS) && (clues.has_token)(ARGS),
    successor: None,
    syntax: Syntax {
        open: "",
        before_name: "",
        before_arguments: ARGS,
        after_arguments: "",
        separator: TOOL_CALLS,
        close: "",
        markers: &[TOOL_CALLS, ARGS],
        filler: &[TOOL_CALLS],
        head: Head::Bare { before: &[], after: ARGS },
        ..MISTRAL.syntax
    },
    ..MISTRAL
};
