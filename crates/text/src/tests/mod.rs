mod budgets;
mod dialects;
mod dsml;
mod elements;
mod flattening;
mod grammars;
mod harmony;
mod loading;
mod notations;
mod ordering;
mod parsing;
mod prompts;
mod reading;
mod schemas;
mod segments;
mod tiktoken;

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::{Delta, Dialect, TextModel, TextOptions, Tool};

/// Every dialect but Harmony, which has tests of its own.
fn with_think_tags() -> Vec<Dialect> {
    Dialect::ALL.into_iter().filter(|&dialect| dialect != Dialect::Harmony).collect()
}

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn mini(name: &str, options: TextOptions) -> TextModel {
    TextModel::load(&repository().join("tests/models").join(name), options).unwrap()
}

/// The mini DeepSeek with more added tokens.
fn with_tokens(spellings: &[&str], special: bool, options: TextOptions) -> TextModel {
    let (source, folder) = (repository().join("tests/models/deepseek-v3-mini"), tempfile::tempdir().unwrap());
    let mut tokenizer: serde_json::Value =
        serde_json::from_slice(&std::fs::read(source.join("tokenizer.json")).unwrap()).unwrap();
    let added = (629..).zip(spellings).map(|(id, content)| {
        json!({"id": id, "content": content, "special": special,
               "normalized": false, "lstrip": false, "rstrip": false, "single_word": false})
    });
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(added);
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    std::fs::copy(source.join("tokenizer_config.json"), folder.path().join("tokenizer_config.json")).unwrap();
    TextModel::load(folder.path(), options).unwrap()
}

fn deepseek() -> TextModel {
    mini("deepseek-v3-mini", TextOptions::default())
}

fn mixtral() -> TextModel {
    mini("mixtral-mini", TextOptions::default())
}

fn weather_tool() -> Tool {
    let parameters =
        json!({"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]});
    let description = Some("The temperature in a city.".into());
    Tool { name: "get_weather".into(), description, parameters: parameters.as_object().cloned(), ..Tool::default() }
}

fn content(text: &str) -> Delta {
    Delta::Content(text.into())
}

fn reasoning(text: &str) -> Delta {
    Delta::Reasoning(text.into())
}

fn call(name: &str, arguments: &str) -> [Delta; 2] {
    [Delta::Call(name.into()), Delta::Arguments(arguments.into())]
}
