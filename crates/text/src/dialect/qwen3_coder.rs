//! Qwen3-Coder: in each `<tool_call>`, `<function=NAME>` and `<parameter=KEY>` elements, with values on their own lines.

use super::hermes::{END_TOOL_CALL, HERMES, TOOL_CALL};
use super::{Description, Head, ParameterTags, Syntax};

const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";

pub(super) const QWEN3_CODER: Description = Description {
    names: &["qwen3_coder", "qwen3_xml"],
    // Its vocabulary is Qwen3's.
    is_shown_by: |clues| (clues.has)(TOOL_CALL) && clues.template.contains(PARAMETER),
    syntax: Syntax {
        before_name: FUNCTION,
        before_arguments: ">\n",
        after_arguments: "</function>\n</tool_call>",
        filler: &[TOOL_CALL, END_TOOL_CALL, END_FUNCTION],
        head: Head::Bare { before: &[FUNCTION], after: ">" },
        name_ends: ">",
        parameters: Some(ParameterTags {
            before_key: PARAMETER,
            after_key: ">",
            marks: None,
            before_value: "",
            padding: "\n",
            end_tag: "</parameter>",
            gap: "\n",
            if_none: "",
            call_ends: &[END_FUNCTION, END_TOOL_CALL],
        }),
        ..HERMES.syntax
    },
    ..HERMES
};
