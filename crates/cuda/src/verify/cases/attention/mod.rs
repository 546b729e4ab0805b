//! Attention's cases: steps of real and of awkward shapes.

mod compressed;
mod indexer;
mod judge;
mod kv_cache;
mod mla;

use octavo_ops::{Format, Op, Program};
use octavo_resolver::{AttentionBackend, AttentionProblem, AttentionShape, Card};

use self::compressed::CompressedVariant;
use self::indexer::SparseVariant;
pub(crate) use self::judge::AttentionHeads;
use self::judge::{AttentionCase, GqaVariant};
use crate::lower::DeviceWeights;
use crate::ops::attention::{AttentionConfig, Pairing};
use crate::verify::{Case, SequenceShape, Size};

const PLAIN: GqaVariant = GqaVariant::PLAIN;
const GLM: GqaVariant = GqaVariant { has_qk_norm: true, partial_rope: Some(64), ..PLAIN };
const GPT_OSS: GqaVariant = GqaVariant { window: Some(128), has_sinks: true, ..PLAIN };

const LLAMA: AttentionHeads = PLAIN.of(32, 8, 128);
const GRANITE: AttentionHeads = PLAIN.of(16, 8, 64);
const DEEPSEEK_RANK: AttentionHeads = AttentionHeads::Mla { heads: 16, format: Format::Fp8Block };
const DEEPSEEK: AttentionHeads = AttentionHeads::Mla { heads: 128, format: Format::Fp8Block };

const V32: SparseVariant =
    SparseVariant { qk_nope_head_dim: 128, v_head_dim: 128, index_heads: 64, interleaved: false, top_k: 2048 };
const GLM_5: SparseVariant =
    SparseVariant { qk_nope_head_dim: 192, v_head_dim: 256, index_heads: 32, interleaved: true, ..V32 };

const V4_WINDOW: CompressedVariant = CompressedVariant { window: 128, ratio: None, indexer: None };
const V4_SPARSE: CompressedVariant = CompressedVariant { ratio: Some(4), indexer: Some((64, 512)), ..V4_WINDOW };
const V4_HEAVY: CompressedVariant = CompressedVariant { ratio: Some(128), ..V4_WINDOW };

const fn sparse(heads: usize, variant: SparseVariant) -> AttentionHeads {
    AttentionHeads::SparseMla { heads, format: Format::Fp8Block, variant }
}

impl AttentionHeads {
    pub(crate) fn shape(self) -> AttentionShape {
        match self {
            Self::Gqa { heads, kv_heads, head_dim, .. } => AttentionShape::Gqa { heads, kv_heads, head_dim },
            Self::Mla { heads, .. } => AttentionShape::Mla { heads },
            Self::ContextParallel { heads, ranks, .. } => AttentionShape::Mla { heads: heads * ranks },
            Self::SparseMla { heads, .. } => AttentionShape::SparseMla { heads },
            Self::Compressed { heads, .. } => AttentionShape::CompressedMqa { heads },
        }
    }

    /// Each distinct kind among the model's own layers.
    pub(crate) fn all(program: &Program) -> Vec<Self> {
        let mut distinct = Vec::new();
        for heads in program.ops.iter().filter_map(|op| Self::of(program, op)) {
            if !distinct.contains(&heads) {
                distinct.push(heads);
            }
        }
        distinct
    }

    /// The heads of an attention. `kv_b_proj` has the format that it will have on the device. A layer that shares a
    /// selection has none, since the layer that made it launches the same kernels.
    pub(crate) fn of(program: &Program, op: &Op) -> Option<Self> {
        match op {
            Op::Gqa(op) => {
                let variant = GqaVariant {
                    partial_rope: (op.rotary_dim < op.head_dim).then_some(op.rotary_dim),
                    has_qk_norm: op.qk_norm.is_some(),
                    window: op.window,
                    has_sinks: op.sinks.is_some(),
                };
                Some(variant.of(op.heads, op.kv_heads, op.head_dim))
            }
            Op::Mla(op) => {
                let format = DeviceWeights::on_device(program.matrix(op.kv_b_proj)).format;
                if op.dcp > 1 {
                    return Some(Self::ContextParallel { heads: op.heads, format, ranks: op.dcp });
                }
                let Some(sparse) = op.sparse else { return Some(Self::Mla { heads: op.heads, format }) };
                let variant = sparse.indexer.map(|indexer| SparseVariant {
                    qk_nope_head_dim: op.qk_nope_head_dim,
                    v_head_dim: op.v_head_dim,
                    index_heads: indexer.head_weights.width,
                    interleaved: indexer.interleaved,
                    top_k: sparse.top_k,
                })?;
                Some(Self::SparseMla { heads: op.heads, format, variant })
            }
            Op::CompressedMqa(op) => Some(Self::Compressed { heads: op.heads(), variant: CompressedVariant::of(op) }),
            _ => None,
        }
    }
}

