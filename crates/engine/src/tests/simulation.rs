//! Seeded runs of arrivals, cancels, late masks, drafts, resets and faults, on devices with too little of everything.
//! Some have several data-parallel ranks, which are then often idle or uneven. Others have a host pool, whose
//! transfers end late, out of order or in failure, and some of those exchange pages with other servers.
//! A third of the models have a sliding window, most with its pages in parts. Most devices of one rank pause chunks.

use std::num::NonZero;
use std::time::Duration;

use fastrand::Rng;
use octavo_protocol::{Capacity, DeviceError, Executor, STEPS_IN_FLIGHT, Sampling};

use super::Client;
use super::fake::{Fake, POISON, allowed_after, solo};
use super::fake_peers::{Exchanges, FakePeers};
use crate::scheduler::Scheduler;
use crate::{Finish, Lookup, Request, Stats, StepStats, Tier};

const REQUESTS: usize = 30;

pub(super) fn random_capacity(rng: &mut Rng) -> Capacity {
    let page_tokens = rng.usize(1..=5);
    let draft_tokens = rng.choice([0, 0, 1, 2, 3, 7]).unwrap();
    let capacity = Capacity {
        dp_ranks: rng.choice([1, 1, 1, 2, 3]).unwrap(),
        pages: (2 * draft_tokens + rng.usize(30..120)) / page_tokens,
        page_tokens,
        host_pages: 0,
        max_num_seqs: rng.usize(1..10),
        step_tokens: draft_tokens + rng.choice([1, 2, 8, 40]).unwrap(),
        context_tokens: rng.usize(10..80),
        vocabulary: 32,
        draft_tokens,
        window: None,
        window_parts: 1,
        pausable_layers: None,
    };
    capacity.usable().unwrap()
}

/// Most prompts begin as an earlier conversation did.
pub(super) fn random_request(rng: &mut Rng, capacity: &Capacity, earlier: &[Client]) -> Request {
    let mut prompt = rng.choice(earlier).map_or(Vec::new(), |it| [&it.request.prompt[..], &it.reply.tokens].concat());
    prompt.truncate(rng.usize(..60));
    prompt.retain(|&token| token != POISON);
    let longest = if rng.bool() { capacity.context_tokens / 4 } else { capacity.context_tokens };
    prompt.resize_with(rng.usize(1..=longest), || if rng.u16(..300) == 0 { POISON } else { rng.u32(..2) });
    Request {
        prompt,
        sampling: Sampling { seed: rng.u64(..2), ..Sampling::default() },
        max_tokens: rng.usize(..50),
        stop_tokens: if rng.u8(..3) == 0 { vec![7] } else { Vec::new() },
        prompt_logprobs: (rng.u8(..5) == 0).then_some(0),
        allowed: (rng.u8(..3) == 0).then(|| allowed_after(&[], &[])),
        cache_salt: (rng.u8(..8) == 0).then(|| "salt".into()),
        priority: rng.i32(-1..=1),
        dp_rank: (rng.u8(..3) == 0).then(|| rng.usize(..capacity.dp_ranks.min(2))),
    }
}

/// Where pages may come from, each with those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Reach {
    Device,
    Host,
    Peers,
}

/// What a run has met.
struct Run {
    stats: Stats,
    steps: StepStats,
    exchanges: Exchanges,
    steps_with_an_idle_rank: u64,
    steps_on_several_ranks: u64,
    has_window: bool,
}

