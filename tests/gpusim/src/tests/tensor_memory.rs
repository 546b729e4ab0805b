//! `kernels/common/tcgen05.cuh` against the PTX manual, and the faults that its users can make.
//!
//! The kernels and the simulator share one reading of that manual. CUTLASS 4.2, whose kernels run on B200s, gives a
//! second: the figures called its own were printed by its headers, compiled for the host.

use std::sync::LazyLock;

use super::{Module, call, compile_for, download, upload};

static KERNELS: LazyLock<&Module> = LazyLock::new(|| compile_for("sm_100f", include_str!("tensor_memory.cu")));

/// A word from its fields: the first bit and the value of each. All other bits are zero.
fn word(fields: &[(u32, u64)]) -> u64 {
    fields.iter().map(|(first, value)| value << first).sum()
}

#[test]
fn descriptors_have_the_manuals_fields() {
    let out = upload(&[0_u64; 4]);
    call(&KERNELS, "descriptors", 1, 1, &[out]).run(None).unwrap();
    let (start, leading, stride, constant, swizzle) = (0, 16, 32, 46, 61);
    let (d_type, a_type, b_type, n, m) = (4, 7, 10, 17, 24);
    let (f32, e4m3, bf16, bytes_128) = (1, 0, 1, 2);
    let expected = [
        word(&[(start, 0x2a400 / 16), (leading, 1), (stride, 8 * 128 / 16), (constant, 1), (swizzle, bytes_128)]),
        word(&[(d_type, f32), (a_type, e4m3), (b_type, e4m3), (n, 256 / 8), (m, 128 / 16)]),
        word(&[(d_type, f32), (a_type, bf16), (b_type, bf16), (n, 192 / 8), (m, 64 / 16)]),
        word(&[(0, 448), (16, 112)]),
    ];
    assert_eq!(download::<u64>(out, 4), expected);
}

#[test]
fn descriptors_are_cutlass_s() {
    let out = upload(&[0_u64; 4]);
    call(&KERNELS, "descriptors", 1, 1, &[out]).run(None).unwrap();
    // `UMMA::make_umma_desc` of a tile at address zero, and then `UMMA::make_instr_desc`.
    assert_eq!(download::<u64>(out, 3), [0x4000_4040_0001_0000 + 0x2a40, 0x840_0010, 0x430_0490]);
}

#[test]
fn a_thread_s_registers_hold_the_rows_and_columns_that_cutlass_gives_them() {
    // From `Copy_Traits<SM100_TMEM_LOAD_16dp256b4x>`: 100 times the lane, plus the column.
    let of_threads = [
        (5, [102, 103, 902, 903, 110, 111, 910, 911, 118, 119, 918, 919, 126, 127, 926, 927]),
        (30, [704, 705, 1504, 1505, 712, 713, 1512, 1513, 720, 721, 1520, 1521, 728, 729, 1528, 1529]),
    ];
    // From `make_fragment_C` of `SM100_MMA_F16BF16_SS`: the rows that lie in lanes 0, 32, 64 and 96. A second
    // tile of 64 rows starts 16 lanes on.
    for (m, first_lane, first_rows) in [(128, 0, [0, 32, 64, 96]), (64, 0, [0, 16, 32, 48]), (64, 16, [0, 16, 32, 48])]
    {
        let out = upload(&[0_f32; 128 * 16]);
        call(&KERNELS, "registers", 1, 128, &[out, upload(&[m]), first_lane]).run(None).unwrap();
        let registers = download::<f32>(out, 128 * 16);
        for (of_warp, first_row) in registers.chunks(32 * 16).zip(first_rows) {
            for (thread, places) in of_threads {
                assert_eq!(of_warp[16 * thread..][..16], places.map(|place| (100 * first_row + place) as f32), "M {m}");
            }
        }
    }
}

