//! Seeded inputs for a check.

use bytemuck::Pod;
use octavo_ops::{Format, KvScales, Matrix, Rope};
use octavo_resolver::{Card, Constants};

use crate::driver::{Kernel, Launch, Memory, Ptr};
use crate::error::Result;
use crate::ops::batch::{Batch, Chunk, KvCache, PAGE_TOKENS};
use crate::ops::queue::{Queue, Workspace, WorkspaceSize};
use crate::ops::tensor::{Rows, Weight};

/// The root mean square of the E4M3 values that `fill_random.cu` draws.
const RANDOM_FP8_RMS: f32 = 170.0;
/// About that of four-bit codes times the group scales that it draws for a scale of one.
const RANDOM_FOUR_BIT_RMS: f32 = 6.0;

pub(crate) struct Fixture<'a> {
    /// The launches under test.
    pub(crate) queue: Queue<'a>,
    pub(crate) memory: Memory,
    pub(crate) rng: fastrand::Rng,
    /// The launches that make the inputs. They run once beforehand, and are not timed.
    pub(super) setup: Vec<Launch>,
}

#[derive(Clone, Copy)]
enum Fill {
    Fp8,
    NormalBf16,
    NormalF32,
    /// Between a half and one and a half.
    AroundOneF32,
    /// Bytes whose magnitude is below two whether they are read as E4M3 or as bf16.
    BelowTwo,
    Mxfp4Rows,
    Nvfp4Rows,
    Int4Rows,
    /// The power of two below the scale, or half or twice that.
    PowersOfTwoF32,
}

/// Some new tokens of a sequence, after `start` cached ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SequenceShape {
    pub(crate) start: usize,
    pub(crate) tokens: usize,
}

impl<'a> Fixture<'a> {
    pub(crate) fn new(card: &'a Card, mut memory: Memory, needs: WorkspaceSize, seed: u64) -> Result<Self> {
        let queue = Queue::new(card, Constants::fitted(card), Workspace::new(&mut memory, needs)?);
        Ok(Self { queue, memory, rng: fastrand::Rng::with_seed(seed), setup: Vec::new() })
    }

    /// Moves what has been queued so far out of the timed launches.
    pub(crate) fn end_setup(&mut self) {
        self.setup.extend(self.queue.launches.drain(..).map(Launch::in_order));
    }

    pub(crate) fn upload<T: Pod>(&mut self, values: &[T]) -> Result<Ptr> {
        self.memory.upload(values)
    }

    /// Memory that reads as NaN, or as -1, until it is written.
    pub(crate) fn poisoned<T>(&mut self, count: usize) -> Result<Ptr> {
        self.memory.filled(count * size_of::<T>(), 0xff)
    }

    pub(crate) fn poisoned_rows(&mut self, tokens: usize, width: usize) -> Result<Rows> {
        Ok(Rows::packed(self.poisoned::<u16>(tokens * width)?, width))
    }

    pub(crate) fn random_rows(&mut self, tokens: usize, width: usize, deviation: f32) -> Result<Rows> {
        Ok(Rows::packed(self.random(Fill::NormalBf16, tokens * width * 2, deviation)?, width))
    }

    /// A KV cache of random values. With `has_fp8`, any part of it may be read as FP8 or as bf16.
    pub(crate) fn random_cache(&mut self, pages: usize, token_bytes: usize, has_fp8: bool) -> Result<KvCache> {
        let fill = if has_fp8 { Fill::BelowTwo } else { Fill::NormalBf16 };
        Ok(KvCache { start: self.random(fill, pages * PAGE_TOKENS * token_bytes, 1.0)?, pages, scales: KvScales::ONE })
    }

    pub(crate) fn random_floats(&mut self, count: usize, deviation: f32) -> Result<Ptr> {
        self.random(Fill::NormalF32, count * 4, deviation)
    }

    /// A norm's weight, which is f32 like every vector on the device.
    pub(crate) fn random_norm_weight(&mut self, width: usize) -> Result<Ptr> {
        self.random(Fill::AroundOneF32, width * 4, 1.0)
    }

    /// A weight that keeps its input's size, with scales that differ enough for a wrong one to show.
    pub(crate) fn random_weight(&mut self, matrix: Matrix) -> Result<Weight> {
        let deviation = (matrix.cols as f32).powf(-0.5);
        let (fill, rms) = match matrix.format {
            Format::Fp8Block | Format::Fp8Row => (Fill::Fp8, RANDOM_FP8_RMS),
            Format::Mxfp4 => (Fill::Mxfp4Rows, RANDOM_FOUR_BIT_RMS),
            Format::Nvfp4 => (Fill::Nvfp4Rows, RANDOM_FOUR_BIT_RMS / 2.0),
            Format::Int4 => (Fill::Int4Rows, RANDOM_FOUR_BIT_RMS),
            Format::Bf16 | Format::F16 | Format::F32 => (Fill::NormalBf16, 1.0),
        };
        let row = [matrix.row_bytes(), matrix.format.value_bytes(matrix.cols)];
        let values = self.random_in_rows(fill, matrix.bytes(), deviation / rms, row)?;
        let mut floats =
            |fill, count: usize, scale| if count > 0 { self.random(fill, 4 * count, scale) } else { Ok(Ptr::NULL) };
        let is_ue8m0 = matrix.is_microscaled && matrix.format == Format::Fp8Block;
        let scale_fill = if is_ue8m0 { Fill::PowersOfTwoF32 } else { Fill::AroundOneF32 };
        let scales = floats(scale_fill, matrix.scale_count(), deviation / rms)?;
        // Large enough that some sums pass the limit of GPT-OSS's SwiGLU.
        let bias = floats(Fill::NormalF32, matrix.bias_count(), 4.0)?;
        Ok(Weight { matrix, values, scales, bias })
    }

