//! The rule for what a request may carry that octavo cannot honour.
//!
//! What leaves the reply a right answer to the request is passed over, with one line in the log: a hint, or a tool that
//! only the API's own maker could run. Anything else is refused by name.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Mutex;

use crate::error::ApiError;

/// Logs once for each name, and for only so many names, so that clients cannot fill the log.
pub(crate) fn pass_over(kind: &'static str, name: &str) {
    static LOGGED: Mutex<BTreeSet<(&str, String)>> = Mutex::new(BTreeSet::new());
    let name = &name[..name.floor_char_boundary(64)];
    if LOGGED.lock().is_ok_and(|mut logged| logged.len() < 256 && logged.insert((kind, name.to_owned()))) {
        tracing::info!("ignoring the {kind} {name:?}, here and from now on");
    }
}

pub(crate) fn refuse(field: impl Display, kind: &str, name: &str, advice: &str) -> ApiError {
    ApiError::invalid(field, format!("the {kind} `{name}` is not supported; {advice}"))
}

pub(crate) fn refuse_content(field: impl Display, name: &str) -> ApiError {
    refuse(field, "content type", name, "this server takes text, and no images, audio or files")
}