fn simulate(seed: u64, reach: Reach) -> Result<Run, DeviceError> {
    let offloads = reach >= Reach::Host;
    let mut rng = Rng::with_seed(seed);
    let mut capacity = random_capacity(&mut rng);
    if offloads {
        capacity.dp_ranks = capacity.dp_ranks.max(rng.usize(1..=2));
        let most = if reach == Reach::Peers { 2 } else { 4 };
        capacity.host_pages = rng.usize(1..most * capacity.pages);
    }
    if seed % 3 == 1 {
        let window_parts = 1 + (seed / 3 % 3) as usize;
        let pages = capacity.pages + window_parts * capacity.pages_for(0).max(rng.usize(..capacity.pages));
        let host_pages = capacity.host_pages * window_parts;
        capacity = Capacity { pages, host_pages, window: Some(rng.usize(1..12)), window_parts, ..capacity }.usable()?;
    }
    let lookup = (rng.u8(..3) == 0).then_some(Lookup { shortest: 1, longest: 4 });
    capacity.pausable_layers = (capacity.dp_ranks == 1 && !seed.is_multiple_of(4)).then_some(2 + (seed % 5) as usize);
    let mut scheduler = Scheduler::new(capacity, lookup);
    scheduler.pause_after_every(NonZero::new(1 + (seed % 7 / 5) as usize).unwrap());
    let mut device = Fake::with_draft_layer(capacity, capacity.draft_tokens > 0 && lookup.is_none());
    let mut luck = Rng::with_seed(!seed);
    let lateness = luck.choice([1, 3, 30]).unwrap();
    device.host.fate = Box::new(move |_| (luck.u8(..lateness) == 0).then(|| luck.u8(..10) > 0));
    let mut clients: Vec<Client> = Vec::new();
    let mut peers = FakePeers::default();
    let cancelled = Finish::ShuttingDown;
    let died = Finish::Failed("the device died".into());
    let death = (seed.is_multiple_of(10)).then(|| rng.usize(..300));

    let (mut steps_with_an_idle_rank, mut steps_on_several_ranks) = (0, 0);

    for turn in 0.. {
        assert!(turn < 50_000, "the engine is stuck");
        if clients.len() < REQUESTS && rng.u8(..4) == 0 {
            let request = random_request(&mut rng, &capacity, &clients);
            if reach == Reach::Peers && rng.bool() {
                peers.waiting.push(request);
            } else {
                clients.push(Client::join(&mut scheduler, &capacity, request));
            }
        }
        if reach == Reach::Peers {
            if let Some(client) = rng.choice(&clients).filter(|_| rng.u8(..40) == 0) {
                peers.lease(client, &mut scheduler, &capacity);
            }
            for request in peers.turn(&mut rng, &mut scheduler, &mut device) {
                clients.push(Client::join(&mut scheduler, &capacity, request));
            }
        }
        if let Some(client) = rng.choice(&clients).filter(|_| rng.u8(..60) == 0) {
            scheduler.end(client.key, Some(cancelled.clone()));
        }
        if rng.u16(..500) == 0 {
            scheduler.reset_prefix_cache();
        }
        if death == Some(turn) {
            scheduler.end_all(&died);
        }
        for client in &mut clients {
            client.listen();
            if rng.u8(..4) > 0 {
                client.answer(&mut scheduler);
            }
        }
        if offloads && rng.bool() {
            let ends = device.transfer(&scheduler.take_transfers())?;
            scheduler.end_transfers(&ends)?;
        } else if scheduler.masks_are_due() {
            device.supply_masks(&scheduler.take_masks())?;
        } else if scheduler.steps_in_flight() < STEPS_IN_FLIGHT
            && let Some(step) = scheduler.plan()
        {
            let busy_ranks =
                step.rows.chunk_by(|a, b| a.slot / capacity.max_num_seqs == b.slot / capacity.max_num_seqs).count();
            steps_with_an_idle_rank += u64::from(busy_ranks < capacity.dp_ranks);
            steps_on_several_ranks += u64::from(busy_ranks > 1);
            device.submit(&step)?;
        } else if scheduler.steps_in_flight() > 0 {
            scheduler.commit(device.collect(Duration::MAX)?, Duration::from_micros(rng.u64(..3000)))?;
        } else if clients.len() >= REQUESTS
            && peers.is_idle()
            && clients.iter().all(|client| client.reply.finish.is_some())
            && scheduler.oldest_transfers().next().is_none()
            && !scheduler.has_transfers_to_start()
        {
            break;
        }
        scheduler.audit();
    }

    for Client { key, request, reply, .. } in &clients {
        assert!(request.dp_rank.is_none_or(|dp_rank| dp_rank == key.dp_rank));
        let alone = solo(request, &capacity);
        let finish = reply.finish.as_ref().unwrap();
        if request.prompt.contains(&POISON) {
            assert!(reply.tokens.is_empty() && matches!(finish, Finish::Failed(_) | Finish::ShuttingDown));
        } else if [&cancelled, &died].contains(&finish) {
            assert!(alone.tokens.starts_with(&reply.tokens) && alone.scores.starts_with(&reply.scores));
        } else {
            assert_eq!(*reply, alone);
        }
    }
    let stats = scheduler.stats();
    assert_eq!((stats.running, stats.waiting, stats.used_pages, stats.host.pinned_pages), (0, 0, 0, 0));
    assert_eq!(stats.host.used_pages, scheduler.cached_hashes(Tier::Host).count());
    let steps = scheduler.step_stats().clone();
    Ok(Run {
        stats,
        steps,
        exchanges: peers.totals,
        steps_with_an_idle_rank,
        steps_on_several_ranks,
        has_window: capacity.window.is_some(),
    })
}

