//! Kernels broken on purpose, to show that start-up catches them. Only a development build has this module.

use crate::driver::Kernel;

const VARIABLE: &str = "OCTAVO_BREAK";

/// A fault is a name, a part of the path of the kernels to break, the text to find in them, and its replacement.
const FAULTS: [[&str; 4]; 11] = [
    // The indexer's queries pair their halves, whatever the model says.
    ["pairing", "indexer_scores", "if constexpr (INTERLEAVED)", "if constexpr (false)"],
    // Every row of a weight takes the first row's block scales.
    ["scale", "deepgemm", "min(row, n - 1) / SCALE_BLOCK", "0"],
    // Every launch idles for about 2 ms, and is still right.
    ["slow", "deepgemm", "  run(input_map,", "  for (int i = 0; i < 20; ++i) __nanosleep(100'000);\n  run(input_map,"],
    // The routing bias keeps only the bits that bf16 has.
    [
        "bias",
        "/",
        "router.bias[min(first + i, EXPERTS - 1)]",
        "__uint_as_float(__float_as_uint(router.bias[min(first + i, EXPERTS - 1)]) + 0x8000 & 0xffff0000)",
    ],
    // A small router's wider tiles trap, though not the tile that its plan has.
    ["tile", "latency/dense", "pdl_launch_dependents();", "if (N < 16 && ROW_TILES > 1) __trap();"],
    // A stage's barrier waits for one loader more than there is.
    ["wait", "prefill_hopper", ".init(loader_arrivals)", ".init(loader_arrivals + 1)"],
    // The all-reduce leaves out the last rank.
    ["sum", "all_reduce_add_norm", "sum<RANKS>(", "sum<RANKS - 1>("],
    // The all-reduce of nine terms, and no other, leaves out the last, which is DeepSeek's shared expert.
    ["terms", "all_reduce_add_norm", "TERMS; ++term) add_scaled", "(TERMS == 9 ? 8 : TERMS); ++term) add_scaled"],
    // The gathered rows' FP8 scales all take the place of the first.
    ["gather", "all_gather_rows", "min(4 * (place - value_places) + index, scale_count - 1)", "0"],
    // A token's last expert is not sent it.
    ["holders", "dispatch_send", "lane_id() < TOP_K ? 1u", "lane_id() < TOP_K - 1 ? 1u"],
    // Only the first rank's sum comes back.
    [
        "combine",
        "combine_receive",
        "for (uint4 part : parts) add_scaled(sums, 1.0f, part)",
        "for (int i = 0; i < 1; ++i) add_scaled(sums, 1.0f, parts[i])",
    ],
];

/// The text of one of a kernel's files, with the fault that `OCTAVO_BREAK` names.
pub(super) fn apply(kernel: &Kernel, text: &'static str) -> &'static str {
    let asked = std::env::var(VARIABLE).unwrap_or_default();
    let applies = |[name, path, old, _]: &[&str; 4]| *name == asked && kernel.file.contains(path) && text.contains(old);
    FAULTS.into_iter().find(applies).map_or(text, |[.., old, new]| text.replace(old, new).leak())
}
