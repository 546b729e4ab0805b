//! One rank's weights and caches, and what each operation does with them.

use std::collections::HashMap;

use candle_core::{DType, Device, Error, Result, Tensor};
use octavo_ops::{
    BufferId, Columns, CompressedMqa, Experts, Glu, HyperConnection, Indexer, KvCacheId, KvSpec, MatrixId, Mla, Op,
    PackedPages, Program, Sparse, StreamUpdate, VectorId, WeightError, WeightSource, reference,
};
use octavo_protocol::TokenId;

use crate::compressed::{CompressedLayer, PackedKvCache, Token};
use crate::gemm::{Arithmetic, PackedMatrix};
use crate::group::Group;
use crate::kernels::attention::PAGE_TOKENS;
use crate::kernels::elementwise::{add_weighted, rms_norm};
use crate::kv_cache::{CacheShape, LayerPages, PagedKvCache, Qkv, Segment, Selection};
use crate::mla::AbsorbedMla;
use crate::mlp::FeedForward;
use crate::moe::MoeLayer;
use crate::rope::RopeTable;
use crate::rows::{RowSlices, select_rows, tensor_from_rows};
use crate::slot::CpuSlot;

/// The tokens that go through the model together.
#[derive(Default)]
pub(crate) struct ForwardBatch<'a> {
    tokens: Vec<TokenId>,
    segments: Vec<Segment<'a>>,
    /// The same, with the block tables of the sliding window.
    window_segments: Vec<Segment<'a>>,
}

impl<'a> ForwardBatch<'a> {
    /// Adds some tokens of a sequence from position `start` on, and gives the row of the first.
    pub(crate) fn push(&mut self, start: usize, tokens: &[TokenId], sequence: &'a CpuSlot) -> usize {
        self.segments.push(Segment { start, length: tokens.len(), block_table: &sequence.block_table });
        self.window_segments.push(Segment { start, length: tokens.len(), block_table: &sequence.window_table });
        self.tokens.extend(tokens);
        self.tokens.len() - tokens.len()
    }
}

pub(crate) struct Interpreter {
    program: Program,
    weights: PackedWeights,
    kv_spec: KvSpec,
    kv_caches: HashMap<KvCacheId, PagedKvCache>,
    /// Takes the place of all `kv_caches`.
    packed_cache: Option<PackedKvCache>,
    group: Group,
}

impl Interpreter {
    pub(crate) fn load(
        program: Program,
        source: &impl WeightSource,
        group: Group,
        arithmetic: Arithmetic,
        pages: usize,
    ) -> Result<Self> {
        let kv_spec = KvSpec::of(&program);
        let (borrowers, owners): (Vec<_>, Vec<_>) = CacheShape::all(&program).partition(|&(id, _)| kv_spec.borrows(id));
        let mut kv_caches = HashMap::new();
        for (id, shape) in owners {
            kv_caches.insert(id, PagedKvCache::new(shape, group.dcp_rank(), arithmetic, pages)?);
        }
        for (id, shape) in borrowers {
            kv_caches.insert(id, kv_caches[&kv_spec.owner(id)].lend(shape));
        }
        let packed = PackedPages::of(&program, PAGE_TOKENS);
        let packed_cache = packed.map(|layout| PackedKvCache::new(layout, arithmetic.float32, pages)).transpose()?;
        Ok(Self {
            weights: PackedWeights::load(&program, source, arithmetic)?,
            program,
            kv_spec,
            kv_caches,
            packed_cache,
            group,
        })
    }

    /// In the order of the layers.
    pub(crate) fn kv_pages(&self) -> Vec<LayerPages> {
        let owners = (0..self.kv_caches.len()).map(KvCacheId).filter(|&id| !self.kv_spec.borrows(id));
        owners
            .map(|id| self.kv_caches[&id].pages())
            .chain(self.packed_cache.iter().map(|it| it.pages.clone()))
            .collect()
    }

    /// The memory that [`Interpreter::load`] takes, apart from the KV caches.
    pub(crate) fn weight_bytes(program: &Program) -> usize {
        let absorbed = program.all_ops().map(|op| match op {
            Op::Mla(op) => AbsorbedMla::bytes(&program.matrix(op.kv_b_proj)),
            _ => 0,
        });
        program.matrices.iter().map(PackedMatrix::bytes).chain(absorbed).sum()
    }

