//! NVRTC needs no GPU, so every kernel is compiled for every architecture that octavo claims.

use std::collections::{BTreeMap, BTreeSet};

use octavo_resolver::Card;
use rayon::prelude::*;

use super::bench::rehearse;
use super::{Size, cases};
use crate::driver::Compiler;
use crate::launch::Launch;

/// For each file, the variant with the most shared memory and the one with the most threads; all of them with
/// `OCTAVO_COMPILE_ALL=1`.
fn launches_to_compile(card: &Card) -> Vec<Launch> {
    let real_shapes = cases(card).into_par_iter().filter(|case| case.size != Size::Small);
    let launches: Vec<_> = real_shapes.flat_map(|case| rehearse(card, &case.build).unwrap().launches).collect();
    for launch in &launches {
        assert!(launch.shared_bytes <= card.shared_bytes, "{} needs too much shared memory on {card}", launch.kernel);
    }
    let mut by_file = BTreeMap::<_, BTreeMap<_, _>>::new();
    for launch in launches {
        by_file.entry(launch.kernel.file).or_default().insert(launch.kernel.to_string(), launch);
    }
    let everything = std::env::var_os("OCTAVO_COMPILE_ALL").is_some();
    let chosen = |variants: BTreeMap<String, Launch>| {
        let most = |measure: fn(&Launch) -> usize| variants.iter().max_by_key(|(_, it)| measure(it)).unwrap().0.clone();
        let extremes = [most(|launch| launch.shared_bytes), most(|launch| launch.threads)];
        variants.into_iter().filter(move |(name, _)| everything || extremes.contains(name)).map(|(_, launch)| launch)
    };
    by_file.into_values().flat_map(chosen).collect()
}

/// The number before `label` in the assembler's report.
fn reported(log: &str, label: &str) -> usize {
    log.split_once(label).map_or(0, |(before, _)| before.split_whitespace().last().unwrap().parse().unwrap())
}

#[test]
#[ignore]
fn every_kernel_compiles_and_fits_on_every_card() {
    let mut files = BTreeSet::new();
    for name in ["a100", "l40s", "h100", "b200", "b300", "rtx-pro-6000"] {
        let card = Card::named(name).unwrap();
        let (compiler, launches) = (Compiler::new(card.capability).unwrap(), launches_to_compile(&card));
        files.extend(launches.iter().map(|launch| launch.kernel.file));
        let fault = |launch: &Launch| {
            let log = match compiler.compile(&launch.kernel) {
                Ok(compiled) => compiled.log,
                Err(error) => return Some(error.to_string()),
            };
            let fits = reported(&log, " bytes smem") + launch.shared_bytes <= card.shared_bytes;
            let clean = reported(&log, " bytes spill stores") == 0 && !log.contains("Performance Loss");
            (!fits || !clean).then(|| format!("{}, with {} shared bytes:\n{log}", launch.kernel, launch.shared_bytes))
        };
        let faults: Vec<_> = launches.par_iter().filter_map(fault).collect();
        assert!(faults.is_empty(), "on {card}:\n{}", faults.join("\n"));
    }
    let unchecked: Vec<_> = Compiler::kernel_files().filter(|file| !files.contains(file)).collect();
    assert_eq!(unchecked, ["check/read_memory.cu"], "every other kernel has a check at a real model's shapes");
}
