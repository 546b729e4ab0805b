//! The GEMM of 32 rows of a matrix with any number of inputs.

use bytemuck::cast_slice;
use half::bf16;
use octavo_ops::{Format, SCALE_BLOCK};

use super::packed::{Bf16Pair, Cached, E8m0Quad, F16Pair, Fp4Octet, Fp8Quad, Int4Octet, Packed};
use super::vector::{Portable, Vector};
use super::{Isa, Kernel, LANES, Lanes, accumulate, for_each_tile};

const CACHE_LINE_WORDS: usize = 16;

/// The same four bytes of each of 32 rows.
pub(crate) type Line = [u32; LANES];

#[derive(Clone, Copy)]
pub(crate) struct Panel<'a> {
    pub(crate) format: Format,
    pub(crate) lines: &'a [Line],
    /// A four-bit format's scales, as stored.
    pub(crate) group_scales: &'a [Line],
    /// The rows' scales, for each of [`Panel::spans`].
    pub(crate) scales: &'a [Lanes],
}

/// How a GEMM takes its inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Multiplier {
    isa: Isa,
    /// Inputs are rounded to bf16, two to a word, for instructions that multiply faster.
    takes_bf16: bool,
}

impl Multiplier {
    pub(crate) fn new(isa: Isa, format: Format, may_round: bool) -> Self {
        let can_take_bf16 = match (isa.0, format) {
            #[cfg(target_arch = "x86_64")]
            (super::Level::Avx512Bf16, Format::Bf16 | Format::Fp8Block | Format::Fp8Row) => true,
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            (super::Level::Amx, Format::Bf16) => true,
            _ => false,
        };
        Self { isa, takes_bf16: may_round && can_take_bf16 }
    }

    /// The words of an input, padded with zeros to an odd count of cache lines, so that a tile's inputs fall in different
    /// sets of the cache.
    pub(crate) fn input_words(self, cols: usize) -> usize {
        let words = cols.div_ceil(if self.takes_bf16 { 2 } else { 1 });
        (words.div_ceil(CACHE_LINE_WORDS) | 1) * CACHE_LINE_WORDS
    }

    pub(crate) fn prepare(self, input: &[f32], words: &mut [u32]) {
        if !self.takes_bf16 {
            return words[..input.len()].copy_from_slice(cast_slice(input));
        }
        self.isa.run(
            #[inline(always)]
            || {
                for (rounded, &value) in bytemuck::cast_slice_mut(words).iter_mut().zip(input) {
                    *rounded = bf16::narrow(value);
                }
            },
        );
    }

    /// Adds the panel's product with each prepared input to its output. The inputs lie end to end.
    pub(crate) fn multiply(self, panel: Panel<'_>, inputs: &[&[u32]], outputs: &mut [&mut Lanes]) {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        if self.takes_bf16 && self.isa.0 == super::Level::Amx {
            // SAFETY: `Isa::available` found it usable.
            return unsafe { super::amx::multiply(panel, inputs, outputs) };
        }
        #[cfg(target_arch = "x86_64")]
        if self.takes_bf16 {
            // SAFETY: `new` sets this only for an `Isa` that has the kernel's features.
            return unsafe { super::bf16_dot::multiply(panel, inputs, outputs) };
        }
        self.isa.run(Widened { panel, inputs, outputs });
    }
}

/// The GEMM with its weights widened to f32.
struct Widened<'a, 'b> {
    panel: Panel<'a>,
    inputs: &'a [&'a [u32]],
    outputs: &'a mut [&'b mut Lanes],
}

impl Kernel for Widened<'_, '_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        match self.panel.format {
            Format::Fp8Block | Format::Fp8Row => self.run_on::<V, Fp8Quad>(),
            Format::Mxfp4 => self.run_on_groups::<V, Fp4Octet, E8m0Quad>(),
            Format::Nvfp4 => self.run_on_groups::<V, Fp4Octet, Fp8Quad>(),
            Format::Int4 => self.run_on_groups::<V, Int4Octet, Bf16Pair>(),
            Format::Bf16 => self.run_on::<V, Bf16Pair>(),
            Format::F16 => self.run_on::<V, F16Pair>(),
            Format::F32 => self.run_on::<V, f32>(),
        }
    }
}

