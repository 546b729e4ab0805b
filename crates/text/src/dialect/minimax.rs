//! MiniMax-M2: one element holds all calls, as `<invoke name="NAME">` with `<parameter name="KEY">` elements.

use super::{CallIds, Description, Head, ParameterTags, Syntax};

const CALLS: &str = "<minimax:tool_call>";
const END_CALLS: &str = "</minimax:tool_call>";
const END_INVOKE: &str = "</invoke>";

pub(super) const MINIMAX: Description = Description {
    names: &["minimax_m2"],
    is_shown_by: |clues| (clues.has)(CALLS),
    successor: None,
    ids: CallIds::Any,
    syntax: Syntax {
        opener: CALLS,
        open: "\n",
        before_name: "<invoke name=\"",
        before_arguments: "\">\n",
        after_arguments: "</invoke>\n",
        separator: "",
        close: END_CALLS,
        markers: &[CALLS, END_CALLS],
        openers: &[CALLS],
        filler: &[CALLS, END_CALLS, END_INVOKE],
        head: Head::Bare { before: &["<invoke", "name=\""], after: "\">" },
        name_ends: "",
        parameters: Some(ParameterTags {
            before_key: "<parameter name=\"",
            after_key: "\">",
            marks: None,
            before_value: "",
            padding: "",
            end_tag: "</parameter>",
            gap: "\n",
            if_none: "",
            call_ends: &[END_INVOKE, END_CALLS],
        }),
    },
};