    /// The final hidden states of the `wanted` rows, which must be in order.
    pub(crate) fn forward(&mut self, batch: &ForwardBatch<'_>, wanted: &[usize]) -> Result<Tensor> {
        self.run(batch, None, (wanted.len() < batch.tokens.len()).then_some(wanted))
    }

    /// The draft layer's hidden states, from each position's hidden state and its *next* token.
    pub(crate) fn draft(&mut self, batch: &ForwardBatch<'_>, hidden: Tensor) -> Result<Tensor> {
        self.run(batch, Some(hidden), None)
    }

    /// In place of [`Self::forward`], for a rank that has no rows.
    pub(crate) fn skip_forward(&self) -> Result<()> {
        self.serve_other_ranks(&self.program.ops)
    }

    /// In place of [`Self::draft`], for a rank that has no rows.
    pub(crate) fn skip_draft(&self) -> Result<()> {
        self.program.draft.iter().try_for_each(|draft| self.serve_other_ranks(&draft.ops))
    }

    /// Other data-parallel ranks need this one's experts in every pass.
    fn serve_other_ranks(&self, ops: &[Op]) -> Result<()> {
        for op in ops.iter().filter(|_| self.program.mesh.dp > 1) {
            if let Op::Experts(op) = op {
                let no_rows = Tensor::zeros((0, op.input.width), DType::F32, &Device::Cpu)?;
                self.weights.moe(op).apply(&self.group, &[], &no_rows, None)?;
            }
        }
        Ok(())
    }

    /// The logits of the whole vocabulary, gathered from the tensor-parallel group.
    pub(crate) fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let head = &self.program.head;
        let own = self.weights.matrices[head.weight.0]
            .apply(self.weights.arithmetic, &hidden.narrow(1, 0, head.input.width)?)?;
        Tensor::cat(&self.group.gather_tp(&own.affine(head.scale.into(), 0.0)?)?, 1)
    }

    fn run(&mut self, batch: &ForwardBatch<'_>, hidden: Option<Tensor>, only_rows: Option<&[usize]>) -> Result<Tensor> {
        let Self { program, weights, kv_spec, kv_caches, packed_cache, group } = self;
        let mut buffers = Buffers { widths: &program.buffers, tensors: HashMap::new() };
        let ops = match (hidden, &program.draft) {
            (None, _) => &program.ops,
            (Some(hidden), Some(draft)) => buffers.set(program.hidden_state(), hidden).map(|()| &draft.ops)?,
            (Some(_), None) => return Err(Error::Msg("the program has no draft layer".into())),
        };
        let rope = RopeTable::new(&program.rope, &Vec::from_iter(batch.segments.iter().flat_map(Segment::positions)))?;
        let mut run = ForwardPass {
            weights,
            kv_spec,
            kv_caches,
            group,
            batch,
            rope,
            buffers,
            program,
            packed_cache: packed_cache.as_ref(),
            tokens: batch.tokens.clone(),
            selection: None,
            stream_weights: None,
        };
        // After the last attention no row depends on another, so the unwanted ones can be dropped.
        let last_attention = ops.iter().rposition(|op| op.kv_cache().is_some()).unwrap_or(0);
        for (index, op) in ops.iter().enumerate() {
            let (columns, output) = run.apply(op)?;
            run.buffers.set(columns, output)?;
            if let Some(rows) = only_rows.filter(|_| index == last_attention) {
                run.keep_rows(rows)?;
            }
        }
        run.buffers.get(program.hidden_state())
    }
}

/// One batch on its way through the operations.
struct ForwardPass<'a> {
    program: &'a Program,
    packed_cache: Option<&'a PackedKvCache>,
    /// Of the rows that are kept.
    tokens: Vec<TokenId>,
    weights: &'a PackedWeights,
    kv_spec: &'a KvSpec,
    kv_caches: &'a mut HashMap<KvCacheId, PagedKvCache>,
    group: &'a Group,
    batch: &'a ForwardBatch<'a>,
    rope: RopeTable,
    buffers: Buffers<'a>,
    /// The latest indexer's.
    selection: Option<Selection>,
    /// Those that the latest hyper-connection has left for the next.
    stream_weights: Option<Tensor>,
}

