//! The hub's three requests: a revision's files, a file's hash and size, and its bytes.

use std::error::Error;
use std::time::Duration;

use reqwest::blocking::{RequestBuilder, Response};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, header};
use serde::Deserialize;

use super::{HubSettings, ResolveError, is_hash};
use crate::{CheckpointError, Result, stays_inside};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For each read, not for a whole file.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
pub(super) struct Listing {
    #[serde(rename = "sha")]
    pub(super) commit: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.siblings.iter().map(|file| file.rfilename.as_str()).filter(|name| stays_inside(name))
    }
}

pub(super) struct RemoteFile<'a> {
    pub(super) name: &'a str,
    url: String,
    /// A large file's SHA-256, or a small one's Git id.
    pub(super) hash: String,
    pub(super) bytes: u64,
}

pub(super) struct Client<'a> {
    settings: &'a HubSettings,
    pub(super) id: &'a str,
    /// Follows every redirect, and drops the token when one leaves the hub.
    following: reqwest::blocking::Client,
    /// Stops at a redirect that leaves the hub, because that reply holds the file's hash.
    staying: reqwest::blocking::Client,
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a HubSettings, id: &'a str) -> Result<Self> {
        // This fails only when a provider is already installed, which serves as well.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, which fetching weights can do without")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let build = |redirects| {
            reqwest::blocking::Client::builder()
                .user_agent(concat!("octavo/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONNECT_TIMEOUT)
                .timeout(READ_TIMEOUT)
                .redirect(redirects)
                .build()
                .map_err(|error| CheckpointError(format!("cannot set up HTTPS to fetch {id}: {}", root_cause(&error))))
        };
        let within_the_hub = Policy::custom(|attempt| match attempt.previous() {
            [first, rest @ ..] if rest.len() < 10 && first.origin() == attempt.url().origin() => attempt.follow(),
            _ => attempt.stop(),
        });
        Ok(Self { settings, id, following: build(Policy::default())?, staying: build(within_the_hub)? })
    }

    pub(super) fn list(&self, revision: &str) -> Result<Listing, ResolveError> {
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint(), self.id, revision.replace('/', "%2F"));
        let unreachable = |cause| ResolveError::Unreachable(format!("{} cannot be reached: {cause}", self.endpoint()));
        let request = self.request(&self.following, Method::GET, &url).timeout(2 * CONNECT_TIMEOUT);
        let response = request.send().map_err(|error| unreachable(root_cause(&error)))?;
        if let Some(reason) = self.refusal(response.status(), &format!("{} at revision {revision}", self.id)) {
            return Err(ResolveError::Refused(reason));
        }
        let listing = response.error_for_status().and_then(Response::json::<Listing>);
        let listing = listing.map_err(|error| unreachable(root_cause(&error)))?;
        if is_hash(&listing.commit) { Ok(listing) } else { Err(unreachable("its reply names no commit".into())) }
    }

    pub(super) fn describe<'n>(&self, commit: &str, name: &'n str) -> Result<RemoteFile<'n>> {
        let url = format!("{}/{}/resolve/{commit}/{name}", self.endpoint(), self.id);
        let response = self.request(&self.staying, Method::HEAD, &url).send();
        let response = response.map_err(|error| self.failure(name, root_cause(&error)))?;
        if let Some(reason) = self.refusal(response.status(), &format!("{name} of {}", self.id)) {
            return Err(CheckpointError(reason));
        }
        let response = response.error_for_status().map_err(|error| self.failure(name, root_cause(&error)))?;
        let first_of = |names: [&str; 2]| names.iter().find_map(|&name| response.headers().get(name)?.to_str().ok());
        let hash = first_of(["x-linked-etag", "etag"]).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let bytes = first_of(["x-linked-size", "content-length"]).and_then(|bytes| bytes.parse().ok());
        match (hash.filter(|hash| is_hash(hash)), bytes) {
            (Some(hash), Some(bytes)) => Ok(RemoteFile { name, url, hash: hash.to_lowercase(), bytes }),
            _ => Err(self.failure(name, "the hub gives no hash or size for it")),
        }
    }

    /// The file from `start` on if the status is 206, and otherwise all of it.
    pub(super) fn get(&self, file: &RemoteFile<'_>, start: u64) -> reqwest::Result<Response> {
        let request = self.request(&self.following, Method::GET, &file.url);
        let request = if start > 0 { request.header(header::RANGE, format!("bytes={start}-")) } else { request };
        request.send()?.error_for_status()
    }

    pub(super) fn failure(&self, name: &str, cause: impl std::fmt::Display) -> CheckpointError {
        CheckpointError(format!("cannot download {name} of {}: {cause}; run the command again to resume", self.id))
    }

    fn endpoint(&self) -> &str {
        self.settings.endpoint.trim_end_matches('/')
    }

    fn request(&self, client: &reqwest::blocking::Client, method: Method, url: &str) -> RequestBuilder {
        match &self.settings.token {
            Some(token) => client.request(method, url).bearer_auth(token),
            None => client.request(method, url),
        }
    }

    /// The hub answers alike for a private model and for one that does not exist.
    fn refusal(&self, status: StatusCode, what: &str) -> Option<String> {
        let access = match self.settings.token {
            Some(_) => "accept its terms and check that HF_TOKEN has access",
            None => "accept its terms and set HF_TOKEN",
        };
        matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND).then(|| {
            let hub = self.endpoint();
            format!("{hub} does not give {what} ({status}): check the name; if the model is gated or private, {access}")
        })
    }
}

/// The outer layers of a network error only repeat the address, which can hold a signature.
pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    match (error.source(), error.downcast_ref::<reqwest::Error>().and_then(reqwest::Error::status)) {
        (Some(source), _) => root_cause(source),
        (None, Some(status)) => format!("HTTP {status}"),
        (None, None) => error.to_string(),
    }
}
