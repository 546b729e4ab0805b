//! DSML, of DeepSeek-V3.2 and V4: elements like MiniMax's, with one token in every tag, and an attribute that says
//! whether a value is a string. The versions differ in the name of the element that holds the calls.

use super::{CallIds, Description, Head, ParameterTags, Syntax, TypeMarks};

const DSML: &str = "｜DSML｜";
const FUNCTION_CALLS: &str = "<｜DSML｜function_calls>";
const END_FUNCTION_CALLS: &str = "</｜DSML｜function_calls>";
const TOOL_CALLS: &str = "<｜DSML｜tool_calls>";
const END_TOOL_CALLS: &str = "</｜DSML｜tool_calls>";
const END_INVOKE: &str = "</｜DSML｜invoke>";

pub(super) const V32: Description = Description {
    names: &["deepseek_v32"],
    is_shown_by: |clues| (clues.has)(DSML) && clues.template.contains("function_calls"),
    successor: None,
    ids: CallIds::Any,
    syntax: Syntax {
        opener: FUNCTION_CALLS,
        open: "\n",
        before_name: "<｜DSML｜invoke name=\"",
        before_arguments: "\">\n",
        after_arguments: "</｜DSML｜invoke>\n",
        separator: "",
        close: END_FUNCTION_CALLS,
        markers: &[DSML],
        // The template puts the blank line back, so content that kept it would gain one in every turn.
        openers: &[FUNCTION_CALLS, TOOL_CALLS, "\n\n<｜DSML｜function_calls>", "\n\n<｜DSML｜tool_calls>"],
        filler: &[FUNCTION_CALLS, END_FUNCTION_CALLS, TOOL_CALLS, END_TOOL_CALLS, END_INVOKE],
        head: Head::Bare { before: &["<｜DSML｜invoke", "name=\""], after: "\">" },
        name_ends: "",
        parameters: Some(ParameterTags {
            before_key: "<｜DSML｜parameter name=\"",
            after_key: "\"",
            marks: Some(TypeMarks { string: " string=\"true\"", json: " string=\"false\"" }),
            before_value: ">",
            padding: "",
            end_tag: "</｜DSML｜parameter>",
            gap: "\n",
            if_none: "\n",
            call_ends: &[END_INVOKE, END_FUNCTION_CALLS, END_TOOL_CALLS],
        }),
    },
};

pub(super) const V4: Description = Description {
    names: &["deepseek_v4"],
    is_shown_by: |clues| (clues.has)(DSML),
    ids: CallIds::Positional,
    syntax: Syntax { opener: TOOL_CALLS, close: END_TOOL_CALLS, ..V32.syntax },
    ..V32
};
