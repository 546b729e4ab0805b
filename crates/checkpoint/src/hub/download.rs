//! Downloads that resume, are checked, and enter the cache only when whole.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use rayon::prelude::*;
use reqwest::StatusCode;

use super::cache::{Cache, create, unwritable};
use super::checksum::{Checksum, Condition, hashes_to, is_weights};
use super::client::{Client, RemoteFile, root_cause};
use super::retry::{Failure, Outlook};
use crate::tensors::read_header;
use crate::{CheckpointError, Result};

const CONNECTIONS: usize = 8;
/// Another process's download that has not grown for this long is taken for dead.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
const PROGRESS: &str = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

/// Downloads those of the commit's files that its snapshot lacks, or holds damaged.
pub(super) fn all<'a>(
    client: &Client,
    cache: &Cache,
    commit: &str,
    names: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let snapshot = cache.snapshot(commit);
    let names: Vec<&str> = names.collect();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build();
    pool.map_err(|error| CheckpointError(format!("cannot start the download's threads: {error}")))?.install(|| {
        let needed = names.par_iter().filter_map(|name| needed(client, commit, name, &snapshot.join(name)).transpose());
        let files: Vec<_> = needed.collect::<Result<_>>()?;
        if files.is_empty() {
            return Ok(());
        }
        let bytes = files.iter().fold(0, |bytes, file| file.bytes.saturating_add(bytes));
        tracing::info!("downloading {} of {}", HumanBytes(bytes), client.id);
        let style = ProgressStyle::with_template(PROGRESS).expect("the template is valid");
        let progress = ProgressBar::new(bytes).with_style(style);
        files.par_iter().with_max_len(1).try_for_each(|file| {
            let _lock = cache.lock(&file.blob, ABANDONED_AFTER);
            let is_in_place = || is_intact(&snapshot.join(file.name), file);
            if is_in_place() {
                progress.inc(file.bytes);
                return Ok(());
            }
            let placed =
                download(client, cache, file, &progress).and_then(|()| cache.link(commit, file.name, &file.blob));
            // Where locks do not exclude, a process that finishes first clears this one's partial file away.
            placed.or_else(|error| if is_in_place() { Ok(()) } else { Err(error) })?;
            cache.remove_partials(&file.blob, Duration::ZERO);
            Ok(())
        })
    })
}

/// The hub's account of a file, unless `path` holds it already.
fn needed<'a>(client: &Client, commit: &str, name: &'a str, path: &Path) -> Result<Option<RemoteFile<'a>>> {
    let remote = match Condition::of(path) {
        Condition::Sound => return Ok(None),
        Condition::Missing => return client.describe(commit, name, client.patience).map(Some),
        Condition::Damaged => client.describe(commit, name, client.patience)?,
        Condition::Unknown => match client.describe(commit, name, client.patience.brief()) {
            Ok(remote) => remote,
            Err(_) => {
                tracing::warn!("using {} unchecked, as the hub does not give its checksum", path.display());
                return Ok(None);
            }
        },
    };
    if is_intact(path, &remote) {
        return Ok(None);
    }
    tracing::warn!("{} differs from the hub's file, and is fetched again", path.display());
    Ok(Some(remote))
}

fn is_intact(path: &Path, remote: &RemoteFile<'_>) -> bool {
    let are_sound_weights = || is_weights(remote.name.as_ref()) && read_header(path).is_ok();
    path.metadata().is_ok_and(|metadata| metadata.len() == remote.bytes)
        && (are_sound_weights() || hashes_to(path, &remote.blob, remote.bytes))
}

