//! Reading a request: its body, and the groups of fields that several routes share.

mod body;
mod budget;
mod content;
mod conversation;
mod prompt_ids;
mod sampling;
mod structured;
mod threads;
mod token_cache;
mod unhonoured;
mod upload;
mod values;

use std::sync::{Arc, Weak};
use std::time::Instant;

use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, HeaderValue, header};
use octavo_protocol::TokenId;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::Limits;
use crate::error::{ApiError, Result};
use crate::http::{Crowded, RequestId};
use crate::state::{App, Served};
pub(crate) use body::{Body, parse, type_of};
pub(crate) use budget::{GrammarCost, GrammarLane, PrepareBudget, Share};
pub(crate) use content::{Content, Part};
pub(crate) use conversation::{ConversationFields, ToolMode, allow_tools, set_thinking};
pub(crate) use sampling::SamplingFields;
pub(crate) use structured::{OutputFormat, StructuredFields};
use token_cache::Salt;
pub(crate) use token_cache::TokenCache;
pub(crate) use unhonoured::{pass_over, refuse, refuse_content};
use upload::Upload;
pub(crate) use values::{Int, JsonObject, Strings, check_size};

/// A text with more bytes than this for each token of the context has its tokens counted first, a piece at a time.
const USUAL_TOKEN_BYTES: usize = 5;
const PIECE_BYTES: usize = 64 << 10;
/// More tokens than a cut between two pieces can add.
const CUT_TOKENS: usize = 64;

/// Fields that every request may have.
#[derive(Deserialize, ToSchema)]
pub(crate) struct CommonFields {
    /// A name from `/v1/models`. May be left out.
    model: Option<String>,
    /// Becomes part of the reply's id, unless there is an `X-Request-Id` header.
    request_id: Option<String>,
}

/// A POST to a server that is ready, with its body read but not parsed.
pub(crate) struct Call {
    pub context: Context,
    upload: Upload,
    reads_prompt_ids: bool,
    /// Dropped with the handler, when the client leaves.
    _client: Arc<()>,
}

pub(crate) struct Context {
    pub served: Arc<Served>,
    pub id: RequestId,
    pub arrived: Instant,
    /// From `X-Vllm-Priority`, which outranks the body's.
    pub priority: Option<i32>,
    /// From `X-data-parallel-rank`.
    pub dp_rank: Option<usize>,
    /// A prompt that is longer than the model's context will be refused, so its length need not be found.
    pub must_fit: bool,
    salt: Salt,
    client: Weak<()>,
}

impl FromRequest<Arc<App>> for Call {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let arrived = Instant::now();
        let (mut head, body) = request.into_parts();
        // The body comes first, because a client that is still sending may never see a refusal.
        let upload = Upload::read(&head.headers, body, &app.settings.limits, &app.budget).await?;
        Crowded::refuse(&head.extensions)?;
        check_content_type(&head.headers)?;
        let priority = head.headers.get("x-vllm-priority").map(|value| {
            let priority = value.to_str().ok().and_then(|text| text.parse().ok());
            priority.ok_or_else(|| ApiError::invalid("X-Vllm-Priority", "must be a 32-bit integer"))
        });
        let id = head.extensions.remove().ok_or_else(|| ApiError::internal("the request has no id"))?;
        let _client = Arc::new(());
        let served = app.ready()?.clone();
        let context = Context {
            dp_rank: asked_dp_rank(&head.headers, served.capacity.dp_ranks)?,
            served,
            id,
            arrived,
            priority: priority.transpose()?,
            must_fit: false,
            salt: Salt::default(),
            client: Arc::downgrade(&_client),
        };
        Ok(Self { context, upload, reads_prompt_ids: false, _client })
    }
}

impl Call {
    /// The body's share of the budget, for what is made of it and has yet to be queued.
    pub(crate) fn room(&self) -> Arc<Share> {
        self.upload.room.clone()
    }

    /// For a route that asks for [`Body::take_prompt_ids`].
    pub(crate) fn read_prompt_ids(self) -> Self {
        Self { reads_prompt_ids: true, ..self }
    }

    /// Parses the body and hands it to `work`, off the threads that serve connections.
    pub(crate) async fn prepare<T: Send + 'static>(
        self,
        work: impl FnOnce(&Context, &mut Body) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { mut context, upload, reads_prompt_ids, _client } = self;
        let served = context.served.clone();
        let most_bytes = served.budget.most_work_bytes();
        let prepared = served.budget.work_on(upload.bytes.len(), move || {
            // Its room is held for as long as the work runs, even if the client has left.
            let upload = upload;
            let mut body = Body::parse(&upload.bytes, reads_prompt_ids, context.limits().json_depth, most_bytes)?;
            context.must_fit &= body.json_of("truncate_prompt_tokens").is_none();
            context.salt = body.json_of("cache_salt").map(Salt::new).unwrap_or_default();
            context.apply(body.take()?)?;
            let prepared = work(&context, &mut body)?;
            body.finish()?;
            Ok(prepared)
        });
        served.until_drain(prepared).await
    }
}

impl Context {
    pub(crate) fn limits(&self) -> &Limits {
        &self.served.settings.limits
    }

