//! MLA under context parallelism, where each rank keeps one part of every page.
//!
//! To decode, the ranks share their queries, each attends over its own part for all heads, and each head's owner merges the
//! results. A prompt gathers its context instead, and then attends as on one rank.

use octavo_ops::{Mla, Rank};

use super::decode::{self, Partials, SplitSchedule};
use super::params::BatchParams;
use super::sparse::MOST_ROWS;
use super::{AttentionConfig, KV_LORA_RANK, MlaOperands, QK_ROPE_HEAD_DIM, invariant, prefill};
use crate::driver::{Kernel, Ptr};
use crate::ops::batch::{Batch, Chunk, KvCache, PAGE_TOKENS, groups};
use crate::ops::comm::RankGroup;
use crate::ops::queue::Queue;
use crate::ops::step::gather_rows;
use crate::ops::tensor::Rows;

/// A head's absorbed query, and its result with the piece that has its LSE.
pub(crate) const QUERY_VALUES: usize = KV_LORA_RANK + QK_ROPE_HEAD_DIM;
pub(crate) const RESULT_VALUES: usize = KV_LORA_RANK + 8;

/// The batch as one rank's cache sees it: its positions count only the tokens that the rank keeps.
pub(crate) fn own_part(queue: &mut Queue, batch: &Batch, Rank { index, count }: Rank) -> Batch {
    const THREADS: usize = 128;
    let [positions, cache_rows] = [(); 2].map(|()| queue.scratch::<i32>(batch.tokens));
    let launch = Kernel::new("attention/own_positions.cu").launch([batch.tokens.div_ceil(THREADS), 1, 1], THREADS);
    let launch = launch.value(BatchParams::of(batch)).int(batch.tokens).int(index).int(count);
    queue.push(launch.ptr(positions).ptr(cache_rows));
    // Kernels read a batch ahead of their inputs.
    queue.keep_next_in_order();
    Batch { positions, cache_rows, ..batch.clone() }
}

/// One layer's decode, in the steps between which the ranks exchange.
#[derive(Clone, Copy)]
pub(crate) struct PartialDecode<'a> {
    config: AttentionConfig,
    schedule: SplitSchedule,
    op: &'a Mla,
    operands: MlaOperands,
}

impl<'a> PartialDecode<'a> {
    /// For any decode rows.
    pub(crate) fn new(config: AttentionConfig, op: &'a Mla, operands: MlaOperands) -> Self {
        let schedule = if config.batch_invariant {
            SplitSchedule::ByRow { splits: decode::MAX_ROW_SPLITS }
        } else {
            SplitSchedule::Even
        };
        Self { config, schedule, op, operands }
    }

    /// Stores the tokens that this rank keeps, and gives its own heads' queries.
    pub(crate) fn absorb(self, queue: &mut Queue, own_part: &Batch) -> Ptr {
        decode::mla_absorb(queue, self.config, own_part, self.op, self.operands)
    }

    /// From all heads' queries to their results over this rank's part.
    pub(crate) fn attend(self, queue: &mut Queue, own_part: &Batch, queries: Ptr) -> Ptr {
        const THREADS: usize = 128;
        let Self { config, schedule, op, operands } = self;
        let heads = op.heads * op.dcp;
        let results = queue.scratch::<u16>(own_part.decodes * heads * RESULT_VALUES);
        // Rows that share a position no longer tell which of the tokens are new, so none may be read early.
        queue.keep_next_in_order();
        queue.scope(|queue| {
            let (split_kv, _) = decode::mla_splits(queue, config, schedule, own_part, op, (queries, operands.cache));
            let kernel = schedule.mla_kernel("attention/mla_merge_own.cu", config, op).with("HEADS", heads);
            let launch = kernel.launch([(heads * KV_LORA_RANK / 8).div_ceil(THREADS), own_part.decodes, 1], THREADS);
            queue.push(launch.value(BatchParams::folded(own_part, config.fold_rows)).value(split_kv).ptr(results));
        });
        results
    }

    /// From every rank's results for this rank's heads to the output.
    pub(crate) fn merge(self, queue: &mut Queue, batch: &Batch, results: Ptr) {
        decode::mla_merge(
            queue,
            self.config,
            self.schedule,
            batch,
            (self.op, self.operands),
            Partials::OfRanks(results),
        );
    }
}

