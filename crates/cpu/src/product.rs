//! Matrices in memory, and their threaded products. Weights keep their stored bits, reordered into panels of 32 rows.

use std::ops::Range;
use std::slice::ChunksMut;

use candle_core::{Device, Result, Tensor};
use octavo_ops::{Format, Matrix, SCALE_BLOCK};
use rayon::prelude::*;

use crate::kernels::panel::{Line, Multiplier, Panel};
use crate::kernels::{Isa, LANES, Lanes};
use crate::memory::Mapped;
use crate::rows::{Rows, fill_rows};

/// Panels in one thread's task.
const STRIPE_PANELS: usize = 2;
const WORD_BYTES: usize = size_of::<u32>();

#[derive(Clone, Copy, Debug)]
pub(crate) struct Arithmetic {
    pub(crate) isa: Isa,
    /// No activation is rounded to 16 bits.
    pub(crate) float32: bool,
}

impl Arithmetic {
    pub(crate) fn exact(self) -> Self {
        Self { float32: true, ..self }
    }
}

/// The rows of an input that go through one group of a matrix.
pub(crate) struct Batch {
    pub(crate) group: usize,
    pub(crate) rows: Vec<usize>,
}

pub(crate) struct Panels {
    pub(crate) shape: Matrix,
    lines: Mapped<Line>,
    scales: Vec<Lanes>,
}

impl Panels {
    /// `read` fills a buffer with some rows as stored, counted through all groups.
    pub(crate) fn pack(
        shape: Matrix,
        scales: &[f32],
        read: impl Fn(Range<usize>, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<Self> {
        let (panels, lines, spans) = Self::counts(&shape);
        let mut packed = Self {
            shape,
            lines: Mapped::zeroed(shape.experts * panels * lines)?,
            scales: vec![[0.0; LANES]; shape.experts * panels * spans],
        };
        packed.lines.prefer_huge_pages();
        let tasks = packed.lines.par_chunks_mut(lines).zip(packed.scales.par_chunks_mut(spans)).enumerate();
        tasks.try_for_each_init(Vec::new, |stored, (index, (lines, spans))| -> Result<()> {
            let (group, first) = (index / panels, index % panels * LANES);
            let (start, count) = (group * shape.rows + first, LANES.min(shape.rows - first));
            stored.resize(count * shape.row_bytes(), 0);
            read(start..start + count, stored)?;
            for (lane, row) in stored.chunks(shape.row_bytes()).enumerate() {
                spread_words(row, lane, lines);
                let is_finite = is_finite(shape.format, row);
                for (span, lanes) in spans.iter_mut().enumerate() {
                    lanes[lane] = if is_finite { scale(&shape, scales, group, first + lane, span) } else { f32::NAN };
                }
            }
            Ok(())
        })?;
        Ok(packed)
    }

    /// From `[groups, rows, cols]`.
    pub(crate) fn from_tensor(tensor: &Tensor) -> Result<Self> {
        let (groups, rows, cols) = tensor.dims3()?;
        let values: Vec<f32> = tensor.flatten_all()?.to_vec1()?;
        Self::pack(Matrix { experts: groups, rows, cols, format: Format::F32 }, &[], |rows, into| {
            into.copy_from_slice(bytemuck::cast_slice(&values[rows.start * cols..rows.end * cols]));
            Ok(())
        })
    }

    pub(crate) fn bytes(shape: &Matrix) -> usize {
        let (panels, lines, spans) = Self::counts(shape);
        shape.experts * panels * (lines * size_of::<Line>() + spans * size_of::<Lanes>())
    }

    /// A group's panels, and a panel's lines and spans.
    fn counts(shape: &Matrix) -> (usize, usize, usize) {
        let spans = if shape.format == Format::Fp8Block { shape.cols.div_ceil(SCALE_BLOCK) } else { 1 };
        (shape.rows.div_ceil(LANES), shape.row_bytes().div_ceil(WORD_BYTES), spans)
    }

    fn panel(&self, group: usize, index: usize) -> Panel<'_> {
        let (panels, lines, spans) = Self::counts(&self.shape);
        let index = group * panels + index;
        let (lines, scales) = (&self.lines[index * lines..][..lines], &self.scales[index * spans..][..spans]);
        Panel { format: self.shape.format, lines, scales }
    }

    /// The real values of a row of the first group.
    pub(crate) fn read_row(&self, row: usize, into: &mut [f32]) {
        self.panel(0, row / LANES).read_row(row % LANES, into);
    }

    /// `input · selfᵀ`.
    pub(crate) fn apply(&self, arithmetic: Arithmetic, input: &Tensor) -> Result<Tensor> {
        self.apply_batches(arithmetic, input, &[Batch { group: 0, rows: (0..input.dim(0)?).collect() }])
    }

    /// The batches' products, one below another.
    pub(crate) fn apply_batches(&self, arithmetic: Arithmetic, input: &Tensor, batches: &[Batch]) -> Result<Tensor> {
        let multiplier = Multiplier::new(arithmetic.isa, self.shape.format, !arithmetic.float32);
        let (input, words) = (Rows::of(input)?, multiplier.input_words(self.shape.cols));
        let rows: Vec<usize> = batches.iter().flat_map(|batch| &batch.rows).copied().collect();
        let count = rows.len();
        let prepared = fill_rows(count, words, |index, words| multiplier.prepare(input.row(rows[index]), words));
        let inputs: Vec<&[u32]> = prepared.chunks(words).collect();

        // An odd count of panels puts successive rows in different sets of the cache.
        let width = (self.panels() | 1) * LANES;
        let mut output = vec![0.0; count * width];
        let mut pieces = self.cut_into_panels(batches, output.chunks_mut(width));
        // One at a time, so that a thread that is held up keeps no work from the others.
        let stripes = self.stripes(batches, &inputs, &mut pieces).into_par_iter().with_max_len(1);
        stripes.for_each(|Stripe { group, first_panel, inputs, outputs }| {
            for (index, outputs) in (first_panel..).zip(outputs.chunks_mut(inputs.len())) {
                multiplier.multiply(self.panel(group, index), inputs, outputs);
            }
        });
        Tensor::from_vec(output, (count, width), &Device::Cpu)?.narrow(1, 0, self.shape.rows)
    }

    fn panels(&self) -> usize {
        Self::counts(&self.shape).0
    }

    /// The output's pieces by batch, then by panel, then by row.
    fn cut_into_panels<'a>(&self, batches: &[Batch], mut rows: ChunksMut<'a, f32>) -> Vec<&'a mut Lanes> {
        let mut pieces = Vec::with_capacity(rows.len() * self.panels());
        for batch in batches.iter().filter(|batch| !batch.rows.is_empty()) {
            let mut parts: Vec<_> =
                rows.by_ref().take(batch.rows.len()).map(|row| row.as_chunks_mut().0.iter_mut()).collect();
            (0..self.panels()).for_each(|_| pieces.extend(parts.iter_mut().flat_map(Iterator::next)));
        }
        pieces
    }

    /// A decode step has thousands of them, so they own nothing.
    fn stripes<'a, 'b>(
        &self,
        batches: &[Batch],
        mut inputs: &'a [&'a [u32]],
        mut pieces: &'a mut [&'b mut Lanes],
    ) -> Vec<Stripe<'a, 'b>> {
        let mut stripes = Vec::new();
        for Batch { group, rows } in batches.iter().filter(|batch| !batch.rows.is_empty()) {
            let (own_inputs, mut outputs);
            (own_inputs, inputs) = inputs.split_at(rows.len());
            for first_panel in (0..self.panels()).step_by(STRIPE_PANELS) {
                (outputs, pieces) = pieces.split_at_mut(rows.len() * STRIPE_PANELS.min(self.panels() - first_panel));
                stripes.push(Stripe { group: *group, first_panel, inputs: own_inputs, outputs });
            }
        }
        stripes
    }
}

