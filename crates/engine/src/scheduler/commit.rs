//! Applies what a step gave: its tokens to the sequences, and its time to the estimates of cost.

use std::time::Duration;

use octavo_protocol::{DeviceError, RowOutput};

use super::cost::{CostModel, SHORTEST_CHUNK};
use super::drafts::Drafter;
use super::rank::RankScheduler;
use super::running::Exit;
use super::{Scheduler, SequenceKey, StepInFlight};
use crate::request::Finish;

impl Scheduler {
    /// Applies the outputs of the oldest step in flight, which kept the device busy for `time`.
    pub(crate) fn commit(&mut self, outputs: Vec<RowOutput>, time: Duration) -> Result<(), DeviceError> {
        let step = self.in_flight.pop_front().expect("a step is in flight");
        self.learn_time(&step, time);
        if outputs.len() != step.keys.len() {
            let message = format!("the device returned {} rows for a step of {}", outputs.len(), step.keys.len());
            return Err(DeviceError(message));
        }
        for (key, output) in step.keys.into_iter().zip(outputs) {
            let rank = &mut self.ranks[key.dp_rank];
            match rank.commit_row(key, output, &mut self.drafter)? {
                Some(finish) => rank.end(key, Some(finish)),
                None => rank.release_if_left(key),
            }
        }
        self.ranks.iter_mut().for_each(|rank| rank.pool.send_events());
        Ok(())
    }

    fn learn_time(&mut self, &StepInFlight { load, drafts, .. }: &StepInFlight, time: Duration) {
        self.step_stats.count_time(time);
        self.hold.iter_mut().for_each(|hold| hold.note_step(time.as_secs_f64()));
        let seconds = Some(time.as_secs_f64()).filter(|&seconds| seconds > 0.0);
        if let Some(seconds) = seconds.filter(|_| load.prefill_tokens >= SHORTEST_CHUNK) {
            self.cost.get_or_insert_with(|| CostModel::new(load, seconds)).learn(load, seconds);
        }
        // Launching a prefill can keep the host from seeing the step before it end.
        let only_decodes = self.in_flight.iter().map(|next| next.load).chain([load]).all(|it| it.prefill_tokens == 0);
        if only_decodes {
            self.decode_time = time;
            self.late_planning.note_decodes(load, time);
        }
        self.drafter.note_step(load, drafts, seconds.filter(|_| only_decodes));
    }
}

impl RankScheduler {
    fn commit_row(
        &mut self,
        key: SequenceKey,
        output: RowOutput,
        drafter: &mut Drafter,
    ) -> Result<Option<Finish>, DeviceError> {
        let running = self.running.get_mut(&key).expect("a sequence runs until its rows have committed");
        let pending = running.rows_in_flight.pop_front().expect("the row is in flight");
        if running.exit == Some(Exit::Ended) {
            return Ok(None);
        }
        pending.check(&output, self.capacity.vocabulary)?;
        if output.not_finite {
            self.stats.not_finite += 1;
            running.forget_pages(&mut self.pool, &self.capacity);
            return Ok(Some(Finish::Failed(self.guard.note_failure(&running.sequence)?.into())));
        }
        let sampled = output.sampled.len();
        let verified = running.drafts_of(&pending).len();
        let finish = running.accept(pending, output, &self.capacity, &mut self.pool);
        if sampled > 0 {
            self.guard.note_good_token();
            self.stats.count_drafts(verified, verified.min(sampled - 1));
        }
        if sampled > 0 && finish.is_none() {
            drafter.note_row(running, verified, sampled);
            if running.sequence.awaits_mask() {
                running.ask_for_mask();
            }
        }
        Ok(finish)
    }
}