/// The runs must reach the `paths` that they are meant to try.
fn simulate_all(reach: Reach, paths: &[fn(&Run) -> u64]) {
    let run = |seed| {
        println!("seed {seed}");
        simulate(seed, reach).unwrap()
    };
    let runs: Vec<_> = (0..500).map(run).collect();
    let reached = Vec::from_iter(paths.iter().map(|count| runs.iter().filter(|run| count(run) > 0).count()));
    assert!(reached.iter().all(|&runs| runs > 100), "{reached:?}");
    let with_window = |count: &fn(&Run) -> u64| runs.iter().filter(|run| run.has_window && count(run) > 0).count();
    let reached = Vec::from_iter(paths.iter().map(with_window));
    assert!(reached.iter().all(|&runs| runs > 15), "with a window: {reached:?}");
}

#[test]
fn every_request_gets_its_solo_output_and_no_page_is_lost() {
    let paths: [fn(&Run) -> u64; _] = [
        |it| it.stats.preemptions,
        |it| it.stats.prefix_hits,
        |it| it.stats.accepted_by_position.iter().skip(1).sum(),
        |it| it.steps.late_masks,
        |it| it.steps.paused,
        |it| it.stats.not_finite,
        |it| it.steps_with_an_idle_rank,
        |it| it.steps_on_several_ranks,
    ];
    simulate_all(Reach::Device, &paths);
}

#[test]
fn the_same_holds_with_a_host_pool() {
    let paths: [fn(&Run) -> u64; _] = [
        |it| it.stats.preemptions,
        |it| it.stats.host.hits,
        |it| it.stats.host.failed_pages,
        |it| it.stats.host.skipped_pages,
        |it| it.stats.host.stored_pages.saturating_sub(it.stats.host.used_pages as u64),
        |it| it.stats.host.hits.min(it.steps_on_several_ranks),
    ];
    simulate_all(Reach::Host, &paths);
}

#[test]
fn the_same_holds_with_prefill_and_decode_servers() {
    let paths: [fn(&Run) -> u64; _] = [
        |it| it.stats.preemptions,
        |it| it.stats.host.failed_pages,
        |it| it.stats.host.hits.min(it.exchanges.pulled_pages),
        |it| it.exchanges.leased_pages,
        |it| it.exchanges.unconfirmed_pages,
        |it| it.exchanges.late_writes,
        |it| it.exchanges.waits_for_room,
        |it| it.exchanges.waits_for_bytes,
    ];
    simulate_all(Reach::Peers, &paths);
}
