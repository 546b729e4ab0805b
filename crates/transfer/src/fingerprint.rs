//! What two servers must share for the bytes of one's page to mean the same to the other.

use octavo_engine::Engine;
use serde::{Deserialize, Serialize};

/// Raise it when the side channel's messages, a page's name or its layout change within a version.
const FORMAT: u32 = 1;

/// Named values, so that a difference can be told. Its encoding never changes.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Fingerprint(Vec<(String, String)>);

impl Fingerprint {
    /// The first of `facts` that differs is the one that is reported.
    pub fn new<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> Self {
        let version = ("version of octavo", format!("{} (format {FORMAT})", env!("CARGO_PKG_VERSION")));
        Self([version].into_iter().chain(facts).map(|(name, value)| (name.into(), value)).collect())
    }

    pub(crate) fn add_pages(&mut self, engine: &Engine) {
        let parts = engine.host_regions().iter().filter(|region| region.dp_rank == 0);
        let parts = Vec::from_iter(parts.map(|region| region.page_bytes));
        let pages = format!("{} tokens in {parts:?} bytes", engine.capacity().page_tokens);
        self.0.push(("split of pages among ranks (-tp, -dcp)".into(), pages));
    }

    /// From the decode server's side.
    pub(crate) fn difference(&self, theirs: &Self) -> Option<String> {
        self.0.iter().find_map(|(name, ours)| {
            let theirs = theirs.0.iter().find(|fact| fact.0 == *name).map_or("none", |fact| &fact.1);
            (ours != theirs).then(|| format!("both need the same {name}, but it has {theirs} and this one has {ours}"))
        })
    }
}
