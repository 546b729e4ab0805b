//! Correct kernels give the right answers.

use std::sync::LazyLock;

use half::bf16;

use super::{KernelCall, Module, call, compile, download, tensor_map, upload};
use crate::queue::{Stream, Work};

static KERNELS: LazyLock<&Module> = LazyLock::new(|| compile(include_str!("results.cu")));

fn run(name: &str, blocks: u32, threads: u32, buffers: &[u64]) {
    call(&KERNELS, name, blocks, threads, buffers).run(None).unwrap();
}

#[test]
fn lanes_that_diverge_in_calls_and_loops_meet_again() {
    let steps = |n| std::iter::successors(Some(n), |&n| (n > 1).then_some([n / 2, 3 * n + 1][n % 2])).count() - 1;
    let sum: usize = (0..96).map(|thread| thread + thread / 3 % 4).map(|n| steps(n) * [2, 3, 5, 7][n % 4]).sum();
    let out = upload(&[0_u32]);
    run("diverge_and_sum", 2, 96, &[out]);
    assert_eq!(download::<u32>(out, 1), [2 * (sum as u32 + 48)]);
}

#[test]
fn the_maths_library_agrees_with_the_host() {
    let inputs: Vec<f32> = (1..=50).map(|index| 0.02 * (index * index) as f32).collect();
    let out = upload(&[0_f32; 400]);
    run("maths", 1, 50, &[upload(&inputs), out]);
    for (x, results) in inputs.into_iter().zip(download::<f32>(out, 400).chunks(8)) {
        let expected = [(-x).exp(), x.ln(), x.ln_1p(), x.sin(), x.tanh(), x.powf(1.7), x.round(), (-x).exp()];
        let is_close = |(got, wanted): (&f32, f32)| (got - wanted).abs() <= 1e-6 * wanted.abs();
        assert!(results.iter().zip(expected).all(is_close), "at {x}: {results:?}, not {expected:?}");
    }
}

#[test]
fn a_block_that_spins_lets_later_blocks_run() {
    let flags = upload(&[0; 6]);
    run("wait_for_last_block", 5, 64, &[flags]);
    assert_eq!(download::<i32>(flags, 5), [5, 4, 3, 2, 1]);
}

#[test]
fn blocks_of_a_cluster_reach_each_others_shared_memory() {
    for name in ["pass_round_cluster", "send_round_cluster"] {
        let out = upload(&[0; 8]);
        KernelCall { cluster: [4, 1, 1], ..call(&KERNELS, name, 8, 1, &[out]) }.run(None).unwrap();
        assert_eq!(download::<i32>(out, 8), [3, 0, 1, 2, 7, 4, 5, 6], "{name}");
    }
}

/// A 64 × 16 and a 16 × 8 matrix on the device, and their product.
fn product() -> (u64, u64, Vec<f32>) {
    let (a, b) = (|index: usize| (index * index % 23) as f32 - 11.0, |index: usize| (index * 7 % 13) as f32 - 6.0);
    let uploaded =
        |count, value: &dyn Fn(usize) -> f32| upload(&Vec::from_iter((0..count).map(value).map(bf16::from_f32)));
    let sums = (0..512).map(|index| (0..16).map(|k| a(index / 8 * 16 + k) * b(8 * k + index % 8)).sum());
    (uploaded(1024, &a), uploaded(128, &b), sums.collect())
}

#[test]
fn mma_multiplies_what_ldmatrix_loads() {
    let (a, b, expected) = product();
    let out = upload(&[0_f32; 512]);
    run("product_by_mma", 1, 128, &[a, b, out]);
    assert_eq!(download::<f32>(out, 512), expected);
}

#[test]
fn wgmma_multiplies_what_tma_loads_under_each_swizzle() {
    for (swizzle, row_bytes) in [(1, 32), (2, 64), (3, 128)] {
        let (a, b, expected) = product();
        let out = upload(&[0_f32; 512]);
        let a = tensor_map(a, [16, 64], [row_bytes / 2, 64], swizzle);
        let b = tensor_map(b, [8, 16], [row_bytes / 2, 16], swizzle);
        run("product_by_wgmma", 1, 128, &[a, b, upload(&[row_bytes]), out]);
        assert_eq!(download::<f32>(out, 512), expected, "rows of {row_bytes} bytes");
    }
}

#[test]
fn a_box_is_swizzled_and_its_overhang_is_zero() {
    let matrix = upload(&Vec::from_iter(1..=6 * 64_u16));
    let out = upload(&[9_u16; 512]);
    run("dump_box", 1, 512, &[tensor_map(matrix, [64, 6], [64, 8], 3), out]);
    let tile = download::<u16>(out, 512);
    for (row, column) in (0..512).map(|index| (index / 64, index % 64)) {
        let expected = if row < 6 { 1 + 64 * row + column } else { 0 };
        assert_eq!(usize::from(tile[64 * row + 8 * ((column / 8) ^ row) + column % 8]), expected);
    }
}

#[test]
fn work_runs_only_when_waited_for_and_streams_may_spin_on_each_other() {
    let first = Stream::new();
    let second = Stream::new();
    let ping = upload(&[0]);
    let pong = upload(&[0]);
    // SAFETY: kernels check their own accesses.
    unsafe {
        first.submit(Work::Kernel(call(&KERNELS, "swap_flags", 1, 1, &[ping, pong])));
        second.submit(Work::Kernel(call(&KERNELS, "swap_flags", 1, 1, &[pong, ping])));
    }
    assert_eq!(download::<i32>(ping, 1), [0]);
    assert!(first.mark().wait().is_some());
    assert_eq!([ping, pong].map(|flag| download::<i32>(flag, 1)[0]), [1, 1]);
}
