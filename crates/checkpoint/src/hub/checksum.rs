//! Whether a file's bytes are what its blob's name says.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use md5::Md5;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::tensors::read_header;

/// The hash that a blob's name stands for, told by its length.
pub(super) enum Checksum {
    Sha256(Sha256),
    /// The hub names a small file by its Git id, and some mirrors by its plain SHA-1.
    Sha1 {
        git: Sha1,
        plain: Sha1,
    },
    Md5(Md5),
    /// The name says nothing of the bytes.
    Absent,
}

impl Checksum {
    pub(super) fn new(blob: &str, bytes: u64) -> Self {
        match blob.len() {
            _ if !is_checksum(blob) => Self::Absent,
            64 => Self::Sha256(Sha256::new()),
            40 => Self::Sha1 { git: Sha1::new_with_prefix(format!("blob {bytes}\0")), plain: Sha1::new() },
            _ => Self::Md5(Md5::new()),
        }
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Sha256(_) => "SHA-256",
            Self::Sha1 { .. } => "SHA-1",
            Self::Md5(_) => "MD5",
            Self::Absent => "ETag",
        }
    }

    pub(super) fn matches(&self, blob: &str) -> bool {
        match self {
            Self::Sha256(hash) => format!("{:x}", hash.clone().finalize()) == blob,
            Self::Sha1 { git, plain } => {
                [git, plain].iter().any(|&hash| format!("{:x}", hash.clone().finalize()) == blob)
            }
            Self::Md5(hash) => format!("{:x}", hash.clone().finalize()) == blob,
            Self::Absent => true,
        }
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Sha256(hash) => hash.update(bytes),
            Self::Sha1 { git, plain } => {
                git.update(bytes);
                plain.update(bytes);
            }
            Self::Md5(hash) => hash.update(bytes),
            Self::Absent => {}
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn is_checksum(name: &str) -> bool {
    matches!(name.len(), 32 | 40 | 64) && name.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// What a snapshot's file shows without a word from the hub.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Condition {
    Missing,
    Damaged,
    /// No link names its checksum.
    Unknown,
    Sound,
}

impl Condition {
    /// Hashing the weights would add minutes to every start, so they are judged by their headers and lengths.
    pub(super) fn of(path: &Path) -> Self {
        let Ok(metadata) = path.metadata() else { return Self::Missing };
        let blob = path.read_link().ok().and_then(|target| Some(target.file_name()?.to_str()?.to_owned()));
        let is_sound = match blob.filter(|blob| is_checksum(blob)) {
            _ if is_weights(path) => read_header(path).is_ok(),
            Some(blob) => hashes_to(path, &blob, metadata.len()),
            None => return Self::Unknown,
        };
        if is_sound { Self::Sound } else { Self::Damaged }
    }
}

pub(super) fn is_weights(name: &Path) -> bool {
    name.extension().is_some_and(|extension| extension == "safetensors")
}

pub(super) fn hashes_to(path: &Path, blob: &str, bytes: u64) -> bool {
    let mut checksum = Checksum::new(blob, bytes);
    File::open(path).and_then(|mut file| io::copy(&mut file, &mut checksum)).is_ok() && checksum.matches(blob)
}
