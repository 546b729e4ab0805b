//! The routes that describe the server.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::{ApiError, Result};
use crate::state::App;

#[derive(Serialize, ToSchema)]
pub(crate) struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Serialize, ToSchema)]
struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// The checkpoint's folder or Hugging Face id.
    root: String,
    parent: Option<String>,
    max_model_len: usize,
    permission: Vec<Value>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Version {
    version: &'static str,
}

pub(crate) async fn models(State(app): State<Arc<App>>) -> Result<Json<ModelList>> {
    let served = app.ready()?;
    let card = |name: &String| ModelCard {
        id: name.clone(),
        object: "model",
        created: served.created,
        owned_by: "octavo",
        root: app.settings.model_root.clone(),
        parent: None,
        max_model_len: served.capacity.context_tokens,
        permission: Vec::new(),
    };
    Ok(Json(ModelList { object: "list", data: app.settings.model_names.iter().map(card).collect() }))
}

pub(crate) async fn version() -> Json<Version> {
    Json(Version { version: env!("CARGO_PKG_VERSION") })
}

pub(crate) async fn ready(State(app): State<Arc<App>>) -> Result<()> {
    app.ready().map(drop)
}

pub(crate) async fn alive(State(app): State<Arc<App>>) -> Result<()> {
    app.alive()
}

pub(crate) async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse> {
    let text = crate::metrics::render(&app).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

pub(crate) async fn reset_prefix_cache(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.ready()?.engine.reset_prefix_cache();
    Ok(Json(json!({"success": true})))
}
