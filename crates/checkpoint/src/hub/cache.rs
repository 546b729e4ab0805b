//! One model's part of the cache: `refs/REVISION` names a commit, and `snapshots/COMMIT/FILE` links into `blobs/`.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::is_hash;
use crate::{CheckpointError, Result};

const LOCK_POLL: Duration = Duration::from_millis(50);

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(super) fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// Where a blob grows until it is whole.
    pub(super) fn incomplete_blob(&self, hash: &str) -> PathBuf {
        self.blob(hash).with_extension("incomplete")
    }

    /// The revision's snapshot, which holds whatever has been downloaded so far.
    pub(super) fn find(&self, revision: &str) -> Option<PathBuf> {
        let commit = self.commit(revision)?;
        Some(self.snapshot(&commit)).filter(|snapshot| snapshot.join("config.json").exists())
    }

    fn commit(&self, revision: &str) -> Option<String> {
        if is_hash(revision) {
            return Some(revision.into());
        }
        Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().into())
    }

    /// Writes only on a change, so that a complete cache may be read-only.
    pub(super) fn record(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        create(&self.folder.join("refs").join(revision), |path| fs::write(path, commit))
    }

    /// Keeps other processes away from a blob until the file is dropped. It waits for one that holds the lock, unless
    /// that process's download has not grown for `patience`.
    pub(super) fn lock(&self, hash: &str, patience: Duration) -> Result<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        let file = create(&path, |path| File::create(path))?;
        let mut last_size = None;
        let mut last_growth = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(unwritable(&path, &error)),
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_POLL),
            }
            let size = self.incomplete_blob(hash).metadata().ok().map(|metadata| metadata.len());
            if size != last_size {
                last_size = size;
                last_growth = Instant::now();
            } else if last_growth.elapsed() > patience {
                let problem = format!("another process holds this lock, and has downloaded nothing for {patience:?}");
                return Err(CheckpointError::at(&path, format!("{problem}; stop it, and run the command again")));
            }
        }
    }

    pub(super) fn link(&self, commit: &str, name: &str, hash: &str) -> Result<()> {
        let target = format!("{}blobs/{hash}", "../".repeat(2 + name.matches('/').count()));
        create(&self.snapshot(commit).join(name), |path| match std::os::unix::fs::symlink(target, path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result,
        })
    }
}

/// Makes the file's folder first.
pub(super) fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)).map_err(|error| unwritable(path, &error))
}

pub(super) fn unwritable(path: &Path, error: &io::Error) -> CheckpointError {
    let fix = match error.kind() {
        ErrorKind::PermissionDenied => "run as this folder's owner, or set HF_HOME to a writable one",
        _ => "make room here, or set HF_HOME to a writable disk that has it",
    };
    CheckpointError::at(path, format!("{error}; {fix}"))
}
