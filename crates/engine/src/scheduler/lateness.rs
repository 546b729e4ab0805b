//! Plans the next step as late as is safe, so that a request that comes during one step joins the very next.
//!
//! The device must not idle, so the wait rests on a time that the running step will surely take.

use std::collections::VecDeque;
use std::time::Duration;

use super::cost::Load;

/// The least of this many steps' times counts, since one may have been held up.
const REMEMBERED_STEPS: usize = 4;
/// Planning starts this much before that time is up: enough to queue the first launches of a step with a chunk.
const LEAD: Duration = Duration::from_millis(2);
const LEAD_SHARE: f64 = 0.1;

/// The latest steps that only decoded, and their times.
#[derive(Default)]
pub(super) struct LatePlanning(VecDeque<(Load, Duration)>);

impl LatePlanning {
    /// How long after a step with this load has begun the next should be planned.
    pub(super) fn delay(&self, load: Load) -> Duration {
        // A smaller batch saves at most its share of the time.
        let least_time = |&(earlier, time): &(Load, Duration)| {
            let share = |now: usize, then: usize| (now as f64 / then.max(1) as f64).min(1.0);
            let tokens = share(load.decode_tokens, earlier.decode_tokens);
            time.mul_f64(tokens.min(share(load.decode_context, earlier.decode_context)))
        };
        let least = self.0.iter().map(least_time).min().filter(|_| self.0.len() == REMEMBERED_STEPS);
        least.unwrap_or_default().mul_f64(1.0 - LEAD_SHARE).saturating_sub(LEAD)
    }

    pub(super) fn note_decodes(&mut self, load: Load, time: Duration) {
        // Such a step may have ended long before anyone looked, so its time and the earlier ones prove nothing.
        if time < self.delay(load) + LEAD / 2 {
            return self.0.clear();
        }
        self.0.push_front((load, time));
        self.0.truncate(REMEMBERED_STEPS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    #[test]
    fn the_delay_shrinks_with_the_batch_and_ends_once_a_step_has_beaten_it() {
        let load = Load::of_decode(16, 16_000);
        let mut planning = LatePlanning::default();
        for milliseconds in [20, 100, 20, 100] {
            assert_eq!(planning.delay(load), Duration::ZERO);
            planning.note_decodes(load, milliseconds * MILLISECOND);
        }
        assert_eq!(planning.delay(load), 16 * MILLISECOND);
        assert_eq!(planning.delay(Load::of_decode(32, 32_000)), 16 * MILLISECOND);
        assert_eq!(planning.delay(Load::of_decode(15, 8000)), 7 * MILLISECOND);
        planning.note_decodes(load, 16 * MILLISECOND);
        assert_eq!(planning.delay(load), Duration::ZERO);
    }
}
