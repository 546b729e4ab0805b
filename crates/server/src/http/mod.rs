//! The routes, and what every request passes on its way to one: CORS, a request id and the API key.

mod connection;
mod listener;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use subtle::{Choice, ConstantTimeEq};
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::SettingsError;
use crate::api::{chat, completions, discovery, messages, openapi, page, render, responses, status, tokenize};
use crate::error::{ApiError, Result};
use crate::state::App;
pub(crate) use listener::{Crowded, listen};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

pub(crate) fn router(app: Arc<App>) -> Result<Router, SettingsError> {
    let mut guarded = Router::new()
        .route("/", get(page::page))
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/input_tokens", post(responses::count_tokens))
        .route("/v1/messages", post(messages::create))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/chat/completions/render", post(render::chat))
        .route("/v1/completions/render", post(render::completions))
        .route("/v1/responses/render", post(render::responses))
        .route("/v1/messages/render", post(render::messages))
        .route("/get_server_info", get(discovery::server_info))
        .route("/kv_event_sources", get(discovery::kv_event_sources))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/version", get(status::version))
        .route("/openapi.json", get(openapi::document));
    if app.settings.development_routes {
        guarded = guarded.route("/reset_prefix_cache", post(status::reset_prefix_cache));
        // vLLM's benchmark sweeps also reset its multimodal caches. octavo has none, so these routes do nothing.
        guarded = guarded.route("/reset_mm_cache", post(())).route("/reset_encoder_cache", post(()));
    }
    let router = guarded
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path())))
        .layer(from_fn_with_state(app.clone(), require_key))
        .route("/health", get(status::ready))
        .route("/ping", get(status::ready).post(status::ready))
        .route("/health/live", get(status::alive))
        .route("/metrics", get(status::metrics))
        .method_not_allowed_fallback(async |method: Method| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
        })
        .layer(CatchPanicLayer::custom(|_| ApiError::internal("the request's handler panicked").into_response()))
        .layer(from_fn_with_state(app.clone(), identify))
        .with_state(app.clone());
    let origins = &app.settings.allowed_origins;
    Ok(if origins.is_empty() { router } else { router.layer(cors(origins)?) })
}

fn cors(origins: &[String]) -> Result<CorsLayer, SettingsError> {
    let allowed = if origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        let origins: Result<Vec<HeaderValue>, _> = origins.iter().map(|origin| origin.parse()).collect();
        origins.map_err(|error| SettingsError(format!("--allowed-origins: {error}")))?.into()
    };
    Ok(CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([REQUEST_ID, header::RETRY_AFTER]))
}

#[derive(Clone)]
pub(crate) struct RequestId {
    pub text: String,
    pub from_client: bool,
}

impl RequestId {
    /// Whether an id is safe in a header and in a line of the log.
    pub(crate) fn is_valid(text: &str) -> bool {
        (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
    }
}

/// Gives the request an id, and accounts for its error if it ends in one.
async fn identify(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(|id| RequestId::is_valid(id));
    let id = given.map_or_else(|| format!("{:032x}", fastrand::u128(..)), str::to_owned);
    let from_client = given.is_some();
    request.extensions_mut().insert(RequestId { text: id.clone(), from_client });
    let uri = request.uri().clone();

    let mut response = next.run(request).await;
    let is_probe = uri.path().starts_with("/health") || uri.path() == "/ping";
    if let Some(error) = response.extensions_mut().remove::<ApiError>().filter(|_| !is_probe) {
        app.metrics.count_error(error.status);
        // The message may quote a prompt, so it stays out of the log.
        tracing::debug!(id, path = uri.path(), status = error.status.as_u16(), field = error.param, "refused");
        if uri.path().starts_with("/v1/messages") {
            response.headers_mut().remove(header::CONTENT_LENGTH);
            *response.body_mut() = Json(error.for_anthropic()).into_response().into_body();
        }
    }
    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

async fn require_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response> {
    let keys = &app.settings.api_keys;
    let headers = request.headers();
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then(|| key.trim_ascii())
    });
    let mut matched = Choice::from(0);
    for given in bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes)) {
        keys.iter().for_each(|key| matched |= key.as_bytes().ct_eq(given));
    }
    if keys.is_empty() || bool::from(matched) {
        Ok(next.run(request).await)
    } else if request.uri().path() == "/" {
        // A browser cannot bring a key to a page, so this refusal is the page, which asks for one.
        Ok((StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], page::page().await).into_response())
    } else {
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "send a valid API key as `Authorization: Bearer KEY`"))
    }
}