    fn random(&mut self, fill: Fill, bytes: usize, scale: f32) -> Result<Ptr> {
        self.random_in_rows(fill, bytes, scale, [0, 0])
    }

    /// `row` has the bytes of a four-bit row, and of its codes.
    fn random_in_rows(&mut self, fill: Fill, bytes: usize, scale: f32, row: [usize; 2]) -> Result<Ptr> {
        let words = bytes.div_ceil(4);
        let start = self.memory.allocate(words * 4)?;
        let grid = [words.div_ceil(256).clamp(1, 8 * self.queue.card.sms), 1, 1];
        let launch = Kernel::new("verify/fill_random.cu").with("FILL", fill as usize).launch(grid, 256).in_order();
        let launch = launch.ptr(start).value(words as u64).value(self.rng.u32(..)).float(scale);
        self.setup.push(launch.int(row[0] / 4).int(row[1] / 4));
        Ok(start)
    }

    /// A step of `decodes`, then `padding` rows, then `chunks`. Sequence `i` holds slot `i`, on shuffled pages.
    /// Also gives each sequence's block table; together they use each of the pages from zero up once.
    pub(crate) fn batch(
        &mut self,
        decodes: &[SequenceShape],
        padding: usize,
        chunks: &[SequenceShape],
        rope: &Rope,
    ) -> Result<(Batch, Vec<Vec<i32>>)> {
        let sequences = [decodes, chunks].concat();
        let page_count = |sequence: &SequenceShape| (sequence.start + sequence.tokens).div_ceil(PAGE_TOKENS);
        let mut pages: Vec<i32> = (0..sequences.iter().map(page_count).sum::<usize>() as i32).collect();
        self.rng.shuffle(&mut pages);
        let tables: Vec<_> = sequences.iter().map(|s| pages.split_off(pages.len() - page_count(s))).collect();
        let table_stride = tables.iter().map(Vec::len).max().unwrap_or(1);
        let entries =
            |table: &[i32]| (0..table_stride).map(|i| table.get(i).copied().unwrap_or(-1)).collect::<Vec<_>>();
        let block_tables: Vec<i32> = tables.iter().flat_map(|table| entries(table)).collect();

        let rows_of = |slot: usize| {
            let SequenceShape { start, tokens } = sequences[slot];
            let table = &tables[slot];
            let cache_row = move |at: usize| table[at / PAGE_TOKENS] * PAGE_TOKENS as i32 + (at % PAGE_TOKENS) as i32;
            (start..start + tokens).map(move |position| [position as i32, slot as i32, cache_row(position)])
        };
        let mut rows: Vec<_> = (0..decodes.len()).flat_map(rows_of).collect();
        rows.extend(std::iter::repeat_n([-1, 0, -1], padding));
        let decode_rows = rows.len();
        let mut placed = Vec::new();
        for (slot, &SequenceShape { start, tokens }) in sequences.iter().enumerate().skip(decodes.len()) {
            placed.push(Chunk { first_row: rows.len(), tokens, start, slot });
            rows.extend(rows_of(slot));
        }
        let column = |index: usize| rows.iter().map(|row| row[index]).collect::<Vec<_>>();
        let angles = rows.iter().flat_map(|row| rope.frequencies.iter().map(|f| row[0].max(0) as f32 * f));
        let rotations: Vec<_> = angles.map(|angle| [rope.gain * angle.cos(), rope.gain * angle.sin()]).collect();
        let (cache_rows, block_tables) = (self.upload(&column(2))?, self.upload(&block_tables)?);
        let batch = Batch {
            tokens: rows.len(),
            decodes: decode_rows,
            longest_run: decodes.iter().map(|sequence| sequence.tokens).max().unwrap_or(1),
            chunks: placed,
            dp_tokens: Vec::new(),
            token_ids: self.memory.zeroed(rows.len() * 4)?,
            positions: self.upload(&column(0))?,
            slots: self.upload(&column(1))?,
            cache_rows,
            rotations: self.upload(&rotations)?,
            frequencies: self.upload(&rope.frequencies)?,
            rope_pairs: rope.frequencies.len(),
            block_tables,
            table_stride,
            window_rows: cache_rows,
            window_tables: block_tables,
        };
        Ok((batch, tables))
    }

    /// Gives a batch of these sequences window tables in `parts`, with pages after its own. Entries behind the window
    /// share the first of those. Also gives the tables, and the number of all pages.
    pub(crate) fn window_tables(
        &mut self,
        batch: &mut Batch,
        sequences: &[SequenceShape],
        window: usize,
        parts: usize,
    ) -> Result<(Vec<Vec<u32>>, usize)> {
        let end = |sequence: &SequenceShape| (sequence.start + sequence.tokens).div_ceil(PAGE_TOKENS);
        let unused_page = sequences.iter().map(end).sum::<usize>() as u32;
        let mut pages = unused_page + 1..;
        let table = |sequence: &SequenceShape| {
            let seen = (sequence.start + 1).saturating_sub(window) / PAGE_TOKENS * parts..end(sequence) * parts;
            let mut table = vec![unused_page; batch.table_stride * parts];
            table[seen.clone()].iter_mut().zip(&mut pages).for_each(|(entry, page)| *entry = page);
            self.rng.shuffle(&mut table[seen]);
            table
        };
        let tables = Vec::from_iter(sequences.iter().map(table));
        batch.window_tables = self.upload(&tables.concat())?;
        Ok((tables, pages.start as usize))
    }
}
