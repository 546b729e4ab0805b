//! Threaded GEMMs, and the weights' layout for them: the stored bits, reordered into panels of 32 rows.

use std::ops::Range;
use std::slice::ChunksMut;

use candle_core::{Device, Result, Tensor};
use octavo_ops::{Format, Matrix, SCALE_BLOCK};
use rayon::prelude::*;

use crate::kernels::panel::{Line, Multiplier, Panel};
use crate::kernels::{Isa, LANES, Lanes};
use crate::memory::Mapped;
use crate::rows::{RowSlices, fill_rows};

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

/// The rows of an input that go through one expert of a matrix. A dense matrix has only expert zero.
pub(crate) struct ExpertBatch {
    pub(crate) expert: usize,
    pub(crate) rows: Vec<usize>,
}

pub(crate) struct PackedMatrix {
    pub(crate) shape: Matrix,
    lines: Mapped<Line>,
    scales: Vec<Lanes>,
    /// `[experts, rows]`, or empty.
    pub(crate) bias: Vec<f32>,
}

impl PackedMatrix {
    /// `read` fills a buffer with some rows as stored, counted through all experts.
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
            bias: Vec::new(),
        };
        packed.lines.prefer_huge_pages();
        let tasks = packed.lines.par_chunks_mut(lines).zip(packed.scales.par_chunks_mut(spans)).enumerate();
        tasks.try_for_each_init(Vec::new, |stored, (index, (lines, spans))| -> Result<()> {
            let expert = index / panels;
            let first = index % panels * LANES;
            let start = expert * shape.rows + first;
            let count = LANES.min(shape.rows - first);
            stored.resize(count * shape.row_bytes(), 0);
            read(start..start + count, stored)?;
            for (lane, row) in stored.chunks(shape.row_bytes()).enumerate() {
                spread_words(row, lane, lines);
                let is_finite = is_finite(shape.format, row);
                for (span, lanes) in spans.iter_mut().enumerate() {
                    lanes[lane] = if is_finite { scale(&shape, scales, expert, first + lane, span) } else { f32::NAN };
                }
            }
            Ok(())
        })?;
        Ok(packed)
    }

    /// Packs an f32 tensor of `[experts, rows, cols]`.
    pub(crate) fn from_tensor(tensor: &Tensor) -> Result<Self> {
        let (experts, rows, cols) = tensor.dims3()?;
        let values: Vec<f32> = tensor.flatten_all()?.to_vec1()?;
        Self::pack(Matrix::new(experts, rows, cols, Format::F32), &[], |rows, into| {
            into.copy_from_slice(bytemuck::cast_slice(&values[rows.start * cols..rows.end * cols]));
            Ok(())
        })
    }

    pub(crate) fn bytes(shape: &Matrix) -> usize {
        let (panels, lines, spans) = Self::counts(shape);
        shape.experts * panels * (lines * size_of::<Line>() + spans * size_of::<Lanes>())
    }

    /// How many panels an expert has, and how many lines and spans of scales a panel has.
    fn counts(shape: &Matrix) -> (usize, usize, usize) {
        let spans = if shape.format == Format::Fp8Block { shape.cols.div_ceil(SCALE_BLOCK) } else { 1 };
        (shape.rows.div_ceil(LANES), shape.row_bytes().div_ceil(WORD_BYTES), spans)
    }

    fn panel(&self, expert: usize, index: usize) -> Panel<'_> {
        let (panels, lines, spans) = Self::counts(&self.shape);
        let index = expert * panels + index;
        let lines = &self.lines[index * lines..][..lines];
        let scales = &self.scales[index * spans..][..spans];
        let format = self.shape.format;
        let (lines, group_scales) = lines.split_at(format.value_bytes(self.shape.cols).div_ceil(WORD_BYTES));
        Panel { format, lines, group_scales, scales }
    }

    /// The real values of a row of the first expert.
    pub(crate) fn read_row(&self, row: usize, into: &mut [f32]) {
        self.panel(0, row / LANES).read_row(row % LANES, into);
    }

    /// `input · selfᵀ + bias`.
    pub(crate) fn apply(&self, arithmetic: Arithmetic, input: &Tensor) -> Result<Tensor> {
        self.apply_batches(arithmetic, input, &[ExpertBatch { expert: 0, rows: (0..input.dim(0)?).collect() }])
    }

    /// A grouped GEMM: each batch through its expert, with the outputs one below another.
    pub(crate) fn apply_batches(
        &self,
        arithmetic: Arithmetic,
        input: &Tensor,
        batches: &[ExpertBatch],
    ) -> Result<Tensor> {
        let multiplier = Multiplier::new(arithmetic.isa, self.shape.format, !arithmetic.float32);
        let input = RowSlices::of(input)?;
        let words = multiplier.input_words(self.shape.cols);
        let rows: Vec<usize> = batches.iter().flat_map(|batch| &batch.rows).copied().collect();
        let count = rows.len();
        let prepared = fill_rows(count, words, |index, words| multiplier.prepare(input.row(rows[index]), words));
        let inputs: Vec<&[u32]> = prepared.chunks(words).collect();

        // An odd count of panels puts successive rows in different sets of the cache.
        let width = (self.panels() | 1) * LANES;
        let mut output = vec![0.0; count * width];
        if self.shape.has_bias {
            let experts = batches.iter().flat_map(|batch| std::iter::repeat_n(batch.expert, batch.rows.len()));
            for (row, expert) in output.chunks_mut(width).zip(experts) {
                row[..self.shape.rows].copy_from_slice(&self.bias[expert * self.shape.rows..][..self.shape.rows]);
            }
        }
        let mut pieces = self.split_by_panel(batches, output.chunks_mut(width));
        // Stripes are handed out one at a time, so that a thread that is held up keeps no work from the others.
        let stripes = self.stripes(batches, &inputs, &mut pieces).into_par_iter().with_max_len(1);
        stripes.for_each(|Stripe { expert, first_panel, inputs, outputs }| {
            for (index, outputs) in (first_panel..).zip(outputs.chunks_mut(inputs.len())) {
                multiplier.multiply(self.panel(expert, index), inputs, outputs);
            }
        });
        Tensor::from_vec(output, (count, width), &Device::Cpu)?.narrow(1, 0, self.shape.rows)
    }

    fn panels(&self) -> usize {
        Self::counts(&self.shape).0
    }

    /// Splits the output's rows into pieces one panel wide, ordered by batch, then by panel, then by row.
    fn split_by_panel<'a>(&self, batches: &[ExpertBatch], mut rows: ChunksMut<'a, f32>) -> Vec<&'a mut Lanes> {
        let mut pieces = Vec::with_capacity(rows.len() * self.panels());
        for batch in batches.iter().filter(|batch| !batch.rows.is_empty()) {
            let mut parts: Vec<_> =
                rows.by_ref().take(batch.rows.len()).map(|row| row.as_chunks_mut().0.iter_mut()).collect();
            (0..self.panels()).for_each(|_| pieces.extend(parts.iter_mut().flat_map(Iterator::next)));
        }
        pieces
    }

    /// The threads' tasks. A decode step has thousands of stripes, so they borrow everything.
    fn stripes<'a, 'b>(
        &self,
        batches: &[ExpertBatch],
        mut inputs: &'a [&'a [u32]],
        mut pieces: &'a mut [&'b mut Lanes],
    ) -> Vec<Stripe<'a, 'b>> {
        let mut stripes = Vec::new();
        for ExpertBatch { expert, rows } in batches.iter().filter(|batch| !batch.rows.is_empty()) {
            let (own_inputs, mut outputs);
            (own_inputs, inputs) = inputs.split_at(rows.len());
            for first_panel in (0..self.panels()).step_by(STRIPE_PANELS) {
                (outputs, pieces) = pieces.split_at_mut(rows.len() * STRIPE_PANELS.min(self.panels() - first_panel));
                stripes.push(Stripe { expert: *expert, first_panel, inputs: own_inputs, outputs });
            }
        }
        stripes
    }
}

/// The GEMM of a few panels with one batch.
struct Stripe<'a, 'b> {
    expert: usize,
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
        Format::Mxfp4 | Format::Nvfp4 | Format::Int4 | Format::Bf16 | Format::F32 => true,
    }
}

fn scale(shape: &Matrix, scales: &[f32], expert: usize, row: usize, span: usize) -> f32 {
    let blocks = |side: usize| side.div_ceil(SCALE_BLOCK);
    match shape.format {
        Format::Fp8Block => scales[(expert * blocks(shape.rows) + row / SCALE_BLOCK) * blocks(shape.cols) + span],
        Format::Fp8Row | Format::Nvfp4 => scales[expert * shape.rows + row],
        Format::Mxfp4 | Format::Int4 | Format::Bf16 | Format::F16 | Format::F32 => 1.0,
    }
}
