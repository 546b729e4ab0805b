//! From a folder or a Hugging Face id to a folder, through the cache that Hugging Face's own tools use.

mod cache;
mod client;
mod download;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use self::cache::Cache;
use self::client::{Client, Listing};
use crate::tensors::{INDEX, SINGLE_FILE, read_index};
use crate::{CheckpointError, Result, stays_inside};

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
    pub fn resolve(model: &str, revision: Option<&str>, overrides: &HubOverrides) -> Result<Self, ResolveError> {
        if Path::new(model).is_dir() {
            return Ok(Self::local(model.into()));
        }
        let settings = HubSettings::new(overrides, |name| std::env::var(name).ok());
        Self::on_hub(&settings, model, revision.unwrap_or("main"))
    }

    fn local(folder: PathBuf) -> Self {
        Self { folder, remote: None }
    }

    fn on_hub(settings: &HubSettings, id: &str, revision: &str) -> Result<Self, ResolveError> {
        use ResolveError::{Refused, Unreachable};
        if !is_model_id(id) {
            let fix = if id.contains("://") { "; copy the model to a folder, or mount its bucket as one" } else { "" };
            return Err(Refused(format!("{id:?} is neither a folder nor a Hugging Face id such as OWNER/NAME{fix}")));
        }
        if !stays_inside(revision) {
            return Err(Refused(format!("{revision:?} is not a branch, a tag or a commit")));
        }
        let cache = Cache::new(&settings.cache, id);
        let cached = cache.find(revision).map(Self::local);
        let not_cached = |reason| Unreachable(format!("{id} is not in {}, and {reason}", settings.cache.display()));
        if settings.offline {
            return cached.ok_or_else(|| not_cached("HF_HUB_OFFLINE forbids downloading it".into()));
        }
        let client = Client::new(settings, id).map_err(|error| Unreachable(error.0))?;
        match (client.list(revision), cached) {
            (Ok(listing), _) => Ok(Self {
                folder: cache.snapshot(&listing.commit),
                remote: Some(Remote { settings: settings.clone(), id: id.into(), revision: revision.into(), listing }),
            }),
            (Err(reason), Some(snapshot)) => {
                tracing::warn!("using the cached copy of {id}: {reason}");
                Ok(snapshot)
            }
            (Err(Unreachable(reason)), None) => Err(not_cached(reason)),
            (Err(refusal), None) => Err(refusal),
        }
    }

    /// False for a folder, and for a cached copy that has to be used as it is.
    pub fn can_download(&self) -> bool {
        self.remote.is_some()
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

    /// Downloads those of `files` that are missing, and gives the snapshot's folder.
    pub fn fetch(&self, files: Files) -> Result<&Path> {
        if let Some(Remote { settings, id, revision, listing }) = &self.remote {
            let cache = Cache::new(&settings.cache, id);
            let was_cached = cache.find(revision).is_some();
            download_snapshot(&Client::new(settings, id)?, &cache, listing, files)?;
            // A look at a newer commit's config must not take a whole older copy away from offline use.
            if files == Files::All || !was_cached {
                cache.record(revision, &listing.commit)?;
            }
        }
        Ok(&self.folder)
    }
}

/// Resolves a [`Snapshot`] and fetches from it once.
pub fn locate(model: &str, revision: Option<&str>, files: Files) -> Result<PathBuf> {
    let snapshot = Snapshot::resolve(model, revision, &HubOverrides::default());
    snapshot.map_err(|error| CheckpointError(error.to_string()))?.fetch(files).map(Path::to_owned)
}

#[derive(Clone)]
struct HubSettings {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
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

fn is_model_id(id: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}

/// Commits and blobs are named by their hashes, and those names become paths.
fn is_hash(name: &str) -> bool {
    matches!(name.len(), 40 | 64) && name.bytes().all(|digit| digit.is_ascii_hexdigit())
}
