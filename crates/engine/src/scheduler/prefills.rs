//! Which prompts a step goes on with, and which queued requests it admits.

use std::ops::Bound::{Excluded, Unbounded};

use super::budget::Budget;
use super::rank::RankScheduler;
use super::running::{AwaitedLoad, Exit, RunningSequence};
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
                builder.push_prefill(key, running, tokens);
            }
        }
        let mut after = Unbounded;
        let mut passed_over = 0;
        while budget.is_open() && passed_over < MAX_PASSED_OVER && !self.free_slots.is_empty() {
            let Some((&key, sequence)) = self.waiting.range((after, Unbounded)).next() else { return };
            after = Excluded(key);
            let cached = self.cached_pages(sequence);
            let loadable = self.loadable_pages(sequence, cached.len());
            let found = cached.len() + loadable;
            let missing = found * self.capacity.page_tokens..sequence.tokens.len();
            // One load serves all who want its pages.
            let is_loading = loadable > 0 && self.pool.is_loading(&sequence.hashes()[cached.len()]);
            if missing.len() > longest || sequence.awaits_mask() || is_loading || self.prefix_is_coming(sequence, found)
            {
                passed_over += 1;
                continue;
            }
            if !self.has_room(sequence, &cached, 0) {
                return;
            }
            if loadable > 0 {
                self.admit(key, cached, loadable);
                continue;
            }
            budget.stretch_for(missing.clone());
            if let tokens @ 1.. = budget.take(missing) {
                builder.push_prefill(key, self.admit(key, cached, 0), tokens);
                self.report_start(key, 0);
            }
        }
    }

    pub(super) fn cached_pages(&self, sequence: &Sequence) -> Vec<u32> {
        self.pool.lookup(sequence.reusable_hashes(self.capacity.page_tokens))
    }

    /// How many pages the host has of those that follow the `cached` ones.
    pub(super) fn loadable_pages(&self, sequence: &Sequence, cached: usize) -> usize {
        self.pool.loadable(&sequence.reusable_hashes(self.capacity.page_tokens)[cached..])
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

    /// Gives a queued sequence a slot and all its pages, and starts to load those that are `loadable`.
    fn admit(&mut self, key: SequenceKey, mut block_table: Vec<u32>, loadable: usize) -> &mut RunningSequence {
        let sequence = self.dequeue(key).expect("the key came from the queue");
        let slot = self.free_slots.pop().expect("a slot is free");
        let to_load = block_table.len()..block_table.len() + loadable;
        let pages = self.capacity.pages_for(sequence.tokens.len());
        self.pool.share(&block_table);
        assert!(self.pool.grow(&mut block_table, pages), "there is room for an admitted sequence");
        let mut running = RunningSequence::new(sequence, slot, block_table, to_load.end, self.capacity.page_tokens);
        if loadable > 0 {
            let id = self.pool.start_load(&running.block_table[to_load.clone()], &running.sequence.hashes()[to_load]);
            running.load = Some(AwaitedLoad { id, pages: loadable });
        }
        self.running.entry(key).or_insert(running)
    }

    /// Tells a client how much of its prompt was cached, the first time that its sequence is ready for a row.
    pub(super) fn report_start(&mut self, key: SequenceKey, loaded_pages: usize) {
        let RunningSequence { sequence, prefill, .. } = self.running.get_mut(&key).expect("it has been admitted");
        if !std::mem::replace(&mut sequence.started, true) {
            let loaded_tokens = loaded_pages * self.capacity.page_tokens;
            self.stats.prefix_queries += sequence.tokens.len() as u64;
            self.stats.prefix_hits += (prefill.start - loaded_tokens) as u64;
            self.stats.host.hits += loaded_tokens as u64;
            sequence.send(Event::Started { cached_tokens: prefill.start });
        }
    }
}
