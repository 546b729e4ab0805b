//! The vectorised arithmetic.
//!
//! Products and attention share one loop, [`accumulate`]: 32 outputs lie side by side in vector lanes, and a few
//! inputs at a time are broadcast against them. No sum crosses lanes, so how inputs are tiled changes no bit.
//!
//! The code is plain Rust on fixed arrays, which [`Isa::run`] compiles once for each instruction set. Only `bf16_dot`
//! is written in intrinsics.

pub(crate) mod attend;
#[cfg(target_arch = "x86_64")]
mod bf16_dot;
pub(crate) mod elementwise;
pub(crate) mod packed;
pub(crate) mod panel;

use self::packed::Packed;

pub(crate) const LANES: usize = 32;
pub(crate) type Lanes = [f32; LANES];

/// An instruction set that this CPU has: the only source of one is [`Isa::available`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Isa(Level);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Level {
    /// What the build targets: NEON on Arm.
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
}

/// What a kernel is being compiled for. It is a constant wherever it is inlined.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    /// How many sets of [`Lanes`] fit in the registers.
    tile: usize,
    fuses_multiply_add: bool,
}

impl Isa {
    /// Slowest first.
    pub(crate) fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let levels = {
            let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
            let avx512 = avx2 && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
            let bf16 = avx512 && is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vbmi");
            [(true, Level::Portable), (avx2, Level::Avx2), (avx512, Level::Avx512), (bf16, Level::Avx512Bf16)]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let levels = [(true, Level::Portable)];
        levels.into_iter().filter_map(|(present, level)| present.then_some(Self(level))).collect()
    }

    pub(crate) fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Level::Portable))
    }

    pub(crate) fn name(self) -> &'static str {
        match self.0 {
            Level::Portable if cfg!(target_arch = "aarch64") => "NEON",
            Level::Portable => "portable code",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 => "AVX-512 with bf16 dot products",
        }
    }

    /// Runs a kernel compiled for this instruction set. It, and all that it calls, must be `#[inline(always)]`.
    fn run(self, kernel: impl FnOnce(Target)) {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma")]
        fn avx2(kernel: impl FnOnce(Target)) {
            kernel(Target { tile: 3, fuses_multiply_add: true });
        }

        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw")]
        fn avx512(kernel: impl FnOnce(Target)) {
            kernel(Target { tile: 8, fuses_multiply_add: true });
        }

        match self.0 {
            Level::Portable if cfg!(target_arch = "aarch64") => kernel(Target { tile: 3, fuses_multiply_add: true }),
            Level::Portable => kernel(Target { tile: 1, fuses_multiply_add: false }),
            // SAFETY: `available` found these features.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { avx2(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 | Level::Avx512Bf16 => unsafe { avx512(kernel) },
        }
    }
}

impl Target {
    #[inline(always)]
    fn multiply_add(self, a: f32, b: f32, c: f32) -> f32 {
        if self.fuses_multiply_add { a.mul_add(b, c) } else { a * b + c }
    }
}

/// Covers `0..count` with the largest of the listed tile sizes that fit `widest`, running the body on each tile with
/// its size as a constant.
macro_rules! for_each_tile {
    ($count:expr, $widest:expr, [$($size:literal),+], |$first:ident, $N:ident| $body:expr) => {{
        let (mut $first, count) = (0, $count);
        while $first < count {
            $(if $size <= $widest && $size <= count - $first {
                const $N: usize = $size;
                $body;
                $first += $size;
                continue;
            })+
        }
    }};
}
use for_each_tile;

/// `sums[n][lane] += Σ_k lines[k][lane] * inputs[n][k]`, in the order of `k`.
#[inline(always)]
fn accumulate<P: Packed, const N: usize>(
    target: Target,
    mut sums: [Lanes; N],
    lines: &[[P; LANES]],
    inputs: &[&[f32]; N],
) -> [Lanes; N] {
    for (at, line) in lines.iter().enumerate() {
        for index in 0..P::VALUES {
            let mut weights = [0.0; LANES];
            for lane in 0..LANES {
                weights[lane] = line[lane].value(index);
            }
            for n in 0..N {
                let input = inputs[n][at * P::VALUES + index];
                for lane in 0..LANES {
                    sums[n][lane] = target.multiply_add(weights[lane], input, sums[n][lane]);
                }
            }
        }
    }
    sums
}
