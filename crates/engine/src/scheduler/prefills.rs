//! Which prompts a step goes on with, and which queued requests it admits.

use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;

use octavo_protocol::LayeredChunk;

use super::budget::Budget;
use super::pausing::{PausedChunk, Portion};
use super::rank::RankScheduler;
use super::running::{Exit, RunningSequence};
use super::{Sequence, SequenceKey, StepBuilder};
use crate::kv::{Hit, window_pages};
use crate::request::Event;

/// A request waits for another's prefill if that will spare it this many pages.
const PAGES_WORTH_WAITING_FOR: usize = 4;

/// How many queued requests one step may pass over, which bounds the time that planning takes.
const MAX_PASSED_OVER: usize = 256;

impl RankScheduler {
    /// Continues, then starts, the prefills that have at most `longest` tokens to go. Chunked prefill: each takes as
    /// many of its missing tokens as the budget still allows.
    pub(super) fn plan_prefills(&mut self, builder: &mut StepBuilder, budget: &mut Budget, longest: usize) {
        let prefilling = self.running.iter().filter(|(_, running)| !running.prefill_ready().is_empty());
        for key in Vec::from_iter(prefilling.map(|(&key, _)| key)) {
            let running = &self.running[&key];
            let ready = running.prefill_ready();
            if ready.len() <= longest
                && running.paused_chunk().is_none()
                && builder.step.rows.iter().all(|row| row.slot != running.slot)
                && let end = ready.end.min(running.window_limit(&self.capacity, self.pool.available()))
                && ready.start < end
                && let Some(portion) = budget.take(ready.start..end)
            {
                self.plan_portion(builder, key, portion);
            }
        }
        let mut after = Unbounded;
        let mut passed_over = 0;
        while budget.is_open() && passed_over < MAX_PASSED_OVER && !self.free_slots.is_empty() {
            let Some((&key, sequence)) = self.waiting.range((after, Unbounded)).next() else { return };
            after = Excluded(key);
            if key.arrival > builder.released {
                passed_over += 1;
                continue;
            }
            let hit = self.with_partial_page(sequence, self.lookup(sequence));
            let missing = hit.tokens(self.capacity.page_tokens)..sequence.tokens.len();
            let to_load = hit.on_host(sequence.hashes(), self.capacity.window_parts).next();
            // One load serves all who want its pages.
            let waits = to_load.is_some_and(|hash| self.pool.is_loading(&hash)) || sequence.awaits_mask();
            if missing.len() > longest || waits || self.prefix_is_coming(sequence, hit.pages()) {
                passed_over += 1;
                continue;
            }
            // A hit has a partial page only where there is room.
            if hit.partial.is_none() && !self.has_room(sequence, &hit, 0) {
                return;
            }
            if to_load.is_some() {
                self.admit(key, &hit);
                continue;
            }
            budget.stretch_for(missing.clone());
            if let Some(portion) = budget.take(missing) {
                self.admit(key, &hit);
                self.plan_portion(builder, key, portion);
                self.report_start(key, 0);
            }
        }
    }

    pub(super) fn plan_portion(&mut self, builder: &mut StepBuilder, key: SequenceKey, portion: Portion) {
        let running = self.running.get_mut(&key).expect("it has been admitted");
        if let Portion::Layers(PausedChunk { layers, .. }, count) = &portion {
            builder.step.layered =
                Some(LayeredChunk { slot: running.slot, layers: layers.start..layers.start + count });
        }
        builder.step.admitted.extend(running.admission());
        builder.push(key, running.plan_prefill(&self.capacity, &mut self.pool, portion));
    }

    pub(super) fn paused_chunk(&self) -> Option<(SequenceKey, PausedChunk)> {
        self.running.iter().find_map(|(&key, running)| Some((key, running.paused_chunk()?.clone())))
    }

    /// The positions that the first request queued since `arrival` would prefill, if there is room for it.
    pub(super) fn prompt_after(&self, arrival: u64) -> Option<Range<usize>> {
        let (_, sequence) = self.waiting.iter().find(|(key, _)| key.arrival > arrival)?;
        let hit = self.lookup(sequence);
        let can_start = !self.free_slots.is_empty() && self.has_room(sequence, &hit, 0);
        can_start.then(|| hit.pages() * self.capacity.page_tokens..sequence.tokens.len())
    }

    pub(super) fn lookup(&self, sequence: &Sequence) -> Hit {
        self.pool.lookup(
            sequence.reusable_hashes(self.capacity.page_tokens),
            self.capacity.window_reach().unwrap_or(0),
            self.capacity.window_parts,
        )
    }

    /// The page to copy is held for a step, so there must be room for it too.
    fn with_partial_page(&self, sequence: &Sequence, mut hit: Hit) -> Hit {
        let parent = sequence.hashes()[..hit.pages()].last().filter(|_| hit.loadable == 0);
        let rest = &sequence.tokens[hit.tokens(self.capacity.page_tokens)..];
        let partial = parent.and_then(|parent| self.pool.partial_hit(parent, rest, &self.capacity));
        hit.partial = partial.filter(|_| self.has_room(sequence, &hit, 1));
        hit
    }

    /// Whether there would be a slot and pages for a sequence even if all that are queued had theirs.
    pub(super) fn has_room_after_queue(&self, sequence: &Sequence, hit: &Hit) -> bool {
        let queued_pages = self.stats.waiting_tokens.div_ceil(self.capacity.page_tokens);
        self.requests() < self.capacity.max_num_seqs && self.has_room(sequence, hit, queued_pages)
    }

    /// Whether a running prefill is about to cache enough of this sequence's prefix to be worth waiting for.
    fn prefix_is_coming(&self, sequence: &Sequence, cached_pages: usize) -> bool {
        let index = cached_pages + PAGES_WORTH_WAITING_FOR - 1;
        let page_tokens = self.capacity.page_tokens;
        index < sequence.reusable_hashes(page_tokens).len()
            && self.running.values().any(|running| running.will_offer(sequence, index, page_tokens))
    }

    /// Whether the pool holds all of a sequence's known tokens, headroom for it and for those that run, and `more` pages.
    fn has_room(&self, sequence: &Sequence, hit: &Hit, more: usize) -> bool {
        let peak = |sequence: &Sequence, window_start: usize| {
            let (known, max_len) = (sequence.tokens.len(), sequence.max_len);
            self.capacity.pages_for((known + self.headroom).min(max_len))
                + window_pages(&self.capacity, window_start, known, max_len)
        };
        let growth = |running: &RunningSequence| {
            let window_start = running.window.as_ref().map_or(0, |window| window.first);
            peak(&running.sequence, window_start).saturating_sub(running.block_tables().map(<[u32]>::len).sum())
        };
        let reserved: usize = self.running.values().filter(|it| it.exit != Some(Exit::Ended)).map(growth).sum();
        let cached = hit.on_device();
        let own = peak(sequence, hit.window_start).saturating_sub(cached.len());
        reserved + more + own + self.pool.idle_among(&cached) <= self.pool.available()
    }

    fn admit(&mut self, key: SequenceKey, hit: &Hit) {
        let sequence = self.dequeue(key).expect("the key came from the queue");
        let slot = self.free_slots.pop().expect("a slot is free");
        self.running.insert(key, RunningSequence::new(sequence, slot, hit, &self.capacity, &mut self.pool));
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
