use std::time::Duration;

use octavo_protocol::{Capacity, DeviceError, Executor, RowOutput, Sampling, Token, Work};

use super::fake::{Fake, POISON, solo};
use super::{Client, ROOMY, constrained, request};
use crate::scheduler::Scheduler;
use crate::scheduler::guard::MAX_NOT_FINITE_PROMPTS;
use crate::{Allowed, Finish, Request};

/// A scheduler and a device, stepped by hand. Clients are numbered in order of arrival.
pub(super) struct Rig {
    pub(super) scheduler: Scheduler,
    device: Fake,
    pub(super) clients: Vec<Client>,
    /// The client that holds each slot.
    holders: Vec<usize>,
}

impl Rig {
    pub(super) fn new(capacity: Capacity) -> Self {
        let scheduler = Scheduler::new(capacity, None);
        let device = Fake::new(capacity);
        Self { scheduler, device, clients: Vec::new(), holders: vec![0; capacity.dp_ranks * capacity.max_num_seqs] }
    }

    pub(super) fn add(&mut self, mut request: Request) -> usize {
        let client = self.clients.len();
        request.sampling.seed = client as u64;
        self.clients.push(Client::join(&mut self.scheduler, &self.device.capacity(), request));
        client
    }

    /// Starts a step, and gives each row's client and tokens.
    pub(super) fn submit(&mut self) -> Vec<(usize, usize)> {
        let Some(step) = self.scheduler.plan() else { return Vec::new() };
        self.device.submit(&step).unwrap();
        step.admitted.iter().for_each(|it| self.holders[it.slot] = it.sampling.seed as usize);
        let tokens = |work: &Work| if let Work::Prefill { tokens, .. } = work { tokens.len() } else { 1 };
        step.rows.iter().map(|row| (self.holders[row.slot], tokens(&row.work))).collect()
    }

    fn commit(&mut self) -> Result<(), DeviceError> {
        self.scheduler.commit(self.device.collect(Duration::MAX)?, Duration::ZERO)?;
        self.scheduler.audit();
        self.clients.iter_mut().for_each(Client::listen);
        Ok(())
    }

    fn supply_masks(&mut self) {
        if self.scheduler.masks_are_due() {
            self.device.supply_masks(&self.scheduler.take_masks()).unwrap();
        }
    }

    pub(super) fn step(&mut self) -> Vec<(usize, usize)> {
        let rows = self.submit();
        self.commit().unwrap();
        rows
    }

    /// Runs until idle with two steps in flight, and gives the number of steps.
    pub(super) fn run(&mut self) -> usize {
        let mut steps = 0;
        loop {
            while self.scheduler.steps_in_flight() < 2 && !self.submit().is_empty() {
                self.supply_masks();
            }
            if self.scheduler.steps_in_flight() == 0 {
                return steps;
            }
            self.commit().unwrap();
            self.clients.iter_mut().for_each(|client| client.answer(&mut self.scheduler));
            self.supply_masks();
            steps += 1;
        }
    }

    /// Serves a request to its end, and gives how much of its prompt was cached.
    pub(super) fn cached_tokens_of(&mut self, request: Request) -> usize {
        let client = self.add(request);
        self.run();
        self.clients[client].cached_tokens.unwrap()
    }

    pub(super) fn assert_all_match_solo(&self) {
        for client in &self.clients {
            assert_eq!(client.reply, solo(&client.request, &self.device.capacity()));
        }
    }
}

#[test]
fn a_long_prompt_takes_only_the_budget_that_decodes_leave() {
    let mut rig = Rig::new(Capacity { step_tokens: 8, ..ROOMY });
    let old = rig.add(request(0, 3, 10));
    rig.step();
    let new = rig.add(request(1, 20, 10));
    assert_eq!(rig.step(), [(old, 1), (new, 7)]);
}

#[test]
fn prompts_of_like_length_are_prefilled_in_order_of_arrival() {
    let mut rig = Rig::new(ROOMY);
    let [a, b, c] = [0, 1, 2].map(|tag| rig.add(request(tag, 100, 1)));
    assert_eq!([rig.step(), rig.step(), rig.step()], [vec![(a, 64)], vec![(a, 36), (b, 28)], vec![(b, 64)]]);
    assert_eq!(rig.step(), [(b, 8), (c, 56)]);
}

