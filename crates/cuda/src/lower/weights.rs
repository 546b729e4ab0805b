//! A program's weights on the device, and their way there.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use half::{bf16, f16};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use octavo_ops::{Experts, Format, KvCacheId, KvScales, Matrix, MatrixId, Mlp, Op, Program, VectorId, WeightSource};

use crate::driver::{Event, Gpu, Memory, Pinned, Ptr, Stream};
use crate::error::Result;
use crate::ops::gemm::GatedWeights;
use crate::ops::tensor::Weight;

/// The size of one read: large enough for a network disk, and small enough that all buffers are pinned in a moment.
const PIECE_BYTES: usize = 4 << 20;
const READERS: usize = 16;
const COPY_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct DeviceWeights {
    /// Each matrix as the checkpoint stores it, and as the device holds it.
    matrices: Vec<(Matrix, Weight)>,
    vectors: Vec<Ptr>,
    /// Holds only the KV caches that the checkpoint has scales for.
    kv_scales: HashMap<KvCacheId, KvScales>,
}

enum Piece {
    Rows(MatrixId, Range<usize>),
    Scales(MatrixId),
    Bias(MatrixId),
    Vector(VectorId),
}

impl DeviceWeights {
    pub(crate) fn allocate(memory: &mut Memory, program: &Program) -> Result<Self> {
        let place = |&stored: &Matrix| {
            let matrix = Self::on_device(stored);
            let values = memory.allocate(matrix.bytes())?;
            let scales = memory.allocate((matrix.scale_count() + matrix.bias_count()) * size_of::<f32>())?;
            let bias = if matrix.has_bias { scales.add::<f32>(matrix.scale_count()) } else { Ptr::NULL };
            Ok((stored, Weight { matrix, values, scales, bias }))
        };
        let matrices = program.matrices.iter().map(place).collect::<Result<_>>()?;
        let vectors = program.vectors.iter().map(|length| memory.allocate(length * size_of::<f32>()));
        Ok(Self { matrices, vectors: vectors.collect::<Result<_>>()?, kv_scales: HashMap::new() })
    }

    pub(crate) fn on_device(stored: Matrix) -> Matrix {
        if stored.format.is_quantised() { stored } else { Matrix { format: Format::Bf16, ..stored } }
    }

    /// Weights that are on the device already.
    pub(crate) fn from_parts(matrices: Vec<Weight>, vectors: Vec<Ptr>) -> Self {
        Self {
            matrices: matrices.into_iter().map(|weight| (weight.matrix, weight)).collect(),
            vectors,
            kv_scales: HashMap::new(),
        }
    }

    pub(crate) fn matrix(&self, id: MatrixId) -> Weight {
        self.matrices[id.0].1
    }

    pub(crate) fn experts(&self, op: &Experts) -> GatedWeights {
        GatedWeights { gate_up: self.matrix(op.gate_up), glu: op.glu, down: self.matrix(op.down) }
    }

    pub(crate) fn mlp(&self, op: &Mlp) -> GatedWeights {
        GatedWeights { gate_up: self.matrix(op.gate_up), glu: op.glu, down: self.matrix(op.down) }
    }

    pub(crate) fn vector(&self, id: VectorId) -> Ptr {
        self.vectors[id.0]
    }

    pub(crate) fn kv_scales(&self, cache: KvCacheId) -> KvScales {
        self.kv_scales.get(&cache).copied().unwrap_or(KvScales::ONE)
    }

    /// Reads an FP8 KV cache's scales. They stay on the host, and reach the kernels as arguments.
    pub(crate) fn read_kv_scales(&mut self, program: &Program, source: &dyn WeightSource, speaks: bool) -> Result<()> {
        let caches = Vec::from_iter(program.all_ops().filter_map(Op::kv_cache));
        let layers = caches.len();
        for cache in caches {
            self.kv_scales.extend(source.kv_scales(cache)?.map(|scales| (cache, scales)));
        }
        let used = match self.kv_scales.len() {
            0 => "scales of one, since the checkpoint has no KV scales".into(),
            found if found == layers => "the checkpoint's KV scales".into(),
            found => format!("the checkpoint's KV scales in {found} of {layers} layers, and scales of one in the rest"),
        };
        if speaks {
            tracing::info!("the FP8 KV cache uses {used}");
        }
        Ok(())
    }

