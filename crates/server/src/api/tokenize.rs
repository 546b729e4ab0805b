//! `/tokenize` and `/detokenize`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{ApiError, Result};
use crate::request::{Call, ConversationFields, Int};

/// Give `prompt`, or a conversation as for a chat completion.
#[derive(Deserialize, ToSchema)]
pub(super) struct TokenizeFields {
    prompt: Option<String>,
    /// True for a prompt and false for a conversation, unless given.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct DetokenizeFields {
    tokens: Vec<Int>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Detokenized {
    prompt: String,
}

pub(crate) async fn tokenize(call: Call) -> Result<Response> {
    call.prepare(|context, body| {
        let TokenizeFields { prompt, add_special_tokens, return_token_strs } = body.take()?;
        let tokens = match (prompt, body.json_of("messages").is_some()) {
            (Some(prompt), false) => context.encode("prompt", &prompt, add_special_tokens != Some(false))?,
            (None, true) => {
                context.check_tool_sizes(body)?;
                let mut chat = body.take::<ConversationFields>()?.into_chat()?;
                context.encode_chat("messages", &mut chat, add_special_tokens == Some(true))?.0
            }
            _ => return Err(ApiError::invalid("prompt", "give either this or `messages`")),
        };
        let served = &context.served;
        let spell = || tokens.iter().map(|&token| served.text.tokenizer.spelling(token)).collect();
        let token_strs = (return_token_strs == Some(true)).then(spell);
        let count = tokens.len();
        let max_model_len = served.capacity.context_tokens;
        Ok(Json(Tokenized { count, max_model_len, tokens, token_strs }).into_response())
    })
    .await
}

pub(crate) async fn detokenize(call: Call) -> Result<Response> {
    call.prepare(|context, body| {
        let tokens = context.tokens("tokens", &body.take::<DetokenizeFields>()?.tokens)?;
        let prompt = context.served.text.tokenizer.decode(&tokens, false);
        Ok(Json(Detokenized { prompt: prompt.map_err(|error| ApiError::invalid("tokens", error))? }).into_response())
    })
    .await
}