impl ForwardPass<'_> {
    /// An operation's output, and where it goes.
    fn apply(&mut self, op: &Op) -> Result<(Columns, Tensor)> {
        let Self { weights, kv_spec, kv_caches, group, batch, rope, buffers, tokens, .. } = self;
        let arithmetic = weights.arithmetic;
        let matrix = |id: MatrixId| &weights.matrices[id.0];

        Ok(match op {
            Op::Embed(op) => {
                let table = matrix(op.table);
                let embedded = tensor_from_rows(batch.tokens.len(), table.shape.cols, |row, output| {
                    let own = (batch.tokens[row] as usize).checked_sub(op.first_token);
                    own.filter(|&own| own < table.shape.rows).into_iter().for_each(|own| table.read_row(own, output));
                })?;
                (op.output, embedded)
            }
            Op::AddNorm(op) => {
                let residual = (!op.starts_residual).then(|| buffers.get(op.residual)).transpose()?;
                let residual = add_branch(residual.as_ref(), &group.gather_tp(&buffers.get(op.partial)?)?, op.scale)?;
                buffers.set(op.residual, residual.clone())?;
                (op.output, weights.norm(&residual, op.weight, op.epsilon)?)
            }
            Op::Norm(op) => (op.output, weights.norm(&buffers.get(op.input)?, op.weight, op.epsilon)?),
            Op::Linear(op) => (op.output, matrix(op.weight).apply(arithmetic, &buffers.get(op.input)?)?),
            Op::Gqa(op) => {
                let (mut queries, mut keys) = (buffers.get(op.queries)?, buffers.get(op.keys)?);
                if let Some(norm) = op.qk_norm {
                    queries = weights.norm(&queries, norm.query_weight, norm.epsilon)?;
                    keys = weights.norm(&keys, norm.key_weight, norm.epsilon)?;
                }
                let queries = &rope.halves(&queries, op.head_dim, op.rotary_dim)?;
                let keys = &rope.halves(&keys, op.head_dim, op.rotary_dim)?;
                let heads = Qkv { queries, keys, values: &buffers.get(op.values)?, selection: None };
                let segments = if kv_spec.borrows(op.cache) { &batch.window_segments } else { &batch.segments };
                let attended = cache(kv_caches, op.cache).attend(segments, heads, op.softmax_scale)?;
                match op.sinks {
                    Some(sinks) => (op.output, attended.with_sinks(&weights.vectors[sinks.0])?),
                    None => (op.output, attended.values),
                }
            }
            Op::Mla(op) => (op.output, self.mla(op)?),
            Op::CompressedMqa(op) => (op.output, self.compressed_mqa(op)?),
            Op::HyperConnection(op) => (op.output, self.hyper_connection(op)?),
            Op::Mlp(op) => {
                (op.output, weights.feed_forward(op.gate_up, op.glu, op.down).dense(&buffers.get(op.input)?)?)
            }
            Op::Experts(op) => {
                let shared_output = op.shared_output.map(|columns| buffers.get(columns)).transpose()?;
                (op.output, weights.moe(op).apply(group, tokens, &buffers.get(op.input)?, shared_output)?)
            }
        })
    }

    fn keep_rows(&mut self, rows: &[usize]) -> Result<()> {
        self.tokens = rows.iter().map(|&row| self.tokens[row]).collect();
        for tensor in self.buffers.tensors.values_mut().chain(&mut self.stream_weights) {
            *tensor = select_rows(&tensor.contiguous()?, rows.iter().copied())?;
        }
        Ok(())
    }

    fn hyper_connection(&mut self, op: &HyperConnection) -> Result<Tensor> {
        let Self { weights, group, buffers, stream_weights, .. } = self;
        let branch = add_branch(None, &group.gather_tp(&buffers.get(op.partial)?)?, 1.0)?;
        let old = || buffers.get(op.streams)?.reshape(((), HyperConnection::STREAMS, op.partial.width));
        let streams = match (op.update, &*stream_weights) {
            (StreamUpdate::Start, _) => branch.unsqueeze(1)?.repeat((1, HyperConnection::STREAMS, 1))?,
            (StreamUpdate::Add, _) => old()?.broadcast_add(&branch.unsqueeze(1)?)?,
            (StreamUpdate::Mix, Some(by)) => reference::mix_streams(&old()?, &branch, by)?,
            (StreamUpdate::Mix, None) => return Err(Error::Msg("the streams are mixed before they start".into())),
        };
        let (streams, [mixer, base, scale]) =
            (streams.contiguous()?, [op.mixer, op.base, op.scale].map(|id| weights.tensor(id)));
        buffers.set(op.streams, streams.flatten_from(1)?)?;
        let (sum, next) = reference::collapse_streams(op, &streams, [&mixer?, &base?, &scale?])?;
        *stream_weights = next;
        Ok(sum)
    }

    fn compressed_mqa(&self, op: &CompressedMqa) -> Result<Tensor> {
        let ForwardBatch { segments, window_segments, .. } = self.batch;
        let tokens = segments.iter().zip(window_segments).flat_map(|(main, window)| {
            main.positions().map(|position| Token { position, tables: [main.block_table, window.block_table] })
        });
        let layer = CompressedLayer {
            op,
            cache: self.packed_cache.expect("`load` made every operation's cache"),
            rope: self.program.rope.part(op.rope_pairs.clone()),
            tokens: &Vec::from_iter(tokens),
            vectors: &self.weights.vectors,
        };
        layer.attend(|columns| self.buffers.get(columns))
    }

    fn mla(&mut self, op: &Mla) -> Result<Tensor> {
        if let Some(Sparse { top_k, indexer: Some(indexer) }) = op.sparse {
            self.selection = Some(self.index(indexer, op.qk_rope_head_dim, top_k)?);
        }
        let Self { weights, kv_caches, group, batch, rope, buffers, selection, .. } = self;
        let query_dim = op.qk_nope_head_dim + op.qk_rope_head_dim;
        let queries = &rope.last_pairs(&buffers.get(op.queries)?, query_dim, op.qk_rope_head_dim)?;
        let keys = &rope.last_pairs(&buffers.get(op.latent)?, op.latent.width, op.qk_rope_head_dim)?;
        let values = &weights.norm(&keys.narrow(1, 0, op.kv_lora_rank)?, op.latent_norm, op.epsilon)?;
        keys.slice_set(values, 1, 0)?;
        let heads = Qkv { queries, keys, values, selection: op.sparse.and(selection.as_ref()) };
        let cache = cache(kv_caches, op.cache);
        weights.absorbed[&op.kv_b_proj].attend(weights.arithmetic, group, op, cache, &batch.segments, heads)
    }

    fn index(&mut self, indexer: Indexer, rotary_dim: usize, top_k: usize) -> Result<Selection> {
        let Self { weights, kv_caches, batch, rope, buffers, .. } = self;
        let rotated = |heads: &Tensor| match indexer.interleaved {
            true => rope.first_pairs(heads, indexer.key.width),
            false => rope.halves(heads, indexer.key.width, rotary_dim),
        };
        let (weight, bias) = (weights.tensor(indexer.key_norm)?, weights.tensor(indexer.key_bias)?);
        let keys = rotated(&reference::layer_norm(&buffers.get(indexer.key)?, &weight, &bias, Indexer::EPSILON)?)?;
        let inputs = [&rotated(&buffers.get(indexer.queries)?)?, &keys, &buffers.get(indexer.head_weights)?];
        cache(kv_caches, indexer.cache).index(&batch.segments, inputs, top_k)
    }
}

