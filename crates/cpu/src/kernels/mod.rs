//! The vectorised arithmetic.
//!
//! GEMMs and attention share one loop, [`accumulate`]: 32 outputs lie side by side in vector lanes, and a few
//! inputs at a time are broadcast against them. No sum crosses lanes, so how inputs are tiled changes no bit.
//!
//! A [`Kernel`] is written once over a [`Vector`], and [`Isa::run`] compiles it for each instruction set.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
pub(crate) mod attention;
#[cfg(target_arch = "x86_64")]
mod bf16_dot;
pub(crate) mod elementwise;
pub(crate) mod indexer;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod packed;
pub(crate) mod panel;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use self::packed::Packed;
use self::vector::{Portable, Vector};

pub(crate) const LANES: usize = 32;
pub(crate) type Lanes = [f32; LANES];

/// Far enough ahead to cover memory's latency, and across pages, where the CPU's own prefetcher stops.
const PREFETCH_LINES: usize = 32;

/// An instruction set that this CPU has: the only source of one is [`Isa::available`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Isa(Level);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Level {
    Portable,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Amx,
}

/// A kernel's `run`, and all that it calls, must be `#[inline(always)]`, or it is compiled for the build's plain target.
trait Kernel {
    fn run<V: Vector>(self);
}

/// Plain loops, for the compiler to vectorise.
impl<F: FnOnce()> Kernel for F {
    #[inline(always)]
    fn run<V: Vector>(self) {
        self();
    }
}

impl Isa {
    /// The instruction sets of this CPU, slowest first.
    pub(crate) fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let levels = {
            let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
            let avx512 = avx2 && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
            let bf16 = avx512 && is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vbmi");
            let mut widest = [(avx512, Level::Avx512), (bf16, Level::Avx512Bf16)];
            // Intel's bf16 dot instruction takes longer than the two multiply-adds that it stands for.
            if std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu" {
                widest.reverse();
            }
            [
                (true, Level::Portable),
                (avx2, Level::Avx2),
                widest[0],
                widest[1],
                #[cfg(target_os = "linux")]
                (avx512 && *amx::IS_USABLE, Level::Amx),
            ]
        };
        #[cfg(target_arch = "aarch64")]
        let levels = [(true, Level::Portable), (std::arch::is_aarch64_feature_detected!("neon"), Level::Neon)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let levels = [(true, Level::Portable)];
        levels.into_iter().filter_map(|(present, level)| present.then_some(Self(level))).collect()
    }

    pub(crate) fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Level::Portable))
    }

    pub(crate) fn name(self) -> &'static str {
        match self.0 {
            Level::Portable => "portable code",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "NEON",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 => "AVX-512 with bf16 dot products",
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Level::Amx => "AVX-512 and AMX",
        }
    }

    fn run(self, kernel: impl Kernel) {
        #[cfg(target_arch = "aarch64")]
        #[target_feature(enable = "neon")]
        fn neon(kernel: impl Kernel) {
            kernel.run::<neon::Neon>();
        }

        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma")]
        fn avx2(kernel: impl Kernel) {
            kernel.run::<x86::Avx2>();
        }

        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw")]
        fn avx512(kernel: impl Kernel) {
            kernel.run::<x86::Avx512>();
        }

        match self.0 {
            Level::Portable => kernel.run::<Portable>(),
            // SAFETY: `available` found these features.
            #[cfg(target_arch = "aarch64")]
            Level::Neon => unsafe { neon(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { avx2(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 | Level::Avx512Bf16 => unsafe { avx512(kernel) },
            // SAFETY: as above.
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Level::Amx => unsafe { avx512(kernel) },
        }
    }
}

/// Covers `0..count` with the largest of the listed tile sizes that fit `widest`, running the body on each tile with
/// its size as a constant.
macro_rules! for_each_tile {
    ($count:expr, $widest:expr, [$($size:literal),+], |$first:ident, $N:ident| $body:expr) => {{
let mut $first = 0;
let count = $count;
        while $first < count {
            $(if const { $size <= $widest } && $size <= count - $first {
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
fn accumulate<V: Vector, P: Packed, const N: usize>(
    mut sums: [V; N],
    lines: &[[P; LANES]],
    inputs: [&[f32]; N],
) -> [V; N] {
    assert!(inputs.iter().all(|input| input.len() >= lines.len() * P::VALUES));
    for (at, line) in lines.iter().enumerate() {
        V::prefetch(lines.as_ptr().wrapping_add(at + PREFETCH_LINES));
        for index in 0..P::VALUES {
            let weights: V = P::widen(line, index);
            for n in 0..N {
                // SAFETY: the lengths were checked above. A check here would cost as much as the arithmetic.
                let input = unsafe { inputs[n].get_unchecked(at * P::VALUES + index) };
                sums[n] = weights.multiply_add(V::splat(input.to_bits()), sums[n]);
            }
        }
    }
    sums
}
