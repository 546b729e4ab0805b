use serde_json::json;

use super::{deepseek, repository};
use crate::{Chat, ChatError, LoadError, Message, TextModel, TextOptions};

/// A folder with these files and the mini DeepSeek's tokenizer, which here adds no BOS, as the real one's does not.
pub(super) fn load(files: &[(&str, &str)]) -> Result<TextModel, LoadError> {
    let folder = tempfile::tempdir().unwrap();
    let tokenizer = std::fs::read(repository().join("tests/models/deepseek-v3-mini/tokenizer.json")).unwrap();
    let mut tokenizer: serde_json::Value = serde_json::from_slice(&tokenizer).unwrap();
    tokenizer["post_processor"] = json!(null);
    tokenizer["truncation"] = json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    for (name, text) in [("tokenizer.json", &*tokenizer.to_string())].iter().chain(files) {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    TextModel::load(folder.path(), TextOptions::default())
}

fn greeting() -> Chat {
    Chat { messages: vec![Message::new("user", "hi")], ..Chat::default() }
}

#[test]
fn a_text_gets_one_bos_if_the_config_asks_and_never_two() {
    let config = r#"{"add_bos_token": true, "bos_token": {"content": "<｜begin▁of▁sentence｜>"}}"#;
    let plain = load(&[]).unwrap().tokenizer.encode("1234", true).unwrap();
    assert_eq!(plain.len(), 4);
    for model in [load(&[("tokenizer_config.json", config)]).unwrap(), deepseek()] {
        assert_eq!(model.tokenizer.encode("1234", false).unwrap(), plain);
        for text in ["1234", "<｜begin▁of▁sentence｜>1234"] {
            assert_eq!(model.tokenizer.encode(text, true).unwrap(), [&[0], &plain[..]].concat());
        }
    }
}

#[test]
fn files_read_the_same_with_a_bom_crlf_and_other_spellings() {
    let model = load(&[
        ("tokenizer_config.json", "\u{feff}{\r\n\"eos_token\": \"<think>\", \"model_max_length\": 1e30\r\n}"),
        ("config.json", "\u{feff}{\"eos_token_id\": 1.0}"),
        ("generation_config.json", r#"{"eos_token_id": [1, 7], "temperature": 6e-1, "top_k": 20.0, "top_p": null}"#),
        ("chat_template.jinja", "\u{feff}{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n"),
    ])
    .unwrap();
    assert_eq!(model.end_tokens, [4, 1, 7]);
    assert_eq!((model.sampling_defaults.temperature, model.sampling_defaults.top_k), (Some(0.6), Some(20.0)));
    assert_eq!(model.prompt(&greeting()).unwrap().text, "hi\n");
}

#[test]
fn a_named_template_serves_requests_with_tools() {
    let templates = json!({"chat_template": [
        {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
        {"name": "default", "template": "plain"},
    ]});
    let model = load(&[("tokenizer_config.json", &templates.to_string())]).unwrap();
    assert_eq!(model.prompt(&greeting()).unwrap().text, "plain");
    assert_eq!(model.prompt(&Chat { tools: vec![super::weather_tool()], ..greeting() }).unwrap().text, "get_weather");
}

#[test]
fn a_base_model_loads_and_refuses_chats() {
    assert!(matches!(load(&[]).unwrap().prompt(&greeting()), Err(ChatError::NoTemplate)));
}

#[test]
fn a_broken_file_is_named() {
    for (name, text, named) in [
        ("tokenizer.json", "{}", "tokenizer.json"),
        ("tokenizer_config.json", "{", "tokenizer_config.json"),
        ("generation_config.json", r#"{"eos_token_id": -1}"#, "generation_config.json"),
        ("generation_config.json", r#"{"temperature": "warm"}"#, "generation_config.json: `temperature`"),
        ("tokenizer_config.json", r#"{"add_bos_token": "true"}"#, "tokenizer_config.json: `add_bos_token`"),
        ("tokenizer_config.json", "[]", "tokenizer_config.json: not a JSON object"),
        ("chat_template.jinja", "{% if %}", "chat template"),
    ] {
        let error = load(&[(name, text)]).err().unwrap().to_string();
        assert!(error.contains(named), "{error}");
    }
}