#[test]
fn short_requests_overtake_a_long_prefill_but_leave_it_half_of_each_step() {
    let mut rig = Rig::new(ROOMY);
    let long = rig.add(request(0, 400, 1));
    let _also_long = rig.add(request(1, 400, 1));
    rig.step();
    let [a, b] = [2, 3].map(|tag| rig.add(request(tag, 20, 1)));
    assert_eq!(rig.step(), [(a, 20), (b, 12), (long, 32)]);
    assert_eq!(rig.step(), [(b, 8), (long, 56)]);
}

#[test]
fn a_lower_priority_value_runs_first() {
    let mut rig = Rig::new(Capacity { max_num_seqs: 1, ..ROOMY });
    let usual = rig.add(request(0, 5, 1));
    let urgent = rig.add(Request { priority: -1, ..request(1, 5, 1) });
    assert_eq!([rig.step(), rig.step()], [[(urgent, 5)], [(usual, 5)]]);
}

#[test]
fn the_next_step_is_planned_before_the_last_commits_and_none_is_wasted() {
    let mut rig = Rig::new(ROOMY);
    let only = rig.add(request(0, 5, 10));
    assert_eq!([rig.submit(), rig.submit()], [[(only, 5)], [(only, 1)]]);
    assert_eq!(rig.run(), 10);
    rig.assert_all_match_solo();
}

#[test]
fn tiny_budgets_serve_sixteen_requests() {
    for (step_tokens, draft_tokens) in [(1, 0), (8, 0), (2, 1), (8, 3)] {
        let mut rig = Rig::new(Capacity { step_tokens, draft_tokens, ..ROOMY });
        (0..16).for_each(|tag| _ = rig.add(Request { prompt_logprobs: Some(0), ..request(tag, 13, 9) }));
        rig.run();
        rig.assert_all_match_solo();
    }
}

#[test]
fn a_cancelled_request_keeps_its_pages_until_its_rows_commit() {
    let mut rig = Rig::new(ROOMY);
    let gone = rig.add(request(0, 7, 10));
    rig.submit();
    rig.scheduler.end(rig.clients[gone].key, None);
    assert_eq!((rig.scheduler.stats().running, rig.scheduler.stats().used_pages), (0, 2));
    assert_eq!(rig.run(), 1);
    assert_eq!((rig.scheduler.stats().used_pages, rig.clients[gone].reply.tokens.len()), (0, 0));
}

#[test]
fn the_prefix_cache_gives_all_but_the_last_token() {
    let mut rig = Rig::new(ROOMY);
    assert_eq!([12, 12, 13, 7].map(|len| rig.cached_tokens_of(request(0, len, 1))), [0, 11, 12, 6]);
    let stats = rig.scheduler.stats();
    assert_eq!((stats.prefix_hits, stats.prefix_queries), (29, 44));
}

#[test]
fn the_next_turn_of_a_chat_finds_the_last_reply_cached() {
    let mut rig = Rig::new(ROOMY);
    rig.cached_tokens_of(request(0, 6, 11));
    let prompt = [&rig.clients[0].request.prompt[..], &rig.clients[0].reply.tokens, &[1, 2]].concat();
    assert_eq!(rig.cached_tokens_of(Request { prompt, ..request(0, 0, 1) }), 16);
}

#[test]
fn salts_scoring_and_a_reset_keep_a_request_from_the_prefix_cache() {
    let mut rig = Rig::new(ROOMY);
    let salted = |salt: &str| Request { cache_salt: Some(salt.into()), ..request(0, 9, 1) };
    let scored = Request { prompt_logprobs: Some(0), ..request(0, 9, 0) };
    let requests = [request(0, 9, 1), salted(""), salted("a"), salted("a"), scored, request(0, 9, 1)];
    assert_eq!(requests.map(|request| rig.cached_tokens_of(request)), [0, 0, 0, 8, 0, 8]);
    rig.scheduler.reset_prefix_cache();
    assert_eq!(rig.cached_tokens_of(request(0, 9, 1)), 0);
}

#[test]
fn with_drafts_a_token_is_shared_only_if_the_one_after_it_is_too() {
    let mut rig = Rig::new(Capacity { draft_tokens: 2, ..ROOMY });
    let mut forked = request(0, 12, 5);
    forked.prompt[8] = 0;
    assert_eq!([request(0, 12, 5), forked, request(0, 12, 5)].map(|it| rig.cached_tokens_of(it)), [0, 7, 11]);
    rig.assert_all_match_solo();
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut rig = Rig::new(Capacity { pages: 8, context_tokens: 24, ..ROOMY });
    let turns = [(0, 9), (1, 9), (0, 9), (2, 9), (0, 9), (1, 9)];
    assert_eq!(turns.map(|(tag, len)| rig.cached_tokens_of(request(tag, len, 1))), [0, 0, 8, 0, 8, 4]);
}

