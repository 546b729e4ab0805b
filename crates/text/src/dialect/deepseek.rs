//! DeepSeek: markers around each call. V3 and R1 put the arguments in a code fence, and V3.1 does not.

use super::{CallIds, Description, Head, Syntax};

const CALLS_BEGIN: &str = "<｜tool▁calls▁begin｜>";
const CALLS_END: &str = "<｜tool▁calls▁end｜>";
const CALL_BEGIN: &str = "<｜tool▁call▁begin｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const CALL_SEP: &str = "<｜tool▁sep｜>";

pub(super) const V31: Description = Description {
    names: &["deepseek_v31"],
    is_shown_by: |clues| (clues.has)(CALLS_BEGIN),
    successor: None,
    ids: CallIds::Any,
    syntax: Syntax {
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
        name_ends: "",
        parameters: None,
    },
};

pub(super) const V3: Description = Description {
    names: &["deepseek_v3"],
    is_shown_by: |clues| (clues.has)(CALLS_BEGIN) && clues.template.contains("```json"),
    syntax: Syntax {
        before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        before_arguments: "\n```json\n",
        after_arguments: "\n```<｜tool▁call▁end｜>",
        separator: "\n",
        head: Head::Bare { before: &["function", CALL_SEP], after: "```json" },
        ..V31.syntax
    },
    ..V31
};
