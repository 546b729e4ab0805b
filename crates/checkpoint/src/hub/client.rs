//! The hub's three requests: a revision's files, a file's hash and size, and its bytes.

use std::error::Error;
use std::sync::LazyLock;
use std::time::Duration;

use reqwest::blocking::{RequestBuilder, Response};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, header};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::checksum::is_checksum;
use super::retry::{Failure, Outlook, Patience};
use super::{HubSettings, ResolveError, is_commit};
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
    /// Its name in the cache, which is its checksum if the hub gives one.
    pub(super) blob: String,
    pub(super) bytes: u64,
}

pub(super) struct Client<'a> {
    settings: &'a HubSettings,
    pub(super) id: &'a str,
    pub(super) patience: Patience,
    http: &'static Http,
}

struct Http {
    /// Follows every redirect, and drops the token when one leaves the hub.
    following: reqwest::blocking::Client,
    /// Stops at a redirect that leaves the hub, because that reply holds the file's hash.
    staying: reqwest::blocking::Client,
}

/// Made once, since that reads every root certificate.
static HTTP: LazyLock<reqwest::Result<Http>> = LazyLock::new(|| {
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
    };
    let within_the_hub = Policy::custom(|attempt| match attempt.previous() {
        [first, rest @ ..] if rest.len() < 10 && first.origin() == attempt.url().origin() => attempt.follow(),
        _ => attempt.stop(),
    });
    Ok(Http { following: build(Policy::default())?, staying: build(within_the_hub)? })
});

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a HubSettings, id: &'a str, patience: Patience) -> Result<Self> {
        match &*HTTP {
            Ok(http) => Ok(Self { settings, id, patience, http }),
            Err(error) => Err(CheckpointError(format!("cannot set up HTTPS to fetch {id}: {}", root_cause(error)))),
        }
    }

    pub(super) fn list(&self, revision: &str) -> Result<Listing, ResolveError> {
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint(), self.id, revision.replace('/', "%2F"));
        let listing = self.patience.retry(self.id, || {
            let request = self.request(&self.http.following, Method::GET, &url).timeout(2 * CONNECT_TIMEOUT);
            // A machine with no network, and a mistyped name, should hear so at once.
            let response = request.send().map_err(|error| match error.is_connect() || error.is_timeout() {
                true => Failure::new(Outlook::Hopeless, root_cause(&error)),
                false => broken(error),
            })?;
            let response = accepted(response).map_err(|failure| match failure.outlook {
                Outlook::Doubtful => Failure { outlook: Outlook::Hopeless, ..failure },
                _ => failure,
            })?;
            let listing = serde_json::from_slice::<Listing>(&response.bytes().map_err(broken)?).ok();
            let listing = listing.filter(|listing| is_commit(&listing.commit));
            listing.ok_or_else(|| Failure::new(Outlook::Doubtful, "its reply names no commit"))
        });
        listing.map_err(|failure| match self.refusal(&failure, &format!("{} at revision {revision}", self.id)) {
            Some(reason) => ResolveError::Refused(reason),
            None => ResolveError::Unreachable(format!("{} cannot be reached: {}", self.endpoint(), failure.cause)),
        })
    }

    pub(super) fn describe<'n>(&self, commit: &str, name: &'n str, patience: Patience) -> Result<RemoteFile<'n>> {
        let url = format!("{}/{}/resolve/{commit}/{name}", self.endpoint(), self.id);
        let head = |client| send(self.request(client, Method::HEAD, &url));
        let described = patience.retry(name, || {
            let mut response = head(&self.http.staying)?;
            // A mirror's redirect may say nothing of the file, and then its own length is not the file's.
            if response.status().is_redirection() && !response.headers().contains_key("x-linked-size") {
                response = head(&self.http.following)?;
            }
            let first_of =
                |names: [&str; 2]| names.iter().find_map(|&name| response.headers().get(name)?.to_str().ok());
            let tag = first_of(["x-linked-etag", "etag"]).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let blob = match tag {
                Some(tag) if is_checksum(tag) => tag.to_lowercase(),
                // Any other tag tells only one file's versions apart, and may not be fit for a path.
                _ => format!("etag-{:x}", Sha256::digest(format!("{name}\0{}", tag.unwrap_or(commit)))),
            };
            let bytes = first_of(["x-linked-size", "content-length"]).and_then(|bytes| bytes.parse().ok());
            let bytes = bytes.ok_or_else(|| Failure::new(Outlook::Hopeless, "the hub gives no size for it"))?;
            Ok(RemoteFile { name, url: url.clone(), blob, bytes })
        });
        described.map_err(|failure| self.explain(name, &failure))
    }

    /// The file from `start` on if the status is 206, and otherwise all of it.
    pub(super) fn get(&self, file: &RemoteFile<'_>, start: u64) -> Result<Response, Failure> {
        let request = self.request(&self.http.following, Method::GET, &file.url);
        send(if start > 0 { request.header(header::RANGE, format!("bytes={start}-")) } else { request })
    }

    pub(super) fn explain(&self, name: &str, failure: &Failure) -> CheckpointError {
        let file = format!("{name} of {}", self.id);
        let otherwise = || format!("cannot download {file}: {}; run the command again to resume", failure.cause);
        CheckpointError(self.refusal(failure, &file).unwrap_or_else(otherwise))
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
    fn refusal(&self, failure: &Failure, what: &str) -> Option<String> {
        let status = failure.status?;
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

fn send(request: RequestBuilder) -> Result<Response, Failure> {
    accepted(request.send().map_err(broken)?)
}

fn accepted(response: Response) -> Result<Response, Failure> {
    match response.status() {
        status if status.as_u16() >= 400 => Err(Failure::of_reply(status, response.headers())),
        _ => Ok(response),
    }
}

fn broken(error: reqwest::Error) -> Failure {
    let outlook = if error.is_builder() || error.is_redirect() { Outlook::Hopeless } else { Outlook::Passing };
    Failure::new(outlook, root_cause(&error))
}

/// The outer layers of a network error only repeat the address, which can hold a signature.
pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