#[test]
fn requests_that_arrive_together_compute_their_common_prompt_once() {
    let mut rig = Rig::new(ROOMY);
    let [first, twin] = [0, 0].map(|tag| rig.add(request(tag, 30, 2)));
    let other = rig.add(request(1, 5, 2));
    assert_eq!(rig.step(), [(first, 30), (other, 5)]);
    assert_eq!(rig.step(), [(first, 1), (other, 1), (twin, 2)]);
}

#[test]
fn a_request_whose_masks_come_in_time_runs_in_every_step() {
    let mut rig = Rig::new(ROOMY);
    rig.add(constrained(request(0, 3, 45)));
    rig.add(request(1, 3, 45));
    assert_eq!((rig.run(), rig.scheduler.step_stats().late_masks), (45, 0));
    rig.assert_all_match_solo();
}

#[test]
fn drafts_are_accepted_under_masks() {
    let mut rig = Rig::new(Capacity { draft_tokens: 3, ..ROOMY });
    // Each of these tokens has a mask of its own.
    (0..4).for_each(|tag| _ = rig.add(constrained(request(tag, 3, 12))));
    assert!(rig.run() < 11);
    rig.assert_all_match_solo();
}

#[test]
fn a_mask_that_never_changes_is_never_asked_for() {
    let mut rig = Rig::new(Capacity { draft_tokens: 3, ..ROOMY });
    let only = rig.add(Request { allowed: Some(Allowed::always([1 << 5].into())), ..request(0, 3, 9) });
    while !rig.submit().is_empty() {
        assert!(!rig.scheduler.masks_are_due());
        rig.commit().unwrap();
    }
    assert_eq!(rig.clients[only].reply.tokens, [5; 9]);
}

#[test]
fn a_row_whose_mask_is_late_samples_nothing_and_then_sits_out_alone() {
    let mut rig = Rig::new(ROOMY);
    let slow = rig.add(constrained(request(0, 3, 2)));
    let free = rig.add(request(1, 3, 4));
    rig.submit();
    assert_eq!(rig.submit(), [(slow, 1), (free, 1)]);
    rig.commit().unwrap();
    assert!(rig.scheduler.lacks_masks() && !rig.scheduler.all_requests_lack_masks());
    rig.supply_masks();
    rig.commit().unwrap();
    assert_eq!([slow, free].map(|client| rig.clients[client].reply.tokens.len()), [1, 2]);
    assert_eq!(rig.step(), [(free, 1)]);
    rig.clients[slow].answer(&mut rig.scheduler);
    assert_eq!(rig.step(), [(slow, 1), (free, 1)]);
    rig.assert_all_match_solo();
}

#[test]
fn overload_preempts_a_few_times_and_then_queues() {
    let mut rig = Rig::new(Capacity { pages: 110, context_tokens: 220, ..ROOMY });
    (0..24).for_each(|tag| _ = rig.add(request(tag, 10, 200)));
    rig.run();
    rig.assert_all_match_solo();
    let stats = rig.scheduler.stats();
    assert!((1..24).contains(&stats.preemptions), "{stats:?}");
    assert!(stats.step_tokens < 24 * 210 * 5 / 4, "{stats:?}");
}

#[test]
fn logits_that_are_not_finite_fail_one_request_and_uncache_its_pages() {
    let mut rig = Rig::new(Capacity { step_tokens: 8, ..ROOMY });
    let mut poisoned = request(0, 20, 5);
    poisoned.prompt[19] = POISON;
    let bad = rig.add(poisoned);
    let good = rig.add(request(1, 3, 5));
    rig.run();
    assert!(matches!(&rig.clients[bad].reply.finish, Some(Finish::Failed(why)) if why.contains("not finite")));
    assert_eq!([bad, good].map(|client| rig.clients[client].reply.tokens.len()), [0, 5]);
    assert_eq!((rig.cached_tokens_of(request(0, 20, 1)), rig.scheduler.stats().not_finite), (0, 1));
}

