//! Stories of the host pool, with a device whose transfers end when they are told to.

use std::time::Duration;

use octavo_protocol::{Capacity, DeviceError, Direction, Executor, STEPS_IN_FLIGHT, TokenId, Transfer};

use super::fake::{Fake, POISON, solo};
use super::{Client, ROOMY, Reply, request};
use crate::scheduler::Scheduler;
use crate::{Engine, EngineSettings, Finish, HostStats, Request, Tier};

/// The device holds 32 tokens, and the host 128.
const SMALL: Capacity = Capacity { pages: 8, host_pages: 32, context_tokens: 32, ..ROOMY };

/// Four full pages, and a token.
fn history(tag: TokenId) -> Request {
    request(tag, 17, 1)
}

pub(super) struct Rig {
    pub(super) scheduler: Scheduler,
    device: Fake,
    pub(super) clients: Vec<Client>,
}

impl Rig {
    pub(super) fn new(capacity: Capacity) -> Self {
        Self { scheduler: Scheduler::new(capacity, None), device: Fake::new(capacity), clients: Vec::new() }
    }

    /// One whose host has `history(0)`, and whose device has none of it.
    fn with_evicted_history(capacity: Capacity) -> Self {
        let mut rig = Self::new(capacity);
        rig.serve(history(0));
        rig.fill_device();
        rig
    }

    pub(super) fn fill_device(&mut self) {
        let tag = 10 + self.clients.len() as TokenId;
        self.serve(request(tag, self.device.capacity().context_tokens - 1, 1));
    }

    pub(super) fn add(&mut self, request: Request) -> usize {
        self.clients.push(Client::join(&mut self.scheduler, &self.device.capacity(), request));
        self.clients.len() - 1
    }

    /// Gives the request's cached tokens.
    pub(super) fn serve(&mut self, request: Request) -> usize {
        let client = self.add(request);
        self.run();
        self.cached_tokens_of_finished(client)
    }

    fn cached_tokens_of_finished(&self, client: usize) -> usize {
        let Client { request, reply, cached_tokens, .. } = &self.clients[client];
        assert_eq!(*reply, solo(request, &self.device.capacity()));
        cached_tokens.unwrap()
    }

    /// Transfers in the other direction succeed at once.
    fn decide(&mut self, direction: Direction, fate: Option<bool>) {
        self.device.host.fate =
            Box::new(move |it: &Transfer| if it.direction == direction { fate } else { Some(true) });
    }

    /// Runs until only transfers that are held back could change anything.
    pub(super) fn run(&mut self) {
        loop {
            let ends = self.device.transfer(&self.scheduler.take_transfers()).unwrap();
            self.scheduler.end_transfers(&ends).unwrap();
            if self.scheduler.steps_in_flight() < STEPS_IN_FLIGHT
                && let Some(step) = self.scheduler.plan()
            {
                self.device.submit(&step).unwrap();
            } else if self.scheduler.steps_in_flight() > 0 {
                self.scheduler.commit(self.device.collect(Duration::MAX).unwrap(), Duration::ZERO).unwrap();
            } else if ends.is_empty() && !self.scheduler.has_transfers_to_start() {
                return self.clients.iter_mut().for_each(Client::listen);
            }
            self.scheduler.audit();
        }
    }

    fn host(&self) -> HostStats {
        self.scheduler.stats().host
    }
}

#[test]
fn an_evicted_history_is_loaded_and_only_its_last_token_is_computed() {
    let mut rig = Rig::with_evicted_history(SMALL);
    let before = rig.scheduler.stats();
    assert_eq!(rig.serve(history(0)), 16);
    let after = rig.scheduler.stats();
    assert_eq!((after.step_tokens - before.step_tokens, after.prefix_hits, after.host.hits), (1, 0, 16));

    assert_eq!(rig.serve(history(0)), 16);
    assert_eq!((rig.scheduler.stats().prefix_hits, rig.host().loaded_pages), (16, 4), "it is on the device again");
}

