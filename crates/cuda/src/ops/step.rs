//! What the device keeps for each running sequence, and the kernels of `kernels/step/` that read and advance it.

use bytemuck::{Pod, Zeroable};
use octavo_ops::Rope;
use octavo_protocol::{Admission, Capacity, Guess, MAX_DRAFTS, PageDuplicate};

use crate::driver::{Kernel, Memory, Ptr, Stream};
use crate::error::Result;
use crate::ops::batch::{Batch, Chunk};
use crate::ops::masks::MaskTable;
use crate::ops::queue::Queue;
use crate::ops::sampling::{Adjustment, SlotTables};
use crate::ops::tensor::Rows;

const THREADS: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Slot {
    /// The position of the first of `tokens`.
    pub(crate) position: i32,
    /// The token sampled last, then its drafts.
    pub(crate) tokens: [i32; 1 + MAX_DRAFTS],
}

/// A [`Guess`] as `kernels/step/take_guesses.cu` reads it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GuessRow {
    slot: i32,
    start: i32,
    tokens: [u32; 1 + 2 * MAX_DRAFTS],
}

impl GuessRow {
    pub(crate) const NONE: Self = Self { slot: -1, start: 0, tokens: [0; _] };

    pub(crate) fn of(guess: &Guess) -> Self {
        let tokens = std::array::from_fn(|index| guess.tokens.get(index).copied().unwrap_or(0));
        Self { slot: guess.slot as i32, start: guess.start as i32, tokens }
    }
}

/// The arrays of a [`Batch`], which every pass fills anew, and what they are worked out from.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BatchArrays {
    token_ids: Ptr,
    next_ids: Ptr,
    positions: Ptr,
    slots: Ptr,
    cache_rows: Ptr,
    rotations: Ptr,
    block_tables: Ptr,
    frequencies: Ptr,
    window_rows: Ptr,
    window_tables: Ptr,
}

pub(crate) struct Slots {
    pub(crate) sequences: SlotTables,
    arrays: BatchArrays,
    vocabulary: usize,
    table_stride: usize,
    page_tokens: usize,
    window_parts: usize,
    rope_pairs: usize,
    rope_gain: f32,
}

impl Slots {
    pub(crate) fn new(memory: &mut Memory, capacity: &Capacity, rope: &Rope) -> Result<Self> {
        let Capacity { max_num_seqs: slots, step_tokens, vocabulary, page_tokens, window_parts, .. } = *capacity;
        let adjustment_stride = vocabulary.next_multiple_of(4);
        let table_stride = capacity.pages_for(capacity.context_tokens);
        let rope_pairs = rope.frequencies.len();
        let sequences = SlotTables {
            slots: memory.zeroed(slots * size_of::<Slot>())?,
            adjustments: memory.zeroed(slots * adjustment_stride * size_of::<Adjustment>())?,
            masks: MaskTable::new(memory, capacity)?,
            adjustment_stride: adjustment_stride as u64,
        };
        let mut words = |count: usize| memory.zeroed(count * size_of::<i32>());
        let mut for_window = |count| if capacity.window.is_some() { words(count) } else { Ok(Ptr::NULL) };
        let arrays = BatchArrays {
            window_rows: for_window(step_tokens)?,
            window_tables: for_window(slots * table_stride * window_parts)?,
            token_ids: words(step_tokens)?,
            next_ids: words(step_tokens)?,
            positions: words(step_tokens)?,
            slots: words(step_tokens)?,
            cache_rows: words(step_tokens)?,
            rotations: words(step_tokens * rope_pairs * 2)?,
            block_tables: words(slots * table_stride)?,
            frequencies: memory.upload(&rope.frequencies)?,
        };
        Ok(Self {
            sequences,
            arrays,
            vocabulary,
            table_stride,
            page_tokens,
            window_parts,
            rope_pairs,
            rope_gain: rope.gain,
        })
    }

    pub(crate) fn adjustments(&self, slot: usize) -> Ptr {
        self.sequences.adjustments.add::<Adjustment>(slot * self.sequences.adjustment_stride as usize)
    }

    pub(crate) fn write_adjustments(&self, stream: &Stream, admission: &Admission) -> Result<()> {
        stream.write(self.adjustments(admission.slot), &Adjustment::table(admission, self.vocabulary))
    }

    /// Appends to a slot's block table and to its sliding window's, which have these `lengths`.
    pub(crate) fn append_pages(
        &self,
        stream: &Stream,
        slot: usize,
        lengths: &mut [usize; 2],
        pages: [&[u32]; 2],
    ) -> Result<()> {
        let tables = [
            (self.arrays.block_tables, self.table_stride),
            (self.arrays.window_tables, self.table_stride * self.window_parts),
        ];
        for (((tables, stride), length), pages) in
            tables.into_iter().zip(lengths).zip(pages).filter(|(_, it)| !it.is_empty())
        {
            let first = std::mem::replace(length, *length + pages.len());
            assert!(*length <= stride, "a block table holds no more than the context");
            stream.write(tables.add::<u32>(slot * stride + first), pages)?;
        }
        Ok(())
    }

    /// Sets slots' drafts from `count` [`GuessRow`]s.
    pub(crate) fn take_guesses(&self, queue: &mut Queue, guesses: Ptr, count: usize) {
        let launch = Kernel::new("step/take_guesses.cu").launch([count.div_ceil(THREADS), 1, 1], THREADS);
        queue.push(launch.ptr(guesses).int(count).ptr(self.sequences.slots));
    }