pub(crate) fn cases(card: &Card) -> Vec<Case> {
    let best = AttentionConfig::best(card);
    let mut cases = Vec::new();
    let mut add = |size, config: AttentionConfig, heads: AttentionHeads, step: &StepRows| {
        let portable = if config.decodes_by_tma == best.decodes_by_tma { "" } else { ", portable" };
        let invariant = if config.batch_invariant { ", batch-invariant" } else { "" };
        let cache = if config.fp8_kv_cache { ", fp8 cache" } else { "" };
        let name = format!("{}-{} {heads}, {}{portable}{invariant}{cache}", heads.family(), step.kind(), step.name);
        let backend = if config.hopper { AttentionBackend::Hopper } else { AttentionBackend::Portable };
        let problem = AttentionProblem {
            shape: heads.shape(),
            backend,
            has_tcgen05: config.prefills_on_tcgen05,
            fp8_kv_cache: config.fp8_kv_cache,
        };
        let chunks = if heads.shape().gathers() { &step.chunks[..] } else { &[] };
        let decode_rows = step.padding + step.decodes.iter().chain(chunks).map(|it| it.tokens).sum::<usize>();
        // A card on which no kernel fits is refused a plan, so there is nothing to check.
        let Some(decode) = problem.guess(card, decode_rows, config.batch_invariant) else { return };
        let longest_run = step.decodes.iter().map(|sequence| sequence.tokens).max().unwrap_or(1);
        let config =
            AttentionConfig { decode, ..config }.folding(&problem, longest_run).batching(heads.shape(), decode_rows);
        let case = AttentionCase { config, heads, step: step.clone(), thorough: size == Size::Small };
        cases.push(Case::new(name, size, move |fixture| case.build(fixture)));
    };
    let configs = if best.decodes_by_tma { vec![best, best.portable()] } else { vec![best] };

    // Contexts end on and beside the edges of tiles and pages, and drafts cross them.
    let edges = [(0, 1), (31, 1), (32, 1), (62, 4), (0, 3), (300, 2), (127, 1)];
    let decodes = StepRows::new("uneven", &edges, 3, &[]);
    let unfolded = StepRows::new("one row each", &edges.map(|(cached, _)| (cached, 1)), 3, &[]);
    let mixed = StepRows::new("uneven", &[(70, 2)], 1, &[(0, 9), (100, 157), (64, 64)]);
    for heads in [
        PLAIN.of(4, 2, 128),
        PLAIN.of(9, 3, 64),
        PLAIN.of(11, 1, 64),
        GLM.of(3, 1, 128),
        GqaVariant { window: Some(33), ..GPT_OSS }.of(4, 1, 64),
        AttentionHeads::Mla { heads: 4, format: Format::Fp8Block },
    ] {
        configs.iter().for_each(|&config| add(Size::Small, config, heads, &decodes));
        configs.iter().for_each(|&config| add(Size::Small, config, heads, &mixed));
        add(Size::Small, best, heads, &unfolded);
    }
    let one_head = AttentionHeads::Mla { heads: 1, format: Format::Fp8Row };
    let three_pages = 96 << 10;
    let in_rounds = StepRows::new("in rounds", &[], 0, &[(0, 70), (330, 140)]);
    for &config in &configs {
        add(Size::Small, AttentionConfig { scratch_limit: three_pages, ..config }, one_head, &in_rounds);
    }
    let split = StepRows::new("keys split", &[], 0, &[(0, 20), (700, 40)]);
    for heads in [PLAIN.of(3, 1, 64), GqaVariant { window: Some(400), ..GPT_OSS }.of(3, 1, 64), one_head] {
        for &config in &configs {
            add(Size::Small, AttentionConfig { min_key_parts: 2, scratch_limit: 7 << 15, ..config }, heads, &split);
        }
    }
    let paired = StepRows::new("in pairs", &[], 0, &[(0, 20), (200, 270)]);
    if best.hopper {
        for heads in [PLAIN.of(3, 1, 64), GqaVariant { window: Some(400), ..GPT_OSS }.of(2, 2, 64), one_head] {
            add(
                Size::Small,
                AttentionConfig { pairing: Pairing::Always, scratch_limit: 7 << 15, ..best },
                heads,
                &paired,
            );
        }
    }
    let absorbed = StepRows::new("a long run", &[(40, 1), (120, 11)], 1, &[]);
    add(Size::Small, best, AttentionHeads::Mla { heads: 20, format: Format::Bf16 }, &absorbed);
    add(Size::Small, best, DEEPSEEK, &StepRows::new("2 uneven", &[(700, 1), (63, 2)], 0, &[]));
    add(Size::Small, best, AttentionHeads::Mla { heads: 20, format: Format::Bf16 }, &StepRows::decodes(2, 100));
    add(Size::Small, best, AttentionHeads::Mla { heads: 64, format: Format::Fp8Block }, &decodes);
    add(Size::Small, best, one_head, &StepRows::new("only padding", &[], 2, &[]));

    let invariant = AttentionConfig { batch_invariant: true, ..best };
    let parted = StepRows::new("in parts", &[(31, 1), (255, 2), (4200, 1)], 1, &[(0, 9), (250, 14)]);
    for heads in [PLAIN.of(2, 1, 64), GPT_OSS.of(2, 1, 64), one_head] {
        let scratch_limit = if heads == one_head { 160 << 10 } else { 40 << 10 };
        configs.iter().for_each(|it| {
            add(Size::Small, AttentionConfig { batch_invariant: true, scratch_limit, ..*it }, heads, &parted)
        });
    }

    let divided = |heads, ranks| AttentionHeads::ContextParallel { heads, format: Format::Fp8Block, ranks };
    add(Size::Small, best, divided(2, 3), &decodes);
    add(Size::Full, best, divided(16, 8), &StepRows::new("long and short", &[(128_000, 2), (70, 4), (510, 4)], 2, &[]));

    let small_v32 = sparse(3, SparseVariant { index_heads: 8, top_k: 100, ..V32 });
    let small_glm = sparse(2, SparseVariant { top_k: 40, ..GLM_5 });
    let selecting = StepRows::new("uneven", &[(0, 1), (98, 4), (2500, 2)], 1, &[(85, 40), (130, 9), (0, 5)]);
    add(Size::Small, best, small_v32, &selecting);
    add(Size::Small, AttentionConfig { scratch_limit: 36 << 10, ..best }, small_glm, &selecting);
    add(Size::Small, invariant, sparse(1, SparseVariant { index_heads: 8, top_k: 300, ..V32 }), &parted);
    // The top-k reads these rows in several rounds, and some have more ties than its shortlist holds.
    let far = StepRows::new("far, with ties", &[(33_500, 2), (70, 1), (7000, 2)], 35, &[(17_000, 12)]);
    add(Size::Small, best, sparse(1, SparseVariant { index_heads: 24, top_k: 70, ..V32 }), &far);
    let near = StepRows::new("folded and not", &[(700, 1), (190, 2)], 0, &[(180, 21), (400, 3)]);
    add(Size::Small, best, sparse(1, SparseVariant { top_k: 150, ..V32 }), &near);

    let compressed = |heads, variant| AttentionHeads::Compressed { heads, variant };
    let in_runs = StepRows::new("uneven", &[(0, 1), (3, 1), (125, 4), (700, 2)], 1, &[(240, 19), (0, 9)]);
    let small_sparse = CompressedVariant { window: 40, indexer: Some((8, 33)), ..V4_SPARSE };
    add(Size::Small, best, compressed(17, V4_WINDOW), &unfolded);
    add(Size::Small, AttentionConfig { scratch_limit: 40 << 10, ..best }, compressed(2, small_sparse), &in_runs);
    add(Size::Small, invariant, compressed(1, V4_HEAVY), &in_runs);
    let listed = StepRows::new("5 uneven", &[(0, 1), (64, 1), (700, 2), (330, 1)], 1, &[]);
    add(Size::Small, best, sparse(64, SparseVariant { index_heads: 8, top_k: 600, ..V32 }), &listed);
    add(Size::Small, best, compressed(64, CompressedVariant { indexer: Some((8, 150)), ..V4_SPARSE }), &listed);

    if best.hopper {
        let batched = AttentionConfig { batches_gemms: true, ..best };
        // Every row is judged. Their partial results cross the tiles' edges, and are enough to turn the ring.
        let runs = [(0, 9), (1500, 10), (60, 10), (700, 10), (5, 1), (300, 10), (900, 10), (130, 7)];
        let runs = StepRows::new("batched GEMMs", &runs, 70, &[]);
        add(Size::Small, batched, AttentionHeads::Mla { heads: 5, format: Format::Bf16 }, &runs);
        add(Size::Small, AttentionConfig { fp8_kv_cache: true, ..batched }, one_head, &runs);
        add(Size::Small, batched, small_glm, &StepRows::new("batched GEMMs", &[(98, 2)], 1, &[(85, 140)]));
    }

    let crowd: Vec<_> = (0..600).map(|index| (index * index % 701, 1 + index % 3 / 2)).chain([(30_000, 1)]).collect();
    let crowd = StepRows::new("1024 uneven rows", &crowd, 223, &[]);
    let long = StepRows::new("after 128000", &[(128_000, 2)], 0, &[(128_000, 200)]);
    let busy = StepRows::new("128 decodes and 3 chunks", &[(1100, 1); 128], 0, &[(0, 1024), (700, 324), (0, 1001)]);
    let turns = [(32_000, 4), (9_000, 4), (20_001, 100), (5_000, 37)];
    let turns = StepRows::new("agents' turns", &turns, 4, &[(40_000, 500), (0, 300), (7_000, 140)]);
    for heads in [LLAMA, GRANITE, GLM.of(96, 8, 128), GPT_OSS.of(64, 8, 64), DEEPSEEK_RANK, DEEPSEEK] {
        add(Size::Full, best, heads, &turns);
        add(Size::Full, best, heads, &crowd);
        [&crowd, &busy].into_iter().for_each(|step| add(Size::Full, invariant, heads, step));
        configs.iter().for_each(|&config| add(Size::Full, config, heads, &busy));
    }
    for heads in [PLAIN.of(8, 1, 128), DEEPSEEK_RANK] {
        configs.iter().for_each(|&config| add(Size::Full, config, heads, &long));
    }

    for heads in [sparse(128, V32), sparse(8, GLM_5), compressed(64, V4_SPARSE), compressed(64, V4_HEAVY)] {
        [&long, &turns, &crowd].into_iter().for_each(|step| add(Size::Full, best, heads, step));
        add(Size::Full, invariant, heads, &long);
        for (rows, context) in [(1, 1152), (1, 64_000), (128, 4096)] {
            add(Size::Timed, best, heads, &StepRows::decodes(rows, context));
        }
        add(Size::Timed, best, heads, &StepRows::chunks(1, 32_000, 1024));
    }

    for heads in [LLAMA, DEEPSEEK_RANK] {
        for (rows, context) in [(1, 1152), (8, 1152), (32, 1152), (128, 1152), (1, 4096), (128, 4096)] {
            add(Size::Timed, best, heads, &StepRows::decodes(rows, context));
        }
        for (chunks, cached, tokens) in [(1, 0, 1024), (8, 0, 1024), (1, 0, 8192), (1, 60_000, 500)] {
            add(Size::Timed, best, heads, &StepRows::chunks(chunks, cached, tokens));
        }
        add(Size::Timed, best, heads, &StepRows::new("8 x 64000 with 3 drafts", &[(64_000, 4); 8], 0, &[]));
        add(Size::Timed, invariant, heads, &StepRows::decodes(32, 1152));
        add(Size::Timed, invariant, heads, &StepRows::chunks(1, 0, 1024));
    }
    for (rows, context) in [(1, 1152), (1, 64_000), (32, 1152), (128, 1152), (128, 4096)] {
        add(Size::Timed, best, DEEPSEEK, &StepRows::decodes(rows, context));
    }

    if !card.converts_fp8() {
        return cases;
    }
    let fp8 = |config| AttentionConfig { fp8_kv_cache: true, ..config };
    for heads in [PLAIN.of(6, 2, 64), GPT_OSS.of(6, 2, 64), one_head] {
        let scratch_limit = if heads == one_head { 3 * three_pages } else { three_pages };
        for &config in &configs {
            add(Size::Small, fp8(config), heads, &decodes);
            add(Size::Small, fp8(AttentionConfig { scratch_limit, ..config }), heads, &in_rounds);
        }
    }
    add(Size::Small, fp8(best), DEEPSEEK, &StepRows::new("2 uneven", &[(700, 1), (63, 2)], 0, &[]));
    add(Size::Full, fp8(best), DEEPSEEK, &crowd);
    add(Size::Small, fp8(best), small_v32, &selecting);
    add(Size::Full, fp8(best), sparse(16, V32), &long);
    for heads in [LLAMA, DEEPSEEK_RANK] {
        add(Size::Full, fp8(best), heads, &crowd);
        add(Size::Full, fp8(best), heads, &turns);
        add(Size::Full, fp8(best), heads, &StepRows::new("after 70000", &[(70_000, 2)], 0, &[(70_000, 200)]));
        configs.iter().chain([&invariant]).for_each(|&config| add(Size::Full, fp8(config), heads, &busy));
        for step in [StepRows::decodes(1, 4096), StepRows::decodes(128, 4096), StepRows::chunks(1, 0, 8192)] {
            add(Size::Timed, fp8(best), heads, &step);
        }
    }
    add(Size::Timed, fp8(best), DEEPSEEK, &StepRows::decodes(128, 4096));
    cases
}

