//! `kernels/common/block_scaled.cuh` and the simulator, against readings of the manual other than their own.
//!
//! CUTLASS 4.2's figures were printed by its headers, compiled for the host. DeepGEMM's are those of
//! `sm100_fp8_fp4_gemm_1d1d.cuh`, and the driver's rules are those of `cuTensorMapEncodeTiled` in CUDA 12.9's `cuda.h`.

use std::sync::LazyLock;

use super::{Module, call, compile_for, download, upload};
use crate::tensor_map::TensorMap;

static KERNELS: LazyLock<&Module> = LazyLock::new(|| compile_for("sm_100f", include_str!("block_scaled.cu")));

/// `CUtensorMapDataType`'s `UINT8` and `16U4_ALIGN16B`, and `CUtensorMapSwizzle`'s 64 and 128 bytes.
const BYTES: u32 = 0;
const UNPACKED: u32 = 14;
const SWIZZLE_64: u32 = 2;
const SWIZZLE_128: u32 = 3;

/// A row of b, and where CUTLASS keeps its first factor: the byte that `Sm1xxBlockScaledConfig::deduce_smem_layoutSFB`
/// gives, and the lane and column of `UMMA::tmem_sf_frg`. They are the same for MXFP4 and NVFP4.
const PLACES: [(usize, usize, usize, usize); 8] = [
    (1, 16, 1, 0),
    (31, 496, 31, 0),
    (32, 4, 0, 1),
    (77, 216, 13, 2),
    (127, 508, 31, 3),
    (128, 512, 0, 4),
    (200, 648, 8, 6),
    (255, 1020, 31, 7),
];

#[test]
fn descriptors_are_cutlass_s() {
    let out = upload(&[0_u64; 5]);
    call(&KERNELS, "descriptors", 1, 1, &[out]).run(None).unwrap();
    // `UMMA::make_instr_desc_block_scaled`, the second with `b_sf_id_` set to 3. Then `UMMA::make_umma_desc` at address
    // zero, of `Layout_K_SW64_Atom` and of 32 lines of 16 bytes. DeepGEMM's `make_sf_desc` has the last one's stride.
    let tiles = [0x8000_4020_0001_0000, 0x4008_0001_0000].map(|at_zero| at_zero + 0x2a40);
    assert_eq!(download::<u64>(out, 5), [0x8a0_0000, 0x8c0_1430, 0x840_0480, tiles[0], tiles[1]]);
}

#[test]
fn factors_lie_where_cutlass_keeps_them_and_need_a_proxy_fence() {
    let (written, copied) = (upload(&[0_u32; 256]), upload(&[0_u32; 128 * 8]));
    let unfenced = call(&KERNELS, "factors", 1, 128, &[written, copied, 0]).run(None).unwrap_err().message;
    assert!(unfenced.contains("fence.proxy.async"), "{unfenced}");
    call(&KERNELS, "factors", 1, 128, &[written, copied, 1]).run(None).unwrap();
    let (written, copied) = (download::<u32>(written, 256), download::<u32>(copied, 128 * 8));
    for (row, byte, lane, column) in PLACES {
        assert_eq!(written[byte / 4], row as u32);
        assert_eq!([0, 32, 64, 96].map(|warp| copied[(warp + lane) * 8 + column]), [row as u32; 4]);
    }
}

/// The sums for the rows of [`PLACES`]. The `i`th of those has a code of 1.5 in column `column(i)`, and `b_word`.
fn sums(
    kernel: &str,
    (map, sent_bytes): (impl Fn(u64) -> TensorMap, u64),
    column: impl Fn(usize) -> usize,
    [a_word, b_word]: [[u8; 4]; 2],
) -> Result<[f32; 8], String> {
    let (mut codes, mut factors) = (vec![0_u8; 256 * 64], [0_u8; 3 * 512]);
    factors[..4].copy_from_slice(&a_word);
    for (i, (row, byte, ..)) in PLACES.into_iter().enumerate() {
        codes[64 * row + column(i) / 2] = 3 << (4 * (column(i) % 2));
        factors[512 + byte..][..4].copy_from_slice(&b_word);
    }
    let out = upload(&[0_f32; 256]);
    let arguments = [out, upload(&[map(upload(&codes))]), upload(&factors), sent_bytes];
    call(&KERNELS, kernel, 1, 32, &arguments).run(None).map_err(|error| error.message)?;
    Ok(PLACES.map(|(row, ..)| download::<f32>(out, 256)[row]))
}

#[test]
fn mxfp4_is_unpacked_counted_and_scaled_as_deepgemm_has_it() {
    // Its 32 columns take 32 bytes of shared memory, an MMA's number picks the byte of b's factors, and the barrier
    // expects half of the bytes that the tile takes.
    let map = |start| TensorMap::new(UNPACKED, start, &[128, 256], &[64], &[128, 256], SWIZZLE_128).unwrap();
    let columns = [31, 32, 39, 47, 48, 56, 63, 64];
    let sums = |sent| sums("multiply_mxfp4", (map, sent), |i| columns[i], [[126, 0, 0, 0], [127, 130, 120, 121]]);
    assert_eq!(sums(256 * 64), Ok([0.0, 6.0, 6.0, 6.0, 6.0, 6.0, 6.0, 0.0]));
    assert!(sums(256 * 128).is_err_and(|message| message.contains("expects 32768 bytes and was sent 16384")));
}

#[test]
fn each_16_of_nvfp4_take_the_byte_that_cutlass_gives_them() {
    // In `tmem_sf_frg`, columns 80 and 112 have bytes 1 and 3 of the second MMA's word.
    let map = |start| TensorMap::new(BYTES, start, &[64, 256], &[64], &[64, 256], SWIZZLE_64).unwrap();
    let columns = [63, 64, 79, 80, 96, 111, 112, 127];
    let [half, one, two, three, five] = [0x30, 0x38, 0x40, 0x44, 0x4a];
    let words = [[one, one, one, half], [one, two, three, five]];
    let sums = sums("multiply_nvfp4", (map, 256 * 64), |i| columns[i], words);
    assert_eq!(sums, Ok([0.0, 1.5, 1.5, 3.0, 4.5, 4.5, 3.75, 3.75]));
}

#[test]
fn the_driver_s_rules_for_unpacked_rows_hold() {
    let is_taken = |start, columns, stride, width| {
        TensorMap::new(UNPACKED, start, &[columns, 8], &[stride], &[width, 8], 0).is_ok()
    };
    assert!(is_taken(32, 256, 160, 128));
    assert!(!is_taken(16, 256, 160, 128) && !is_taken(32, 192, 160, 128));
    assert!(!is_taken(32, 256, 144, 128) && !is_taken(32, 256, 160, 64));
}
