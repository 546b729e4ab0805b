//! Kimi-K2: markers around each call, which is named by its id, `functions.NAME:INDEX`.

use super::{CallIds, Description, Head, Syntax};

const SECTION_BEGIN: &str = "<|tool_calls_section_begin|>";
const SECTION_END: &str = "<|tool_calls_section_end|>";
const CALL_BEGIN: &str = "<|tool_call_begin|>";
const ARGUMENTS_BEGIN: &str = "<|tool_call_argument_begin|>";
const CALL_END: &str = "<|tool_call_end|>";

pub(super) const KIMI: Description = Description {
    names: &["kimi_k2"],
    is_shown_by: |clues| (clues.has)(SECTION_BEGIN),
    successor: None,
    ids: CallIds::Numbered,
    syntax: Syntax {
        opener: SECTION_BEGIN,
        open: "",
        before_name: "<|tool_call_begin|>functions.",
        before_arguments: ARGUMENTS_BEGIN,
        after_arguments: CALL_END,
        separator: "",
        close: SECTION_END,
        markers: &[SECTION_BEGIN, SECTION_END, CALL_BEGIN, ARGUMENTS_BEGIN, CALL_END],
        openers: &[SECTION_BEGIN],
        filler: &[CALL_BEGIN, CALL_END, SECTION_END],
        head: Head::Numbered,
        name_ends: "",
        parameters: None,
    },
};
