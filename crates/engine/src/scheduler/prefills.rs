//! Which prompts a step goes on with, and which queued requests it admits.

use std::ops::Bound::{Excluded, Unbounded};

use super::budget::Budget;
use super::rank::RankScheduler;
use super::running::{Exit, RunningSequence};
use super::{Sequence, SequenceKey, StepBuilder};
use crate::request::Event;

/// A request waits for another's prefill if that will spare it this many pages.
const PAGES_WORTH_WAITING_FOR: usize = 4;

/// How many queued requests one step may pass over, which bounds the time that planning takes.
const MAX_PASSED_OVER: usize = 256;

impl RankScheduler {
    /// Continues, then starts, the prefills that have at most `longest` tokens to go. Chunked prefill: each takes as
    /// many of its missing tokens as the budget still allows.
    pub(super) fn plan_prefills(&mut self, builder: &mut StepBuilder, budget: &mut Budget, longest: usize) {
        for (&key, running) in &mut self.running {
            let ready = running.prefill_ready();
            if (1..=longest).contains(&ready.len())
                && builder.step.rows.iter().all(|row| row.slot != running.slot)
                && let tokens @ 1.. = budget.take(ready)
            {
                builder.push(key, running.plan_prefill(tokens));
            }
        }
        let mut after = Unbounded;
        let mut passed_over = 0;
        while budget.is_open() && passed_over < MAX_PASSED_OVER && !self.free_slots.is_empty() {
            let Some((&key, sequence)) = self.waiting.range((after, Unbounded)).next() else { return };
            after = Excluded(key);
            let cached = self.cached_pages(sequence);
            let missing = cached.len() * self.capacity.page_tokens..sequence.tokens.len();
            if missing.len() > longest || sequence.awaits_mask() || self.prefix_is_coming(sequence, cached.len()) {
                passed_over += 1;
                continue;
            }
            if !self.has_room(sequence, &cached, 0) {
                return;
            }
            budget.stretch_for(missing.clone());
            if let tokens @ 1.. = budget.take(missing) {
                self.admit(key, cached, tokens, builder);
            }
        }
    }

    pub(super) fn cached_pages(&self, sequence: &Sequence) -> Vec<u32> {
        self.pool.lookup(sequence.reusable_hashes(self.capacity.page_tokens))
    }

    /// Whether there would be a slot and pages for a sequence even if all that are queued had theirs.
    pub(super) fn has_room_after_queue(&self, sequence: &Sequence, cached: &[u32]) -> bool {
        let queued_pages = self.stats.waiting_tokens.div_ceil(self.capacity.page_tokens);
        self.requests() < self.capacity.max_num_seqs && self.has_room(sequence, cached, queued_pages)
    }

    /// Whether a running prefill is about to cache enough of this sequence's prefix to be worth waiting for.
    fn prefix_is_coming(&self, sequence: &Sequence, cached_pages: usize) -> bool {
        let index = cached_pages + PAGES_WORTH_WAITING_FOR - 1;
        let page_tokens = self.capacity.page_tokens;
        index < sequence.reusable_hashes(page_tokens).len()
            && self.running.values().any(|running| running.will_offer(sequence, index, page_tokens))
    }

    /// Whether the pool holds all of a sequence's known tokens, headroom for it and for those that run, and `more` pages.
    fn has_room(&self, sequence: &Sequence, cached: &[u32], more: usize) -> bool {
        let growth = |sequence: &Sequence, held: usize| {
            let tokens = (sequence.tokens.len() + self.headroom).min(sequence.max_len);
            self.capacity.pages_for(tokens).saturating_sub(held)
        };
        let staying = self.running.values().filter(|running| running.exit != Some(Exit::Ended));
        let reserved: usize = staying.map(|running| growth(&running.sequence, running.block_table.len())).sum();
        reserved + more + growth(sequence, cached.len()) + self.pool.idle_among(cached) <= self.pool.available()
    }

    /// Gives a queued sequence a slot, and a first chunk of `tokens`.
    fn admit(&mut self, key: SequenceKey, cached: Vec<u32>, tokens: usize, builder: &mut StepBuilder) {
        let mut sequence = self.dequeue(key).expect("the key came from the queue");
        let slot = self.free_slots.pop().expect("a slot is free");
        if !std::mem::replace(&mut sequence.started, true) {
            let cached_tokens = cached.len() * self.capacity.page_tokens;
            self.stats.prefix_queries += sequence.tokens.len() as u64;
            self.stats.prefix_hits += cached_tokens as u64;
            sequence.send(Event::Started { cached_tokens });
        }
        let pages = self.capacity.pages_for(sequence.tokens.len());
        self.pool.share(&cached);
        let mut running = RunningSequence::new(sequence, slot, cached, self.capacity.page_tokens);
        assert!(self.pool.grow(&mut running.block_table, pages), "there is room for an admitted sequence");
        builder.step.admitted.push(running.admission());
        builder.push(key, running.plan_prefill(tokens));
        self.running.insert(key, running);
    }
}