#[test]
fn others_run_while_a_load_is_late() {
    let mut rig = Rig::with_evicted_history(SMALL);
    rig.decide(Direction::Load, None);
    let loading = rig.add(history(0));
    rig.serve(request(5, 2, 2));
    assert_eq!((rig.clients[loading].cached_tokens, rig.host().loading_pages), (None, 4));

    rig.decide(Direction::Load, Some(true));
    rig.run();
    assert_eq!(rig.cached_tokens_of_finished(loading), 16);
}

#[test]
fn a_failed_load_costs_a_prefill() {
    let mut rig = Rig::with_evicted_history(SMALL);
    rig.decide(Direction::Load, Some(false));
    assert_eq!(rig.serve(history(0)), 0);
    assert_eq!((rig.host().failed_pages, rig.host().hits, rig.scheduler.stats().preemptions), (4, 0, 0));
}

#[test]
fn a_failed_store_is_never_loaded() {
    let mut rig = Rig::new(SMALL);
    rig.decide(Direction::Store, Some(false));
    rig.serve(history(0));
    rig.fill_device();
    assert_eq!((rig.host().used_pages, rig.serve(history(0))), (0, 0));
}

#[test]
fn a_cancelled_load_holds_its_pages_until_it_ends_and_they_are_then_cached() {
    let mut rig = Rig::with_evicted_history(SMALL);
    rig.decide(Direction::Load, None);
    let cancelled = rig.add(history(0));
    rig.run();
    rig.scheduler.end(rig.clients[cancelled].key, None);
    rig.serve(request(5, 9, 2));
    assert_eq!((rig.scheduler.stats().running, rig.scheduler.stats().used_pages), (0, 4));

    rig.decide(Direction::Load, Some(true));
    rig.run();
    assert_eq!((rig.scheduler.stats().used_pages, rig.serve(history(0)), rig.host().hits), (0, 16, 0));
}

#[test]
fn a_load_starts_only_with_room_for_its_whole_request_so_loads_never_hold_all_pages() {
    let mut rig = Rig::new(SMALL);
    (0..3).for_each(|tag| _ = rig.serve(history(tag)));
    rig.fill_device();
    rig.decide(Direction::Load, None);
    let clients = [0, 1, 2].map(|tag| rig.add(history(tag)));
    rig.run();
    assert_eq!((rig.host().loading_pages, rig.scheduler.stats().waiting), (4, 2));

    rig.decide(Direction::Load, Some(true));
    rig.run();
    assert_eq!(clients.map(|client| rig.cached_tokens_of_finished(client)), [16; 3]);
}

#[test]
fn one_load_serves_all_choices() {
    let mut rig = Rig::with_evicted_history(Capacity { pages: 32, host_pages: 64, context_tokens: 128, ..SMALL });
    let choices = [0; 3].map(|tag| rig.add(history(tag)));
    rig.run();
    assert_eq!((choices.map(|choice| rig.cached_tokens_of_finished(choice)), rig.host().loaded_pages), ([16; 3], 4));
}

#[test]
fn a_late_store_keeps_its_pages_and_those_behind_it_are_evicted_and_skipped() {
    let mut rig = Rig::new(SMALL);
    rig.decide(Direction::Store, None);
    rig.serve(history(0));
    rig.serve(request(9, 23, 1));
    assert_eq!((rig.scheduler.stats().used_pages, rig.host().stored_pages), (2, 0));

    rig.decide(Direction::Store, Some(true));
    rig.run();
    rig.fill_device();
    assert_eq!((rig.host().skipped_pages, rig.serve(history(0))), (2, 8));
}

#[test]
fn a_full_host_evicts_the_oldest_prefix_from_its_end() {
    let mut rig = Rig::with_evicted_history(Capacity { host_pages: 10, ..SMALL });
    assert_eq!((rig.host().used_pages, rig.serve(history(0))), (10, 12));
}

#[test]
fn a_history_that_leaves_the_host_while_its_request_waits_is_prefilled() {
    let mut rig = Rig::with_evicted_history(Capacity { host_pages: 11, max_num_seqs: 1, ..SMALL });
    assert_eq!(rig.host().used_pages, 11);
    rig.add(request(5, 31, 1));
    assert_eq!((rig.serve(history(0)), rig.host().loaded_pages), (0, 0));
}

