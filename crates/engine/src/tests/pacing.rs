//! The scheduler at full size, in simulated time, on devices whose costs it has to learn.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use octavo_protocol::{Capacity, Row, RowOutput, STEPS_IN_FLIGHT, Step, Token, TokenId, Work};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::scheduler::{Scheduler, Sequence};
use crate::{Event, Request};

const CAPACITY: Capacity = Capacity {
    dp_ranks: 1,
    pages: 20_000,
    page_tokens: 64,
    host_pages: 0,
    max_num_seqs: 256,
    step_tokens: 8192,
    context_tokens: 160_000,
    vocabulary: 32,
    draft_tokens: 0,
    window: None,
    window_parts: 1,
    pausable_layers: None,
};

/// From a reply's last token to its client's next request, in milliseconds.
const ROUND_TRIP: f64 = 3.0;

/// Costs in milliseconds.
#[derive(Clone, Copy)]
struct Device {
    /// Each has rows of its own, and all share the experts' work.
    dp_ranks: usize,
    pausable_layers: Option<usize>,
    dense_weights: f64,
    /// Of all experts; a token reads `expert_share` of them.
    expert_weights: f64,
    expert_share: f64,
    token: f64,
    /// The part of the experts, if `token` leaves it out.
    expert_token: f64,
    pair: f64,
    chunk_context: f64,
    decode_context: f64,
}

const SPARSE_LATENT: Device = Device {
    dp_ranks: 1,
    pausable_layers: None,
    expert_token: 0.0,
    dense_weights: 1.3,
    expert_weights: 13.0,
    expert_share: 1.0 / 32.0,
    token: 8e-3,
    pair: 5.5e-7,
    chunk_context: 2.1e-4,
    decode_context: 1.2e-5,
};
/// `deepseek-v3-rank` and `deepseek-v3-dp-rank` on an H100.
const FEW_HEADS: Device = Device { pausable_layers: Some(31), pair: 5.3e-7, ..SPARSE_LATENT };
const MANY_HEADS: Device = Device {
    pausable_layers: Some(12),
    dense_weights: 1.5,
    expert_weights: 5.0,
    token: 14e-3,
    pair: 1.67e-6,
    chunk_context: 6.9e-4,
    decode_context: 1.35e-5,
    ..SPARSE_LATENT
};
const FEW_EXPERTS: Device = Device {
    dp_ranks: 1,
    pausable_layers: None,
    expert_token: 0.0,
    dense_weights: 0.8,
    expert_weights: 14.0,
    expert_share: 0.25,
    token: 20e-3,
    pair: 8.7e-7,
    chunk_context: 4e-5,
    decode_context: 4.1e-5,
};
const DENSE: Device = Device { dense_weights: 2.8, expert_weights: 0.0, token: 12.5e-3, ..FEW_EXPERTS };
/// The projection of R1 on eight H200s in `docs/scaling.md`.
const NODE: Device = Device {
    dp_ranks: 8,
    pausable_layers: None,
    dense_weights: 7.0,
    expert_weights: 18.5,
    expert_share: 1.0 / 32.0,
    token: 0.078,
    expert_token: 0.06,
    pair: 9e-6,
    chunk_context: 3e-3,
    decode_context: 3.9e-5,
};

impl Device {
    fn capacity(&self) -> Capacity {
        Capacity { dp_ranks: self.dp_ranks, pausable_layers: self.pausable_layers, ..CAPACITY }
    }

    fn never_pausing(self) -> Self {
        Self { pausable_layers: None, ..self }
    }

    fn milliseconds(&self, step: &Step) -> f64 {
        let with_all_rows = self.through_all_layers(step.rows.iter());
        let Some((layered, layers)) = step.layered.as_ref().zip(self.pausable_layers) else { return with_all_rows };
        let share = layered.layers.len() as f64 / layers as f64;
        let others = self.through_all_layers(step.rows.iter().filter(|row| row.slot != layered.slot));
        share * with_all_rows + (1.0 - share) * others
    }

    fn through_all_layers<'a>(&self, rows: impl Iterator<Item = &'a Row>) -> f64 {
        let mut ranks = vec![(0.0, 0.0); self.dp_ranks];
        for row in rows {
            let (tokens, attention) = &mut ranks[row.slot / CAPACITY.max_num_seqs];
            match &row.work {
                Work::Decode { max_position } => {
                    *tokens += 1.0;
                    *attention += self.decode_context * *max_position as f64;
                }
                Work::Prefill { start, tokens: chunk, .. } => {
                    let (start, length) = (*start as f64, chunk.len() as f64);
                    *tokens += length;
                    *attention += self.pair * length * (start + length / 2.0) + self.chunk_context * start;
                }
            }
        }
        let tokens: f64 = ranks.iter().map(|(tokens, _)| tokens).sum();
        let slowest = ranks.iter().map(|(tokens, attention)| self.token * tokens + attention).fold(0.0, f64::max);
        let experts = self.expert_weights * (1.0 - (1.0 - self.expert_share).powf(tokens));
        self.dense_weights + experts + self.expert_token * tokens / self.dp_ranks as f64 + slowest
    }
}

