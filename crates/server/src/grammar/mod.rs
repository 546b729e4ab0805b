//! Runs each sequence's grammar in a process of its own, and bounds what it costs.
//!
//! llguidance builds its lexer as a reply goes along, and one step of that can take gigabytes with no way to stop it. So
//! masks are made in that process too, and a trial compile would not do.
//!
//! The `launcher` forks a `worker`, and the server asks it for masks through a `link`, in `message`s. After each slice of
//! CPU time the worker's `meter` says what it has taken, and waits for leave to go on. Closing the link ends it.

mod launcher;
mod link;
mod message;
mod meter;
mod worker;

use std::sync::Arc;

use octavo_protocol::{TokenId, TokenMask};
use octavo_text::Grammar;
use tokio::task::JoinSet;

use crate::error::{ApiError, Result};
use crate::request::{GrammarLane, Share};
use crate::state::Served;
pub(crate) use launcher::Launcher;
pub use launcher::{GRAMMAR_COMMAND, fork_grammar_workers};
use link::{Link, Progress};
use message::Question;

/// A request's grammar, as workers take it.
pub(crate) struct GrammarSource {
    served: Arc<Served>,
    /// The request's field, for errors.
    field: &'static str,
    question: Vec<u8>,
}

impl GrammarSource {
    pub(crate) fn new(served: Arc<Served>, field: &'static str, grammar: &Grammar) -> Result<Self> {
        let json = serde_json::to_string(grammar).map_err(ApiError::internal)?;
        let search_time = served.settings.limits.grammar_time / 2;
        Ok(Self { served, field, question: message::frame(&Question::Compile { json, search_time }) })
    }

    async fn share_of(&self, lane: GrammarLane) -> Result<Share> {
        self.served.budget.for_grammar(lane, self.question.len()).await
    }

    /// A worker that has compiled the grammar, and the first token's mask.
    async fn compile(self: &Arc<Self>) -> Result<(Link, TokenMask)> {
        let mut lane = GrammarLane::Small;
        loop {
            let share = self.share_of(lane).await?;
            let mut link = Link::open(self.clone()).await?;
            link.ask(&self.question).await?;
            match link.run(lane, share).await? {
                Progress::Done(Ok(mut masks)) => return Ok((link, masks.swap_remove(0))),
                Progress::Done(Err(problem)) => return Err(ApiError::invalid(self.field, problem)),
                // It starts again in its turn, so that any number can wait without a process or its memory.
                Progress::Outgrew(next) => lane = next,
            }
        }
    }

    async fn masks(self: Arc<Self>, link: Option<Link>, question: Vec<u8>) -> Result<(Link, Vec<TokenMask>)> {
        let mut link = match link {
            Some(link) => link,
            None => self.compile().await?.0,
        };
        link.ask(&question).await?;
        let mut progress = link.run(GrammarLane::Small, Share::default()).await?;
        loop {
            progress = match progress {
                Progress::Done(Ok(masks)) => return Ok((link, masks)),
                Progress::Done(Err(problem)) => {
                    return Err(ApiError::bad_request(format!("the grammar cannot go on: {problem}")));
                }
                Progress::Outgrew(lane) => link.run(lane, self.share_of(lane).await?).await?,
            }
        }
    }
}

/// One reply's place in a grammar.
pub(crate) struct Matcher {
    source: Arc<GrammarSource>,
    link: Option<Link>,
}

impl Matcher {
    /// Compiles when it is first asked for masks.
    pub(crate) fn new(source: Arc<GrammarSource>) -> Self {
        Self { source, link: None }
    }

    /// Compiles now, and gives the first token's mask.
    pub(crate) async fn compile(source: Arc<GrammarSource>) -> Result<(Self, TokenMask)> {
        let (link, mask) = source.compile().await?;
        Ok((Self { source, link: Some(link) }, mask))
    }

    /// Moves on by `tokens`. Gives the next token's mask, and then those that would follow the first few drafts.
    pub(crate) async fn masks_after(&mut self, tokens: &[TokenId], drafts: &[TokenId]) -> Result<Vec<TokenMask>> {
        let question = message::frame(&Question::Masks { tokens: tokens.into(), drafts: drafts.into() });
        // A stream is not polled while its client reads nothing, which must not keep a turn from others. The set ends
        // its task when dropped.
        let mut task = JoinSet::new();
        task.spawn(self.source.clone().masks(self.link.take(), question));
        let (link, masks) = task.join_next().await.expect("the set has a task").map_err(ApiError::internal)??;
        self.link = Some(link);
        Ok(masks)
    }
}
