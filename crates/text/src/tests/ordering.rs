//! Conversations in any order, on every published or built-in template.

use fastrand::Rng;

use super::prompts::{chat, prompter, published, published_prompter};
use super::weather_tool;
use crate::chat::Prompter;
use crate::{Chat, Message, ToolCall, built_in_templates};

fn every_published_prompter() -> Vec<(String, Prompter)> {
    let shelves = [published(), published().with_file_name("published-families")];
    let folders = shelves.iter().flat_map(|shelf| shelf.read_dir().unwrap()).map(|entry| entry.unwrap());
    let load = |folder: std::fs::DirEntry| {
        let source = std::fs::read_to_string(folder.path().join("chat_template.jinja")).ok()?;
        Some((folder.file_name().into_string().unwrap(), prompter(&source)))
    };
    folders.filter_map(load).chain(built_in_templates().map(|(name, source)| (name.into(), prompter(source)))).collect()
}

/// Each piece of text is a word that stands nowhere else.
fn random_chat(rng: &mut Rng, has_tools: bool) -> Chat {
    let roles = ["system", "developer", "user", "user", "assistant", "assistant", "tool", "ipython"];
    let mut messages = Vec::new();
    for index in 0..rng.usize(1..9) {
        let mut message = Message::new(rng.choice(roles).unwrap(), format!("text{index}x"));
        message.tool_call_id = ["tool", "ipython"].contains(&&*message.role).then(|| "stray".into());
        let calls = if has_tools && message.role == "assistant" { rng.usize(0..3) } else { 0 };
        let mut results = Vec::new();
        for number in 0..calls {
            let id = format!("call{index}{number}");
            let arguments = format!(r#"{{"city": "city{index}{number}x"}}"#);
            message.tool_calls.push(ToolCall { id: id.clone(), name: "get_weather".into(), arguments });
            if rng.u8(..5) > 0 {
                let result = Message::new("tool", format!("result{index}{number}x"));
                results.push(Message { tool_call_id: Some(id), ..result });
            }
        }
        messages.push(message);
        messages.extend(results);
    }
    Chat { messages, tools: Vec::from_iter(has_tools.then(weather_tool)), ..Chat::default() }
}

fn words(message: &Message) -> impl Iterator<Item = &str> {
    let cities = message.tool_calls.iter().map(|call| call.arguments.split('"').nth(3).unwrap());
    [&*message.content].into_iter().chain(cities)
}

#[test]
#[ignore = "needs ../shared/published"]
fn any_conversation_is_taken_whole_and_its_earlier_prompts_stay_prefixes() {
    let prompters = every_published_prompter();
    assert!(prompters.len() >= 28, "only {} templates were found", prompters.len());
    for (name, prompter) in &prompters {
        for seed in 0..60 {
            let rng = &mut Rng::with_seed(seed);
            let has_tools = prompter.dialect.is_some() && rng.bool();
            let whole = random_chat(rng, has_tools);
            let render = |length: usize| {
                let chat = Chat { messages: whole.messages[..length].to_vec(), ..whole.clone() };
                let prompt = prompter.prompt(&chat).unwrap_or_else(|error| panic!("{name}: {error}\n{chat:?}")).text;
                for word in chat.messages.iter().flat_map(words) {
                    assert_eq!(prompt.matches(word).count(), 1, "{name}, seed {seed}: {word} in\n{prompt}");
                }
                prompt
            };
            let last = render(whole.messages.len());
            let places = whole.messages.iter().map(|message| last.find(&message.content));
            assert!(places.is_sorted(), "{name}, seed {seed}: out of order in\n{last}");

            let opening = whole.messages.iter().take_while(|message| ["system", "developer"].contains(&&*message.role));
            for length in opening.count() + 1..whole.messages.len() {
                let (earlier, newest) = (render(length), &whole.messages[length - 1]);
                if newest.role == "assistant" {
                    continue;
                }
                // What closes the newest turn may change, if more text joins it.
                let end = earlier.find(&newest.content).unwrap() + newest.content.len();
                // Mistral's models are trained with their tools before the user's last turn, wherever that is.
                let kept = &earlier[..earlier.find("[AVAILABLE_TOOLS]").unwrap_or(end)];
                assert!(last.starts_with(kept), "{name}, seed {seed}:\n{earlier}\nis no prefix of\n{last}");
            }
        }
    }
}

#[test]
#[ignore = "needs ../shared/published"]
fn turns_are_joined_only_where_the_template_needs_it() {
    let render = |name, messages| published_prompter(name).prompt(&chat(messages)).unwrap().text;
    let mixtral = "Mixtral-8x7B-Instruct-v0.1";
    assert_eq!(render(mixtral, &[("user", "a"), ("system", "b")]), "<s> [INST] a\n\nb [/INST]");
    assert_eq!(render(mixtral, &[("user", "a"), ("user", "b")]), "<s> [INST] a\n\nb [/INST]");
    assert_eq!(
        render(mixtral, &[("system", "a"), ("developer", "b"), ("user", "c")]),
        "<s> [INST] a\n\nb\n\nc [/INST]"
    );

    let deepseek = "DeepSeek-V3.1";
    assert_eq!(render(deepseek, &[("user", "a"), ("user", "b")]), "<s><｜User｜>a<｜User｜>b<｜Assistant｜></think>");
    assert_eq!(
        render(deepseek, &[("system", "a"), ("user", "b"), ("assistant", "c"), ("system", "d")]),
        "<s>a<｜User｜>b<｜Assistant｜></think>c<｜end▁of▁sentence｜><｜User｜>d<｜Assistant｜></think>"
    );
    assert!(render("Qwen3-30B-A3B", &[("user", "a"), ("system", "b")]).contains("<|im_start|>system\nb"));
}