/// For the self-check: that many decode rows of uneven lengths, or else chunks that cross tiles of both kinds.
pub(crate) fn step_case(name: String, config: AttentionConfig, heads: AttentionHeads, decodes: usize) -> Case {
    // Sparse attention's contexts lie on both sides of `top_k`, and the first fold's rows of a page's edge.
    let top_k = match heads {
        AttentionHeads::SparseMla { variant, .. } => variant.top_k,
        AttentionHeads::Compressed { variant, .. } => {
            variant.indexer.zip(variant.ratio).map_or(0, |(it, ratio)| it.1 * ratio)
        }
        _ => 0,
    };
    let sequence = |row| (if row == 0 { top_k + 639 } else { 29 * row % 150 }, config.fold_rows.min(decodes - row));
    let mut lengths: Vec<_> = (0..decodes).step_by(config.fold_rows).map(sequence).collect();
    // An indexer folds a token and its drafts with a kernel of their own.
    lengths.extend((decodes == 0 && top_k > 0).then_some((top_k + 639, 4)));
    let chunks = [(top_k.saturating_sub(50).max(150), 110), (0, 20)];
    let step = StepRows::new("", &lengths, 0, if decodes == 0 { &chunks } else { &[] });
    let case = AttentionCase { config, heads, step, thorough: false };
    Case::new(name, Size::Full, move |fixture| case.build(fixture))
}

