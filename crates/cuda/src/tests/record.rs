//! Which kernel files have passed in all their variants. NVRTC gives the same code for the same input, so those need not
//! be compiled again until something in their digest changes.

use std::path::PathBuf;

use octavo_resolver::Card;
use sha2::{Digest, Sha256};

use crate::driver::Launch;
use crate::jit::Compiler;

/// The code that compiles and judges kernels. It is in every digest, so a change to it has them all compiled again.
const RULES: [&str; 3] = [include_str!("compile.rs"), include_str!("assembly.rs"), include_str!("../jit/compiler.rs")];

fn path() -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "src/tests/passed.txt"].iter().collect()
}

/// The record's line for one kernel file: a digest of all its variants, their number, and the file's name.
pub(super) fn line(variants: &[(&Card, Launch)]) -> String {
    let mut digest = Sha256::new_with_prefix(RULES.concat());
    for (card, launch) in variants {
        let key = Compiler::new(card.capability).unwrap().key(&launch.kernel).unwrap();
        digest.update(format!("{key} {} {}\n", launch.shared_bytes, card.shared_bytes));
    }
    format!("{:.32x} {:4} {}\n", digest.finalize(), variants.len(), variants[0].1.kernel.file)
}

pub(super) fn read() -> String {
    std::fs::read_to_string(path()).unwrap_or_default()
}

/// Rewrites the record if `UPDATE_SNAPSHOTS` is set. Call it only once every variant of these lines has passed.
pub(super) fn update(lines: &[String]) {
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(path(), lines.concat()).unwrap();
    }
}
