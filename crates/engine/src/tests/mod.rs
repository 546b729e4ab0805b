//! The engine against a `fake` device: `stories` of the scheduler, its `simulation`, and the `threads` around it.
//! `pacing` runs it at full size against a model of a GPU's time.

mod fake;
mod pacing;
mod simulation;
mod stories;
mod threads;

use octavo_protocol::{Capacity, Logprobs, TokenId};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::scheduler::{Scheduler, Sequence, SequenceKey};
use crate::{Event, Finish, Request};

const ROOMY: Capacity = Capacity {
    pages: 256,
    page_tokens: 4,
    max_num_seqs: 16,
    step_tokens: 64,
    context_tokens: 512,
    vocabulary: 32,
    draft_tokens: 0,
};

/// Prompts with different tags differ from their first token.
fn request(tag: TokenId, prompt_len: usize, max_tokens: usize) -> Request {
    Request { prompt: (tag..).take(prompt_len).map(|id| id % 29).collect(), max_tokens, ..Request::default() }
}

/// All that a client has heard.
#[derive(Debug, Default, PartialEq)]
struct Reply {
    scores: Vec<Logprobs>,
    tokens: Vec<TokenId>,
    finish: Option<Finish>,
}

impl Reply {
    fn note(&mut self, event: Event) {
        assert_eq!(self.finish, None, "{event:?} came after the end");
        match event {
            Event::Started { .. } => assert_eq!(*self, Self::default(), "a request starts first"),
            Event::PromptScores(scores) => self.scores.extend(scores),
            Event::Token(token) => self.tokens.push(token.id),
            Event::Finished(finish) => self.finish = Some(finish),
        }
    }
}

struct Client {
    key: SequenceKey,
    request: Request,
    events: UnboundedReceiver<Event>,
    cached_tokens: Option<usize>,
    reply: Reply,
}

impl Client {
    fn join(scheduler: &mut Scheduler, capacity: &Capacity, request: Request) -> Self {
        let (sender, events) = unbounded_channel();
        let key = scheduler.add(Sequence::new(request.clone(), sender, capacity, true), request.priority);
        Self { key, request, events, cached_tokens: None, reply: Reply::default() }
    }

    fn listen(&mut self) {
        while let Ok(event) = self.events.try_recv() {
            if let Event::Started { cached_tokens } = event {
                assert_eq!(self.cached_tokens.replace(cached_tokens), None, "a request starts once");
            }
            self.reply.note(event);
        }
    }
}