/// Sends its requests one after another, from `arrival` on.
struct Client {
    arrival: f64,
    /// The tokens that are cached before its first turn. With any, each prompt extends the last.
    history: usize,
    /// The lengths of what each prompt adds, and of its output.
    turns: VecDeque<(usize, usize)>,
    events: Option<UnboundedReceiver<Event>>,
    last_token: Option<f64>,
}

impl Client {
    fn send_if_due(&mut self, id: TokenId, now: f64, scheduler: &mut Scheduler) {
        let is_due = self.events.is_none() && self.arrival <= now;
        let Some((new_tokens, max_tokens)) = self.turns.pop_front_if(|_| is_due) else { return };
        let (sender, events) = unbounded_channel();
        let request = Request { prompt: vec![id; self.history + new_tokens], max_tokens, ..Request::default() };
        scheduler.add(Sequence::new(request, sender, &CAPACITY, self.history > 0), 0, None);
        self.history += if self.history > 0 { new_tokens } else { 0 };
        (self.events, self.last_token) = (Some(events), None);
    }
}

fn clients(count: usize, arrival: f64, turns: &[(usize, usize)]) -> impl Iterator<Item = Client> + use<> {
    let turns = VecDeque::from(turns.to_vec());
    let client = move |_| Client { arrival, history: 0, turns: turns.clone(), events: None, last_token: None };
    (0..count).map(client)
}

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    /// Sorted.
    gaps: Vec<f64>,
    /// In the order in which they came.
    first_tokens: Vec<f64>,
    total: f64,
}

impl Outcome {
    fn gap(&self, quantile: f64) -> f64 {
        self.gaps[((self.gaps.len() - 1) as f64 * quantile) as usize]
    }

    fn first_token(&self, quantile: f64) -> f64 {
        let mut sorted = self.first_tokens.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * quantile) as usize]
    }
}

fn scheduler_for(device: Device) -> Scheduler {
    Scheduler::new(device.capacity(), None)
}

fn serve(device: Device, timed: bool, clients: impl Iterator<Item = Client>) -> Outcome {
    serve_with(&mut scheduler_for(device), device, timed, clients)
}

/// A scheduler that is not `timed` hears of no step's time, and so counts only tokens.
fn serve_with(
    scheduler: &mut Scheduler,
    device: Device,
    timed: bool,
    clients: impl Iterator<Item = Client>,
) -> Outcome {
    let mut clients: Vec<_> = clients.collect();
    let mut rng = Rng::with_seed(0);
    let mut in_flight = VecDeque::new();
    let mut outcome = Outcome::default();
    while clients.iter().any(|client| client.events.is_some() || !client.turns.is_empty()) {
        let began = outcome.total;
        for _ in in_flight.len()..STEPS_IN_FLIGHT {
            let now = began + 1e3 * scheduler.planning_delay().as_secs_f64();
            for (client, id) in clients.iter_mut().zip(0..) {
                client.send_if_due(id, now, scheduler);
            }
            in_flight.extend(scheduler.plan());
        }
        let Some(step) = in_flight.pop_front() else {
            outcome.total += 0.1;
            continue;
        };
        let milliseconds = device.milliseconds(&step) * (0.98 + 0.04 * rng.f64());
        outcome.total += milliseconds;
        // Now and then the host is held up, and a step seems to take far longer than it did.
        let seen = if rng.u8(..40) == 0 { 5.0 * milliseconds } else { milliseconds };
        let time = Duration::from_secs_f64(if timed { seen / 1e3 } else { 0.0 });
        let paused = step.layered.as_ref().filter(|it| it.pauses(&device.capacity()));
        let output = |row: &Row| output_of(&row.work, paused.is_some_and(|it| it.slot == row.slot));
        scheduler.commit(step.rows.iter().map(output).collect(), time).unwrap();
        clients.iter_mut().for_each(|client| listen(client, &mut outcome));
    }
    outcome.gaps.sort_by(f64::total_cmp);
    outcome
}

fn output_of(work: &Work, is_paused: bool) -> RowOutput {
    let samples = usize::from(!is_paused && !matches!(work, Work::Prefill { next: Some(_), .. }));
    RowOutput { sampled: vec![Token { id: 0, logprobs: None }; samples], ..RowOutput::default() }
}

