//! No folder of this crate imports one above it.

use std::path::Path;

/// From the lowest up. `start.rs` stands above them all.
const LAYERS: [&str; 8] = ["error", "driver", "jit", "ops", "lower", "runtime", "verify", "tune"];

/// The paths in a file of `layer` that reach a higher layer, or the crate's root, through which any could be reached.
/// `depth` is the number of `super`s that lead from the file to that root.
fn upward_paths(layer: usize, depth: usize, text: &str) -> Vec<String> {
    let code = text.split("#[cfg(test)]\nmod ").next().unwrap_or(text);
    let to_root = ["crate::".to_owned(), "super::".repeat(depth)];
    let tails = to_root.iter().flat_map(|prefix| code.split(prefix.as_str()).skip(1));
    let names = tails.map(|tail| tail.chars().take_while(|&it| it.is_alphanumeric() || it == '_').collect::<String>());
    names.filter(|name| !LAYERS[..=layer].contains(&name.as_str())).collect()
}

fn visit(layer: usize, folder: &Path, depth: usize, offences: &mut Vec<String>) {
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            visit(layer, &path, depth + 1, offences);
            continue;
        }
        let depth = if path.ends_with("mod.rs") { depth } else { depth + 1 };
        let names = upward_paths(layer, depth, &std::fs::read_to_string(&path).unwrap());
        offences.extend(names.iter().map(|name| format!("{} uses crate::{name}", path.display())));
    }
}

#[test]
fn no_import_runs_from_a_lower_folder_to_a_higher_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut offences = Vec::new();
    for path in std::fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        match LAYERS.iter().position(|&layer| layer == name) {
            Some(layer) if path.is_dir() => visit(layer, &path, 1, &mut offences),
            Some(layer) => offences.extend(upward_paths(layer, 1, &std::fs::read_to_string(&path).unwrap())),
            None => assert!(["lib", "start", "tests"].contains(&name), "give {name} its place among the layers"),
        }
    }
    assert_eq!(offences, Vec::<String>::new());
}

#[test]
fn an_upward_import_is_found_however_it_is_spelled() {
    let ops = LAYERS.iter().position(|&layer| layer == "ops").unwrap();
    assert!(upward_paths(ops, 2, "use crate::driver::Ptr;\nuse super::queue::Queue;").is_empty());
    for import in ["crate::verify::Case", "super::super::tune::Tuner", "crate::{verify, driver}", "crate::Tuner"] {
        assert_eq!(upward_paths(ops, 2, &format!("use {import};")).len(), 1, "{import}");
    }
}
