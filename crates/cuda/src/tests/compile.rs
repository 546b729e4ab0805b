//! NVRTC needs no GPU, so kernels are compiled for every architecture that octavo claims.

use std::collections::{BTreeMap, BTreeSet};

use octavo_model::Layout;
use octavo_ops::Program;
use octavo_resolver::{Card, PlanOptions};
use rayon::prelude::*;

use super::assembly::Assembly;
use super::models::{self, Shape, rank_plan, settings};
use super::record;
use crate::driver::Launch;
use crate::jit::{Compiler, kernel_files};
use crate::verify::{Size, cases, dry_run};

/// The launches of the card's plans. For a kernel file that no plan uses, the checks at real shapes supply launches.
fn launches(card: &Card, programs: &[Program]) -> Vec<Launch> {
    // The KV cache's format and cuBLASLt touch different kernels, so one more plan covers both.
    let fp8_kv_cache = |program| card.has_cublaslt && card.converts_fp8() && models::takes_fp8_cache(program);
    let options = |program| PlanOptions { fp8_kv_cache: fp8_kv_cache(program), ..PlanOptions::default() };
    let planned = |program| rank_plan(program, card, &options(program), &settings(8192, 0)).launches.into_values();
    let mut launches: Vec<_> = programs.iter().flat_map(planned).collect();
    let files: BTreeSet<_> = launches.iter().map(|launch| launch.kernel.file).collect();
    let real_shapes = cases::all(card).into_par_iter().filter(|case| case.size != Size::Small);
    let checked: Vec<_> = real_shapes.flat_map(|case| dry_run(card, &case.build).unwrap().launches).collect();
    for launch in launches.iter().chain(&checked) {
        assert!(launch.shared_bytes <= card.shared_bytes, "{} needs too much shared memory on {card}", launch.kernel);
    }
    launches.extend(checked.into_iter().filter(|launch| !files.contains(launch.kernel.file)));
    launches
}

/// No card has run the tcgen05 kernels, so their machine code is held to what it must contain.
fn missing_instruction(card: &Card, launch: &Launch, cubin: &[u8]) -> Option<&'static str> {
    let code = (card.has_tensor_memory() && launch.kernel.file.contains("deepgemm")).then(|| Assembly::of(cubin))?;
    let mma: &[_] = match ["BLOCK_SCALED", "FP8_INPUT"].map(|name| launch.kernel.constant(name) == Some(1)) {
        [false, false] => &["UTCHMMA"],
        [false, true] => &["UTCQMMA"],
        [true, true] => &["UTCQMMA", "UTCCP.T.S.4x32dp128bit"],
        [true, false] => &["UTCOMMA", "UTCCP.T.S.4x32dp128bit"],
    };
    ["UTMALDG", "UTCATOMSWS", "UTCBAR", "LDTM.16dp256bit"]
        .iter()
        .chain(mma)
        .copied()
        .find(|name| !code.0.contains(name))
}

fn fault(card: &Card, launch: &Launch) -> Option<String> {
    let compiled = match Compiler::new(card.capability).unwrap().compile(&launch.kernel) {
        Ok(compiled) => compiled,
        Err(error) => return Some(format!("on {card}, {error}")),
    };
    let cubin = &compiled.cubin;
    let log = &compiled.log;
    let spilled = compiled.reported(" bytes spill stores").expect("the assembler reports spills");
    let problem = if compiled.reported(" bytes smem").unwrap_or(0) + launch.shared_bytes > card.shared_bytes {
        format!("has no room for {} more bytes of shared memory", launch.shared_bytes)
    } else if spilled > 0 && Assembly::of(cubin).spills_in_a_main_loop() {
        "spills in a main loop".into()
    } else if let Some(instruction) = missing_instruction(card, launch, cubin) {
        format!("has no {instruction}")
    } else if log.contains("Performance Loss") {
        "is slowed by the assembler".into()
    } else {
        return None;
    };
    Some(format!("on {card}, {} {problem}:\n{log}", launch.kernel))
}

#[test]
fn every_kernel_compiles_and_fits_on_every_card() {
    let one_of_eight = Shape::DeepSeek.rank(Layout::tensor_parallel(8), 0);
    let [of_sixteen, data_parallel] =
        [Layout::tensor_parallel(16), models::data_parallel(8)].map(|it| Shape::DeepSeek.rank(it, 0));
    let others = [one_of_eight, of_sixteen, data_parallel];
    let programs = Vec::from_iter(Shape::YARDSTICK.into_iter().chain(Shape::VARIED).map(Shape::whole).chain(others));
    let cards = models::cards();
    let mut variants = BTreeMap::new();
    for card in &cards {
        let target = Compiler::new(card.capability).unwrap().target;
        for launch in launches(card, &programs) {
            variants.insert((launch.kernel.to_string(), target.clone()), (card, launch));
        }
    }
    let is_used = |file: &&str| variants.values().any(|(_, launch)| launch.kernel.file == *file);
    let unused: Vec<_> = kernel_files().filter(|file| !is_used(file)).collect();
    assert_eq!(unused, ["verify/read_memory.cu"], "every other kernel is in a plan, or has a check at real shapes");

    let variants = Vec::from_iter(variants.into_values());
    let passed = record::read();
    let mut lines = Vec::new();
    let mut due = Vec::new();
    for of_file in variants.chunk_by(|a, b| a.1.kernel.file == b.1.kernel.file) {
        let line = record::line(of_file);
        let mut capabilities = BTreeSet::new();
        // An unchanged file is still tried once for each kind of card.
        due.extend(of_file.iter().filter(|(card, _)| !passed.contains(&line) || capabilities.insert(card.capability)));
        lines.push(line);
    }
    let faults: Vec<_> = due.par_iter().with_max_len(1).filter_map(|(card, launch)| fault(card, launch)).collect();
    println!("compiled {} of {} kernels", due.len(), variants.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    record::update(&lines);
}