pub(crate) struct ContextParallel<'a> {
    pub(crate) config: AttentionConfig,
    pub(crate) group: RankGroup,
    pub(crate) batch: &'a Batch,
    pub(crate) own_part: &'a Batch,
}

impl ContextParallel<'_> {
    pub(crate) fn mla(&self, queue: &mut Queue, op: &Mla, operands: MlaOperands) {
        let Self { config, batch, .. } = *self;
        let heads = op.heads * op.dcp;
        let turns: Vec<_> = if config.batch_invariant {
            invariant::row_groups(config, batch, heads * KV_LORA_RANK).collect()
        } else {
            // Through NCCL a rank gets every rank's results for all heads.
            let copies = 3 + self.group.peers.map_or(op.dcp, |_| 0);
            let row_bytes = heads * (QUERY_VALUES + copies * RESULT_VALUES) * size_of::<u16>();
            groups(0..batch.decodes, MOST_ROWS.min(config.scratch_limit / row_bytes))
                .map(|rows| (rows, SplitSchedule::Even))
                .collect()
        };
        for (rows, schedule) in turns {
            let step = PartialDecode { config, schedule, op, operands: operands.skip(rows.start) };
            let own_part = &self.own_part.as_decodes(rows.clone());
            queue.scope(|queue| {
                let own_queries = step.absorb(queue, own_part);
                let queries = self.exchange(queue, own_queries, [rows.len(), 1, op.heads * QUERY_VALUES]);
                let own_results = step.attend(queue, own_part, queries);
                let results = self.exchange(queue, own_results, [rows.len(), op.dcp, op.heads * RESULT_VALUES]);
                step.merge(queue, &batch.as_decodes(rows), results);
            });
        }
        if !config.batch_invariant && !batch.chunks.is_empty() {
            prefill::mla_store_kv(queue, config, self.own_part, op, operands);
            self.prefill(queue, op, operands);
        }
    }

    /// Gathers the contexts of as many chunks at a time as are together no longer than the longest can be.
    fn prefill(&self, queue: &mut Queue, op: &Mla, operands: MlaOperands) {
        let Self { config, batch, .. } = *self;
        let pages_of = |chunk: &Chunk| (chunk.start + chunk.tokens).div_ceil(op.dcp * PAGE_TOKENS);
        let part_values = config.mla_cached_bytes(PAGE_TOKENS) / size_of::<u16>();
        let in_order = queue.table(&Vec::from_iter(0..(batch.table_stride * op.dcp) as u32));
        let mut chunks = batch.chunks.iter().peekable();
        while chunks.peek().is_some() {
            queue.scope(|queue| {
                let own = queue.scratch_rows(batch.table_stride, part_values);
                let (mut placed, mut pages) = (Vec::new(), 0);
                while let Some(chunk) = chunks.next_if(|chunk| pages + pages_of(chunk) <= batch.table_stride) {
                    let table = batch.block_tables.add::<i32>(chunk.slot * batch.table_stride);
                    let cache = Rows::packed(operands.cache.start, part_values);
                    gather_rows(queue, cache, Some(table), own.skip(pages), pages_of(chunk));
                    // With a stride of one, a chunk's slot is where its pages start in the one table.
                    placed.push(Chunk { slot: pages * op.dcp, ..*chunk });
                    pages += pages_of(chunk);
                }
                let start = self.exchange(queue, own.start, [pages, 1, part_values]);
                let cache = KvCache { start, pages: pages * op.dcp, ..operands.cache };
                let gathered = Batch { chunks: placed, block_tables: in_order, table_stride: 1, ..batch.clone() };
                // Prefill reads the KV of earlier steps ahead of its inputs.
                queue.keep_next_in_order();
                prefill::mla_stored(queue, config, &gathered, op, MlaOperands { cache, ..operands });
            });
        }
    }

    fn exchange(&self, queue: &mut Queue, own: Ptr, [rows, parts, part_values]: [usize; 3]) -> Ptr {
        let all = queue.scratch::<u16>(rows * self.group.shape.rank.count * part_values);
        self.group.all_to_all(queue, own, [rows, parts, part_values * size_of::<u16>()], all);
        all
    }
}
