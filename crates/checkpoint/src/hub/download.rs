//! Downloads that resume, are checked, and enter the cache only when whole.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use rayon::prelude::*;
use reqwest::StatusCode;
use sha2::{Digest, Sha256};

use super::cache::{Cache, create, unwritable};
use super::client::{Client, RemoteFile, root_cause};
use crate::{CheckpointError, Result};

const CONNECTIONS: usize = 8;
/// Attempts in a row that may end with no new byte.
const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// Longer than all the attempts of another octavo that holds a blob's lock.
const LOCK_PATIENCE: Duration = Duration::from_secs(600);
const PROGRESS: &str = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

/// Downloads those of the commit's files that its snapshot lacks.
pub(super) fn all<'a>(
    client: &Client,
    cache: &Cache,
    commit: &str,
    names: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let missing: Vec<&str> = names.filter(|name| !cache.snapshot(commit).join(name).exists()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let pool = rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build();
    pool.map_err(|error| CheckpointError(format!("cannot start the download's threads: {error}")))?.install(|| {
        let files: Vec<_> = missing.par_iter().map(|name| client.describe(commit, name)).collect::<Result<_>>()?;
        let bytes = files.iter().fold(0, |bytes, file| file.bytes.saturating_add(bytes));
        tracing::info!("downloading {} of {}", HumanBytes(bytes), client.id);
        let style = ProgressStyle::with_template(PROGRESS).expect("the template is valid");
        let progress = ProgressBar::new(bytes).with_style(style);
        files.par_iter().with_max_len(1).try_for_each(|file| {
            let _lock = cache.lock(&file.hash, LOCK_PATIENCE)?;
            if cache.blob(&file.hash).exists() {
                progress.inc(file.bytes);
            } else {
                download(client, cache, file, &progress)?;
            }
            cache.link(commit, file.name, &file.hash)
        })
    })
}

fn download(client: &Client, cache: &Cache, remote: &RemoteFile<'_>, progress: &ProgressBar) -> Result<()> {
    let blob = cache.blob(&remote.hash);
    let path = cache.incomplete_blob(&remote.hash);
    let mut partial = create(&path, |path| PartialFile::open(path, progress))?;
    let mut furthest = partial.bytes;
    let mut failures = 0;
    while partial.bytes < remote.bytes {
        let Some(cause) = partial.extend(client, remote).map_err(|error| unwritable(&path, &error))? else { break };
        failures = if partial.bytes > furthest { 0 } else { failures + 1 };
        furthest = furthest.max(partial.bytes);
        if failures == ATTEMPTS {
            return Err(client.failure(remote.name, cause));
        }
        std::thread::sleep(FIRST_PAUSE * (1 << failures));
    }
    let sha256 = format!("{:x}", partial.hash.finalize());
    if partial.bytes != remote.bytes || remote.hash.len() == sha256.len() && remote.hash != sha256 {
        fs::remove_file(&path).map_err(|error| unwritable(&path, &error))?;
        return Err(client.failure(remote.name, "what arrived does not match its size and SHA-256, and was deleted"));
    }
    partial.file.sync_all().and_then(|()| fs::rename(&path, blob)).map_err(|error| unwritable(&path, &error))
}

/// A file's first bytes, and their hash.
struct PartialFile<'a> {
    file: File,
    hash: Sha256,
    bytes: u64,
    progress: &'a ProgressBar,
}

impl<'a> PartialFile<'a> {
    fn open(path: &Path, progress: &'a ProgressBar) -> io::Result<Self> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        let mut hash = Sha256::new();
        let bytes = io::copy(&mut file, &mut hash)?;
        progress.inc(bytes);
        Ok(Self { file, hash, bytes, progress })
    }

    /// Makes one request for the rest, and says why if it broke off. Only the disk causes an `Err`.
    fn extend(&mut self, client: &Client, remote: &RemoteFile<'_>) -> io::Result<Option<String>> {
        let mut response = match client.get(remote, self.bytes) {
            Ok(response) => response,
            Err(error) => return Ok(Some(root_cause(&error))),
        };
        if response.status() != StatusCode::PARTIAL_CONTENT {
            self.restart()?;
        }
        let mut buffer = vec![0; 1 << 20];
        while self.bytes < remote.bytes {
            let arrived = match response.read(&mut buffer) {
                Ok(0) => return Ok(Some("the connection closed early".into())),
                Ok(count) => &buffer[..count],
                Err(error) => return Ok(Some(root_cause(&error))),
            };
            self.file.write_all(arrived)?;
            self.hash.update(arrived);
            self.bytes += arrived.len() as u64;
            self.progress.inc(arrived.len() as u64);
        }
        Ok(None)
    }

    fn restart(&mut self) -> io::Result<()> {
        self.progress.dec(self.bytes);
        self.hash = Sha256::new();
        self.bytes = 0;
        self.file.set_len(0).and_then(|()| self.file.rewind())
    }
}
