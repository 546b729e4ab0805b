//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::response::Response;
use octavo_text::{Delta, ToolChoice};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::logprobs::ChatLogprobs;
use super::openai::{ChoiceStatus, CompletionFields, Envelope, PromptDetails};
use crate::choice::Output;
use crate::error::{ApiError, Result};
use crate::job::{Job, JobSpec};
use crate::reply::{Events, ReplyWriter, Usage, respond};
use crate::request::{Body, Call, Context, ConversationFields, Int, StructuredFields};

pub(crate) async fn create(call: Call) -> Result<Response> {
    respond::<ChatReply>(call).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct ChatFields {
    /// Outranks `max_tokens`. With neither, the reply may fill the context.
    max_completion_tokens: Option<Int>,
    logprobs: Option<bool>,
    /// Alternatives at each position; needs `logprobs`.
    top_logprobs: Option<Int>,
    /// True unless given.
    include_reasoning: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ChatChoice<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<AssistantMessage>,
    /// A stream's chunks have this in place of `message`.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<AssistantMessage>,
    logprobs: Option<ChatLogprobs<'a>>,
    #[serde(flatten)]
    status: ChoiceStatus,
}

#[derive(Default, Serialize, ToSchema)]
struct AssistantMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    /// The same as `reasoning`, under its older name.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<NewCall>,
}

/// In a stream, only a call's first piece has its id, type and name: clients join repeated strings.
#[derive(Default, Serialize, ToSchema)]
struct NewCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: CalledFunction,
}

#[derive(Default, Serialize, ToSchema)]
struct CalledFunction {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// JSON text.
    arguments: String,
}

pub(super) struct ChatReply {
    envelope: Envelope,
    echo: Option<String>,
    shows_reasoning: bool,
    /// OpenAI ends a call that was asked for by name with `stop`.
    named_call: bool,
    /// The calls in the request's messages.
    earlier_calls: usize,
    /// Each choice's calls so far.
    calls: Vec<usize>,
}

impl ReplyWriter for ChatReply {
    fn prepare(context: &Context, body: &mut Body) -> Result<Self> {
        context.check_tool_sizes(body)?;
        let chat = body.take::<ConversationFields>()?.into_chat()?;
        let own: ChatFields = body.take()?;
        let mut fields: CompletionFields = body.take()?;
        let answer =
            body.take::<StructuredFields>()?.answer(context, "response_format", fields.response_format.take())?;
        let alternatives = context.alternatives("top_logprobs", own.top_logprobs)?.unwrap_or(0);
        if alternatives > 0 && own.logprobs != Some(true) {
            return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
        }
        let last = chat.messages.last().filter(|last| fields.echo && last.role == "assistant");
        let echo = last.map(|last| last.content.clone());
        context.check_echo(echo.as_ref().map_or(0, String::len), context.samples(fields.n)?)?;
        let named_call = matches!(chat.tool_choice, ToolChoice::Named(_));
        let earlier_calls = chat.messages.iter().map(|message| message.tool_calls.len()).sum();

        let newer_limit = own.max_completion_tokens.map(|count| ("max_completion_tokens", count));
        let spec = JobSpec {
            n: fields.n,
            max_tokens: newer_limit.or(fields.max_tokens.map(|count| ("max_tokens", count))),
            logprobs: (own.logprobs == Some(true)).then_some(alternatives),
            prompt_logprobs: context.alternatives("prompt_logprobs", fields.prompt_logprobs)?,
            ..JobSpec::for_chat(context, "messages", chat, answer, fields.add_special_tokens == Some(true))?
        };
        let job = Job::new(context, body.take()?, spec)?;
        let calls = vec![0; job.choices()];
        let object = if job.stream { "chat.completion.chunk" } else { "chat.completion" };
        let envelope = Envelope::new(job, &fields, "chatcmpl", object)?;
        Ok(Self {
            envelope,
            echo,
            shows_reasoning: own.include_reasoning != Some(false),
            named_call,
            earlier_calls,
            calls,
        })
    }

    fn job(&self) -> &Arc<Job> {
        &self.envelope.job
    }

    fn whole(mut self, mut outputs: Vec<Output>, usage: Usage) -> Response {
        let messages: Vec<_> = outputs.iter_mut().map(|output| self.message(output)).collect();
        let choice = |(output, mut message): (&Output, AssistantMessage)| {
            message.role = Some("assistant");
            ChatChoice { message: Some(message), ..self.choice(output) }
        };
        let choices = outputs.iter().zip(messages).map(choice).collect();
        self.envelope.whole(choices, self.envelope.prompt_details(&outputs[0]), usage)
    }

    fn stream(&mut self, mut output: Output, usage: Usage, events: &mut Events) {
        if output.is_first {
            let role = AssistantMessage { role: Some("assistant"), content: Some(String::new()), ..Default::default() };
            let status = self.envelope.status(&Output { index: output.index, ..Output::default() });
            let choice = ChatChoice { message: None, delta: Some(role), logprobs: None, status };
            let before = Usage {
                completion: usage.completion - output.tokens.len(),
                reasoning: usage.reasoning - output.reasoning_tokens,
                ..usage
            };
            self.envelope.chunk(choice, self.envelope.prompt_details(&output), before, events);
        }
        let delta = Some(self.message(&mut output));
        self.envelope.chunk(ChatChoice { delta, ..self.choice(&output) }, PromptDetails::default(), usage, events);
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        self.envelope.close(usage, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        Envelope::fail(error, events);
    }
}

impl ChatReply {
    /// Moves the output's deltas into a message.
    fn message(&mut self, output: &mut Output) -> AssistantMessage {
        let mut message =
            AssistantMessage { content: self.echo.clone().filter(|_| output.is_first), ..Default::default() };
        let job = &self.envelope.job;
        let calls = &mut self.calls[output.index];
        for delta in output.deltas.drain(..) {
            match delta {
                Delta::Content(text) => *message.content.get_or_insert_default() += &text,
                Delta::Reasoning(text) if self.shows_reasoning => *message.reasoning.get_or_insert_default() += &text,
                Delta::Reasoning(_) => {}
                Delta::Call(name) => {
                    let dialect = job.served.text.tool_format();
                    let own_id = dialect.and_then(|dialect| dialect.own_call_id(&name, self.earlier_calls + *calls));
                    let function = CalledFunction { name: Some(name), arguments: String::new() };
                    let index = job.stream.then_some(*calls);
                    let id = Some(own_id.unwrap_or_else(|| job.new_call_id()));
                    message.tool_calls.push(NewCall { index, id, r#type: Some("function"), function });
                    *calls += 1;
                }
                Delta::Arguments(arguments) => match message.tool_calls.last_mut() {
                    Some(call) => call.function.arguments += &arguments,
                    None => {
                        let function = CalledFunction { name: None, arguments };
                        message.tool_calls.push(NewCall { index: Some(*calls - 1), function, ..NewCall::default() });
                    }
                },
            }
        }
        // Content is null only where something else took its place.
        if *calls == 0 && output.reasoning_tokens == 0 {
            message.content.get_or_insert_default();
        }
        message.reasoning_content.clone_from(&message.reasoning);
        message
    }

    /// A choice that still lacks its message.
    fn choice(&self, output: &Output) -> ChatChoice<'_> {
        let mut status = self.envelope.status(output);
        if status.finish_reason == Some("stop") && self.calls[output.index] > 0 && !self.named_call {
            status.finish_reason = Some("tool_calls");
        }
        let logprobs = self.job().request.sampling.logprobs.map(|_| self.envelope.speller().chat(&output.tokens));
        ChatChoice { message: None, delta: None, logprobs, status }
    }
}
