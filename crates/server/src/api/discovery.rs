//! The two routes from which vllm-router learns where KV events are, and how long their pages are.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::KvPublisher;
use crate::error::{ApiError, Result};
use crate::state::{App, Served};

pub(crate) async fn server_info(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let served = publishing(&app)?;
    Ok(Json(json!({"model_id": served.name(), "kv_block_size": served.capacity.page_tokens})))
}

/// By data-parallel rank. A publisher that calls its subscriber cannot be reached by another, and is left out.
pub(crate) async fn kv_event_sources(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let source = |KvPublisher { rank, settings, .. }: &KvPublisher| {
        let source = json!({
            "endpoint": settings.endpoint.to_string(),
            "replay_endpoint": settings.replay_endpoint.as_ref().map(ToString::to_string),
            "topic": settings.topic,
            "buffer_steps": settings.buffer_steps,
            "publisher": "zmq",
            "encoding": "msgpack",
            "schema_version": 1,
        });
        (rank.to_string(), source)
    };
    Ok(Json(publishing(&app)?.kv_publishers.iter().filter(|publisher| publisher.listens).map(source).collect()))
}

fn publishing(app: &App) -> Result<&Served> {
    let served = app.ready()?;
    if served.kv_publishers.is_empty() {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "KV events are off; see --kv-events-config"));
    }
    Ok(served)
}
