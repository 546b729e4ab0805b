//! The choice of drafts, in simulated time, on devices whose costs and acceptance the scheduler has to learn.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use octavo_protocol::{Capacity, Executor, MAX_DRAFTS, RowOutput, STEPS_IN_FLIGHT, Sampling, Step, Token, Work};

use super::fake::{Fake, PARROT, solo};
use super::{Client, ROOMY, request};
use crate::scheduler::Scheduler;
use crate::{Lookup, Request};

const CAPACITY: Capacity =
    Capacity { pages: 40_000, max_num_seqs: 32, step_tokens: 512, context_tokens: 4096, draft_tokens: 7, ..ROOMY };

/// Serves the requests with steps of one millisecond, and `draft_cost` more for each draft. Gives the time taken.
fn serve(
    lookup: Option<Lookup>,
    requests: impl Iterator<Item = Request>,
    draft_cost: f64,
    mut run: impl FnMut(&Step) -> Vec<RowOutput>,
) -> (f64, Vec<Client>) {
    let mut rng = Rng::with_seed(0);
    let mut scheduler = Scheduler::new(CAPACITY, lookup);
    let mut clients: Vec<_> = requests.map(|request| Client::join(&mut scheduler, &CAPACITY, request)).collect();
    let (mut in_flight, mut total) = (VecDeque::new(), 0.0);
    let mut steps_by_drafts = [0; MAX_DRAFTS + 1];
    loop {
        while in_flight.len() < STEPS_IN_FLIGHT
            && let Some(step) = scheduler.plan()
        {
            in_flight.push_back(step);
        }
        let Some(step) = in_flight.pop_front() else { break };
        let milliseconds = 1.0 + draft_cost * step.drafts as f64;
        total += milliseconds;
        // The host's clock is noisy, and now and then the host is held up.
        let seen = milliseconds * if rng.u8(..50) == 0 { 5.0 } else { 0.95 + 0.1 * rng.f64() };
        // A GPU has graphs for each step in flight, and a graph's first replay uploads it.
        steps_by_drafts[step.drafts] += 1;
        let is_first_replay = step.drafts > 0 && steps_by_drafts[step.drafts] <= STEPS_IN_FLIGHT;
        let seen = seen + if is_first_replay { 5.0 } else { 0.0 };
        scheduler.commit(run(&step), Duration::from_secs_f64(seen / 1e3)).unwrap();
    }
    clients.iter_mut().for_each(Client::listen);
    (total, clients)
}

/// The time for `tokens` each, from an MTP layer whose drafts are right with these odds at each step.
fn time_with_layer(sequences: u32, tokens: usize, draft_cost: f64, odds: impl Fn(usize) -> f64) -> f64 {
    let mut rng = Rng::with_seed(1);
    let (mut steps, mut made) = (0, 0);
    let run = |step: &Step| {
        let verified = step.drafts.min(std::mem::replace(&mut made, step.drafts));
        steps += 1;
        let output = |work: &Work| {
            let verified = if matches!(work, Work::Decode { .. }) { verified } else { 0 };
            let accepted = (0..verified).take_while(|_| rng.f64() < odds(steps)).count();
            let sampled = vec![Token { id: 0, logprobs: None }; 1 + accepted];
            RowOutput { sampled, drafts: vec![0; step.drafts], ..RowOutput::default() }
        };
        step.rows.iter().map(|row| &row.work).map(output).collect()
    };
    serve(None, (0..sequences).map(|tag| request(tag, 3, tokens)), draft_cost, run).0
}

#[test]
fn the_layer_s_drafts_come_close_to_the_best_fixed_number() {
    for (sequences, draft_cost) in [(1, 0.05), (1, 0.3), (1, 0.9), (16, 0.15), (16, 0.5)] {
        for odds in [0.0f64, 0.4, 0.7, 0.95] {
            let fixed = |drafts: usize| {
                let tokens: f64 = (0..=drafts).map(|depth| odds.powi(depth as i32)).sum();
                3000.0 * (1.0 + draft_cost * drafts as f64) / tokens
            };
            let best = CAPACITY.draft_lengths().map(fixed).fold(f64::MAX, f64::min);
            let time = time_with_layer(sequences, 3000, draft_cost, |_| odds);
            println!("{sequences} sequences, cost {draft_cost}, odds {odds}: {:.3} of the best", time / best);
            assert!(time < 1.1 * best && time < 1.04 * fixed(0));
        }
    }
}

#[test]
fn a_layer_that_was_given_up_on_is_used_once_it_does_better() {
    let time = time_with_layer(4, 4000, 0.2, |step| if step < 1000 { 0.0 } else { 0.95 });
    // It would take 4,000 with no drafts, and 2,070 if the change were seen at once.
    assert!(time < 2800.0, "{time}");
}

#[test]
fn lookups_speed_up_copying_and_cost_little_where_matches_do_not_last() {
    let time = |seed, draft_cost| {
        let mut device = Fake::with_draft_layer(CAPACITY, false);
        let run = |step: &Step| device.submit(step).and_then(|()| device.collect(Duration::MAX)).unwrap();
        let request = Request { sampling: Sampling { seed, ..Sampling::default() }, ..request(0, 20, 1000) };
        let (time, clients) = serve(Some(Lookup { shortest: 1, longest: 24 }), [request].into_iter(), draft_cost, run);
        assert_eq!(clients[0].reply, solo(&clients[0].request, &CAPACITY));
        time
    };
    let times = [time(PARROT, 0.05), time(PARROT, 0.3), time(0, 0.05), time(0, 0.3)];
    assert!(times[0] < 185.0 && times[1] < 420.0 && times[2] < 1030.0 && times[3] < 1030.0, "{times:?}");
}
