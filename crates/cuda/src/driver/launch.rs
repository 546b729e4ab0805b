//! A kernel launch as plain data.

use std::fmt;

use bytemuck::Pod;

use super::Ptr;

/// One file of `kernels/`, specialised by constants. Its entry point is named as the file is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub(crate) file: &'static str,
    /// Declared as `constexpr int` ahead of the source.
    pub(crate) constants: Vec<(&'static str, i64)>,
    /// The assembler may spill registers so that an SM holds one more block.
    pub(crate) may_spill: bool,
}

impl Kernel {
    pub(crate) fn new(file: &'static str) -> Self {
        Self { file, constants: Vec::new(), may_spill: false }
    }

    pub(crate) fn with(mut self, name: &'static str, value: usize) -> Self {
        self.constants.push((name, value as i64));
        self
    }

    pub(crate) fn flag(self, name: &'static str, value: bool) -> Self {
        self.with(name, value.into())
    }

    pub(crate) fn constant(&self, name: &str) -> Option<usize> {
        self.constants.iter().find(|constant| constant.0 == name).map(|constant| constant.1 as usize)
    }

    pub(crate) fn entry(&self) -> &'static str {
        let name = self.file.rsplit('/').next().unwrap_or(self.file);
        name.trim_end_matches(".cu")
    }

    pub(crate) fn launch(self, grid: [usize; 3], threads: usize) -> Launch {
        Launch {
            kernel: self,
            grid,
            threads,
            shared_bytes: 0,
            cluster: 1,
            pdl: true,
            arguments: Vec::new(),
            gemm_before: None,
            collective_after: None,
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let constants: Vec<_> = self.constants.iter().map(|(name, value)| format!("{name}={value}")).collect();
        write!(f, "{}<{}>", self.file, constants.join(", "))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub(crate) kernel: Kernel,
    /// An empty grid skips the kernel, so that only `gemm_before` runs.
    pub(crate) grid: [usize; 3],
    pub(crate) threads: usize,
    pub(crate) shared_bytes: usize,
    /// Blocks of a cluster, along x.
    pub(crate) cluster: usize,
    /// The kernel may start while earlier ones run, and calls `pdl_wait` (see `kernels/common/pdl.cuh`).
    pub(crate) pdl: bool,
    pub(crate) arguments: Vec<Argument>,
    /// A call to cuBLASLt that runs before the kernel.
    pub(crate) gemm_before: Option<Box<CublasLtGemm>>,
    /// A call to NCCL that runs once the kernel has ended. The next launch must not use PDL.
    pub(crate) collective_after: Option<Collective>,
}

/// A call to cuBLASLt: `output = input · weightᵀ`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CublasLtGemm {
    /// The weight's rows, the tokens, and the columns of both.
    pub(crate) shape: [usize; 3],
    pub(crate) weight: CublasLtMatrix,
    pub(crate) input: CublasLtMatrix,
    pub(crate) output: CublasLtMatrix,
    /// The weight's and the input's FP8 block scales, laid out as for our own kernels.
    pub(crate) block_scales: Option<[Ptr; 2]>,
    pub(crate) workspace: Ptr,
}

impl CublasLtGemm {
    /// What NVIDIA recommends from Hopper on.
    pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CublasLtMatrix {
    pub(crate) start: Ptr,
    pub(crate) dtype: CublasLtDtype,
    /// The distance between rows, in values.
    pub(crate) stride: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum CublasLtDtype {
    E4m3,
    Bf16,
    F32,
}

/// A call to NCCL, which every rank makes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Collective {
    /// An all-reduce, in place.
    SumBf16 { values: Ptr, count: usize },
    /// An all-gather: `all` gets each rank's `count` values in turn.
    GatherF32 { own: Ptr, count: usize, all: Ptr },
    /// The same among all ranks, as is the next. Those above stay within a tensor-parallel group.
    DispatchF32 { own: Ptr, count: usize, all: Ptr },
    /// A reduce-scatter: `all` has `count` values for each rank in turn, and `own` gets the sum of this rank's.
    SumAndScatterBf16 { all: Ptr, count: usize, own: Ptr },
}

#[derive(Clone, Debug)]
pub(crate) enum Argument {
    /// Up to eight bytes, in the word's low end.
    Scalar {
        word: u64,
        bytes: usize,
    },
    Struct(Vec<u8>),
    TensorMap(Box<TensorMap>),
}

impl Launch {
    /// Sets each block's dynamic shared memory.
    pub(crate) fn shared(mut self, bytes: usize) -> Self {
        self.shared_bytes = bytes;
        self
    }

    pub(crate) fn cluster(mut self, blocks: usize) -> Self {
        self.cluster = blocks;
        self
    }

    /// Turns PDL off, so that the kernel starts only when all earlier work has ended.
    pub(crate) fn in_order(mut self) -> Self {
        self.pdl = false;
        self
    }

    pub(crate) fn after(self, gemm: CublasLtGemm) -> Self {
        Self { gemm_before: Some(Box::new(gemm)), ..self }
    }

    pub(crate) fn ptr(self, ptr: Ptr) -> Self {
        self.argument(Argument::Scalar { word: ptr.0, bytes: 8 })
    }

    /// Adds an `int` argument.
    pub(crate) fn int(self, value: usize) -> Self {
        let value = i32::try_from(value).expect("a kernel's int argument fits 31 bits");
        self.argument(Argument::Scalar { word: value as u64, bytes: 4 })
    }

    pub(crate) fn float(self, value: f32) -> Self {
        self.argument(Argument::Scalar { word: value.to_bits().into(), bytes: 4 })
    }

    /// Adds a `#[repr(C)]` struct argument, which the kernel declares too.
    pub(crate) fn value<T: Pod>(self, value: T) -> Self {
        self.argument(Argument::Struct(bytemuck::bytes_of(&value).to_vec()))
    }

    /// Adds a `const __grid_constant__ TensorMap` argument.
    pub(crate) fn tensor_map(self, map: TensorMap) -> Self {
        self.argument(Argument::TensorMap(Box::new(map)))
    }

    fn argument(mut self, argument: Argument) -> Self {
        self.arguments.push(argument);
        self
    }
}

/// What TMA needs to move tiles of a tensor. Dimensions go innermost first; a tile's overhang reads as zero.
#[derive(Clone, Debug)]
pub(crate) struct TensorMap {
    pub(crate) start: Ptr,
    /// 1, 2 or 4; or [`Self::UNPACKED_FP4`].
    pub(crate) value_bytes: usize,
    pub(crate) shape: Vec<usize>,
    /// In bytes, for every dimension but the first.
    pub(crate) strides: Vec<usize>,
    pub(crate) tile: Vec<usize>,
    /// 0, 32, 64 or 128.
    pub(crate) swizzle_bytes: usize,
    /// Whether L2 fetches 256 bytes at a time, which pays if the same block wants the rest next.
    pub(crate) l2_promotion: bool,
}

impl TensorMap {
    /// Values of four bits, each 16 of which take 16 bytes in shared memory. Only Blackwell loads these.
    pub(crate) const UNPACKED_FP4: usize = 0;
}
