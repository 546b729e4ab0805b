//! Llama 3.1 and 3.3: a reply that is a JSON object is a call, with or without a marker before it.

use super::{CallIds, Description, Syntax};

const PYTHON_TAG: &str = "<|python_tag|>";

pub(super) const LLAMA: Description = Description {
    names: &["llama3_json"],
    is_shown_by: |clues| (clues.has)(PYTHON_TAG) || (clues.has)("Environment: ipython"),
    successor: None,
    ids: CallIds::Any,
    syntax: Syntax {
        open: "",
        before_arguments: "\", \"parameters\": ",
        separator: "; ",
        close: "",
        markers: &[PYTHON_TAG],
        openers: &[PYTHON_TAG],
        filler: &[";"],
        ..Syntax::JSON_LIST
    },
};
