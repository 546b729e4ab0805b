//! KV events, as a router would use them: to keep a copy of what the prefix cache holds.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use fastrand::Rng;
use octavo_protocol::{Capacity, Executor, STEPS_IN_FLIGHT, TokenId};

use super::fake::Fake;
use super::simulation::{random_capacity, random_request};
use super::{Client, ROOMY, request};
use crate::Tier::{Device, Host};
use crate::kv::{HashChain, name_of};
use crate::scheduler::Scheduler;
use crate::{Finish, KvEvent, KvEventQueue, PageName, Request};

/// Each page's parent and tokens.
type Pages = HashMap<(crate::Tier, PageName), (Option<PageName>, Vec<TokenId>)>;

struct Rig {
    capacity: Capacity,
    scheduler: Scheduler,
    device: Fake,
    queue: KvEventQueue,
    clients: Vec<Client>,
    /// What the events that have been read say is cached.
    copy: Pages,
}

impl Rig {
    fn new(capacity: Capacity, max_batches: usize) -> Self {
        let queue = KvEventQueue::new(max_batches);
        let mut scheduler = Scheduler::new(capacity, None);
        scheduler.send_kv_events_to(std::slice::from_ref(&queue));
        Self { capacity, scheduler, device: Fake::new(capacity), queue, clients: Vec::new(), copy: Pages::new() }
    }

    fn add(&mut self, request: Request) {
        self.clients.push(Client::join(&mut self.scheduler, &self.capacity, request));
    }

    /// Starts what can start, and commits one step. False when there was none.
    fn step(&mut self) -> bool {
        while self.scheduler.steps_in_flight() < STEPS_IN_FLIGHT {
            if self.scheduler.masks_are_due() {
                self.device.supply_masks(&self.scheduler.take_masks()).unwrap();
            }
            let Some(step) = self.scheduler.plan() else { break };
            self.device.submit(&step).unwrap();
        }
        let ends = self.device.transfer(&self.scheduler.take_transfers()).unwrap();
        self.scheduler.end_transfers(&ends).unwrap();
        let is_busy = self.scheduler.steps_in_flight() > 0;
        if is_busy {
            self.scheduler.commit(self.device.collect(Duration::MAX).unwrap(), Duration::ZERO).unwrap();
        }
        for client in &mut self.clients {
            client.listen();
            client.answer(&mut self.scheduler);
        }
        is_busy || !ends.is_empty()
    }

    fn run(&mut self, request: Request) {
        self.add(request);
        while self.step() {}
    }

    /// Applies the waiting events to the copy, and gives them.
    fn read(&mut self) -> Vec<KvEvent> {
        let events: Vec<_> = std::iter::from_fn(|| self.queue.pop()).flatten().collect();
        for event in &events {
            match event {
                KvEvent::Stored { tier, pages, parent, tokens } => {
                    assert_eq!(tokens.len(), pages.len() * self.capacity.page_tokens);
                    let mut parent = *parent;
                    for (&page, tokens) in pages.iter().zip(tokens.chunks(self.capacity.page_tokens)) {
                        assert_eq!(
                            self.copy.insert((*tier, page), (parent.replace(page), tokens.into())),
                            None,
                            "stored twice"
                        );
                    }
                }
                KvEvent::Removed { tier, pages } => {
                    pages.iter().for_each(|&page| assert!(self.copy.remove(&(*tier, page)).is_some(), "never stored"));
                }
                KvEvent::Cleared => self.copy.clear(),
            }
        }
        events
    }

    fn names(&self, tokens: &[TokenId]) -> Vec<PageName> {
        let mut chain = HashChain::new(None, &self.capacity);
        chain.catch_up(tokens);
        chain.hashes().iter().map(name_of).collect()
    }

    /// The pool's cached pages that belong to requests with no salt, worked out with no events.
    fn cached(&self) -> Pages {
        let cached: HashSet<_> = [Device, Host]
            .into_iter()
            .flat_map(|tier| self.scheduler.cached_hashes(tier).map(move |hash| (tier, name_of(&hash))))
            .collect();
        let mut pages = Pages::new();
        for client in self.clients.iter().filter(|client| client.request.cache_salt.is_none()) {
            let tokens = [&client.request.prompt[..], &client.reply.tokens].concat();
            let mut parent = None;
            for (page, tokens) in self.names(&tokens).into_iter().zip(tokens.chunks(self.capacity.page_tokens)) {
                let places = [(Device, page), (Host, page)].into_iter().filter(|place| cached.contains(place));
                pages.extend(places.map(|place| (place, (parent, tokens.into()))));
                parent = Some(page);
            }
        }
        pages
    }
}

#[test]
fn a_second_turn_stores_only_its_new_pages_after_those_of_the_first() {
    let mut rig = Rig::new(ROOMY, 100);
    let prompt = request(0, 17, 1).prompt;
    let names = rig.names(&prompt);
    rig.run(request(0, 9, 1));
    assert_eq!(
        rig.read(),
        [KvEvent::Stored { tier: Device, pages: names[..2].into(), parent: None, tokens: prompt[..8].into() }]
    );
    rig.run(request(0, 17, 1));
    let stored = KvEvent::Stored {
        tier: Device,
        pages: names[2..].into(),
        parent: Some(names[1]),
        tokens: prompt[8..16].into(),
    };
    assert_eq!(rig.read(), [stored]);
}