    fn apply(&mut self, fields: CommonFields) -> Result<()> {
        if let Some(model) = fields.model.filter(|model| !model.is_empty()) {
            self.served.check_name(&model)?;
        }
        if let Some(id) = fields.request_id.filter(|_| !self.id.from_client) {
            if !RequestId::is_valid(&id) {
                return Err(ApiError::invalid("request_id", "must be 1 to 128 visible ASCII characters"));
            }
            self.id.text = id;
        }
        Ok(())
    }

    pub(crate) fn encode(&self, field: &str, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        check_size(field, text.len(), "bytes of text", self.limits().prompt_bytes, "--max-prompt-bytes")?;
        if self.must_fit && text.len() > PIECE_BYTES.max(USUAL_TOKEN_BYTES * self.served.capacity.context_tokens) {
            self.check_fit(field, text)?;
        }
        if add_special_tokens {
            return self.tokenise(field, text, true);
        }
        let Served { token_cache, text: model, .. } = &*self.served;
        token_cache.encode(&self.salt, model.tokenizer.segments(text), |segment| self.tokenise(field, segment, false))
    }

    fn tokenise(&self, field: &str, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        if self.client.strong_count() == 0 {
            return Err(ApiError::bad_request("the client has left"));
        }
        self.served.text.tokenizer.encode(text, add_special_tokens).map_err(|error| ApiError::invalid(field, error))
    }

    /// Stops at the first piece that takes the text past the context.
    fn check_fit(&self, field: &str, mut text: &str) -> Result<()> {
        let limit = self.served.capacity.context_tokens;
        let mut at_least = 0;
        while !text.is_empty() {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            at_least += self.tokenise(field, piece, false)?.len().saturating_sub(CUT_TOKENS);
            if at_least > limit {
                return Err(self.too_long(field, format_args!("more than {at_least}")));
            }
        }
        Ok(())
    }

    pub(crate) fn too_long(&self, field: &str, tokens: impl std::fmt::Display) -> ApiError {
        let limit = self.served.capacity.context_tokens;
        // Clients recognise this error by the words "maximum context length", or "prompt is too long".
        let problem = format!(
            "this model's maximum context length is {limit} tokens, and a prompt of {tokens} leaves no room for a \
             reply, so the prompt is too long; shorten it, or raise --max-model-len"
        );
        ApiError::invalid(field, problem)
    }

    /// Checks `n`, which is one unless given.
    pub(crate) fn samples(&self, n: Option<Int>) -> Result<usize> {
        n.unwrap_or(Int(1)).within("n", 1..=self.limits().choices).map_err(|mut error| {
            error.message += " (--max-choices)";
            error
        })
    }

    /// Each of a prompt's `n` choices repeats it, and the whole reply is held in memory.
    pub(crate) fn check_echo(&self, bytes: usize, n: usize) -> Result<()> {
        let limit = self.limits().body_bytes;
        check_size("echo", bytes.saturating_mul(n), "bytes to repeat in all", limit, "--max-body-bytes")
    }

    pub(crate) fn token(&self, field: &str, id: Int) -> Result<TokenId> {
        let size = self.served.capacity.vocabulary;
        let token = TokenId::try_from(id.0).ok().filter(|&token| (token as usize) < size);
        token.ok_or_else(|| ApiError::invalid(field, format!("token id {} is not in the vocabulary of {size}", id.0)))
    }

    pub(crate) fn tokens(&self, field: &str, ids: &[Int]) -> Result<Vec<TokenId>> {
        ids.iter().map(|&id| self.token(field, id)).collect()
    }

    pub(crate) fn check_tokens(&self, field: &str, ids: &[TokenId]) -> Result<()> {
        let size = self.served.capacity.vocabulary;
        let stranger = ids.iter().find(|&&id| id as usize >= size);
        stranger.map_or(Ok(()), |&id| self.token(field, Int(id.into())).map(drop))
    }

    /// Checks a number of alternatives for log-probabilities.
    pub(crate) fn alternatives(&self, field: &str, count: Option<Int>) -> Result<Option<usize>> {
        count.map(|count| count.within(field, 0..=self.limits().logprobs)).transpose()
    }
}

/// With one rank there is nothing to choose, so the header is not read.
fn asked_dp_rank(headers: &HeaderMap, dp_ranks: usize) -> Result<Option<usize>> {
    const NAME: &str = "X-data-parallel-rank";
    let read = |value: &HeaderValue| {
        let dp_rank = value.to_str().ok().and_then(|text| text.parse().ok()).filter(|&dp_rank| dp_rank < dp_ranks);
        let problem = || format!("must be from 0 to {}, since --data-parallel-size is {dp_ranks}", dp_ranks - 1);
        dp_rank.ok_or_else(|| ApiError::invalid(NAME, problem()))
    };
    headers.get(NAME).filter(|_| dp_ranks > 1).map(read).transpose()
}

/// Demanding JSON keeps web pages from posting to a local server: a browser asks before it sends JSON to another origin.
fn check_content_type(headers: &HeaderMap) -> Result<()> {
    let given = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if given.is_some_and(|given| given.trim().eq_ignore_ascii_case("application/json")) {
        return Ok(());
    }
    Err(ApiError::bad_request("send the body as JSON, with the header `Content-Type: application/json`"))
}
