//! The words that models are written in. Each adds operations to one rank's program and takes that rank's share of
//! the weights, so that a model need not know about formats, fusing or buffers.

mod feed_forward;
mod slice;
mod streams;

use std::ops::Range;
use std::sync::Arc;

use octavo_checkpoint::{Config, Tensor};
use octavo_ops::{
    AddNorm, BufferId, Columns, Draft, Embed, Format, KvCacheId, Linear, LmHead, Matrix, MatrixId, Norm, Op, Program,
    Rank, Rope, VectorId,
};

pub(crate) use self::feed_forward::{MlpWeights, MoeWeights};
pub(crate) use self::slice::Slice;
pub(crate) use self::streams::Streams;
use crate::catalog::Catalog;
use crate::kv_scales::KvContents;
use crate::weights::Weights;
use crate::{Layout, ModelError, Result};

/// A sublayer's output on its way into the residual: this rank's part of a sum over its group.
#[must_use]
pub(crate) struct ResidualBranch {
    columns: Columns,
    scale: f32,
    starts_residual: bool,
}

impl ResidualBranch {
    fn new(columns: Columns) -> Self {
        Self { columns, scale: 1.0, starts_residual: false }
    }

    pub(crate) fn times(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    pub(crate) fn starting_residual(self) -> Self {
        Self { starts_residual: true, ..self }
    }
}

pub(crate) struct BuiltRank {
    pub(crate) program: Program,
    /// Names no tensors if the program was built from `config.json` alone.
    pub(crate) weights: Weights,
    /// Modules that the checkpoint may hold and that are rightly left unread.
    pub(crate) skipped: Vec<String>,
}

pub(crate) struct Builder<'a> {
    catalog: Catalog<'a>,
    pub(crate) layout: Layout,
    /// Among all ranks.
    rank: Rank,
    pub(crate) hidden: usize,
    pub(crate) epsilon: f32,
    vocabulary: usize,
    pub(crate) embedding_module: &'static str,
    pub(crate) head_module: &'static str,
    ties_embeddings: bool,
    /// Each buffer's role and width. Layers that ask for the same share it.
    buffers: Vec<(&'static str, usize)>,
    kv_caches: Vec<usize>,
    vectors: Vec<usize>,
    weights: Weights,
    skipped: Vec<String>,
    embedding: Option<MatrixId>,
    ops: Vec<Op>,
    /// The index of the MTP layer's first operation.
    draft_start: Option<usize>,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(config: &Config, catalog: Catalog<'a>, layout: Layout, rank: usize) -> Result<Self> {
        config.only("hidden_act", "silu")?;
        config.only("mlp_bias", false)?;
        Ok(Self {
            catalog,
            layout,
            rank: Rank { index: rank, count: layout.mesh.ranks() },
            hidden: config.size("hidden_size")?,
            epsilon: config.positive("rms_norm_eps", None)? as f32,
            vocabulary: config.size("vocab_size")?,
            embedding_module: "model.embed_tokens",
            head_module: "lm_head",
            ties_embeddings: config.optional("tie_word_embeddings")?.unwrap_or(false),
            buffers: Vec::new(),
            kv_caches: Vec::new(),
            vectors: Vec::new(),
            weights: Weights::default(),
            skipped: Vec::new(),
            embedding: None,
            ops: Vec::new(),
            draft_start: None,
        })
    }

    /// From here on, every name has this before it in the checkpoint.
    pub(crate) fn within(mut self, prefix: &'static str) -> Self {
        self.catalog.prefix = prefix;
        self
    }

    fn tp_rank(&self) -> Rank {
        self.layout.mesh.tp_rank(self.rank.index)
    }

    /// This rank's equal share of `count` things, which its tensor-parallel group divides.
    pub(crate) fn share(&self, count: usize, things: &str) -> Result<Range<usize>> {
        equal_share(self.tp_rank(), count, things)
    }

    /// As [`Self::share`]; with fewer things than ranks, several ranks hold the same one.
    pub(crate) fn share_or_repeat(&self, count: usize, things: &str) -> Result<Range<usize>> {
        let Rank { index, count: ranks } = self.tp_rank();
        if !ranks.is_multiple_of(count) {
            return self.share(count, things);
        }
        let own = index / (ranks / count);
        Ok(own..own + 1)
    }

    pub(crate) fn buffer(&mut self, role: &'static str, width: usize) -> Columns {
        let index = self.buffers.iter().position(|&buffer| buffer == (role, width)).unwrap_or_else(|| {
            self.buffers.push((role, width));
            self.buffers.len() - 1
        });
        Columns { buffer: BufferId(index), first: 0, width }
    }

    /// The KV cache of the attention `module`, under which a checkpoint keeps its scales.
    pub(crate) fn kv_cache(&mut self, module: &str, contents: KvContents, values_per_token: usize) -> KvCacheId {
        self.weights.kv_scales.push(self.catalog.kv_scales(module, contents));
        self.kv_caches.push(values_per_token);
        KvCacheId(self.kv_caches.len() - 1)
    }

    pub(crate) fn vector(&mut self, tensor: &str, length: usize) -> Result<VectorId> {
        self.vector_part(tensor, length, 0..length)
    }

    pub(crate) fn vector_part(&mut self, tensor: &str, length: usize, part: Range<usize>) -> Result<VectorId> {
        Ok(self.add_vector(self.catalog.vector(tensor, &[length])?, part))
    }

    /// A small matrix that stays f32, as its rows end to end.
    pub(crate) fn vector_of_rows(&mut self, tensor: &str, rows: usize, cols: usize) -> Result<VectorId> {
        Ok(self.add_vector(self.catalog.vector(tensor, &[rows, cols])?, 0..rows * cols))
    }

    fn add_vector(&mut self, tensor: Option<Arc<Tensor>>, part: Range<usize>) -> VectorId {
        self.vectors.push(part.len());
        self.weights.vectors.extend(tensor.map(|tensor| (tensor, part)));
        VectorId(self.vectors.len() - 1)
    }

    /// Stacks the slices one below another, as the rows of `experts` equal matrices.
    pub(crate) fn matrix(&mut self, experts: usize, slices: &[Slice]) -> Result<MatrixId> {
        self.weights.matrices.push(slice::stack(self.catalog, experts, slices)?);
        Ok(MatrixId(self.weights.matrices.len() - 1))
    }

    fn shape(&self, matrix: MatrixId) -> Matrix {
        self.weights.matrices[matrix.0].0
    }

    pub(crate) fn skip(&mut self, module: String) {
        self.skipped.push(self.catalog.full_name(&module));
    }

    pub(crate) fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    /// The operations from here on are the MTP layer's.
    pub(crate) fn start_draft(&mut self) {
        self.draft_start = Some(self.ops.len());
    }

    pub(crate) fn embed(&mut self) -> Result<ResidualBranch> {
        let table = self.embedding()?;
        let output = self.buffer("partial", self.hidden);
        self.push(Op::Embed(Embed { table, first_token: self.tokens()?.start, output }));
        Ok(ResidualBranch::new(output).starting_residual())
    }

    /// All-reduces the branch, adds it to the residual, and gives the residual's RMSNorm.
    pub(crate) fn add_norm(&mut self, branch: ResidualBranch, module: &str) -> Result<Columns> {
        let output = self.buffer("normed", self.hidden);
        self.add_norm_into(branch, module, output)?;
        Ok(output)
    }

    pub(crate) fn add_norm_into(&mut self, branch: ResidualBranch, module: &str, output: Columns) -> Result<()> {
        let ResidualBranch { columns: partial, scale, starts_residual } = branch;
        let residual = self.buffer("residual", self.hidden);
        let epsilon = self.epsilon;
        let weight = self.vector(&format!("{module}.weight"), self.hidden)?;
        self.push(Op::AddNorm(AddNorm { partial, scale, residual, starts_residual, weight, epsilon, output }));
        Ok(())
    }

    pub(crate) fn norm_into(&mut self, input: Columns, module: &str, output: Columns) -> Result<()> {
        let weight = self.vector(&format!("{module}.weight"), input.width)?;
        self.push(Op::Norm(Norm { input, weight, epsilon: self.epsilon, output }));
        Ok(())
    }

    pub(crate) fn norm(&mut self, role: &'static str, input: Columns, module: &str) -> Result<Columns> {
        let output = self.buffer(role, input.width);
        self.norm_into(input, module, output)?;
        Ok(output)
    }

    /// Several column-parallel projections of one input: a single GEMM, where their formats and block scales allow.
    pub(crate) fn project<const N: usize>(
        &mut self,
        role: &'static str,
        input: Columns,
        slices: [Slice; N],
    ) -> Result<[Columns; N]> {
        let widths = slices.each_ref().map(|slice| slice.rows.len());
        let whole = self.buffer(role, widths.iter().sum());
        let outputs = std::array::from_fn(|index| part(whole, widths[..index].iter().sum(), widths[index]));
        if slice::can_stack(self.catalog, &slices)? {
            let weight = self.matrix(1, &slices)?;
            let is_replicated = slices.iter().all(Slice::is_whole);
            self.push(Op::Linear(Linear { input, weight, is_replicated, output: whole }));
        } else {
            for (slice, output) in slices.into_iter().zip(outputs) {
                self.project_into(input, slice, output)?;
            }
        }
        Ok(outputs)
    }

    pub(crate) fn project_into(&mut self, input: Columns, slice: Slice, output: Columns) -> Result<()> {
        let is_replicated = slice.is_whole();
        let weight = self.matrix(1, &[slice])?;
        self.push(Op::Linear(Linear { input, weight, is_replicated, output }));
        Ok(())
    }

    /// A row-parallel projection back to the hidden size: each rank holds some of the weight's columns.
    pub(crate) fn row_parallel(&mut self, input: Columns, slice: Slice) -> Result<ResidualBranch> {
        let [output] = self.project("partial", input, [slice])?;
        Ok(ResidualBranch::new(output))
    }

    /// Ends the model with its LM head.
    pub(crate) fn finish(mut self, input: Columns, logit_scale: f32, rope: Rope) -> Result<BuiltRank> {
        let weight = if self.ties_embeddings {
            self.skip(self.head_module.into());
            self.embedding()?
        } else {
            self.vocabulary_matrix(self.head_module)?
        };
        let head = LmHead { input, weight, first_token: self.tokens()?.start, scale: logit_scale };
        let draft = self.draft_start.map(|start| Draft { ops: self.ops.split_off(start) });
        let program = Program {
            mesh: self.layout.mesh,
            rank: self.rank,
            vocabulary: self.vocabulary,
            buffers: self.buffers.iter().map(|&(_, width)| width).collect(),
            kv_caches: self.kv_caches,
            matrices: self.weights.matrices.iter().map(|&(matrix, _)| matrix).collect(),
            vectors: self.vectors,
            rope,
            ops: self.ops,
            head,
            draft,
        };
        Ok(BuiltRank { program, weights: self.weights, skipped: self.skipped })
    }

    fn embedding(&mut self) -> Result<MatrixId> {
        let table = self.embedding.map_or_else(|| self.vocabulary_matrix(self.embedding_module), Ok)?;
        Ok(*self.embedding.insert(table))
    }

    fn vocabulary_matrix(&mut self, module: &str) -> Result<MatrixId> {
        self.matrix(1, &[Slice::plain(module.into(), self.vocabulary, self.hidden).rows(self.tokens()?)])
    }

    /// This rank's part of the vocabulary. The last rank's may be shorter.
    fn tokens(&self) -> Result<Range<usize>> {
        let Rank { index, count } = self.tp_rank();
        let vocabulary = self.vocabulary;
        let share = vocabulary.div_ceil(count);
        if (count - 1) * share >= vocabulary {
            return Err(ModelError::Indivisible(format!("{vocabulary} tokens do not divide among {count} ranks")));
        }
        Ok(index * share..vocabulary.min((index + 1) * share))
    }

    fn format(&self, slice: &Slice) -> Result<Format> {
        slice.format(self.catalog)
    }
}

fn equal_share(Rank { index, count: ranks }: Rank, count: usize, things: &str) -> Result<Range<usize>> {
    if !count.is_multiple_of(ranks) {
        return Err(ModelError::Indivisible(format!("{count} {things} do not divide among {ranks} ranks")));
    }
    Ok(index * (count / ranks)..(index + 1) * (count / ranks))
}

pub(crate) fn part(whole: Columns, first: usize, width: usize) -> Columns {
    Columns { first: whole.first + first, width, ..whole }
}

/// The rows or columns of some heads.
pub(crate) fn head_range(heads: &Range<usize>, head_width: usize) -> Range<usize> {
    heads.start * head_width..heads.end * head_width
}