pub(crate) fn decode_case(
    name: String,
    config: AttentionConfig,
    heads: AttentionHeads,
    rows: usize,
    context: usize,
) -> Case {
    let case = AttentionCase { config, heads, step: StepRows::decodes(rows, context), thorough: false };
    Case::new(name, Size::Timed, move |fixture| case.build(fixture))
}

#[derive(Clone)]
struct StepRows {
    name: String,
    decodes: Vec<SequenceShape>,
    padding: usize,
    chunks: Vec<SequenceShape>,
}

impl StepRows {
    /// Each sequence is its cached tokens and its new ones.
    fn new(name: &str, decodes: &[(usize, usize)], padding: usize, chunks: &[(usize, usize)]) -> Self {
        let sequences =
            |list: &[(usize, usize)]| list.iter().map(|&(start, tokens)| SequenceShape { start, tokens }).collect();
        Self { name: name.into(), decodes: sequences(decodes), padding, chunks: sequences(chunks) }
    }

    fn decodes(rows: usize, context: usize) -> Self {
        Self::new(&format!("{rows} x {context}"), &vec![(context - 1, 1); rows], 0, &[])
    }

    fn chunks(count: usize, cached: usize, tokens: usize) -> Self {
        let after = if cached > 0 { format!(" after {cached}") } else { String::new() };
        Self::new(&format!("{count} x {tokens}{after}"), &[], 0, &vec![(cached, tokens); count])
    }

    fn kind(&self) -> &'static str {
        match (self.decodes.is_empty(), self.chunks.is_empty()) {
            (_, true) => "decode",
            (true, false) => "prefill",
            (false, false) => "mixed",
        }
    }
}