/// A few panels' product with one batch.
struct Stripe<'a, 'b> {
    group: usize,
    first_panel: usize,
    inputs: &'a [&'a [u32]],
    outputs: &'a mut [&'b mut Lanes],
}

fn spread_words(row: &[u8], lane: usize, lines: &mut [Line]) {
    let (words, rest) = row.as_chunks::<WORD_BYTES>();
    lines.iter_mut().zip(words).for_each(|(line, &word)| line[lane] = u32::from_le_bytes(word));
    if let Some(line) = lines.get_mut(words.len()) {
        line[lane] = rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    }
}

/// The kernels widen FP8 and f16 as if they were finite, so a row that is not must show in its scale.
fn is_finite(format: Format, row: &[u8]) -> bool {
    match format {
        Format::Fp8Block | Format::Fp8Row => row.iter().fold(0, |most, byte| most.max(byte & 0x7F)) < 0x7F,
        Format::F16 => row.as_chunks().0.iter().fold(0, |most, &[_, high]| most.max(high & 0x7C)) < 0x7C,
        Format::Bf16 | Format::F32 => true,
    }
}

fn scale(shape: &Matrix, scales: &[f32], group: usize, row: usize, span: usize) -> f32 {
    let blocks = |side: usize| side.div_ceil(SCALE_BLOCK);
    match shape.format {
        Format::Fp8Block => scales[(group * blocks(shape.rows) + row / SCALE_BLOCK) * blocks(shape.cols) + span],
        Format::Fp8Row => scales[group * shape.rows + row],
        Format::Bf16 | Format::F16 | Format::F32 => 1.0,
    }
}
