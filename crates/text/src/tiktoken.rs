//! Kimi's `tiktoken.model`, restated as the `tokenizer.json` that gives the same tokens.

use std::collections::HashMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};

/// So many ids follow the ranks, named or not.
const SPECIAL_IDS: usize = 256;

/// Each token's bytes, and its rank, which is also its id.
pub(crate) struct Ranks(HashMap<Vec<u8>, usize>);

impl Ranks {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let mut ranks = HashMap::new();
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.is_empty()) {
            let entry =
                line.split_once(' ').and_then(|(token, rank)| STANDARD.decode(token).ok().zip(rank.parse().ok()));
            let next = ranks.len();
            match entry {
                Some((token, rank)) if rank == next && !token.is_empty() && !ranks.contains_key(&token) => {
                    ranks.insert(token, rank);
                }
                _ => return Err(format!("line {number} must be a new token in base64, a space and the rank {next}")),
            }
        }
        match (0..=u8::MAX).find(|byte| !ranks.contains_key(&[*byte][..])) {
            Some(byte) => Err(format!("there is no token for the byte {byte:#04x}, so the file is incomplete")),
            None => Ok(Self(ranks)),
        }
    }

    /// `named` is `added_tokens_decoder` of `tokenizer_config.json`.
    pub(crate) fn to_tokenizer_json(&self, named: &Value) -> Result<String, String> {
        let special_ids = self.0.len()..self.0.len() + SPECIAL_IDS;
        let mut ids = named.as_object().into_iter().flat_map(Map::keys);
        if let Some(id) = ids.find(|id| !id.parse().is_ok_and(|id| special_ids.contains(&id))) {
            let ranks = self.0.len();
            return Err(format!(
                "has {ranks} tokens, but tokenizer_config.json names {id}, which is not among the next {SPECIAL_IDS} ids"
            ));
        }
        let added = special_ids.map(|id| {
            let token = &named[id.to_string()];
            let content = token["content"].as_str().map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned);
            json!({"id": id, "content": content, "special": token["special"] != false,
                   "normalized": false, "lstrip": false, "rstrip": false, "single_word": false})
        });

        let mut tokens = Vec::from_iter(&self.0);
        tokens.sort_unstable_by_key(|&(_, rank)| rank);
        let alphabet = alphabet();
        let spell = |bytes: &[u8]| bytes.iter().map(|&byte| alphabet[usize::from(byte)]).collect::<String>();
        let vocab: Map<_, _> = tokens.iter().map(|&(token, &rank)| (spell(token), rank.into())).collect();
        let halves = tokens.iter().filter_map(|(token, _)| self.last_merge(token));
        let merges: Vec<_> = halves.map(|(left, right)| [spell(left), spell(right)]).collect();

        let split = json!({"type": "Split", "pattern": {"Regex": pattern()}, "behavior": "Isolated", "invert": false});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let mut tokenizer = json!({
            "added_tokens": Vec::from_iter(added),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
            "decoder": bytes,
            "model": {"type": "BPE", "ignore_merges": true, "merges": merges},
        });
        tokenizer["model"]["vocab"] = vocab.into();
        Ok(tokenizer.to_string())
    }

    /// tiktoken lists no merges: it joins whichever neighbours make the token of least rank. Wherever that yields this
    /// token, it takes the same steps as on the token alone, so one pair of halves is all that can ever make it.
    fn last_merge<'a>(&self, token: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let mut cuts = Vec::from_iter(0..=token.len());
        while cuts.len() > 3 {
            let pairs = cuts.windows(3).zip(1..);
            let (_, cut) = pairs.filter_map(|(at, cut)| Some((self.0.get(&token[at[0]..at[2]])?, cut))).min()?;
            cuts.remove(cut);
        }
        (cuts.len() == 3).then(|| token.split_at(cuts[1]))
    }
}

/// How a text is cut before merging. A checkpoint has this only in its Python code.
fn pattern() -> String {
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let word = |letters: String| format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
    let words = [word(format!("{upper}*{lower}+")), word(format!("{upper}+{lower}*"))].join("|");
    [r"\p{Han}+", &words, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"].join("|")
}

/// The character for each byte in a byte-level vocabulary: itself if it is visible, or else the next from U+0100 on.
fn alphabet() -> Vec<char> {
    let mut stand_ins = '\u{100}'..;
    let spell = |byte| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => Some(char::from(byte)),
        _ => stand_ins.next(),
    };
    (0..=u8::MAX).filter_map(spell).collect()
}
