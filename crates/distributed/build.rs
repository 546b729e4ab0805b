//! Sets `WIRE_DIGEST` to a digest of the sources that decide what nodes send each other.

use std::path::{Path, PathBuf};
use std::{fs, io};

const SOURCE_FOLDERS: [&str; 2] = ["src", "../protocol/src"];
// FNV-1a, because the standard library's hasher may change with the compiler.
const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x0100_0000_01b3;

fn main() -> io::Result<()> {
    let mut sources = Vec::new();
    for folder in SOURCE_FOLDERS {
        println!("cargo::rerun-if-changed={folder}");
        find_sources(Path::new(folder), &mut sources)?;
    }
    sources.sort();
    let mut digest = FNV_OFFSET;
    for source in sources {
        for byte in fs::read(source)? {
            digest = (digest ^ u64::from(byte)).wrapping_mul(FNV_PRIME);
        }
    }
    println!("cargo::rustc-env=WIRE_DIGEST={digest:016x}");
    Ok(())
}

fn find_sources(folder: &Path, sources: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            find_sources(&path, sources)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.push(path);
        }
    }
    Ok(())
}