/// Leaves the whole file under its blob's name.
fn download(client: &Client, cache: &Cache, remote: &RemoteFile<'_>, progress: &ProgressBar) -> Result<()> {
    let blob = cache.blob(&remote.blob);
    if is_intact(&blob, remote) {
        progress.inc(remote.bytes);
        return Ok(());
    }
    let mut partial = create(&cache.new_partial(&remote.blob), |path| PartialFile::create(path, remote, progress))?;
    if let Some((earlier, _)) = cache.partials(&remote.blob).into_iter().max_by_key(|(_, metadata)| metadata.len()) {
        // It is copied because its writer may be alive. If the copy breaks off, the download goes on from there.
        if let Ok(earlier) = File::open(earlier)
            && let Err(error) = partial.append(earlier)
        {
            let _ = fs::remove_file(&partial.path);
            return Err(unwritable(&partial.path, &error));
        }
        cache.remove_partials(&remote.blob, ABANDONED_AFTER);
    }
    let fetched = partial.complete(client);
    let PartialFile { path, file, bytes, .. } = partial;
    if fetched.is_err() && bytes == 0 {
        let _ = fs::remove_file(&path);
    }
    fetched?;
    file.sync_all().map_err(|error| unwritable(&path, &error))?;
    drop(file);
    // On NFS, replacing a blob would break the reads of a server that has it open.
    if is_intact(&blob, remote) {
        return Ok(());
    }
    fs::rename(&path, blob).map_err(|error| unwritable(&path, &error))
}

/// A file's first bytes, and their checksum. No other process writes to it, whether or not locks work.
struct PartialFile<'a> {
    remote: &'a RemoteFile<'a>,
    path: PathBuf,
    file: File,
    checksum: Checksum,
    bytes: u64,
    progress: &'a ProgressBar,
}

impl<'a> PartialFile<'a> {
    fn create(path: &Path, remote: &'a RemoteFile<'a>, progress: &'a ProgressBar) -> io::Result<Self> {
        let checksum = Checksum::new(&remote.blob, remote.bytes);
        Ok(Self { remote, path: path.into(), file: File::create_new(path)?, checksum, bytes: 0, progress })
    }

    /// A request that gets further than any before it renews the patience, so a long file outlasts many breaks.
    fn complete(&mut self, client: &Client) -> Result<()> {
        let name = self.remote.name;
        let mut furthest = self.bytes;
        loop {
            let is_whole = client.patience.retry(name, || match self.extend(client) {
                Ok(Ok(())) => Ok(Ok(true)),
                Ok(Err(_)) if self.bytes > furthest => Ok(Ok(false)),
                Ok(Err(failure)) => Err(failure),
                Err(error) => Ok(Err(unwritable(&self.path, &error))),
            });
            if is_whole.map_err(|failure| client.explain(name, &failure))?? {
                return Ok(());
            }
            furthest = self.bytes;
        }
    }

    /// Makes one request for the rest, and checks the whole. The outer error is the disk's.
    fn extend(&mut self, client: &Client) -> io::Result<Result<(), Failure>> {
        if self.bytes < self.remote.bytes {
            let response = match client.get(self.remote, self.bytes) {
                Ok(response) => response,
                Err(failure) => return Ok(Err(failure)),
            };
            if response.status() != StatusCode::PARTIAL_CONTENT {
                self.restart()?;
            }
            if let Some(cause) = self.append(response)? {
                return Ok(Err(Failure::new(Outlook::Passing, cause)));
            }
        }
        if self.bytes == self.remote.bytes && self.checksum.matches(&self.remote.blob) {
            return Ok(Ok(()));
        }
        self.restart()?;
        let cause = format!("what arrived does not match its size and {}, and was deleted", self.checksum.name());
        Ok(Err(Failure::new(Outlook::Doubtful, cause)))
    }

    /// Says why, if `source` ends before the file does.
    fn append(&mut self, mut source: impl Read) -> io::Result<Option<String>> {
        let mut buffer = vec![0; 1 << 20];
        while self.bytes < self.remote.bytes {
            let arrived = match source.read(&mut buffer) {
                Ok(0) => return Ok(Some("the connection closed early".into())),
                Ok(count) => &buffer[..count],
                Err(error) => return Ok(Some(root_cause(&error))),
            };
            self.file.write_all(arrived)?;
            self.checksum.write_all(arrived)?;
            self.bytes += arrived.len() as u64;
            self.progress.inc(arrived.len() as u64);
        }
        Ok(None)
    }

    fn restart(&mut self) -> io::Result<()> {
        self.progress.dec(self.bytes);
        self.checksum = Checksum::new(&self.remote.blob, self.remote.bytes);
        self.bytes = 0;
        self.file.set_len(0).and_then(|()| self.file.rewind())
    }
}