#[test]
fn salted_pages_come_and_go_unseen() {
    let mut rig = Rig::new(Capacity { pages: 4, context_tokens: 16, ..ROOMY }, 100);
    for tag in [0, 1] {
        rig.run(Request { cache_salt: Some("salt".into()), ..request(tag, 13, 1) });
        assert_eq!((rig.scheduler.cached_hashes(Device).count(), rig.read()), (4, vec![]));
    }
}

#[test]
fn a_reset_is_told_with_no_step() {
    let mut rig = Rig::new(ROOMY, 100);
    rig.run(request(0, 9, 1));
    rig.read();
    rig.scheduler.reset_prefix_cache();
    assert_eq!(rig.read(), [KvEvent::Cleared]);
}

#[test]
fn with_drafts_one_of_two_pages_of_equal_tokens_is_removed_alone() {
    let mut rig = Rig::new(Capacity { pages: 4, context_tokens: 12, draft_tokens: 1, ..ROOMY }, 100);
    let prompts = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6]];
    let [older, newer] = prompts.map(|prompt| rig.names(&prompt)[0]);
    prompts.into_iter().for_each(|prompt| rig.run(Request { prompt: prompt.into(), ..request(0, 0, 1) }));
    let stored = |page| KvEvent::Stored { tier: Device, pages: vec![page], parent: None, tokens: vec![1, 2, 3, 4] };
    assert_eq!(rig.read(), [stored(older), stored(newer)]);

    rig.run(request(9, 9, 1));
    assert_eq!(rig.read()[0], KvEvent::Removed { tier: Device, pages: vec![older] });
    assert!(rig.copy.contains_key(&(Device, newer)) && rig.copy == rig.cached());
}

#[test]
fn after_an_overflow_the_reader_starts_afresh_and_hears_of_a_prefix_when_it_is_used() {
    let mut rig = Rig::new(ROOMY, 2);
    (0..3).for_each(|tag| rig.run(request(tag, 9, 1)));
    assert_eq!((rig.read(), rig.queue.dropped_events()), (vec![KvEvent::Cleared], 3));

    rig.run(request(0, 9, 1));
    assert_eq!(rig.clients[3].cached_tokens, Some(8));
    let tokens = request(0, 8, 1).prompt;
    assert_eq!(rig.read(), [KvEvent::Stored { tier: Device, pages: rig.names(&tokens), parent: None, tokens }]);
}

/// Every third run has a queue that overflows, and every second a host pool. Gives the events that were read.
fn simulate(seed: u64) -> Vec<KvEvent> {
    let mut rng = Rng::with_seed(seed);
    let overflows = seed.is_multiple_of(3);
    let capacity = Capacity { dp_ranks: 1, ..random_capacity(&mut rng) };
    let host_pages = if seed.is_multiple_of(2) { capacity.pages * 3 / 2 } else { 0 };
    let mut rig = Rig::new(Capacity { host_pages, ..capacity }, if overflows { 2 } else { usize::MAX });
    let mut events = Vec::new();
    while rig.step() || rig.clients.len() < 20 {
        if rng.u8(..8) == 0 {
            events.extend(rig.read());
            let mut cached = rig.cached();
            // A loaded page is announced when a row has used it.
            let may_be_untold = |tier| overflows || tier == Device && host_pages > 0;
            cached.retain(|page, _| !may_be_untold(page.0) || rig.copy.contains_key(page));
            assert_eq!(rig.copy, cached, "seed {seed}");
        }
        if rig.clients.len() < 20 && rng.u8(..4) == 0 {
            rig.add(random_request(&mut rng, &rig.capacity, &rig.clients));
        }
        if let Some(client) = rng.choice(&rig.clients).filter(|_| rng.u8(..30) == 0) {
            rig.scheduler.end(client.key, Some(Finish::ShuttingDown));
        }
        if rng.u8(..100) == 0 {
            rig.scheduler.reset_prefix_cache();
        }
    }
    assert_eq!(rig.queue.dropped_events() > 0, overflows, "seed {seed}");
    events
}

#[test]
fn events_give_exactly_the_unsalted_cached_pages_and_after_an_overflow_no_others() {
    let runs: Vec<_> = (0..150).map(simulate).collect();
    let kinds: [fn(&KvEvent) -> bool; _] = [
        |event| matches!(event, KvEvent::Stored { parent: Some(_), .. }),
        |event| matches!(event, KvEvent::Removed { .. }),
        |event| matches!(event, KvEvent::Cleared),
    ];
    let reached = kinds.map(|kind| runs.iter().filter(|events| events.iter().any(kind)).count());
    assert!(reached.iter().all(|&runs| runs > 75), "{reached:?}");
    let leaves_host = |event: &KvEvent| matches!(event, KvEvent::Removed { tier: Host, .. });
    assert!(runs.iter().filter(|events| events.iter().any(leaves_host)).count() > 30);
}
