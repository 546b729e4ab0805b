//! Warnings that any request could cause, so each kind is logged only now and then.

use std::collections::HashMap;
use std::fmt::Arguments;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const GAP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Warnings(Mutex<HashMap<&'static str, Instant>>);

impl Warnings {
    pub(crate) fn log(&self, kind: &'static str, message: Arguments) {
        let mut logged = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if logged.get(kind).is_none_or(|last| last.elapsed() > GAP) {
            logged.insert(kind, Instant::now());
            tracing::warn!("{message}");
        }
    }

    /// For a prompt of which only some pages could be pinned.
    pub(crate) fn check_room(&self, pinned: usize, wanted: usize) {
        if pinned < wanted {
            let problem = format!("the host pool holds {pinned} of a prompt's {wanted} pages");
            let fix = "raise --kv-offloading-size if this goes on";
            self.log("room", format_args!("{problem}, so the decode server prefills the rest; {fix}"));
        }
    }
}
