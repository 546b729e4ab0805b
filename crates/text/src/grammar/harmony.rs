//! Grammars for Harmony. One binds every header, the call and the answer. The text of the other messages is free, and
//! is kept from the grammar, which sees those messages as empty.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::lark::{Calls, Lark};
use super::{Answer, GrammarError, Mask};
use crate::dialect::harmony::{ANALYSIS, CHANNEL, COMMENTARY, CONSTRAIN, END, FINAL, MESSAGE, ROLE, START};
use crate::dialect::{Dialect, ReplyLayout};
use crate::tokenizer::TokenId;
use crate::{Chat, TextModel};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Channels {
    /// The markers that only a header may hold.
    in_header: [TokenId; 4],
    pub message: TokenId,
    pub end: TokenId,
    /// The grammar binds a call, and no answer.
    answer_is_free: bool,
}

/// What a header opens.
pub(super) enum Body {
    /// Free text, which another message must follow.
    Aside,
    FreeAnswer,
    Bound,
}

impl Channels {
    pub(super) fn grammar(
        chat: &Chat,
        layout: ReplyLayout,
        answer: Option<&Answer>,
        model: &TextModel,
    ) -> Result<(Lark, Self), GrammarError> {
        let token = |marker: &str| {
            let missing = || GrammarError(format!("needs Harmony's {marker}, which this model's tokenizer lacks"));
            model.tokenizer.id_of(marker).ok_or_else(missing)
        };
        let in_header @ [start, channel, _, message] =
            [token(START)?, token(CHANNEL)?, token(CONSTRAIN)?, token(MESSAGE)?];
        let (end, answer_is_free) = (token(END)?, answer.is_none() && !layout.must_call);
        let header = |name: &str| format!("<[{channel}]> {} <[{message}]>", json!(name));

        let mut last = Vec::from_iter(layout.tools.map(|_| "call".to_owned()));
        let mut lark = match layout.tools {
            Some(_) => Calls::new(chat, Dialect::Harmony.syntax(), &model.tokenizer).into_rules(),
            None => Lark::default(),
        };
        if !layout.must_call {
            let answer =
                answer.map(|answer| lark.nested_answer(answer, &[FINAL, MESSAGE].concat(), model)).transpose()?;
            last.push(format!("{} {}", header(FINAL), answer.unwrap_or_default()));
        }
        // Commentary is content, so it has a place only where that is free.
        let preamble = if answer_is_free { format!(" | {}", header(COMMENTARY)) } else { String::new() };
        lark.define("aside", &format!("({}{preamble}) <[{end}]> <[{start}]> {}", header(ANALYSIS), json!(ROLE)));
        lark.define("start", &format!("aside* ({})", last.join(" | ")));
        Ok((lark, Self { in_header, message, end, answer_is_free }))
    }

    /// `header` is the text before a `<|message|>`, which the grammar has taken.
    pub(super) fn body_after(&self, header: &[u8]) -> Body {
        match () {
            () if [ANALYSIS, COMMENTARY].iter().any(|channel| header.ends_with(channel.as_bytes())) => Body::Aside,
            () if header.ends_with(FINAL.as_bytes()) && self.answer_is_free => Body::FreeAnswer,
            () => Body::Bound,
        }
    }

    /// Free text may hold no marker by which the parser would find a message that the grammar has not seen.
    pub(super) fn restrict(&self, allowed: &Mask, may_end_message: bool) -> Mask {
        let mut allowed = allowed.to_vec();
        for token in self.in_header.into_iter().chain((!may_end_message).then_some(self.end)) {
            allowed.get_mut(token as usize / 32).into_iter().for_each(|bits| *bits &= !(1 << (token % 32)));
        }
        allowed.into()
    }
}