/// `residual + scale * Σ partials`. Every rank adds in the same order, so all get the same bits.
fn add_branch(residual: Option<&Tensor>, partials: &[Tensor], scale: f32) -> Result<Tensor> {
    let residual = residual.map(RowSlices::of).transpose()?;
    let partials: Vec<RowSlices<'_>> = partials.iter().map(RowSlices::of).collect::<Result<_>>()?;
    tensor_from_rows(partials[0].count, partials[0].width, |row, sums| {
        let terms = partials.iter().map(|partial| (scale, partial)).chain(residual.iter().map(|rows| (1.0, rows)));
        terms.for_each(|(weight, term)| add_weighted(sums, weight, term.row(row)));
    })
}

fn cache(kv_caches: &mut HashMap<KvCacheId, PagedKvCache>, id: KvCacheId) -> &mut PagedKvCache {
    kv_caches.get_mut(&id).expect("`load` made every operation's cache")
}

struct Buffers<'a> {
    widths: &'a [usize],
    tensors: HashMap<BufferId, Tensor>,
}

impl Buffers<'_> {
    fn get(&self, columns: Columns) -> Result<Tensor> {
        let unwritten = || Error::Msg(format!("{columns:?} are read before they are written"));
        self.tensors.get(&columns.buffer).ok_or_else(unwritten)?.narrow(1, columns.first, columns.width)
    }

    fn set(&mut self, columns: Columns, mut tensor: Tensor) -> Result<()> {
        let width = self.widths[columns.buffer.0];
        if columns.width < width {
            let zeros = || Tensor::zeros((tensor.dim(0)?, width), DType::F32, &Device::Cpu);
            let whole = self.tensors.get(&columns.buffer).map_or_else(zeros, Tensor::copy)?;
            whole.slice_set(&tensor.contiguous()?, 1, columns.first)?;
            tensor = whole;
        }
        self.tensors.insert(columns.buffer, tensor);
        Ok(())
    }
}

