//! Every refusal and failure, in OpenAI's shape or Anthropic's.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use octavo_text::ChatError;
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The request's field that is at fault.
    pub param: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ErrorReply<'a> {
    error: ErrorDetail<'a>,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetail<'a> {
    message: &'a str,
    r#type: &'a str,
    param: Option<&'a str>,
    /// The HTTP status.
    code: u16,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct AnthropicErrorReply<'a> {
    r#type: &'a str,
    pub error: AnthropicError<'a>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct AnthropicError<'a> {
    r#type: &'a str,
    message: &'a str,
}

/// Messages may quote a request, which can be of any size.
const MAX_MESSAGE_BYTES: usize = 1000;

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: shorten(message), param: None }
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn invalid(field: impl Display, problem: impl Display) -> Self {
        Self { param: Some(shorten(&field)), ..Self::bad_request(format_args!("{field}: {problem}")) }
    }

    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(crate) fn shutting_down() -> Self {
        Self::unavailable("the server is shutting down")
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// `messages` is what the route calls its conversation.
    pub(crate) fn from_chat(error: ChatError, messages: &str) -> Self {
        let field = match error {
            ChatError::NoTemplate | ChatError::Template(_) | ChatError::TooMuchWork => messages,
            ChatError::NoToolFormat | ChatError::ToolName => "tools",
            ChatError::UnlistedTool => "tool_choice",
            ChatError::CannotContinue => "continue_final_message",
            ChatError::Inexpressible { field, .. } => field,
        };
        Self::invalid(field, error)
    }

    pub(crate) fn for_openai(&self) -> ErrorReply<'_> {
        let message = &self.message;
        let param = self.param.as_deref();
        ErrorReply { error: ErrorDetail { message, r#type: self.kinds().0, param, code: self.status.as_u16() } }
    }

    pub(crate) fn for_anthropic(&self) -> AnthropicErrorReply<'_> {
        AnthropicErrorReply {
            r#type: "error",
            error: AnthropicError { r#type: self.kinds().1, message: &self.message },
        }
    }

    /// What vLLM and Anthropic call this status.
    fn kinds(&self) -> (&'static str, &'static str) {
        match self.status.as_u16() {
            401 => ("AuthenticationError", "authentication_error"),
            404 => ("NotFoundError", "not_found_error"),
            413 => ("BadRequestError", "request_too_large"),
            429 => ("RateLimitError", "rate_limit_error"),
            503 => ("ServiceUnavailableError", "overloaded_error"),
            500.. => ("InternalServerError", "api_error"),
            _ => ("BadRequestError", "invalid_request_error"),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.for_openai())).into_response();
        let headers = response.headers_mut();
        match self.status.as_u16() {
            401 => headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            429 | 503 => headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1")),
            _ => None,
        };
        // For the layer that logs errors, and reshapes them on Anthropic's routes.
        response.extensions_mut().insert(self);
        response
    }
}

fn shorten(text: impl Display) -> String {
    let text = text.to_string();
    if text.len() <= MAX_MESSAGE_BYTES {
        return text;
    }
    // The middle is dropped, since the end of a message says what was expected.
    let head = MAX_MESSAGE_BYTES / 2;
    let tail = text.len() - MAX_MESSAGE_BYTES / 2;
    format!("{}…{}", &text[..text.floor_char_boundary(head)], &text[text.ceil_char_boundary(tail)..])
}
