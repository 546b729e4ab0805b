//! From a folder or a Hugging Face id to a folder, through the cache that Hugging Face's own tools use.
//!
//! The `hf-hub` crate (1.0.0) is not used. Its plain downloads neither resume nor are checked, it trusts any blob that
//! exists, and it needs symlinks and locks that exclude. A model of 163 files on a shared disk meets all of these.

mod cache;
mod checksum;
mod client;
mod download;
mod retry;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use self::cache::Cache;
use self::checksum::Condition;
use self::client::{Client, Listing};
use self::retry::{FIRST_PAUSE, Patience};
use crate::tensors::{INDEX, SINGLE_FILE, read_index};
use crate::{CheckpointError, Result, Tensors, stays_inside};

const CONFIG_FILES: [&str; 2] = ["config.json", "hf_quant_config.json"];
const TEXT_FILES: [&str; 7] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
];

/// How much of a model to fetch. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Files {
    /// Enough to plan.
    Config,
    /// The tokenizer and the chat templates.
    Text,
    /// The weights.
    All,
}

/// Values that outrank Hugging Face's variables.
#[derive(Clone, Default)]
pub struct HubOverrides {
    /// Replaces `HF_HUB_CACHE`.
    pub cache: Option<String>,
    /// Replaces `HF_TOKEN`.
    pub token: Option<String>,
}

/// Why a name leads to no files.
#[derive(Debug, thiserror::Error)]
pub enum ResolveError {
    /// The name is wrong, or the hub does not give that model.
    #[error("{0}")]
    Refused(String),
    /// The hub was not heard, so nothing is known of the model.
    #[error("{0}")]
    Unreachable(String),
}

/// A folder, or one commit of a model on the hub. The revision is resolved once, so every file comes from that commit
/// even if its branch moves meanwhile.
///
/// Its methods block on the network, so keep them off an async runtime's threads.
pub struct Snapshot {
    folder: PathBuf,
    /// None where the folder has to be used as it is.
    remote: Option<Remote>,
}

struct Remote {
    settings: HubSettings,
    id: String,
    revision: String,
    listing: Listing,
}

impl Snapshot {
    /// `model` is a folder or a Hugging Face id; `revision` applies to an id alone.
    ///
    /// `needed` is the most that will be fetched. If the cache holds that much of an older commit, the newer one is
    /// downloaded here, while the older can still take its place.
    pub fn resolve(
        model: &str,
        revision: Option<&str>,
        needed: Files,
        overrides: &HubOverrides,
    ) -> Result<Self, ResolveError> {
        if Path::new(model).is_dir() {
            return Ok(Self::local(model.into()));
        }
        let settings = HubSettings::new(overrides, |name| std::env::var(name).ok());
        Self::on_hub(&settings, model, revision.unwrap_or("main"), needed)
    }

    fn local(folder: PathBuf) -> Self {
        Self { folder, remote: None }
    }

    /// A cached copy that nothing can mend.
    fn as_cached(folder: PathBuf) -> Self {
        for path in damaged_files(&folder) {
            tracing::warn!("{} differs from what was downloaded, and cannot be fetched again", path.display());
        }
        Self::local(folder)
    }

    fn on_hub(settings: &HubSettings, id: &str, revision: &str, needed: Files) -> Result<Self, ResolveError> {
        use ResolveError::{Refused, Unreachable};
        if !is_model_id(id) {
            let fix = if id.contains("://") { "; copy the model to a folder, or mount its bucket as one" } else { "" };
            return Err(Refused(format!("{id:?} is neither a folder nor a Hugging Face id such as OWNER/NAME{fix}")));
        }
        if !stays_inside(revision) {
            return Err(Refused(format!("{revision:?} is not a branch, a tag or a commit")));
        }
        let cache = Cache::new(&settings.cache, id);
        let cached = cache.find(revision);
        let not_cached = |reason| Unreachable(format!("{id} is not in {}, and {reason}", settings.cache.display()));
        if settings.offline {
            return cached
                .map(Self::as_cached)
                .ok_or_else(|| not_cached("HF_HUB_OFFLINE forbids downloading it".into()));
        }
        let fallback = cached.clone().filter(|folder| holds(folder, needed));
        let patience = if fallback.is_some() { settings.patience.brief() } else { settings.patience };
        let client = Client::new(settings, id, patience).map_err(|error| Unreachable(error.0))?;
        let listing = match (client.list(revision), cached) {
            (Ok(listing), _) => listing,
            (Err(reason), Some(folder)) => {
                tracing::warn!("using the cached copy of {id}: {reason}");
                return Ok(Self::as_cached(folder));
            }
            (Err(Unreachable(reason)), None) => return Err(not_cached(reason)),
            (Err(refusal), None) => return Err(refusal),
        };
        let folder = cache.snapshot(&listing.commit);
        if let Some(older) = fallback.filter(|older| *older != folder)
            && let Err(reason) = download_snapshot(&client, &cache, &listing, needed)
        {
            tracing::warn!("using the cached copy of {id}, not the newer commit {}: {reason}", listing.commit);
            return Ok(Self::local(older));
        }
        let remote = Remote { settings: settings.clone(), id: id.into(), revision: revision.into(), listing };
        Ok(Self { folder, remote: Some(remote) })
    }

