//! The `/render` route of each API that generates: the prompt's tokens, which a router looks up among KV events.

use axum::Json;
use octavo_protocol::TokenId;
use serde::Serialize;
use utoipa::ToSchema;

use super::chat::ChatReply;
use super::completions::TextReply;
use super::messages::MessageReply;
use super::responses::ResponseReply;
use crate::error::Result;
use crate::reply::ReplyWriter;
use crate::request::Call;

#[derive(Serialize, ToSchema)]
pub(crate) struct Rendered {
    request_id: String,
    model: String,
    token_ids: Vec<TokenId>,
}

pub(crate) async fn chat(call: Call) -> Result<Json<Rendered>> {
    only_prompt::<ChatReply>(call).await
}

pub(crate) async fn completions(call: Call) -> Result<Json<Vec<Rendered>>> {
    prompts::<TextReply>(call).await.map(Json)
}

pub(crate) async fn responses(call: Call) -> Result<Json<Rendered>> {
    only_prompt::<ResponseReply>(call).await
}

pub(crate) async fn messages(call: Call) -> Result<Json<Rendered>> {
    only_prompt::<MessageReply>(call).await
}

async fn only_prompt<R: ReplyWriter>(call: Call) -> Result<Json<Rendered>> {
    Ok(Json(prompts::<R>(call).await?.pop().expect("a conversation makes one prompt")))
}

/// Prepares the request as its own route would, so that the two cannot differ, and runs nothing.
async fn prompts<R: ReplyWriter>(mut call: Call) -> Result<Vec<Rendered>> {
    call.context.must_fit = true;
    call.prepare(|context, body| {
        let reply = R::prepare(context, body)?;
        let job = reply.job();
        let rendered = |token_ids| Rendered { request_id: job.id.clone(), model: job.served.name().into(), token_ids };
        Ok(job.prompts.iter().cloned().map(rendered).collect())
    })
    .await
}
