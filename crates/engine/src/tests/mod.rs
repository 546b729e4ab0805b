//! The engine against a `fake` device: `stories` of the scheduler, its `simulation`, and the `threads` around it.
//! `pacing` and `drafting` run it against models of a GPU's time, and `offload` has the stories of the host pool.
//! `exchange` has those of pages that other servers read and fill, `window` those of a sliding window, `pausing` those
//! of chunks that take several steps, and `partial` those of hits that end inside a page.

mod drafting;
mod events;
mod exchange;
mod fake;
mod fake_host;
mod fake_peers;
mod offload;
mod pacing;
mod partial;
mod pausing;
mod simulation;
mod stories;
mod threads;
mod window;

use octavo_protocol::{Capacity, Logprobs, TokenId};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use self::fake::allowed_after;
use crate::scheduler::{Scheduler, Sequence, SequenceKey};
use crate::{Allowed, Event, Finish, Request};

const ROOMY: Capacity = Capacity {
    dp_ranks: 1,
    pages: 256,
    page_tokens: 4,
    host_pages: 0,
    max_num_seqs: 16,
    step_tokens: 64,
    context_tokens: 512,
    vocabulary: 32,
    draft_tokens: 0,
    window: None,
    window_parts: 1,
    pausable_layers: None,
};

/// Prompts with different tags differ from their first token.
fn request(tag: TokenId, prompt_len: usize, max_tokens: usize) -> Request {
    Request { prompt: (tag..).take(prompt_len).map(|id| id % 29).collect(), max_tokens, ..Request::default() }
}

fn constrained(request: Request) -> Request {
    Request { allowed: Some(allowed_after(&[], &[])), ..request }
}

/// All that a client has heard.
#[derive(Debug, Default, PartialEq)]
struct Reply {
    scores: Vec<Logprobs>,
    tokens: Vec<TokenId>,
    finish: Option<Finish>,
}

impl Reply {
    /// Gives the answer, if the event is a question.
    fn note(&mut self, event: Event) -> Option<Allowed> {
        assert_eq!(self.finish, None, "{event:?} came after the end");
        match event {
            Event::Started { .. } => assert_eq!(*self, Self::default(), "a request starts first"),
            Event::PromptScores(scores) => self.scores.extend(scores),
            Event::Token(token) => self.tokens.push(token.id),
            Event::Finished(finish) => self.finish = Some(finish),
            Event::MaskWanted { drafts } => return Some(allowed_after(&self.tokens, &drafts)),
        }
        None
    }
}

struct Client {
    key: SequenceKey,
    request: Request,
    events: UnboundedReceiver<Event>,
    cached_tokens: Option<usize>,
    reply: Reply,
    /// The masks that it owes the scheduler.
    answer: Option<Allowed>,
}

impl Client {
    fn join(scheduler: &mut Scheduler, capacity: &Capacity, request: Request) -> Self {
        let (sender, events) = unbounded_channel();
        let key =
            scheduler.add(Sequence::new(request.clone(), sender, capacity, true), request.priority, request.dp_rank);
        Self { key, request, events, cached_tokens: None, reply: Reply::default(), answer: None }
    }

    fn listen(&mut self) {
        while let Ok(event) = self.events.try_recv() {
            if let Event::Started { cached_tokens } = event {
                assert_eq!(self.cached_tokens.replace(cached_tokens), None, "a request starts once");
            }
            if let Some(answer) = self.reply.note(event) {
                assert!(self.answer.replace(answer).is_none(), "a client is asked one thing at a time");
            }
        }
    }

    fn answer(&mut self, scheduler: &mut Scheduler) {
        self.answer.take().into_iter().for_each(|allowed| scheduler.allow(self.key, allowed));
    }
}
