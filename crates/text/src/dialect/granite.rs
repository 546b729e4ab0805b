//! Granite 3: a marker and a JSON list.

use super::hermes::TOOL_CALL;
use super::{CallIds, Description, Syntax};

const MARKER: &str = "<|tool_call|>";

pub(super) const GRANITE: Description = Description {
    names: &["granite"],
    is_shown_by: |clues| (clues.has)(MARKER),
    successor: None,
    ids: CallIds::Any,
    syntax: Syntax { opener: MARKER, markers: &[MARKER], openers: &[MARKER, TOOL_CALL], ..Syntax::JSON_LIST },
};
