//! Text to tokens, and each token to its bytes.

use std::borrow::Cow;

use llguidance::toktrie::TokTrie;
use serde::{Deserialize, Serialize};
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer};

use crate::control::{BREAK, ControlTokens};
use crate::segments::Segmenter;

pub type TokenId = u32;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TokenizerError(String);

impl TokenizerError {
    fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

/// Each token's bytes. A special token's follow a marker byte, as the grammar engine wants them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TokenTable(pub Vec<Vec<u8>>);

impl TokenTable {
    pub(crate) fn bytes(&self, token: TokenId) -> &[u8] {
        let bytes = self.0.get(token as usize).map_or(&[][..], Vec::as_slice);
        &bytes[usize::from(self.is_special(token))..]
    }

    fn is_special(&self, token: TokenId) -> bool {
        matches!(self.0.get(token as usize).map(Vec::as_slice), Some([TokTrie::SPECIAL_TOKEN_MARKER, _, ..]))
    }
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pub(crate) table: TokenTable,
    segmenter: Segmenter,
    bos: Option<TokenId>,
    /// `tokenizer_config.json` asks for a BOS, which `tokenizer.json` does not always add.
    adds_bos: bool,
    /// Set if clients' text is kept from spelling these.
    pub(crate) escaped: Option<ControlTokens>,
}

impl Tokenizer {
    pub(crate) fn new(json: &str, bos: Option<&str>, adds_bos: bool) -> Result<Self, TokenizerError> {
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(TokenizerError::new)?;
        inner.with_padding(None).with_truncation(None).map_err(TokenizerError::new)?;
        let json = serde_json::from_str(json).map_err(TokenizerError::new)?;
        let table = llguidance::token_bytes_from_tokenizer_json(&json).map(TokenTable).map_err(|error| {
            TokenizerError(format!("only byte-level and byte-fallback tokenizers are read: {error}"))
        })?;
        let segmenter = Segmenter::new(&inner).map_err(TokenizerError::new)?;
        Ok(Self { bos: bos.and_then(|text| inner.token_to_id(text)), inner, table, segmenter, adds_bos, escaped: None })
    }

    pub(crate) fn escape_control_tokens(&mut self) -> Result<(), TokenizerError> {
        let added = self.inner.get_added_tokens_decoder().into_values().map(|token| token.content);
        self.escaped = Some(ControlTokens::new(added).map_err(TokenizerError::new)?);
        Ok(())
    }

    /// With `add_special_tokens`, the result opens with a BOS if the model wants one, and never with a second.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>, TokenizerError> {
        let encoding = if self.escaped.is_some() && text.contains(BREAK) {
            self.encode_without_breaks(text, add_special_tokens)
        } else {
            self.inner.encode_fast(text, add_special_tokens)
        };
        let mut tokens = encoding.map_err(TokenizerError::new)?.get_ids().to_vec();
        if let Some(bos) = self.bos.filter(|_| add_special_tokens) {
            if tokens.starts_with(&[bos, bos]) {
                tokens.remove(0);
            } else if self.adds_bos && !tokens.starts_with(&[bos]) {
                tokens.insert(0, bos);
            }
        }
        Ok(tokens)
    }

    /// Cuts a text into parts whose tokens, end to end, are the whole's when no special tokens are added.
    pub fn segments<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        self.segmenter.split(text)
    }

    /// The library's own stages, with the breaks dropped once the control tokens have been found.
    fn encode_without_breaks(&self, text: &str, add_special_tokens: bool) -> tokenizers::Result<Encoding> {
        let inner = &self.inner;
        let mut pieces = inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        pieces.normalize(|piece| {
            piece.filter(|character| character != BREAK);
            Ok(())
        })?;
        if let Some(splitter) = inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| inner.get_model().tokenize(piece.get()))?;
        inner.post_process(pieces.into_encoding(None, 0, OffsetType::None)?, None, add_special_tokens)
    }

    /// Tokens whose bytes are just this ASCII text, one a character. Encoding it might put a space in front.
    pub(crate) fn spell(&self, text: &str) -> Vec<TokenId> {
        let token = |byte| self.table.0.iter().rposition(|bytes| *bytes == [byte]);
        text.bytes().filter_map(token).map(|token| token as TokenId).collect()
    }

    /// As [`Self::spell`], but in one token where the vocabulary has that.
    pub(crate) fn tokens_of(&self, text: &str) -> Vec<TokenId> {
        self.id_of(text).map_or_else(|| self.spell(text), |token| vec![token])
    }

    /// Decodes a whole text, which for some tokenizers drops a leading space. Replies go through a [`crate::ReplyReader`].
    pub fn decode(&self, tokens: &[TokenId], skip_special_tokens: bool) -> Result<String, TokenizerError> {
        self.inner.decode(tokens, skip_special_tokens).map_err(TokenizerError::new)
    }

    /// A token's bytes. An id that only pads the model's vocabulary has none.
    pub fn bytes(&self, token: TokenId) -> &[u8] {
        self.table.bytes(token)
    }

    /// One token by itself, with U+FFFD for a part of a character.
    pub fn text(&self, token: TokenId) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(token))
    }

    /// The token as the vocabulary spells it, such as `Ġthe`.
    pub fn spelling(&self, token: TokenId) -> String {
        self.inner.id_to_token(token).unwrap_or_default()
    }

    pub fn id_of(&self, spelling: &str) -> Option<TokenId> {
        self.inner.token_to_id(spelling)
    }

    pub(crate) fn is_special(&self, token: TokenId) -> bool {
        self.table.is_special(token)
    }
}
