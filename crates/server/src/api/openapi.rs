//! `/openapi.json`, made from the types that the routes read and write.

use axum::Json;
use serde_json::{Value, json};
use utoipa::ToSchema;
use utoipa::openapi::{RefOr, Schema};

use super::chat::{ChatChoice, ChatFields};
use super::completions::{TextChoice, TextFields};
use super::messages::{AnthropicMessage, DialogueFields, MessageFields, TokenCount};
use super::openai::{Completion, CompletionFields};
use super::render::Rendered;
use super::responses::{InputFields, InputTokens, ModelResponse, ResponseFields, StoredFields};
use super::status::{ModelCard, ModelList, Version};
use super::tokenize::{DetokenizeFields, Detokenized, TokenizeFields, Tokenized};
use crate::error::{AnthropicErrorReply, ErrorReply};
use crate::kv_transfer::KvTransferFields;
use crate::request::{CommonFields, ConversationFields, JsonObject, SamplingFields, StructuredFields};

pub(crate) async fn document() -> Json<Value> {
    let mut types = Types::default();
    let common = types.named::<CommonFields>();
    let sampling = types.named::<SamplingFields>();
    let structured = types.named::<StructuredFields>();
    let kv_transfer = types.named::<KvTransferFields>();
    let completion = types.named::<CompletionFields>();
    let conversation = types.named::<ConversationFields>();
    let dialogue = types.named::<DialogueFields>();
    let error = json!({"anyOf": [types.named::<ErrorReply>(), types.named::<AnthropicErrorReply>()]});

    let json = |schema: Value| json!({"application/json": {"schema": schema}});
    let operation = |summary: &str, content: Value| {
        let refusal =
            json!({"description": "An error; in Anthropic's shape under /v1/messages", "content": json(error.clone())});
        json!({"summary": summary, "responses": {"200": {"description": "OK", "content": content}, "default": refusal}})
    };
    let get = |summary, content| json!({"get": operation(summary, content)});
    let post = |summary, parts: &[Value], content| {
        let mut operation = operation(summary, content);
        let body = json(json!({"allOf": ([std::slice::from_ref(&common), parts].concat())}));
        operation["requestBody"] = json!({"required": true, "content": body});
        json!({"post": operation})
    };
    let generate = |summary, parts: &[Value], reply| {
        let mut content = json(reply);
        content["text/event-stream"] = json!({});
        post(summary, &[parts, &[sampling.clone(), structured.clone(), kv_transfer.clone()]].concat(), content)
    };
    let render = |parts: &[Value], reply| {
        post("The prompt's tokens", &[parts, &[sampling.clone(), structured.clone()]].concat(), json(reply))
    };

    let rendered = types.named::<Rendered>();
    let chat = [conversation.clone(), types.named::<ChatFields>(), completion.clone()];
    let text = [types.named::<TextFields>(), completion];
    let input = [types.named::<InputFields>(), types.named::<StoredFields>()];
    let response = [input[0].clone(), input[1].clone(), types.named::<ResponseFields>()];
    let message = [dialogue.clone(), types.named::<MessageFields>()];
    let tokenize = [types.named::<TokenizeFields>(), json!({"anyOf": [{"required": ["prompt"]}, conversation]})];
    let detokenize = [types.named::<DetokenizeFields>()];
    types.named::<ChatChoice>();
    types.named::<TextChoice>();
    let mut model = get("One of the model's names", json(types.named::<ModelCard>()));
    model["parameters"] = json!([{"name": "name", "in": "path", "required": true, "schema": {"type": "string"}}]);
    let paths = json!({
        "/v1/chat/completions": generate("Answer a chat", &chat, types.inline::<Completion<ChatChoice>>()),
        "/v1/completions": generate("Continue a text", &text, types.inline::<Completion<TextChoice>>()),
        "/v1/responses": generate("OpenAI's Responses API", &response, types.named::<ModelResponse>()),
        "/v1/responses/input_tokens": post("Count a prompt's tokens", &input, json(types.named::<InputTokens>())),
        "/v1/messages": generate("Anthropic's Messages API", &message, types.named::<AnthropicMessage>()),
        "/v1/messages/count_tokens": post("Count a prompt's tokens", &[dialogue], json(types.named::<TokenCount>())),
        "/v1/chat/completions/render": render(&chat, rendered.clone()),
        "/v1/completions/render": render(&text, json!({"type": "array", "items": rendered})),
        "/v1/responses/render": render(&response, rendered.clone()),
        "/v1/messages/render": render(&message, rendered),
        "/tokenize": post("Text or a chat to tokens", &tokenize, json(types.named::<Tokenized>())),
        "/detokenize": post("Tokens to text", &detokenize, json(types.named::<Detokenized>())),
        "/v1/models": get("The model's names", json(types.named::<ModelList>())),
        "/v1/models/{name}": model,
        "/version": get("octavo's version", json(types.named::<Version>())),
        "/health": get("Readiness: 200 while requests are taken", json!({})),
        "/ping": get("The same as /health", json!({})),
        "/health/live": get("Liveness: 200 until the engine dies", json!({})),
        "/metrics": get("Metrics for Prometheus", json!({"application/openmetrics-text": {}})),
    });
    let mut schemas: JsonObject = types.0.into_iter().map(|(name, schema)| (name, json!(schema))).collect();
    // A message may leave out its `type`, which a tagged enum cannot say.
    schemas["InputItem"]["oneOf"][0]["required"] = json!(["role", "content"]);
    Json(json!({
        "openapi": "3.1.0",
        "info": {"title": "octavo", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    }))
}

/// The schemas that the document refers to.
#[derive(Default)]
struct Types(Vec<(String, RefOr<Schema>)>);

impl Types {
    fn inline<T: ToSchema>(&mut self) -> Value {
        T::schemas(&mut self.0);
        json!(T::schema())
    }

    fn named<T: ToSchema>(&mut self) -> Value {
        T::schemas(&mut self.0);
        self.0.push((T::name().into_owned(), T::schema()));
        json!({"$ref": format!("#/components/schemas/{}", T::name())})
    }
}