fn listen(client: &mut Client, outcome: &mut Outcome) {
    let now = outcome.total;
    while let Some(Ok(event)) = client.events.as_mut().map(UnboundedReceiver::try_recv) {
        match event {
            Event::Token(_) => match client.last_token.replace(now) {
                Some(last) => outcome.gaps.push(now - last),
                None => outcome.first_tokens.push(now - client.arrival),
            },
            Event::Finished(_) => (client.events, client.arrival) = (None, now + ROUND_TRIP),
            _ => {}
        }
    }
}

#[test]
fn many_streams_keep_their_pace_for_little_throughput() {
    for (device, gap) in [(SPARSE_LATENT, 40.0), (FEW_EXPERTS, 70.0), (DENSE, 40.0)] {
        let [full, paced] = [false, true].map(|timed| serve(device, timed, clients(128, 0.0, &[(1024, 256); 2])));
        assert!(full.gap(0.99) > 2.0 * gap && paced.gap(0.99) < gap);
        assert!(paced.total < 1.05 * full.total && paced.first_token(0.5) < 1.3 * full.first_token(0.5));
    }
}

#[test]
fn an_agents_turn_joins_the_step_after_the_one_in_which_it_comes() {
    let mut rng = Rng::with_seed(0);
    let agents = (0..16).flat_map(|_| {
        let turns = [(); 12].map(|()| (rng.usize(300..700), rng.usize(100..300)));
        clients(1, 0.0, &turns).map(|client| Client { history: 32_000, ..client })
    });
    let outcome = serve(SPARSE_LATENT, true, agents);
    let (decode_step, step_with_a_turn) = (outcome.gap(0.5), outcome.gap(0.97));
    assert!(outcome.first_token(0.5) < decode_step + step_with_a_turn);
}

#[test]
fn a_long_prompt_neither_stalls_a_stream_nor_starves() {
    let crowd = || clients(1, 0.0, &[(1024, 400)]).chain(clients(1, 100.0, &[(128_000, 1)]));
    let [full, paced] = [false, true].map(|timed| serve(SPARSE_LATENT, timed, crowd()));
    assert!(full.gap(1.0) > 600.0 && paced.gap(1.0) < 120.0);
    assert!(paced.first_token(1.0) < 1.35 * full.first_token(1.0));
}

#[test]
fn a_long_prompt_that_is_paused_loses_little_to_its_streams() {
    let alone = serve(FEW_HEADS, true, clients(1, 0.0, &[(128_000, 1)])).first_token(1.0);
    for (streams, arrival, delay) in [(1, 100.0, 1.12), (16, 1000.0, 1.16), (100, 3000.0, 1.25)] {
        let crowd = || clients(streams, 0.0, &[(1024, 400)]).chain(clients(1, arrival, &[(128_000, 1)]));
        let [cut, paused] = [FEW_HEADS.never_pausing(), FEW_HEADS].map(|device| serve(device, true, crowd()));
        for (name, outcome) in [("cut", &cut), ("paused", &paused)] {
            let (first_token, gap) = (outcome.first_token(1.0), outcome.gap(1.0));
            println!("{name} beside {streams}: {first_token:.0} ms, {alone:.0} alone; gaps of up to {gap:.0} ms");
        }
        assert!(cut.first_token(1.0) > 1.3 * alone && paused.first_token(1.0) < delay * alone);
        assert!(paused.gap(1.0) < 120.0);
    }
}

#[test]
fn a_short_request_does_not_wait_for_a_paused_chunk() {
    let long = clients(1, 0.0, &[(1024, 400)]).chain(clients(1, 100.0, &[(128_000, 1)]));
    let short = (1..12).flat_map(|index| clients(1, 450.0 * f64::from(index), &[(1000, 1)]));
    let outcome = serve(FEW_HEADS, true, long.chain(short));
    let (_, short_ones) = outcome.first_tokens.split_last().unwrap();
    assert!(short_ones.iter().all(|&first_token| first_token < 3.0 * outcome.gap(1.0)), "{short_ones:?}");
    assert!(outcome.gap(1.0) < 120.0, "{}", outcome.gap(1.0));
}

