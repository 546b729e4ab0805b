//! Keeps a rank's stream short of full.
//!
//! A launch into a full stream blocks inside the driver, where it can hold up another rank's thread, whose launches the
//! queued collectives are waiting for. So a rank that is far ahead of its GPU waits here instead.

use std::collections::VecDeque;
use std::time::Duration;

use crate::driver::{Event, Launch, Launcher, Stream};
use crate::error::Result;

/// A stream holds about 1,024 launches, and this many batches leave room for copies and events.
const BATCH_LAUNCHES: usize = 256;
const QUEUED_BATCHES: usize = 3;

#[derive(Default)]
pub(super) struct Throttle {
    /// The end of each whole batch that may still be queued, oldest first.
    batch_ends: VecDeque<Event>,
    launches_in_batch: usize,
}

impl Throttle {
    pub(super) fn run(
        &mut self,
        launcher: &Launcher,
        stream: &Stream,
        mut launches: &[Launch],
        deadline: Duration,
    ) -> Result<()> {
        while let Some(rest_of_batch) = launches.split_off(..BATCH_LAUNCHES - self.launches_in_batch) {
            launcher.run(rest_of_batch)?;
            self.launches_in_batch = 0;
            let end = Event::new()?;
            stream.record(&end)?;
            self.batch_ends.push_back(end);
            for oldest in self.batch_ends.drain(..self.batch_ends.len().saturating_sub(QUEUED_BATCHES - 1)) {
                oldest.wait_with(launcher.nccl, deadline)?;
            }
        }
        self.launches_in_batch += launches.len();
        launcher.run(launches)
    }
}