impl Widened<'_, '_> {
    #[inline(always)]
    fn run_on<V: Vector, P: Packed>(self) {
        for_each_tile!(self.inputs.len(), V::TILE, [12, 8, 6, 4, 3, 2, 1], |first, N| {
            for (start, lines, scales) in self.panel.spans() {
                let inputs = std::array::from_fn(|n| &cast_slice(self.inputs[first + n])[start * P::VALUES..]);
                let sums = accumulate::<V, P, N>([V::splat(0); N], cast_slice(lines), inputs);
                add_scaled(&mut self.outputs[first..], sums, scales);
            }
        });
    }

    /// A group's sums take registers beside the rows', so tiles are smaller.
    #[inline(always)]
    fn run_on_groups<V: Vector, P: Packed, Scale: Packed>(self) {
        let group_lines = self.panel.group_lines::<P>();
        for_each_tile!(self.inputs.len(), V::TILE, [6, 2, 1], |first, N| {
            let mut sums = [V::splat(0); N];
            for (group, lines) in self.panel.lines.chunks(group_lines).enumerate() {
                let column = group * group_lines * P::VALUES;
                let inputs = std::array::from_fn(|n| &cast_slice(self.inputs[first + n])[column..]);
                let unscaled = accumulate::<V, P, N>([V::splat(0); N], cast_slice(lines), inputs);
                let scales = self.panel.group_scale::<V, Scale>(group);
                for n in 0..N {
                    sums[n] = unscaled[n].multiply_add(scales, sums[n]);
                }
            }
            add_scaled(&mut self.outputs[first..], sums, &self.panel.scales[0]);
        });
    }
}

#[inline(always)]
pub(super) fn add_scaled<V: Vector, const N: usize>(outputs: &mut [&mut Lanes], sums: [V; N], scales: &Lanes) {
    let outputs = &mut outputs[..N];
    for n in 0..N {
        *outputs[n] = sums[n].multiply_add(V::load_floats(scales), V::load_floats(outputs[n])).floats();
    }
}

impl<'a> Panel<'a> {
    /// The runs of lines that share scales, each with the index of its first.
    #[inline(always)]
    pub(super) fn spans(self) -> impl Iterator<Item = (usize, &'a [Line], &'a Lanes)> {
        let span = if self.format == Format::Fp8Block { SCALE_BLOCK / Fp8Quad::VALUES } else { self.lines.len() };
        let spans = self.lines.chunks(span).zip(self.scales).enumerate();
        spans.map(move |(index, (lines, scales))| (index * span, lines, scales))
    }

    #[inline(always)]
    fn group_lines<P: Packed>(self) -> usize {
        self.format.group_size().expect("only a four-bit panel has groups") / P::VALUES
    }

    #[inline(always)]
    fn group_scale<V: Vector, Scale: Packed>(self, group: usize) -> V {
        let line: &[Scale] = cast_slice(&self.group_scales[group / Scale::VALUES]);
        Scale::widen(line.try_into().expect("a word of scales is four bytes"), group % Scale::VALUES)
    }

    /// The real values of one of the panel's rows.
    pub(crate) fn read_row(self, lane: usize, into: &mut [f32]) {
        match self.format {
            Format::Fp8Block | Format::Fp8Row => self.read_row_as::<Fp8Quad>(lane, into),
            Format::Mxfp4 => self.read_groups_as::<Fp4Octet, E8m0Quad>(lane, into),
            Format::Nvfp4 => self.read_groups_as::<Fp4Octet, Fp8Quad>(lane, into),
            Format::Int4 => self.read_groups_as::<Int4Octet, Bf16Pair>(lane, into),
            Format::Bf16 => self.read_row_as::<Bf16Pair>(lane, into),
            Format::F16 => self.read_row_as::<F16Pair>(lane, into),
            Format::F32 => self.read_row_as::<f32>(lane, into),
        }
    }

    fn read_groups_as<P: Packed, Scale: Packed>(self, lane: usize, into: &mut [f32]) {
        self.read_row_as::<P>(lane, into);
        for (group, values) in into.chunks_mut(self.group_lines::<P>() * P::VALUES).enumerate() {
            let scale = self.group_scale::<Portable, Scale>(group).floats()[lane];
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }

    fn read_row_as<P: Packed>(self, lane: usize, into: &mut [f32]) {
        let words =
            self.spans().flat_map(|(_, lines, scales)| lines.iter().map(move |line| (line[lane], scales[lane])));
        for (values, (word, scale)) in into.chunks_mut(P::VALUES).zip(words) {
            for (index, value) in values.iter_mut().enumerate() {
                *value = P::widen::<Portable>(&[bytemuck::cast(word); LANES], index).floats()[0] * scale;
            }
        }
    }
}