#[test]
fn attention_s_operands_are_described_as_cutlass_describes_them() {
    let out = upload(&[0_u64; 6]);
    call(&KERNELS, "attention_descriptors", 1, 1, &[out]).run(None).unwrap();
    // For tiles of 128 by 128 of `Layout_MN_SW128_Atom` and `Layout_K_SW128_Atom`, at their sixth 16 of k. CUTLASS gives
    // K a leading offset of one, which a swizzled K-major operand does not use.
    let [values, keys] = [0x4000_4080_0040_0000 + 20480 / 16, 0x4000_4080_0001_0000 + 1056 / 16 - (1 << 16)];
    let token_9_value_77 = 1605;
    assert_eq!(download::<u64>(out, 6), [0x821_0490, values, keys, token_9_value_77, 0x410_0490, 0x441_0490]);
}

#[test]
fn a_page_of_latents_is_described_as_cutlass_describes_it() {
    let out = upload(&[0_u64; 3]);
    call(&KERNELS, "latent_descriptors", 1, 1, &[out]).run(None).unwrap();
    // The same atoms for 64 tokens, each at its last 16 of k: latents as keys, RoPE's keys, and the latents' second half
    // as values. The keys again lack the unused leading offset.
    let keys = [0x4000_4200_0001_0000 + 7264 / 16, 0x4000_4040_0001_0000 + 96 / 16].map(|word| word - (1 << 16));
    assert_eq!(download::<u64>(out, 3), [keys[0], keys[1], 0x4000_4200_0040_0000 + (49152 + 4096) / 16]);
}

#[test]
fn an_operand_in_tensor_memory_is_read_where_cutlass_keeps_it() {
    // From `make_fragment_A` of `SM100_MMA_F16BF16_TS`: rows 5, 17, 40 and 63 lie in these lanes, with k = 18 in the lower
    // half of column 9, and k = 29 in the upper half of column 14.
    for (m, lanes) in [(128, [5, 17, 40, 63]), (64, [5, 33, 72, 111])] {
        let out = upload(&[[0_f32; 2]; 128]);
        call(&KERNELS, "from_tensor_memory", 1, 128, &[out, m]).run(None).unwrap();
        let sums = download::<[f32; 2]>(out, 128);
        assert_eq!(lanes.map(|lane| sums[lane]), lanes.map(|lane| [lane as f32, 2.0 * lane as f32]), "M {m}");
    }
}

#[test]
fn a_thread_s_registers_are_stored_where_cutlass_says() {
    let out = upload(&[0_u32; 16 * 32]);
    call(&KERNELS, "stored", 1, 32, &[out]).run(None).unwrap();
    let memory = download::<u32>(out, 16 * 32);
    // From `Copy_Traits<SM100_TMEM_STORE_16dp128b4x>`: thread 5's lanes and columns.
    let places = [(1, 1), (9, 1), (1, 5), (9, 5), (1, 9), (9, 9), (1, 13), (9, 13)];
    assert_eq!(places.map(|(lane, column)| memory[32 * lane + column]), [500, 501, 502, 503, 504, 505, 506, 507]);
}

fn multiply(mistake: i32) -> Result<Vec<f32>, String> {
    let out = upload(&[0_f32; 128 * 32]);
    call(&KERNELS, "multiply", 1, 128, &[out, upload(&[mistake])]).run(None).map_err(|error| error.message)?;
    Ok(download(out, 128 * 32))
}

#[test]
fn a_product_comes_back_from_tensor_memory() {
    let expected = (0..128).flat_map(|row| (0..32).map(move |n| ((8 * (row % 16) + n % 8) << (row / 16)) as f32));
    assert_eq!(multiply(0), Ok(expected.collect()));
}

#[test]
fn each_misuse_of_tensor_memory_is_a_fault() {
    let faults = [
        "this read of tensor memory",
        "this write to tensor memory",
        "this read of tensor memory",
        "this write to shared memory",
        "cannot reach 16 lanes",
        "without freeing its tensor memory",
    ];
    for (mistake, part) in (1..).zip(faults) {
        let message = multiply(mistake).expect_err(part);
        assert!(message.contains(part), "mistake {mistake}: {message}");
    }
}
