use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::repository;
use crate::Tokenizer;

const WORDS: [&str; 12] = ["<s>", "</s>", "<u>", "<u>x", "s><", "<", "u>", " ", "\n", "coins", "é", "\u{fdd0}"];

/// A mini model's tokenizer with more added tokens, each with one option set.
fn tokenizer(model: &str, added: &[(&str, &str)], normaliser: &Value, pre_tokeniser: &Value) -> Tokenizer {
    let file = repository().join("tests/models").join(model).join("tokenizer.json");
    let mut json: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    for (id, (content, option)) in (5000..).zip(added) {
        let mut token = json!({"id": id, "content": content});
        for name in ["special", "normalized", "lstrip", "rstrip", "single_word"] {
            token[name] = (name == *option).into();
        }
        json["added_tokens"].as_array_mut().unwrap().push(token);
    }
    for (key, value) in [("normalizer", normaliser), ("pre_tokenizer", pre_tokeniser)] {
        if !value.is_null() {
            json[key] = value.clone();
        }
    }
    let mut tokenizer = Tokenizer::new(&json.to_string(), None, false).unwrap();
    tokenizer.escape_control_tokens().unwrap();
    tokenizer
}

#[test]
fn a_chat_is_cut_at_its_turns_also_where_their_tokens_count_as_normalised() {
    let no_steps = json!({"type": "Sequence", "normalizers": []});
    let tokenizer = tokenizer("deepseek-v3-mini", &[("<u>", "normalized")], &no_steps, &Value::Null);
    let segments = Vec::from_iter(tokenizer.segments("Be brief.<u>Hi<｜Assistant｜></think>Hello"));
    assert_eq!(segments, ["Be brief.", "<u>Hi", "<｜Assistant｜>", "</think>Hello"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn segments_give_the_tokens_of_the_whole(
        model in select(&["deepseek-v3-mini", "mixtral-mini"][..]),
        added in prop::collection::btree_map(
            select(&["<u>", "<u>x", "s><", " \n"][..]),
            select(&["special", "normalized", "lstrip", "rstrip", "single_word"][..]),
            0..3,
        ),
        normaliser in select(vec![Value::Null, json!({"type": "NFC"}), json!({"type": "Prepend", "prepend": "▁"})]),
        pre_tokeniser in select(vec![
            Value::Null,
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}),
            json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true}),
        ]),
        texts in prop::collection::vec(prop::collection::vec(select(&WORDS[..]), 0..12), 20),
    ) {
        // The library cannot tokenise with this one at all.
        prop_assume!(added.get(" \n") != Some(&"lstrip"));
        let tokenizer = tokenizer(model, &Vec::from_iter(added), &normaliser, &pre_tokeniser);
        for text in texts.iter().map(|words| words.concat()) {
            let apart = tokenizer.segments(&text).flat_map(|segment| tokenizer.encode(segment, false).unwrap());
            prop_assert_eq!(Vec::from_iter(apart), tokenizer.encode(&text, false).unwrap(), "{:?}", text);
        }
    }
}
