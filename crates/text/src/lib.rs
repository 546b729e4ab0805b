//! Everything between text and tokens.
//!
//! On the way in, a [`Chat`] goes through the model's template and the [`Tokenizer`]. On the way out, a [`ReplyReader`]
//! turns tokens into reasoning, content and tool calls, and a [`Constraint`] says which token may come next.

mod bad_words;
mod budget;
mod chat;
mod control;
mod dialect;
mod files;
mod grammar;
mod json_schema;
mod offsets;
mod parse;
mod reader;
mod segments;
mod template;
#[cfg(test)]
mod tests;
mod tiktoken;
mod tokenizer;

use std::path::Path;
use std::sync::Arc;

pub use bad_words::BadWords;
pub use budget::{BudgetStep, ReasoningBudget};
pub use chat::built_in::built_in_templates;
pub use chat::{Chat, ChatError, Ending, Message, Prompt, Tool, ToolCall, ToolChoice};
pub use dialect::{Dialect, ReasoningFormat, ReplyLayout};
pub use files::{LoadError, SamplingDefaults};
pub use grammar::{Answer, Constraint, Grammar, GrammarError, GrammarSetup, Grammars, JsonWhitespace, lark_to_regex};
pub use offsets::{ReplyOffsets, prompt_offsets};
pub use parse::{Delta, ToolSchemas};
pub use reader::{ReaderOptions, ReplyReader};
pub use tokenizer::{TokenId, Tokenizer, TokenizerError};

use chat::Prompter;
use chat::built_in::template_for;
use dialect::harmony;
use files::TextFiles;

/// What a user may set in place of what the checkpoint says.
#[derive(Clone, Debug)]
pub struct TextOptions {
    /// Jinja source.
    pub chat_template: Option<String>,
    pub tool_format: Option<Dialect>,
    pub reasoning: Option<ReasoningFormat>,
    pub json_whitespace: JsonWhitespace,
    /// The work that one rendering may do: a unit is an instruction, or 64 bytes of text.
    pub max_template_work: u64,
    /// The spelling of a control token in a client's text stays text.
    pub escape_control_tokens: bool,
}

impl Default for TextOptions {
    fn default() -> Self {
        Self {
            chat_template: None,
            tool_format: None,
            reasoning: None,
            json_whitespace: JsonWhitespace::Free,
            max_template_work: 20_000_000,
            escape_control_tokens: false,
        }
    }
}

/// The text side of one checkpoint.
pub struct TextModel {
    pub tokenizer: Arc<Tokenizer>,
    /// Every token that ends a reply.
    pub end_tokens: Vec<TokenId>,
    pub sampling_defaults: SamplingDefaults,
    json_whitespace: JsonWhitespace,
    /// None for a base model, which has no chat template.
    prompter: Option<Prompter>,
}

impl TextModel {
    /// Reads the tokenizer, the chat template and the generation settings in a checkpoint's folder.
    pub fn load(folder: &Path, options: TextOptions) -> Result<Self, LoadError> {
        let files = TextFiles::read(folder)?;
        let mut tokenizer = files.tokenizer()?;
        if options.escape_control_tokens {
            tokenizer.escape_control_tokens().map_err(|error| LoadError::new("the control tokens", error))?;
        }
        let tokenizer = Arc::new(tokenizer);
        let templates = match &options.chat_template {
            Some(source) => Some((source.clone(), None)),
            None => files.templates()?.or_else(|| Some((files.architectures().find_map(template_for)?.into(), None))),
        };
        let prompter = templates.map(|(default, for_tools)| {
            let has_token = |text: &str| tokenizer.id_of(text).is_some();
            Prompter::new(&default, for_tools.as_deref(), files.special_tokens(), has_token, &options)
        });
        let prompter = prompter.transpose()?;
        let mut end_tokens = files.end_tokens(&tokenizer)?;
        if prompter.as_ref().is_some_and(|prompter| prompter.dialect == Some(Dialect::Harmony)) {
            // GPT-OSS's configs do not all say that a call ends the turn.
            let ends = [harmony::RETURN, harmony::CALL].map(|marker| tokenizer.id_of(marker));
            end_tokens.extend(ends.map(|end| end.filter(|end| !end_tokens.contains(end))).into_iter().flatten());
        }
        Ok(Self {
            end_tokens,
            sampling_defaults: files.sampling_defaults()?,
            json_whitespace: options.json_whitespace,
            prompter,
            tokenizer,
        })
    }

    pub fn prompt(&self, chat: &Chat) -> Result<Prompt, ChatError> {
        let prompter = self.prompter.as_ref().ok_or(ChatError::NoTemplate)?;
        let Some(control_tokens) = &self.tokenizer.escaped else { return prompter.prompt(chat) };
        let mut chat = chat.clone();
        control_tokens.escape_chat(&mut chat);
        prompter.prompt(&chat)
    }

    /// What the reader of the chat's reply must know of its tools, which for most dialects is nothing.
    pub fn tool_schemas(&self, chat: &Chat) -> ToolSchemas {
        let is_needed = self.tool_format().is_some_and(|it| it == Dialect::Harmony || it.syntax().parameters.is_some());
        let schema = |tool: &Tool| (tool.name.clone(), Arc::new(tool.parameters.clone().unwrap_or_default()));
        ToolSchemas(Arc::new(chat.tools.iter().filter(|_| is_needed).map(schema).collect()))
    }

    /// Whether the chat template reads `reasoning_effort`.
    pub fn reads_effort(&self) -> bool {
        self.prompter.as_ref().is_some_and(|prompter| prompter.reads_effort)
    }

    pub fn tool_format(&self) -> Option<Dialect> {
        self.prompter.as_ref()?.dialect
    }
}
