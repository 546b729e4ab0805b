//! The routes that describe the server.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::{ApiError, Result};
use crate::state::{App, Served};

#[derive(Serialize, ToSchema)]
pub(crate) struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
    has_more: bool,
}

/// Has the fields of both OpenAI's API and Anthropic's.
#[derive(Serialize, ToSchema)]
pub(crate) struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// The checkpoint's folder or Hugging Face id.
    root: String,
    parent: Option<String>,
    max_model_len: usize,
    permission: Vec<Value>,
    r#type: &'static str,
    display_name: String,
    created_at: String,
    lifecycle: &'static str,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Version {
    version: &'static str,
}

pub(crate) async fn models(State(app): State<Arc<App>>) -> Result<Json<ModelList>> {
    let served = app.ready()?;
    let data = app.settings.model_names.iter().map(|name| card(served, name)).collect();
    Ok(Json(ModelList { object: "list", data, has_more: false }))
}

pub(crate) async fn model(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>> {
    let served = app.ready()?;
    let Path(name) = name.map_err(|error| ApiError::invalid("model", error))?;
    served.check_name(&name)?;
    Ok(Json(card(served, &name)))
}

fn card(served: &Served, name: &str) -> ModelCard {
    ModelCard {
        id: name.into(),
        object: "model",
        created: served.created,
        owned_by: "octavo",
        root: served.settings.model_root.clone(),
        parent: None,
        max_model_len: served.capacity.context_tokens,
        permission: Vec::new(),
        r#type: "model",
        display_name: name.into(),
        created_at: jiff::Timestamp::from_second(served.created as i64).unwrap_or_default().to_string(),
        lifecycle: "active",
    }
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
