//! The GEMM problems that the checks run: the mini models' and the benchmark models'.

use octavo_ops::Format::{self, Bf16, Fp8Block, Fp8Row, Int4, Mxfp4, Nvfp4};
use octavo_ops::{Glu, Matrix};
use octavo_resolver::GemmProblem;

use crate::verify::Size::{self, Full, Small, Timed};

/// A name, the problem, and the numbers of tokens to try.
pub(super) type Shape = (&'static str, GemmProblem, Vec<(Size, usize)>);

pub(super) fn all() -> Vec<Shape> {
    let small = || [1, 3, 16, 75, 300].map(|tokens| (Small, tokens)).to_vec();
    let few = || [1, 5, 40].map(|tokens| (Small, tokens)).to_vec();
    let sizes = |timed: &[usize], awkward: &[usize]| -> Vec<_> {
        timed.iter().map(|&tokens| (Timed, tokens)).chain(awkward.iter().map(|&tokens| (Full, tokens))).collect()
    };
    let dense = || sizes(&[1, 8, 32, 128, 4096], &[3, 17, 1001]);
    vec![
        ("dense 704x256 block", linear(704, 256, Fp8Block), small()),
        ("dense 136x512 block", linear(136, 512, Fp8Block), vec![(Small, 16), (Small, 75)]),
        ("dense 264x1152 row", linear(264, 1152, Fp8Row), small()),
        ("dense 192x576 bf16", linear(192, 576, Bf16), small()),
        ("logits 643x256", GemmProblem::Logits(Matrix::new(1, 643, 256, Bf16)), small()),
        ("logits 8x2048", GemmProblem::Logits(Matrix::new(1, 8, 2048, Bf16)), small()),
        ("mlp 256x384 block", mlp(256, 384, Fp8Block), small()),
        ("mlp 128x256 row", mlp(128, 256, Fp8Row), vec![(Small, 75)]),
        ("mlp 192x320 bf16", mlp(192, 320, Bf16), small()),
        ("experts mini block", experts([16, 16, 4, 1], 256, 128, Fp8Block), small()),
        ("experts mini row, half held", experts([4, 8, 2, 0], 256, 256, Fp8Row), small()),
        ("experts mini, wide", experts([2, 2, 1, 0], 128, 2176, Fp8Row), vec![(Small, 250)]),
        ("experts mini bf16", experts([8, 8, 3, 0], 192, 128, Bf16), small()),
        ("dense 136x256 block, biased", GemmProblem::Linear(biased(Matrix::new(1, 136, 256, Fp8Block))), few()),
        ("logits 13x320, biased", GemmProblem::Logits(biased(Matrix::new(1, 13, 320, Bf16))), few()),
        ("dense 72x8512 nvfp4", linear(72, 8512, Nvfp4), few()),
        ("mlp 320x192 int4", mlp(320, 192, Int4), few()),
        ("mlp 256x256 block, clamped", clamped(mlp(256, 256, Fp8Block)), vec![(Small, 5)]),
        ("experts mini nvfp4", experts([4, 4, 2, 1], 256, 64, Nvfp4), few()),
        ("experts mini GPT-OSS, half held", gpt_oss_experts([4, 8, 3], 576, 320), small()),
        ("dense 2112x7168 block", linear(2112, 7168, Fp8Block), dense()),
        ("dense 3072x1536 block", linear(3072, 1536, Fp8Block), dense()),
        ("dense 7168x2048 block", linear(7168, 2048, Fp8Block), dense()),
        ("dense 7168x16384 block", linear(7168, 16384, Fp8Block), sizes(&[1, 32, 128, 4096], &[5])),
        ("dense 6144x4096 row", linear(6144, 4096, Fp8Row), dense()),
        ("dense 4096x4096 row", linear(4096, 4096, Fp8Row), dense()),
        ("dense 2048x1024 bf16", linear(2048, 1024, Bf16), sizes(&[], &[1, 17, 1001])),
        (
            "logits 256x7168",
            GemmProblem::Logits(Matrix::new(1, 256, 7168, Bf16)),
            sizes(&[1, 8, 32, 128, 8192], &[3, 1001]),
        ),
        ("logits 16160x7168", GemmProblem::Logits(Matrix::new(1, 16160, 7168, Bf16)), sizes(&[1, 32, 128], &[5])),
        ("logits 49155x1024", GemmProblem::Logits(Matrix::new(1, 49155, 1024, Bf16)), sizes(&[], &[1, 37])),
        ("logits 128256x4096", GemmProblem::Logits(Matrix::new(1, 128256, 4096, Bf16)), sizes(&[1, 128], &[])),
        ("mlp DeepSeek rank", mlp(7168, 2304, Fp8Block), sizes(&[1, 8, 128], &[3, 1001])),
        ("mlp DeepSeek", mlp(7168, 18432, Fp8Block), sizes(&[], &[17])),
        ("mlp Llama-3-8B", mlp(4096, 14336, Fp8Row), sizes(&[1, 8, 32, 128, 8192], &[17])),
        (
            "experts DeepSeek rank",
            experts([256, 256, 8, 0], 7168, 256, Fp8Block),
            sizes(&[1, 4, 8, 32, 128, 1024, 8192], &[]),
        ),
        (
            "experts DeepSeek rank and shared",
            experts([256, 256, 8, 1], 7168, 256, Fp8Block),
            sizes(&[], &[1, 3, 17, 129, 1001, 2047]),
        ),
        ("experts DeepSeek, 32 whole", experts([32, 256, 8, 1], 7168, 2048, Fp8Block), sizes(&[8192], &[1, 17, 1001])),
        ("experts DeepSeek, 32 of 32", experts([32, 32, 8, 0], 7168, 2048, Fp8Block), sizes(&[4096], &[])),
        ("experts Mixtral", experts([8, 8, 2, 0], 4096, 14336, Fp8Row), sizes(&[1, 8, 32, 128, 1024, 8192], &[3])),
        ("experts Granite", experts([32, 32, 8, 0], 1024, 512, Bf16), sizes(&[], &[1, 5, 33, 1001])),
        ("dense 5120x2880 bf16, biased", GemmProblem::Linear(biased(Matrix::new(1, 5120, 2880, Bf16))), dense()),
        ("dense 7168x2048 nvfp4", linear(7168, 2048, Nvfp4), dense()),
        ("experts Qwen3-30B", experts([128, 128, 8, 0], 2048, 768, Fp8Block), sizes(&[1, 32, 8192], &[3, 1001])),
        ("experts GPT-OSS-120B", gpt_oss_experts([128, 128, 4], 2880, 2880), sizes(&[1, 32, 8192], &[3, 1001])),
        ("experts DeepSeek rank nvfp4", experts([256, 256, 8, 0], 7168, 256, Nvfp4), sizes(&[1, 32, 8192], &[1001])),
        ("experts V4 Flash", clamped(experts([256, 256, 6, 0], 4096, 2048, Mxfp4)), sizes(&[1, 32], &[1001])),
        ("experts Kimi rank int4", experts([384, 384, 8, 0], 7168, 256, Int4), sizes(&[1, 32], &[1001])),
    ]
}

/// Problems for block-scaled MMAs. TMA unpacks MXFP4 rows of 896 or 1,024 columns, but not those of 128 to 512.
pub(super) fn microscaled() -> Vec<Shape> {
    let small = |tokens: &[usize]| Vec::from_iter(tokens.iter().map(|&tokens| (Small, tokens)));
    let real = || vec![(Timed, 32), (Timed, 8192), (Full, 1001)];
    let shapes = [
        ("dense 328x640 ue8m0", linear(328, 640, Fp8Block), small(&[3, 300])),
        ("mlp 256x384 ue8m0", mlp(256, 384, Fp8Block), small(&[75])),
        ("experts mini ue8m0", experts([4, 4, 2, 1], 256, 128, Fp8Block), small(&[40])),
        ("experts mini ue8m0, wide", experts([2, 2, 1, 0], 128, 2176, Fp8Block), small(&[300])),
        ("dense 328x896 mxfp4", linear(328, 896, Mxfp4), small(&[3, 300])),
        ("experts mini mxfp4, half held", clamped(experts([2, 4, 2, 0], 1024, 256, Mxfp4)), small(&[5, 150])),
        ("dense 328x640 nvfp4 pairs", linear(328, 640, Nvfp4), small(&[3, 300])),
        ("mlp 256x128 nvfp4 pairs", mlp(256, 128, Nvfp4), small(&[75])),
        ("experts mini nvfp4 pairs, half held", experts([2, 4, 2, 1], 384, 256, Nvfp4), small(&[5, 150])),
        ("dense 7168x2048 ue8m0", linear(7168, 2048, Fp8Block), real()),
        ("experts DeepSeek rank ue8m0", experts([256, 256, 8, 1], 7168, 256, Fp8Block), real()),
        ("experts V4 Flash rank mxfp4", clamped(experts([256, 256, 6, 0], 4096, 256, Mxfp4)), real()),
        ("experts DeepSeek rank nvfp4 pairs", experts([256, 256, 8, 0], 7168, 256, Nvfp4), real()),
    ];
    shapes.map(|(name, problem, sizes)| (name, with_microscales(problem), sizes)).into()
}

/// MoE problems, each with a number of tokens that fills every expert's tiles exactly.
pub(super) fn equally_loaded() -> [(GemmProblem, usize); 2] {
    [(experts([32, 32, 8, 0], 7168, 2048, Fp8Block), 4096), (experts([256, 256, 8, 0], 7168, 256, Fp8Block), 8192)]
}

pub(super) fn narrow_experts() -> GemmProblem {
    experts([4, 4, 2, 1], 384, 256, Fp8Block)
}

fn clamped(mut problem: GemmProblem) -> GemmProblem {
    if let GemmProblem::Mlp { glu, .. } | GemmProblem::Experts { glu, .. } = &mut problem {
        *glu = Glu::SwigluClamped;
    }
    problem
}

fn with_microscales(mut problem: GemmProblem) -> GemmProblem {
    match &mut problem {
        GemmProblem::Linear(matrix) | GemmProblem::Logits(matrix) => matrix.is_microscaled = true,
        GemmProblem::Mlp { gate_up, down, .. } | GemmProblem::Experts { gate_up, down, .. } => {
            (gate_up.is_microscaled, down.is_microscaled) = (true, true);
        }
    }
    problem
}

fn biased(matrix: Matrix) -> Matrix {
    Matrix { has_bias: true, ..matrix }
}

fn gpt_oss_experts([local_experts, routed, top_k]: [usize; 3], hidden: usize, inner: usize) -> GemmProblem {
    let gate_up = biased(Matrix::new(local_experts, 2 * inner, hidden, Mxfp4));
    let down = biased(Matrix::new(local_experts, hidden, inner, Mxfp4));
    GemmProblem::Experts { gate_up, glu: Glu::SwigluOai, down, routed, top_k, shared: 0 }
}

fn linear(rows: usize, cols: usize, format: Format) -> GemmProblem {
    GemmProblem::Linear(Matrix::new(1, rows, cols, format))
}

fn mlp(hidden: usize, inner: usize, format: Format) -> GemmProblem {
    GemmProblem::Mlp {
        gate_up: Matrix::new(1, 2 * inner, hidden, format),
        glu: Glu::Swiglu,
        down: Matrix::new(1, hidden, inner, format),
    }
}

fn experts(
    [local_experts, routed, top_k, shared]: [usize; 4],
    hidden: usize,
    inner: usize,
    format: Format,
) -> GemmProblem {
    let gate_up = Matrix::new(local_experts + shared, 2 * inner, hidden, format);
    let down = Matrix::new(local_experts + shared, hidden, inner, format);
    GemmProblem::Experts { gate_up, glu: Glu::Swiglu, down, routed, top_k, shared }
}
