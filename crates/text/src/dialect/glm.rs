//! GLM: in each `<tool_call>`, a bare name and pairs of `<arg_key>` and `<arg_value>`. GLM-4.5 and 4.6 put each on a
//! line, and later models write no newlines.

use super::hermes::{END_TOOL_CALL, TOOL_CALL};
use super::{CallIds, Description, Dialect, Head, ParameterTags, Syntax};

const KEY: &str = "<arg_key>";
const END_KEY: &str = "</arg_key>";
const VALUE: &str = "<arg_value>";
const END_VALUE: &str = "</arg_value>";

const TAGS: ParameterTags = ParameterTags {
    before_key: KEY,
    after_key: END_KEY,
    marks: None,
    before_value: VALUE,
    padding: "",
    end_tag: END_VALUE,
    gap: "",
    if_none: "",
    call_ends: &[END_TOOL_CALL],
};

pub(super) const GLM47: Description = Description {
    names: &["glm47"],
    is_shown_by: |clues| clues.template.contains("</arg_key><arg_value>"),
    successor: None,
    ids: CallIds::Any,
    syntax: Syntax {
        opener: TOOL_CALL,
        open: "",
        before_name: "",
        before_arguments: "",
        after_arguments: END_TOOL_CALL,
        separator: TOOL_CALL,
        close: "",
        markers: &[TOOL_CALL, END_TOOL_CALL, KEY, END_KEY, VALUE, END_VALUE],
        openers: &[TOOL_CALL],
        filler: &[TOOL_CALL, END_TOOL_CALL],
        head: Head::Bare { before: &[], after: "" },
        // Nothing else tells a name from prose that mentions the tags.
        name_ends: " ",
        parameters: Some(TAGS),
    },
};

pub(super) const GLM45: Description = Description {
    names: &["glm45"],
    is_shown_by: |clues| (clues.has)(KEY),
    successor: Some(Dialect::Glm47),
    syntax: Syntax {
        before_arguments: "\n",
        separator: "\n<tool_call>",
        parameters: Some(ParameterTags { before_value: "\n<arg_value>", gap: "\n", ..TAGS }),
        ..GLM47.syntax
    },
    ..GLM47
};
