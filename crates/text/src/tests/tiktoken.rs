use std::fs;

use serde_json::Value;

use super::{mini, repository};
use crate::{TextModel, TextOptions, TokenId};

#[test]
fn tokens_are_tiktoken_s() {
    let tokenizer = mini("tiktoken", TextOptions::default()).tokenizer;
    let cases = fs::read_to_string(repository().join("tests/models/tiktoken/texts.jsonl")).unwrap();
    assert!(cases.lines().count() >= 150);
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let text = case["text"].as_str().unwrap();
        let tokens: Vec<TokenId> = serde_json::from_value(case["tokens"].clone()).unwrap();
        assert_eq!(tokenizer.encode(text, false).unwrap(), tokens, "{text:?}");
        assert_eq!(tokenizer.decode(&tokens, false).unwrap(), text);
        assert_eq!(Vec::from_iter(tokens.iter().flat_map(|&token| tokenizer.bytes(token)).copied()), text.as_bytes());
    }
    let markers = tokenizer.encode("[BOS]<|tool_call_begin|><|reserved_token_658|>", true).unwrap();
    assert_eq!(markers, [657, 668, 658]);
    assert_eq!(tokenizer.decode(&markers, true).unwrap(), "<|tool_call_begin|>");
}

#[test]
fn a_broken_vocabulary_is_refused_with_its_fault() {
    let read = |name| fs::read_to_string(repository().join("tests/models/tiktoken").join(name)).unwrap();
    let (ranks, config) = (read("tiktoken.model"), read("tokenizer_config.json"));
    let first = |lines| String::from_iter(ranks.split_inclusive('\n').take(lines));
    for (ranks, config, fault) in [
        (
            first(3) + "!! 3\n",
            config.clone(),
            "tiktoken.model: line 4 must be a new token in base64, a space and the rank 3",
        ),
        (first(3) + "YWJj 7\n", config.clone(), "tiktoken.model: line 4 must be"),
        (first(200), config.clone(), "tiktoken.model: there is no token for the byte"),
        (first(300), config.clone(), "tiktoken.model: has 300 tokens, but tokenizer_config.json names 657"),
        (first(657), config.replace("TikToken", "Other"), "tokenizer_class is \"OtherTokenizer\""),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tiktoken.model"), ranks).unwrap();
        fs::write(folder.path().join("tokenizer_config.json"), config).unwrap();
        let error = TextModel::load(folder.path(), TextOptions::default()).err().unwrap().to_string();
        assert!(error.contains(fault), "{error}");
    }
}
