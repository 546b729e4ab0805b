//! Reading a request: its body, and the groups of fields that several routes share.

mod body;
mod content;
mod conversation;
mod sampling;
mod structured;
mod unhonoured;
mod values;

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::StreamExt;
use octavo_protocol::TokenId;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::Limits;
use crate::error::{ApiError, Result};
use crate::http::RequestId;
use crate::state::{App, Served, compute};
pub(crate) use body::{Body, parse, type_of};
pub(crate) use content::{Content, Part};
pub(crate) use conversation::{ConversationFields, ToolMode, allow_tools, set_thinking};
pub(crate) use sampling::SamplingFields;
pub(crate) use structured::{OutputFormat, StructuredFields};
pub(crate) use unhonoured::{pass_over, refuse, refuse_content};
pub(crate) use values::{Int, JsonObject, Strings, check_size};

/// Bodies above this size take turns to be prepared.
const LARGE_BODY_BYTES: usize = 256 << 10;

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
    body: Vec<u8>,
}

pub(crate) struct Context {
    pub served: Arc<Served>,
    pub id: RequestId,
    pub arrived: Instant,
    /// From `X-Vllm-Priority`, which outranks the body's.
    pub priority: Option<i32>,
}

impl FromRequest<Arc<App>> for Call {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let arrived = Instant::now();
        let (mut head, body) = request.into_parts();
        // The body comes first, because a client that is still sending may never see a refusal.
        let body = read_body(body, &app.settings.limits).await?;
        check_content_type(&head.headers)?;
        let priority = head.headers.get("x-vllm-priority").map(|value| {
            let priority = value.to_str().ok().and_then(|text| text.parse().ok());
            priority.ok_or_else(|| ApiError::invalid("X-Vllm-Priority", "must be a 32-bit integer"))
        });
        let id = head.extensions.remove().ok_or_else(|| ApiError::internal("the request has no id"))?;
        let context = Context { served: app.ready()?.clone(), id, arrived, priority: priority.transpose()? };
        Ok(Self { context, body })
    }
}

impl Call {
    /// Parses the body and hands it to `work`, off the threads that serve connections.
    pub(crate) async fn prepare<T: Send + 'static>(
        self,
        work: impl FnOnce(&Context, &mut Body) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { mut context, body } = self;
        let turn = match body.len() {
            ..LARGE_BODY_BYTES => None,
            _ => Some(context.served.large_requests.clone().acquire_owned().await.map_err(ApiError::internal)?),
        };
        compute(move || {
            let _turn = turn;
            let mut body = Body::parse(&body, context.limits().json_depth)?;
            context.apply(body.take()?)?;
            let prepared = work(&context, &mut body)?;
            body.finish()?;
            Ok(prepared)
        })
        .await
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
        self.served.text.tokenizer.encode(text, add_special_tokens).map_err(|error| ApiError::invalid(field, error))
    }

    pub(crate) fn token(&self, field: &str, id: Int) -> Result<TokenId> {
        let size = self.served.capacity.vocabulary;
        let token = TokenId::try_from(id.0).ok().filter(|&token| (token as usize) < size);
        token.ok_or_else(|| ApiError::invalid(field, format!("token id {} is not in the vocabulary of {size}", id.0)))
    }

    pub(crate) fn tokens(&self, field: &str, ids: &[Int]) -> Result<Vec<TokenId>> {
        ids.iter().map(|&id| self.token(field, id)).collect()
    }

    /// Checks a number of alternatives for log-probabilities.
    pub(crate) fn alternatives(&self, field: &str, count: Option<Int>) -> Result<Option<usize>> {
        count.map(|count| count.within(field, 0..=self.limits().logprobs)).transpose()
    }
}

/// Demanding JSON keeps web pages from posting to a local server: a browser asks before it sends JSON to another origin.
fn check_content_type(headers: &HeaderMap) -> Result<()> {
    let given = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if given.is_some_and(|given| given.trim().eq_ignore_ascii_case("application/json")) {
        return Ok(());
    }
    Err(ApiError::bad_request("send the body as JSON, with the header `Content-Type: application/json`"))
}

async fn read_body(body: axum::body::Body, limits: &Limits) -> Result<Vec<u8>> {
    let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body stopped coming (--idle-timeout)");
    let mut pieces = body.into_data_stream();
    let mut bytes = Vec::new();
    while let Some(piece) = tokio::time::timeout(limits.idle_timeout, pieces.next()).await.map_err(stalled)? {
        let piece = piece.map_err(|error| ApiError::bad_request(format!("cannot read the body: {error}")))?;
        if bytes.len() + piece.len() > limits.body_bytes {
            let message = format!("the body is larger than {} bytes (--max-body-bytes)", limits.body_bytes);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes)
}
