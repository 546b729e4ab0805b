//! Compiled kernels on disk.

use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

const DIGEST_BYTES: usize = 32;

pub(super) fn folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let root = variable("OCTAVO_CACHE_DIR")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("octavo")))
        .or_else(|| Some(variable("HOME")?.join(".cache/octavo")))?;
    Some(root.join("kernels"))
}

/// An entry is a cubin and then its digest, so that a damaged one is never loaded.
pub(super) fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let mut cubin = std::fs::read(path).ok()?;
    let digest = cubin.split_off(cubin.len().checked_sub(DIGEST_BYTES)?);
    (Sha256::digest(&cubin)[..] == digest).then_some(cubin)
}

/// The entry appears by a rename, so servers that start together cannot tear it.
pub(super) fn write_entry(folder: &Path, path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(cubin)?;
    file.write_all(&Sha256::digest(cubin))?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_entry_is_never_loaded() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("entry");
        write_entry(folder.path(), &path, &[7; 100]).unwrap();
        assert_eq!(read_entry(&path), Some(vec![7; 100]));
        let whole = std::fs::read(&path).unwrap();
        for kept in [0, 20, 100, whole.len() - 1] {
            std::fs::write(&path, &whole[..kept]).unwrap();
            assert_eq!(read_entry(&path), None);
        }
    }
}
