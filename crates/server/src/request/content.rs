//! A message's content, as OpenAI's APIs spell it.

use std::fmt::Display;

use serde::Deserialize;
use utoipa::ToSchema;

use super::refuse_content;
use crate::error::{ApiError, Result};

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of text parts")]
pub(crate) enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub(crate) enum Part {
    Bare(String),
    Text {
        #[serde(alias = "refusal")]
        text: String,
    },
    Thinking {
        thinking: Thinking,
    },
    /// Refused by name.
    Other {
        r#type: String,
    },
}

/// vLLM's clients send a string, and Mistral's a list.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub(crate) enum Thinking {
    Text(String),
    Parts(Vec<ThinkingPart>),
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct ThinkingPart {
    text: String,
}

impl Content {
    /// All the parts, a line each.
    pub(crate) fn into_text(self, field: impl Display) -> Result<String> {
        Ok(self.into_parts(&field)?.into_iter().map(|(_, text)| text).collect::<Vec<_>>().join("\n"))
    }

    /// An assistant's text, and its reasoning.
    pub(crate) fn into_reply(self, field: impl Display) -> Result<(String, Option<String>)> {
        let (mut texts, mut thoughts) = (Vec::new(), Vec::new());
        for (is_thinking, text) in self.into_parts(&field)? {
            if is_thinking { thoughts.push(text) } else { texts.push(text) }
        }
        Ok((texts.join("\n"), (!thoughts.is_empty()).then(|| thoughts.join("\n"))))
    }

    fn into_parts(self, field: &dyn Display) -> Result<Vec<(bool, String)>> {
        let read = |part| match part {
            Part::Bare(text) | Part::Text { text } => Ok((false, text)),
            Part::Thinking { thinking: Thinking::Text(text) } => Ok((true, text)),
            Part::Thinking { thinking: Thinking::Parts(parts) } => {
                Ok((true, parts.into_iter().map(|part| part.text).collect()))
            }
            Part::Other { r#type } if r#type.ends_with("text") => {
                Err(ApiError::invalid(field, format!("a part of type `{type}` needs a string as its `text`")))
            }
            Part::Other { r#type } => Err(refuse_content(field, &r#type)),
        };
        match self {
            Self::Text(text) => Ok(vec![(false, text)]),
            Self::Parts(parts) => parts.into_iter().map(read).collect(),
        }
    }
}