/// Their turns have the log-normal lengths of `tests/yardstick/load.py`, and their histories are cached.
fn serve_agents(device: Device, timed: bool) -> Outcome {
    let mut scheduler = scheduler_for(device);
    let with_history = |client| Client { history: 32_000, ..client };
    serve_with(&mut scheduler, device, timed, clients(16, 0.0, &[(1, 1)]).map(with_history));
    let mut rng = Rng::with_seed(0);
    let mut about = |median: f64| {
        let normal = (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
        (median * (0.4 * normal).exp()) as usize
    };
    let agents = (0..16).flat_map(|_| clients(1, 0.0, &[(); 8].map(|()| (about(500.0), about(200.0)))));
    serve_with(&mut scheduler, device, timed, agents.map(with_history))
}

#[test]
fn agents_whose_turns_are_paused_keep_the_throughput_of_whole_turns_and_the_gaps_of_cut_ones() {
    for (device, gap) in [(MANY_HEADS, 46.0), (FEW_HEADS, 36.0)] {
        let [whole, cut, paused] = [(device, false), (device.never_pausing(), true), (device, true)]
            .map(|(it, timed)| serve_agents(it, timed));
        for (name, outcome) in [("whole", &whole), ("cut", &cut), ("paused", &paused)] {
            let rate = 1e3 * outcome.gaps.len() as f64 / outcome.total;
            let (gap, first_token) = (outcome.gap(0.99), outcome.first_token(0.5));
            println!("{name}: {rate:.0} tok/s, p99 gap {gap:.1} ms, first token {first_token:.1} ms");
        }
        assert!(paused.total < 1.01 * whole.total && cut.total > 1.01 * whole.total);
        assert!(paused.gap(0.99) < gap && whole.gap(0.99) > gap);
        // A turn that only just overruns a step takes two, where a cut would have let it through.
        assert!(paused.first_token(0.5) < cut.first_token(0.5) + 1.2 * paused.gap(0.5));
    }
}

#[test]
fn prompts_with_short_contexts_are_never_paused() {
    for (count, turn) in [(128, (1024, 256)), (8, (8192, 64))] {
        let crowd = || (0..count).flat_map(|index| clients(1, 20.0 * f64::from(index), &[turn; 2]));
        assert!(serve(FEW_HEADS, true, crowd()) == serve(FEW_HEADS.never_pausing(), true, crowd()));
    }
}

#[test]
fn steps_stay_full_with_no_stream_and_in_a_small_burst() {
    for device in [SPARSE_LATENT, FEW_EXPERTS, DENSE] {
        for (count, turn) in [(4, (8192, 1)), (8, (1024, 256)), (32, (1024, 256))] {
            let [full, paced] = [false, true].map(|timed| serve(device, timed, clients(count, 0.0, &[turn; 2])));
            assert!(paced.total < 1.005 * full.total && paced.first_token(1.0) < 1.03 * full.first_token(1.0));
        }
    }
}

#[test]
fn a_device_a_thousand_times_slower_still_gets_large_chunks() {
    let slow = Device { dense_weights: 70.0, token: 5.0, pair: 2e-3, decode_context: 1e-2, ..DENSE };
    let crowd = || clients(1, 0.0, &[(300, 400)]).chain(clients(1, 5000.0, &[(30_000, 1)]));
    let [full, paced] = [false, true].map(|timed| serve(slow, timed, crowd()));
    assert!(paced.gap(1.0) < full.gap(1.0) / 2.0 && paced.first_token(1.0) < 1.05 * full.first_token(1.0));
}

#[test]
fn data_parallel_ranks_that_prefill_together_serve_more() {
    for (users, prompt, longest_hold) in [(256, 8192, 3000.0), (64, 8192, 1000.0), (256, 1024, 1000.0)] {
        let crowd = || {
            let mut rng = Rng::with_seed(1);
            (0..users).flat_map(move |_| {
                let turns = [(); 4].map(|()| (rng.usize(prompt * 4 / 5..=prompt), rng.usize(820..=1024)));
                clients(1, 30_000.0 * rng.f64(), &turns)
            })
        };
        let mut unheld = scheduler_for(NODE);
        unheld.never_hold_prefills();
        let (unheld, held) = (serve_with(&mut unheld, NODE, true, crowd()), serve(NODE, true, crowd()));
        println!("{users} users of {prompt} tokens: {:.2} times the throughput", unheld.total / held.total);
        println!("the longest first token: {:.0} ms, and {:.0} unheld", held.first_token(1.0), unheld.first_token(1.0));
        assert!(unheld.total > 1.15 * held.total);
        assert!(held.first_token(1.0) < unheld.first_token(1.0) + 1.2 * longest_hold);
    }
}

#[test]
fn a_prompt_is_not_held_for_few_streams_nor_long_if_it_is_short() {
    for (streams, prompt) in [(7, 4000), (16, 20)] {
        let crowd = || clients(streams, 0.0, &[(300, 900)]).chain(clients(1, 3000.0, &[(prompt, 1)]));
        let mut unheld = scheduler_for(NODE);
        unheld.never_hold_prefills();
        let (unheld, held) = (serve_with(&mut unheld, NODE, true, crowd()), serve(NODE, true, crowd()));
        assert!(held.first_tokens[streams] < unheld.first_tokens[streams] + 60.0);
    }
}