    /// False for a folder, and for a cached copy that has to be used as it is.
    pub fn can_download(&self) -> bool {
        self.remote.is_some()
    }

    /// Whether [`Self::fetch`] has some of `files` to download.
    pub fn must_download(&self, files: Files) -> bool {
        self.can_download() && !holds(&self.folder, files)
    }

    /// Fails if the hub lists no weights that can be read, which spares downloading the rest to find that out.
    pub fn ensure_weights_listed(&self) -> Result<()> {
        match &self.remote {
            Some(Remote { id, listing, .. }) if !listing.names().any(|name| name == INDEX || name == SINGLE_FILE) => {
                Err(CheckpointError(format!("{id} has no {SINGLE_FILE} or {INDEX}; only safetensors are read")))
            }
            _ => Ok(()),
        }
    }

    /// Downloads those of `files` that are missing or damaged, and gives the snapshot's folder.
    pub fn fetch(&self, files: Files) -> Result<&Path> {
        if let Some(Remote { settings, id, revision, listing }) = &self.remote {
            let cache = Cache::new(&settings.cache, id);
            let was_cached = cache.find(revision).is_some();
            download_snapshot(&Client::new(settings, id, settings.patience)?, &cache, listing, files)?;
            // A look at a newer commit's config must not take a whole older copy away from offline use.
            if (files == Files::All || !was_cached)
                && let Err(reason) = cache.record(revision, &listing.commit)
            {
                tracing::warn!("this commit of {id} will not be found offline: {reason}");
            }
        }
        Ok(&self.folder)
    }
}

/// Resolves a [`Snapshot`] and fetches from it once.
pub fn locate(model: &str, revision: Option<&str>, files: Files) -> Result<PathBuf> {
    let snapshot = Snapshot::resolve(model, revision, files, &HubOverrides::default());
    snapshot.map_err(|error| CheckpointError(error.to_string()))?.fetch(files).map(Path::to_owned)
}

#[derive(Clone)]
struct HubSettings {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    patience: Patience,
}

impl HubSettings {
    fn new(overrides: &HubOverrides, environment: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| {
            let given = match name {
                "HF_HUB_CACHE" => overrides.cache.clone(),
                "HF_TOKEN" => overrides.token.clone(),
                _ => None,
            };
            given.or_else(|| environment(name)).filter(|value| !value.is_empty())
        };
        let user = PathBuf::from(variable("HOME").unwrap_or_default());
        let path = |name| {
            variable(name).map(|path| path.strip_prefix("~/").map_or(path.as_str().into(), |rest| user.join(rest)))
        };
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user.join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let is_on = |name| variable(name).is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase()));
        Self {
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            patience: Patience::full(FIRST_PAUSE),
        }
    }
}

fn download_snapshot(client: &Client, cache: &Cache, listing: &Listing, files: Files) -> Result<()> {
    let is_wanted = |name: &&str| {
        let is_text = TEXT_FILES.contains(name) || name.starts_with("additional_chat_templates/");
        CONFIG_FILES.contains(name) || files >= Files::Text && is_text || files == Files::All && *name == INDEX
    };
    let snapshot = cache.snapshot(&listing.commit);
    download::all(client, cache, &listing.commit, listing.names().filter(is_wanted))?;
    if files == Files::All {
        let shards: BTreeSet<String> = if listing.names().any(|name| name == INDEX) {
            read_index(&snapshot)?.into_values().collect()
        } else {
            listing.names().filter(|&name| name == SINGLE_FILE).map(String::from).collect()
        };
        download::all(client, cache, &listing.commit, shards.iter().map(String::as_str))?;
    }
    Ok(())
}

/// Whether a cached snapshot has `files`, as far as that shows without the hub's list of them.
fn holds(folder: &Path, files: Files) -> bool {
    let has = |name: &str| folder.join(name).exists();
    (files < Files::Text || has("tokenizer.json") || has("tiktoken.model"))
        && damaged_files(folder).next().is_none()
        && (files < Files::All || Tensors::open(folder).is_ok())
}

/// Leaves out the weights, whose damage loading reports.
fn damaged_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let names = CONFIG_FILES.into_iter().chain(TEXT_FILES).chain([INDEX]);
    names.map(|name| folder.join(name)).filter(|path| Condition::of(path) == Condition::Damaged)
}

fn is_model_id(id: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}

/// A commit's name becomes a path.
fn is_commit(name: &str) -> bool {
    matches!(name.len(), 40 | 64) && name.bytes().all(|digit| digit.is_ascii_hexdigit())
}