    /// Fills the batch from one `BatchRow` for each of its rows.
    pub(crate) fn begin_pass(&self, queue: &mut Queue, entries: Ptr, decodes: usize, chunks: &[Chunk]) -> Batch {
        let tokens = decodes + chunks.iter().map(|chunk| chunk.tokens).sum::<usize>();
        let kernel = Kernel::new("step/begin_pass.cu");
        let launch = kernel.launch([tokens.div_ceil(THREADS / 32), 1, 1], THREADS);
        let launch = launch.ptr(entries).ptr(self.sequences.slots).value(self.arrays).int(tokens);
        queue.push(launch.int(self.table_stride).int(self.page_tokens).int(self.rope_pairs).float(self.rope_gain));
        let BatchArrays { token_ids, positions, slots, cache_rows, rotations, block_tables, .. } = self.arrays;
        let chunks = chunks.to_vec();
        let table_stride = self.table_stride;
        Batch {
            tokens,
            decodes,
            longest_run: 1,
            chunks,
            dp_tokens: Vec::new(),
            token_ids,
            positions,
            slots,
            cache_rows,
            rotations,
            frequencies: self.arrays.frequencies,
            rope_pairs: self.rope_pairs,
            block_tables,
            table_stride,
            window_rows: self.arrays.window_rows,
            window_tables: self.arrays.window_tables,
        }
    }

    /// The MTP layer's input: the batch's rows, each with the token that follows its own.
    pub(crate) fn shifted(&self, batch: Batch) -> Batch {
        Batch { token_ids: self.arrays.next_ids, ..batch }
    }

    /// Moves each `SampledSequence`'s slot on, and writes each sample's outcome to `sampled`. Gives `int [sequences]`:
    /// the row of the batch that each sequence's last token came from.
    pub(crate) fn accept_tokens(
        &self,
        queue: &mut Queue,
        sequences: Ptr,
        count: usize,
        samples: Samples,
        sampled: Ptr,
    ) -> Ptr {
        let SlotTables { slots, adjustments, adjustment_stride, masks } = self.sequences;
        let last_rows = queue.scratch::<i32>(count);
        let launch = Kernel::new("step/accept_tokens.cu").launch([count.div_ceil(THREADS), 1, 1], THREADS);
        let launch =
            launch.ptr(sequences).int(count).ptr(samples.params).ptr(samples.winners).ptr(slots).ptr(adjustments);
        queue.push(launch.value(adjustment_stride).value(masks).ptr(sampled).ptr(self.arrays.next_ids).ptr(last_rows));
        last_rows
    }

    /// Makes each sample its slot's next draft, and writes it to `reported`, `int [count]`.
    pub(crate) fn keep_drafts(&self, queue: &mut Queue, samples: Samples, count: usize, reported: Ptr) {
        let launch = Kernel::new("step/keep_drafts.cu").launch([count.div_ceil(THREADS), 1, 1], THREADS);
        queue.push(launch.ptr(samples.params).int(count).ptr(samples.winners).ptr(self.sequences.slots).ptr(reported));
    }
}

/// A list of `SampleParams`, and the key of the token that each has sampled.
#[derive(Clone, Copy)]
pub(crate) struct Samples {
    pub(crate) params: Ptr,
    pub(crate) winners: Ptr,
}

/// Copies the listed `rows`, or else the first ones.
pub(crate) fn gather_rows(queue: &mut Queue, from: Rows, rows: Option<Ptr>, to: Rows, count: usize) {
    const VALUES_A_LOAD: usize = 8;
    let launch = Kernel::new("step/gather_rows.cu").launch([count, 1, 1], 512);
    let launch = launch.ptr(from.start).int(from.stride / VALUES_A_LOAD).ptr(rows.unwrap_or(Ptr::NULL));
    queue.push(launch.ptr(to.start).int(to.stride / VALUES_A_LOAD).int(from.width.div_ceil(VALUES_A_LOAD)));
}

/// Each of the `layers` is a cache's start and the bytes of its page. With no `duplicates` the grid is empty, and is
/// queued all the same, so that start-up learns of the kernel from any prefill.
pub(crate) fn copy_pages(queue: &mut Queue, layers: &[(Ptr, usize)], duplicates: &[PageDuplicate]) {
    let layers = Vec::from_iter(layers.iter().map(|&(start, page_bytes)| [start.0, page_bytes as u64 / 16]));
    let pages = Vec::from_iter(duplicates.iter().map(|&PageDuplicate { from, to }| [from, to]));
    let launch = Kernel::new("step/copy_pages.cu").launch([pages.len(), layers.len(), 1], 1024);
    let launch = launch.ptr(queue.new_table(&layers)).ptr(queue.new_table(&pages));
    queue.push(launch);
}

/// Puts the copy of the queue's tables, from the pinned `inbox`, ahead of all its launches.
pub(crate) fn fetch_tables(queue: &mut Queue, inbox: Ptr) {
    let loads = queue.tables.len() / 16;
    let launch = Kernel::new("step/fetch_tables.cu").launch([loads.div_ceil(THREADS), 1, 1], THREADS).in_order();
    let launch = launch.ptr(inbox).ptr(queue.tables_start()).int(loads);
    queue.launches.insert(0, launch);
}