struct PackedWeights {
    arithmetic: Arithmetic,
    matrices: Vec<PackedMatrix>,
    absorbed: HashMap<MatrixId, AbsorbedMla>,
    vectors: Vec<Vec<f32>>,
}

impl PackedWeights {
    fn load(program: &Program, source: &impl WeightSource, arithmetic: Arithmetic) -> Result<Self> {
        let unreadable = |error: WeightError| Error::Msg(error.0);
        let vectors = (0..program.vectors.len()).map(|index| source.vector(VectorId(index)).map_err(unreadable));
        let vectors = vectors.collect::<Result<_>>()?;
        let mut matrices = Vec::new();
        for (index, &shape) in program.matrices.iter().enumerate() {
            let id = MatrixId(index);
            let scales = source.scales(MatrixId(index)).map_err(unreadable)?;
            let mut matrix =
                PackedMatrix::pack(shape, &scales, |rows, into| source.read_rows(id, rows, into).map_err(unreadable))?;
            matrix.bias = source.bias(id).map_err(unreadable)?;
            matrices.push(matrix);
        }
        let mut absorbed = HashMap::new();
        for op in program.all_ops() {
            if let Op::Mla(op) = op {
                absorbed.insert(op.kv_b_proj, AbsorbedMla::new(op, &matrices[op.kv_b_proj.0])?);
            }
        }
        Ok(Self { arithmetic, matrices, absorbed, vectors })
    }

    fn tensor(&self, id: VectorId) -> Result<Tensor> {
        Tensor::new(self.vectors[id.0].as_slice(), &Device::Cpu)
    }

    fn feed_forward(&self, gate_up: MatrixId, glu: Glu, down: MatrixId) -> FeedForward<'_> {
        FeedForward {
            arithmetic: self.arithmetic,
            gate_up: &self.matrices[gate_up.0],
            glu,
            down: &self.matrices[down.0],
        }
    }

    fn moe<'a>(&'a self, op: &'a Experts) -> MoeLayer<'a> {
        MoeLayer {
            op,
            router: &self.matrices[op.router.0],
            bias: op.bias.map(|bias| self.vectors[bias.0].as_slice()),
            hash_table: op.hash_table.map(|table| self.vectors[table.0].as_slice()),
            experts: self.feed_forward(op.gate_up, op.glu, op.down),
        }
    }

    /// The RMSNorm of each part of a row that is as long as the weight: most often the whole row.
    fn norm(&self, input: &Tensor, weight: VectorId, epsilon: f32) -> Result<Tensor> {
        let input = RowSlices::of(input)?;
        let weight = &self.vectors[weight.0];
        tensor_from_rows(input.count, input.width, |row, output| {
            for (part, output) in input.row(row).chunks(weight.len()).zip(output.chunks_mut(weight.len())) {
                rms_norm(self.arithmetic.isa, part, weight, epsilon, output);
            }
        })
    }
}
