//! One model's part of the cache: `refs/REVISION` names a commit, and `snapshots/COMMIT/FILE` links into `blobs/`.
//!
//! Every file enters by a rename, so the cache stays sound without locks. They only spare a second download.

use std::fs::{self, File, Metadata, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::is_commit;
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

    pub(super) fn blob(&self, blob: &str) -> PathBuf {
        self.folder.join("blobs").join(blob)
    }

    /// A path at which to prepare `name`, and that no other process picks.
    pub(super) fn new_partial(&self, name: &str) -> PathBuf {
        self.blob(&format!("{name}.{:016x}.incomplete", RandomState::new().hash_one(())))
    }

    /// Every unfinished download of a blob, also that of Hugging Face's tools.
    pub(super) fn partials(&self, blob: &str) -> Vec<(PathBuf, Metadata)> {
        let prefix = format!("{blob}.");
        let is_partial = |name: &str| name.starts_with(&prefix) && name.ends_with(".incomplete");
        let entries = fs::read_dir(self.folder.join("blobs")).into_iter().flatten().flatten();
        let partials = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_partial));
        partials.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect()
    }

    /// Removes those that have not grown for `idle`. One that stays costs only room.
    pub(super) fn remove_partials(&self, blob: &str, idle: Duration) {
        for (path, metadata) in self.partials(blob) {
            if metadata.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default() >= idle {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// The revision's snapshot, which holds whatever has been downloaded so far.
    pub(super) fn find(&self, revision: &str) -> Option<PathBuf> {
        let commit = self.commit(revision)?;
        Some(self.snapshot(&commit)).filter(|snapshot| snapshot.join("config.json").exists())
    }

    fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().into())
    }

    /// Writes only on a change, so that a complete cache may be read-only.
    pub(super) fn record(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let draft = self.new_partial("ref");
        create(&draft, |path| fs::write(path, commit))?;
        create(&self.folder.join("refs").join(revision), |path| fs::rename(&draft, path))
    }

    /// Waits for a process that is downloading the blob, and makes others wait until the file is dropped. There is no
    /// lock if the file system has none, or if the holder's download has not grown for `patience`.
    pub(super) fn lock(&self, blob: &str, patience: Duration) -> Option<File> {
        let path = self.locks.join(format!("{blob}.lock"));
        let file = create(&path, |path| File::create(path)).ok()?;
        let mut last_size = 0;
        let mut last_growth = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Some(file),
                Err(TryLockError::Error(_)) => return None,
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_POLL),
            }
            let size: u64 = self.partials(blob).iter().map(|(_, metadata)| metadata.len()).sum();
            if size != last_size {
                last_size = size;
                last_growth = Instant::now();
            } else if last_growth.elapsed() > patience {
                tracing::warn!("the holder of {} has downloaded nothing for {patience:?}; going on", path.display());
                return None;
            }
        }
    }

    /// Replaces whatever has that name. On a file system without symlinks, the blob itself moves there.
    pub(super) fn link(&self, commit: &str, name: &str, blob: &str) -> Result<()> {
        let target = format!("{}blobs/{blob}", "../".repeat(2 + name.matches('/').count()));
        let draft = self.new_partial("link");
        create(&self.snapshot(commit).join(name), |path| match std::os::unix::fs::symlink(target, &draft) {
            Ok(()) => fs::rename(&draft, path),
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied) => {
                fs::rename(self.blob(blob), path)
            }
            Err(error) => Err(error),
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
