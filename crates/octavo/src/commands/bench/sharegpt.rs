//! Reads conversations in ShareGPT's format.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// A text's length in tokens is estimated, since the client has no tokenizer.
const BYTES_A_TOKEN: usize = 4;

pub(super) struct Exchange {
    pub(super) question: String,
    pub(super) answer_tokens: usize,
}

#[derive(Deserialize)]
struct Record {
    conversations: Vec<Turn>,
}

#[derive(Deserialize)]
struct Turn {
    value: String,
}

/// Each conversation, up to its first exchange that is outside the lengths that vLLM's benchmark keeps.
pub(super) fn read(path: &Path) -> Result<Vec<Vec<Exchange>>> {
    let name = path.display();
    let records: Vec<Record> = serde_json::from_str(&crate::read_text(path)?).with_context(|| {
        format!(r#"{name} is not ShareGPT's format, [{{"conversations": [{{"value": "..."}}, ...]}}, ...]"#)
    })?;
    let conversations: Vec<_> = records.into_iter().map(exchanges).filter(|it| !it.is_empty()).collect();
    ensure!(!conversations.is_empty(), "{name} has no conversation whose first two turns have from 4 to 1,024 tokens");
    Ok(conversations)
}

fn exchanges(record: Record) -> Vec<Exchange> {
    let mut turns = record.conversations.into_iter().map(|turn| turn.value);
    let next = || {
        let (question, answer) = (turns.next()?, turns.next()?);
        let [question_tokens, answer_tokens] = [&question, &answer].map(|text| text.len().div_ceil(BYTES_A_TOKEN));
        let fits = (4..=1024).contains(&question_tokens) && (4..=2048 - question_tokens).contains(&answer_tokens);
        fits.then_some(Exchange { question, answer_tokens })
    };
    std::iter::from_fn(next).collect()
}