#[test]
fn only_a_run_of_different_unconstrained_prompts_condemns_the_device() {
    let survives = |make: fn(u32) -> Vec<Request>| {
        let mut rig = Rig::new(ROOMY);
        (0..MAX_NOT_FINITE_PROMPTS as u32).flat_map(make).for_each(|request| _ = rig.add(request));
        rig.submit();
        rig.commit().is_ok()
    };
    fn poisoned(tag: u32) -> Request {
        Request { prompt: vec![tag, POISON], ..request(0, 0, 1) }
    }
    assert!(!survives(|tag| vec![poisoned(tag)]));
    // Some models set a penalty for every request.
    assert!(!survives(|tag| {
        vec![Request { sampling: Sampling { repetition_penalty: 1.1, ..Sampling::default() }, ..poisoned(tag) }]
    }));
    assert!(survives(|_| vec![poisoned(0)]));
    assert!(survives(|tag| vec![poisoned(tag), request(tag, 2, 1)]));
    assert!(survives(|tag| vec![constrained(poisoned(tag))]));
}

#[test]
fn a_device_that_breaks_its_contract_is_an_error() {
    let row = |ids: &[u32]| RowOutput {
        sampled: ids.iter().map(|&id| Token { id, logprobs: None }).collect(),
        ..RowOutput::default()
    };
    for outputs in [vec![], vec![row(&[])], vec![row(&[1, 2])], vec![row(&[32])]] {
        let mut rig = Rig::new(ROOMY);
        rig.add(request(0, 3, 5));
        rig.submit();
        assert!(rig.scheduler.commit(outputs, Duration::ZERO).is_err());
    }
}

impl Rig {
    fn dp_rank_of(&mut self, request: Request) -> usize {
        let client = self.add(request);
        self.clients[client].key.dp_rank
    }
}

#[test]
fn new_conversations_take_the_ranks_in_turn_and_return_to_their_histories() {
    let mut rig = Rig::new(Capacity { dp_ranks: 3, ..ROOMY });
    let mut turn = |tag, prompt_len| {
        let dp_rank = rig.dp_rank_of(request(tag, prompt_len, 2));
        rig.run();
        (dp_rank, rig.clients.last().unwrap().cached_tokens.unwrap())
    };
    assert_eq!([0, 1, 2].map(|tag| turn(tag, 20)), [(0, 0), (1, 0), (2, 0)]);
    assert_eq!([2, 0, 1].map(|tag| turn(tag, 40)), [(2, 20), (0, 20), (1, 20)]);
    rig.assert_all_match_solo();
}

#[test]
fn a_long_history_outweighs_a_few_requests_but_not_a_full_rank() {
    let capacity = Capacity {
        dp_ranks: 2,
        pages: 64,
        page_tokens: 256,
        max_num_seqs: 3,
        step_tokens: 8192,
        context_tokens: 8192,
        ..ROOMY
    };
    let mut rig = Rig::new(capacity);
    let on_rank_0 = |request| Request { dp_rank: Some(0), ..request };
    rig.cached_tokens_of(on_rank_0(request(0, 4000, 1)));
    rig.cached_tokens_of(on_rank_0(request(1, 300, 1)));
    rig.add(on_rank_0(request(2, 4, 9)));
    assert_eq!(rig.dp_rank_of(request(0, 4001, 9)), 0);
    rig.step();
    assert_eq!(rig.dp_rank_of(request(1, 301, 9)), 1, "a short history is not worth the wait");
    rig.add(on_rank_0(request(3, 4, 9)));
    assert_eq!(rig.dp_rank_of(request(0, 4002, 9)), 1, "rank 0 has no slot left");
    rig.run();
    rig.assert_all_match_solo();
}

#[test]
fn a_stream_on_one_rank_limits_the_prefill_on_another() {
    let first_chunk = |with_stream: bool| {
        let capacity =
            Capacity { dp_ranks: 2, pages: 64, page_tokens: 256, step_tokens: 8192, context_tokens: 8192, ..ROOMY };
        let mut rig = Rig::new(capacity);
        rig.add(Request { dp_rank: Some(0), ..request(0, 1000, if with_stream { 50 } else { 1 }) });
        rig.submit();
        let outputs = rig.device.collect(Duration::MAX).unwrap();
        rig.scheduler.commit(outputs, Duration::from_millis(20)).unwrap();
        (0..5).for_each(|_| rig.submit().into_iter().for_each(|_| rig.commit().unwrap()));
        let long = rig.add(Request { dp_rank: Some(1), ..request(1, 8000, 1) });
        rig.step().into_iter().find(|&(client, _)| client == long).unwrap().1
    };
    assert_eq!(first_chunk(false), 8000);
    assert!((256..4000).contains(&first_chunk(true)), "{}", first_chunk(true));
}