    /// Each reader fills one pinned buffer while its other one is copied. The first error stops them all.
    pub(crate) fn load(&self, gpu: &Gpu, source: &dyn WeightSource, speaks: bool) -> Result<()> {
        if speaks && self.matrices.iter().any(|(stored, weight)| stored.format != weight.matrix.format) {
            tracing::info!("the checkpoint's f16 and f32 matrices are rounded to bf16 on the GPU");
        }
        let total: usize = self.matrices.iter().map(|(stored, _)| stored.bytes()).sum();
        let style = ProgressStyle::with_template("loading weights {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
        let progress = if speaks { ProgressBar::new(total as u64) } else { ProgressBar::hidden() };
        let progress = progress.with_finish(ProgressFinish::AndClear).with_style(style.expect("the template is valid"));
        let pieces = Mutex::new(self.pieces().into_iter());
        let pieces = || pieces.lock().expect("no reader panics while it takes a piece");
        let read = || {
            let mut reader = WeightReader::new(gpu, self)?;
            for piece in std::iter::from_fn(|| pieces().next()) {
                progress.inc(reader.load(source, piece)? as u64);
            }
            reader.stream.finish()
        };
        let readers = total.div_ceil(4 * PIECE_BYTES).min(READERS);
        std::thread::scope(|scope| {
            let spawn = |_| scope.spawn(|| read().inspect_err(|_| *pieces() = Vec::new().into_iter()));
            let threads: Vec<_> = (0..readers).map(spawn).collect();
            threads.into_iter().try_for_each(|t| t.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    fn pieces(&self) -> Vec<Piece> {
        let mut pieces: Vec<_> = (0..self.vectors.len()).map(|id| Piece::Vector(VectorId(id))).collect();
        for (id, (stored, _)) in self.matrices.iter().enumerate() {
            let rows = stored.experts * stored.rows;
            let piece_rows = (PIECE_BYTES / stored.row_bytes()).max(1);
            pieces.extend((stored.scale_count() > 0).then_some(Piece::Scales(MatrixId(id))));
            pieces.extend(stored.has_bias.then_some(Piece::Bias(MatrixId(id))));
            pieces.extend(
                (0..rows).step_by(piece_rows).map(|row| Piece::Rows(MatrixId(id), row..rows.min(row + piece_rows))),
            );
        }
        pieces
    }
}

struct WeightReader<'a> {
    weights: &'a DeviceWeights,
    stream: Stream,
    /// Two pinned buffers, each with the event that marks the end of its last copy.
    buffers: [(Pinned, Event); 2],
}

impl<'a> WeightReader<'a> {
    fn new(gpu: &Gpu, weights: &'a DeviceWeights) -> Result<Self> {
        gpu.bind()?;
        let bytes = weights.matrices.iter().map(|(stored, _)| stored.row_bytes()).fold(PIECE_BYTES, usize::max);
        let buffers = [(gpu.pinned(bytes)?, Event::new()?), (gpu.pinned(bytes)?, Event::new()?)];
        Ok(Self { weights, stream: Stream::new()?, buffers })
    }

    /// Gives the bytes of matrix values that it read.
    fn load(&mut self, source: &dyn WeightSource, piece: Piece) -> Result<usize> {
        match piece {
            Piece::Vector(id) => self.stream.write(self.weights.vector(id), &source.vector(id)?).map(|()| 0),
            Piece::Scales(id) => self.stream.write(self.weights.matrix(id).scales, &source.scales(id)?).map(|()| 0),
            Piece::Bias(id) => self.stream.write(self.weights.matrix(id).bias, &source.bias(id)?).map(|()| 0),
            Piece::Rows(id, rows) => {
                let (stored, Weight { matrix, values, .. }) = self.weights.matrices[id.0];
                self.buffers.swap(0, 1);
                let (buffer, copied) = &mut self.buffers[0];
                copied.wait(COPY_DEADLINE)?;
                let bytes = &mut buffer.as_mut_slice()[..rows.len() * stored.row_bytes()];
                source.read_rows(id, rows.clone(), bytes)?;
                narrow_to_bf16(bytes, stored.format);
                let to = values.add_bytes(rows.start * matrix.row_bytes());
                self.stream.upload(to, buffer, rows.len() * matrix.row_bytes())?;
                self.stream.record(copied)?;
                Ok(rows.len() * stored.row_bytes())
            }
        }
    }
}

/// Rounds f16 or f32 values to bf16 in place, packed at the front of `bytes`. Other formats stay as they are.
fn narrow_to_bf16(bytes: &mut [u8], format: Format) {
    let value: fn(&[u8]) -> f32 = match format {
        Format::F16 => |bytes| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        Format::F32 => |bytes| f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        Format::Fp8Block | Format::Fp8Row | Format::Mxfp4 | Format::Nvfp4 | Format::Int4 | Format::Bf16 => return,
    };
    for index in 0..bytes.len() / format.value_bytes(1) {
        let narrowed = bf16::from_f32(value(&bytes[format.value_bytes(index)..]));
        bytes[2 * index..][..2].copy_from_slice(&narrowed.to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wider_floats_are_narrowed_in_place() {
        let values = [1.5f32, -0.25, 384.0];
        let expected: Vec<u8> = values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect();
        let mut singles: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        let mut halves: Vec<u8> = values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect();
        narrow_to_bf16(&mut singles, Format::F32);
        narrow_to_bf16(&mut halves, Format::F16);
        assert_eq!((&singles[..6], &halves[..]), (&expected[..], &expected[..]));
    }
}
