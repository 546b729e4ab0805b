//! Runs a job and answers with what it makes, whole or as server-sent events.
//!
//! Both are built from the same [`Output`]s, so they always carry the same content.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt};
use octavo_engine::PinnedPages;
use octavo_protocol::TokenMask;
use serde::Serialize;

use crate::choice::Output;
use crate::error::{ApiError, Result};
use crate::grammar::Matcher;
use crate::job::Job;
use crate::kv_transfer::Handover;
use crate::request::{Body, Call, Context};
use crate::state::compute;

/// One API's way to write a reply.
pub(crate) trait ReplyWriter: Send + Sized + 'static {
    /// Checks a request. Runs on a blocking thread, so it may compute.
    fn prepare(context: &Context, body: &mut Body) -> Result<Self>;

    fn job(&self) -> &Arc<Job>;

    /// Adds a piece to its choice's output, for a request that does not stream.
    fn gather(&mut self, whole: &mut Output, piece: Output) {
        whole.append(piece);
    }

    /// The reply to a request that does not stream, from one output for each choice.
    fn whole(self, outputs: Vec<Output>, usage: Usage) -> Response;

    /// `usage` includes this output.
    fn stream(&mut self, output: Output, usage: Usage, events: &mut Events);

    fn close(&mut self, usage: Usage, events: &mut Events);

    fn fail(&mut self, error: &ApiError, events: &mut Events);
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    pub reasoning: usize,
}

/// Server-sent events that are about to go out in one write.
pub(crate) struct Events(Vec<u8>);

impl Events {
    pub(crate) fn new() -> Self {
        Self(Vec::with_capacity(320))
    }

    pub(crate) fn data(&mut self, data: &impl Serialize) {
        self.0.extend_from_slice(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("replies have string keys, and a vector takes any write");
        self.0.extend_from_slice(b"\n\n");
    }

    /// An event whose name is repeated as its `type`.
    pub(crate) fn named(&mut self, name: &str, fields: impl Serialize) {
        #[derive(Serialize)]
        struct Typed<'a, T> {
            r#type: &'a str,
            #[serde(flatten)]
            fields: T,
        }
        self.0.extend(["event: ", name, "\n"].into_iter().flat_map(str::bytes));
        self.data(&Typed { r#type: name, fields });
    }

    pub(crate) fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }
}

pub(crate) async fn respond<R: ReplyWriter>(mut call: Call) -> Result<Response> {
    // Under overload, refuse before the cost of tokenising. A decode server first reads the body, to release its lease.
    if call.context.served.connector.consumer.is_none() {
        call.context.served.check_queue(1, 1)?;
    }
    call.context.must_fit = true;
    let mut run = Run::<R>::start(call).await?;
    if !run.reply.job().stream {
        return run.collect().await;
    }
    // The status waits for the first token, so that a request that never starts gets a real error.
    let keep_alive = run.reply.job().served.settings.sse_keep_alive;
    let first = match run.next_within(keep_alive).await {
        Next::Failed(error) => return Err(error),
        next => run.write(next),
    };
    let rest = stream::unfold(run, move |mut run| async move {
        if run.is_over {
            return None;
        }
        let next = run.next_within(keep_alive).await;
        Some((run.write(next), run))
    });
    let body = axum::body::Body::from_stream(stream::iter([first]).chain(rest).map(Ok::<_, Infallible>));
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, body).into_response())
}

struct Run<R> {
    reply: R,
    handover: Handover,
    outputs: BoxStream<'static, Result<Output>>,
    usage: Usage,
    is_over: bool,
}

enum Prepared<R> {
    Queued(Run<R>),
    /// A grammar may wait long for its turn, and so may a prefill server's KV. The request first leaves its body's lane.
    Unqueued(R, Handover),
}

enum Next {
    Output(Output),
    Silence,
    Finished,
    Failed(ApiError),
}

impl<R: ReplyWriter> Run<R> {
    async fn start(call: Call) -> Result<Self> {
        let _room = call.room();
        let prepared = call.prepare(|context, body| {
            let mut handover = Handover::take(context, body)?;
            if context.served.connector.consumer.is_some() {
                // One that pulls has been counted already.
                context.served.check_queue(usize::from(!handover.pulls()), 1)?;
            }
            let reply = R::prepare(context, body)?;
            // Unsupported fields are refused before anything is queued.
            body.finish()?;
            handover.hash_prompts(reply.job());
            if reply.job().grammar.is_some() || handover.pulls() {
                return Ok(Prepared::Unqueued(reply, handover));
            }
            Self::queue(reply, handover, None, Vec::new()).map(Prepared::Queued)
        });
        let (reply, mut handover) = match prepared.await? {
            Prepared::Queued(run) => return Ok(run),
            Prepared::Unqueued(reply, handover) => (reply, handover),
        };
        let served = reply.job().served.clone();
        let pulled = served.until_drain(async { Ok(handover.pull().await) }).await?;
        let compiled = match reply.job().grammar.clone() {
            Some(grammar) => Some(served.until_drain(Matcher::compile(grammar)).await?),
            None => None,
        };
        compute(move || Self::queue(reply, handover, compiled, pulled)).await
    }

    fn queue(
        reply: R,
        handover: Handover,
        compiled: Option<(Matcher, TokenMask)>,
        pulled: Vec<PinnedPages>,
    ) -> Result<Self> {
        let usage = Usage { prompt: reply.job().prompt_tokens(), ..Usage::default() };
        Ok(Self { outputs: reply.job().submit(compiled, pulled)?, reply, handover, usage, is_over: false })
    }

    async fn next_within(&mut self, patience: Option<Duration>) -> Next {
        let next = match patience {
            None => Ok(self.outputs.next().await),
            Some(patience) => tokio::time::timeout(patience, self.outputs.next()).await,
        };
        match next {
            Err(_) => Next::Silence,
            Ok(None) => Next::Finished,
            Ok(Some(Err(error))) => Next::Failed(error),
            Ok(Some(Ok(output))) => {
                // A prompt counts once, however many samples it has.
                if output.index.is_multiple_of(self.reply.job().n) {
                    self.usage.cached += output.cached_tokens;
                }
                self.usage.completion += output.tokens.len();
                self.usage.reasoning += output.reasoning_tokens;
                Next::Output(output)
            }
        }
    }

    fn write(&mut self, next: Next) -> Vec<u8> {
        let mut events = Events::new();
        self.is_over = matches!(next, Next::Finished | Next::Failed(_));
        match next {
            Next::Output(output) => self.reply.stream(output, self.usage, &mut events),
            Next::Silence => events.0.extend_from_slice(b": keep-alive\n\n"),
            Next::Finished => self.reply.close(self.usage, &mut events),
            Next::Failed(error) => self.reply.fail(&error, &mut events),
        }
        events.0
    }

    async fn collect(mut self) -> Result<Response> {
        let mut outputs: Vec<_> = (0..self.reply.job().choices()).map(|_| Output::default()).collect();
        loop {
            match self.next_within(None).await {
                Next::Output(output) => self.reply.gather(&mut outputs[output.index], output),
                Next::Silence => {}
                Next::Failed(error) => return Err(error),
                Next::Finished => break,
            }
        }
        let job = self.reply.job().clone();
        self.handover.lease(&job).await;
        // With log-probabilities a reply can be many megabytes.
        compute(move || Ok(self.reply.whole(outputs, self.usage))).await
    }
}