#[test]
fn a_page_that_is_being_loaded_is_not_evicted_from_the_host() {
    let mut rig = Rig::with_evicted_history(Capacity { host_pages: 11, ..SMALL });
    rig.decide(Direction::Load, None);
    let loading = rig.add(history(0));
    (1..9).for_each(|tag| _ = rig.serve(request(tag, 9, 1)));
    rig.decide(Direction::Load, Some(true));
    rig.run();
    assert_eq!(rig.cached_tokens_of_finished(loading), 16);
}

#[test]
fn a_reset_empties_the_host_and_voids_a_load_under_way() {
    let mut rig = Rig::with_evicted_history(SMALL);
    rig.decide(Direction::Load, None);
    let loading = rig.add(history(0));
    rig.run();
    rig.scheduler.reset_prefix_cache();
    assert_eq!(rig.scheduler.cached_hashes(Tier::Host).count(), 0);

    rig.decide(Direction::Load, Some(true));
    rig.run();
    assert_eq!(rig.cached_tokens_of_finished(loading), 0);
}

#[test]
fn logits_that_are_not_finite_take_a_prefix_off_the_host() {
    let mut rig = Rig::with_evicted_history(SMALL);
    let poisoned = rig.add(Request { prompt: [history(0).prompt, vec![POISON]].concat(), ..history(0) });
    rig.run();
    assert!(matches!(rig.clients[poisoned].reply.finish, Some(Finish::Failed(_))));
    assert_eq!((rig.host().hits, rig.serve(history(0))), (16, 0));
}

#[test]
fn a_salt_finds_only_its_own_pages_on_the_host() {
    let mut rig = Rig::with_evicted_history(SMALL);
    let salted = |salt: &str| Request { cache_salt: Some(salt.into()), ..history(0) };
    assert_eq!(rig.serve(salted("one")), 0);
    rig.fill_device();
    assert_eq!([rig.serve(salted("another")), rig.serve(salted("one"))], [0, 16]);
}

#[test]
fn a_request_goes_to_the_rank_whose_host_pool_has_its_history() {
    for home in [0, 1] {
        let mut rig = Rig::new(Capacity { dp_ranks: 2, ..SMALL });
        rig.serve(Request { dp_rank: Some(home), ..history(0) });
        rig.serve(Request { dp_rank: Some(home), ..request(9, 31, 1) });
        assert_eq!((rig.serve(history(0)), rig.host().hits), (16, 16));
    }
}

/// An engine that has served a history, and then evicted it, on a device whose loads take this many polls.
async fn engine_with_evicted_history(polls: usize, step_deadline: Duration) -> Engine {
    let mut device = Fake::new(SMALL);
    let mut asked = 0;
    device.host.fate = Box::new(move |transfer| {
        asked += usize::from(transfer.direction == Direction::Load);
        (transfer.direction == Direction::Store || asked > polls).then_some(true)
    });
    let settings = EngineSettings { step_deadline, ..EngineSettings::default() };
    let engine = Engine::start::<DeviceError>(settings, move || Ok(Box::new(device))).unwrap();
    for request in [history(0), request(9, 31, 1)] {
        reply_to(&engine, request).await;
        while engine.stats().host.storing_pages > 0 {
            tokio::task::yield_now().await;
        }
    }
    engine
}

async fn reply_to(engine: &Engine, request: Request) -> Reply {
    super::threads::reply_to(engine.submit(request)).await
}

#[tokio::test]
async fn a_load_ends_though_no_step_runs() {
    let engine = engine_with_evicted_history(20, Duration::MAX).await;
    assert_eq!((reply_to(&engine, history(0)).await, engine.stats().host.hits), (solo(&history(0), &SMALL), 16));
}

#[tokio::test]
async fn a_load_that_never_ends_stops_the_engine() {
    let engine = engine_with_evicted_history(usize::MAX, Duration::from_millis(300)).await;
    let said = "the engine has stopped: a copy between the KV cache and the host has taken over 900ms";
    assert_eq!(reply_to(&engine, history(0)).await.finish, Some(Finish::Failed(said.into())));
}
