use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::dialects::calls_and_results;
use super::elements::schemas;
use super::grammars::{Rig, schema};
use super::parsing::parse_with;
use super::prompts::{chat, published_prompter};
use super::{call, content, mini, reasoning, weather_tool, with_tokens};
use crate::dialect::Thinking;
use crate::dialect::harmony::MARKERS;
use crate::parse::Parser;
use crate::{
    Answer, BudgetStep, Chat, Delta, Dialect, Ending, Message, ReasoningBudget, ReasoningFormat, ReplyLayout,
    TextModel, TextOptions, Tool, ToolChoice,
};

const LAYOUT: ReplyLayout = ReplyLayout {
    thinking: Thinking::Channels,
    unopened: false,
    tools: Some(Dialect::Harmony),
    one_call: false,
    must_call: false,
};
const ANALYSIS: &str = "<|channel|>analysis<|message|>";
const NEXT: &str = "<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";

fn model() -> TextModel {
    let template = "{# <|channel|> <|message|> #}{{ messages[-1].content }} {{ reasoning_effort }}";
    with_tokens(&MARKERS, true, TextOptions { chat_template: Some(template.into()), ..TextOptions::default() })
}

#[track_caller]
fn parse(layout: ReplyLayout, text: &str) -> Vec<Delta> {
    parse_with(layout, &schemas(json!({})), text)
}

#[test]
fn channels_are_reasoning_content_and_calls() {
    let thought = format!("{ANALYSIS}Hm.{NEXT}");
    assert_eq!(parse(LAYOUT, &format!("{thought}{FINAL}Yes.<|return|>")), [reasoning("Hm."), content("Yes.")]);
    assert_eq!(parse(LAYOUT, &format!("{thought}{thought}{FINAL}Yes.")), [reasoning("Hm.\nHm."), content("Yes.")]);
    let [name, arguments] = call("f", r#"{"a": "<|end|><|start|>"}"#);
    for header in [
        "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
        " to=functions.f<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.f code<|message|> ",
        "<|channel|>commentary to=functions.f<|channel|>commentary<|message|>",
        "<|channel|>commentary<|channel|>commentary to=functions.f<|constrain|>json<|message|>",
        "<|start|>assistant<|channel|>commentary to=f<|message|>",
        "<|channel|>commentary to=functions.f json",
    ] {
        let text =
            format!(r#"{thought}<|channel|>commentary<|message|>Wait.{NEXT}{header}{{"a": "<|end|><|start|>"}}"#);
        assert_eq!(
            parse(LAYOUT, &text),
            [reasoning("Hm."), content("Wait."), name.clone(), arguments.clone()],
            "{header}"
        );
    }
    let two = Dialect::Harmony.syntax().write([("f", ""), ("g", "")]);
    assert_eq!(parse(LAYOUT, &two), [call("f", "{}"), call("g", "{}")].concat());
    assert_eq!(parse(ReplyLayout { one_call: true, ..LAYOUT }, &two), call("f", "{}"));
}

#[test]
fn a_malformed_reply_keeps_its_text() {
    let long = "word ".repeat(100);
    for (text, expected) in [
        ("Just text.", vec![content("Just text.")]),
        (&long, vec![content(&long)]),
        ("<|channel|>final Yes.", vec![content("Yes.")]),
        ("<|channel|>answer<|message|>Yes.<|end|>", vec![content("Yes.")]),
        ("<|channel|>final <|constrain|>json<|message|>{}", vec![content("{}")]),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Yes.", vec![reasoning("Hm."), content("Yes.")]),
        ("<|channel|>analysis Hm.<|end|>assistant<|channel|>final<|message|>Y", vec![reasoning("Hm."), content("Y")]),
        ("<|channel|>analysis<|message|>An <|end|> ends it <", vec![reasoning("An <|end|> ends it <")]),
        ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", vec![reasoning("1 + 1")]),
        ("<|channel|>commentary to=functions.f<|message|>a=1<|call|>", call("f", "a=1").into()),
    ] {
        assert_eq!(parse(LAYOUT, text), expected, "{text}");
    }
    let unwanted = "<|channel|>commentary to=functions.f<|message|>{}";
    assert_eq!(parse(ReplyLayout { tools: None, ..LAYOUT }, unwanted), [content("{}")]);
    for cut_short in [" to", "<|channel|>commentary to", "<|channel|>commentary to=functions.get_w"] {
        let (mut parser, mut deltas) = (Parser::new(LAYOUT, Default::default()), Vec::new());
        parser.push(cut_short, &mut deltas);
        parser.finish(false, &mut deltas);
        assert_eq!(deltas, [], "{cut_short}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn the_result_does_not_depend_on_how_the_text_is_cut(
        words in prop::collection::vec(select([&MARKERS[..], &[
            ANALYSIS, NEXT, FINAL, "assistant", "analysis", "commentary", "final", " to=functions.f", " to=", "f", " json",
            "{", "}", "\"", "<", "<|", " ", "\n", "é🙂", "éééééééééééééééééééééééééééééééééééééééééééééééééééééééééééé",
        ]].concat()), 0..24),
        one_call: bool,
        seed: u64,
    ) {
        let (layout, text) = (ReplyLayout { one_call, ..LAYOUT }, words.concat());
        let mut random = fastrand::Rng::with_seed(seed);
        let whole = parse(layout, &text);
        let (mut parser, mut deltas) = (Parser::new(layout, schemas(json!({}))), Vec::new());
        text.split_inclusive(|_| random.u8(..5) == 0).for_each(|piece| parser.push(piece, &mut deltas));
        parser.finish(true, &mut deltas);
        prop_assert_eq!(&deltas, &whole);
        for (index, _) in whole.iter().enumerate().filter(|(_, delta)| matches!(delta, Delta::Arguments(_))) {
            prop_assert!(matches!(whole[..index], [.., Delta::Call(_)]), "{whole:?}");
        }
    }
}

#[test]
fn an_answer_of_any_kind_binds_the_final_channel() {
    let tag = json!({"format": {"type": "json_schema", "json_schema": {"const": [1, 2]}}});
    for answer in [
        schema(json!({"items": {"enum": [1, 2]}, "type": "array", "uniqueItems": true})).unwrap(),
        Answer::Regex(r"\[1,2\]".into()),
        Answer::Choice(vec!["[1,2]".into()]),
        Answer::Grammar("start: \"[1,\" two \"]\"\ntwo: \"2\" // A comment".into()),
        Answer::Grammar("root ::= \"[1,2]\"".into()),
        Answer::StructuralTag(tag.as_object().cloned().unwrap()),
    ] {
        let rig = Rig::new(model(), Chat::default(), Some(answer.clone())).unwrap();
        let thought = format!("{ANALYSIS}Any {{text.{NEXT}");
        assert!(
            rig.takes(&format!("{FINAL}[1,2]")) && rig.takes(&format!("{thought}{thought}{FINAL}[1,2]")),
            "{answer:?}"
        );
        for wrong in [
            format!("{thought}{FINAL}[1,1]"),
            "[1,2]".into(),
            format!("{ANALYSIS}Hm."),
            format!("{ANALYSIS}Hm.{FINAL}No.{NEXT}{FINAL}[1,2]"),
            format!("<|channel|>commentary<|message|>Wait.{NEXT}{FINAL}[1,2]"),
        ] {
            assert!(!rig.takes(&wrong), "{answer:?} {wrong}");
        }
    }
}

#[test]
fn forced_and_strict_calls_are_bound() {
    let rig = |tool_choice, answer| {
        let tools = vec![Tool { strict: true, ..weather_tool() }];
        Rig::new(model(), Chat { tools, tool_choice, ..Chat::default() }, answer).unwrap()
    };
    let write = |city| Dialect::Harmony.syntax().write([("get_weather", &*json!({"city": city}).to_string())]);
    let (oslo, rome) = (format!("{ANALYSIS}Hm.{NEXT}{}", write("Oslo")), write("Rome"));
    let (prose, preamble) = (format!("{FINAL}Warm."), format!("<|channel|>commentary<|message|>Wait.{NEXT}{oslo}"));
    let smuggled = format!("{prose}{NEXT}{rome}");
    for (rig, takes_prose, takes_one) in [
        (rig(ToolChoice::Auto, None), true, true),
        (rig(ToolChoice::Auto, schema(json!({"const": 1}))), false, true),
        (rig(ToolChoice::Required, None), false, false),
        (rig(ToolChoice::Named("get_weather".into()), None), false, false),
    ] {
        assert!(rig.takes(&oslo) && !rig.takes(&rome) && !rig.takes(&smuggled));
        assert_eq!(
            [&prose, &preamble, &format!("{FINAL}1")].map(|it| rig.takes(it)),
            [takes_prose, takes_prose, takes_one]
        );
        assert_eq!(rig.read(&oslo)[1..], call("get_weather", r#"{"city":"Oslo"}"#));
    }
}

#[test]
fn a_budget_closes_the_analysis_and_chooses_the_channel_if_that_opens_again() {
    let tokenizer = model().tokenizer;
    let run = |must_call, limit, wishes: &str| {
        let mut budget = ReasoningBudget::new(tokenizer.clone(), ReplyLayout { must_call, ..LAYOUT }, limit).unwrap();
        let mut wishes = tokenizer.encode(wishes, false).unwrap().into_iter();
        let mut reply = Vec::new();
        loop {
            let tokens = match budget.step() {
                BudgetStep::Free(count) => wishes.by_ref().take(count).collect(),
                BudgetStep::Forced(token) => vec![token],
            };
            if tokens.is_empty() {
                return tokenizer.decode(&reply, false).unwrap();
            }
            tokens.iter().for_each(|&token| budget.accept(token));
            reply.extend(tokens);
        }
    };
    assert_eq!(run(false, 2, &format!("{ANALYSIS}12{FINAL}345")), format!("{ANALYSIS}12{NEXT}{FINAL}345"));
    assert_eq!(run(false, 0, &format!("{ANALYSIS}{FINAL}1")), format!("{ANALYSIS}{NEXT}{FINAL}1"));
    let within = format!("{ANALYSIS}1{NEXT}{ANALYSIS}2{NEXT}{FINAL}345");
    assert_eq!(run(false, 3, &within), within);
    let stubborn = format!("{ANALYSIS}1{ANALYSIS}");
    assert_eq!(run(false, 1, &stubborn), format!("{ANALYSIS}1{NEXT}{ANALYSIS}{NEXT}{FINAL}"));
    assert_eq!(run(true, 1, &stubborn), format!("{ANALYSIS}1{NEXT}{ANALYSIS}{NEXT}<|channel|>commentary"));
}

#[test]
fn a_call_ends_the_turn_and_the_flags_must_agree() {
    let model = model();
    assert!(["<|call|>", "<|return|>"].iter().all(|it| model.end_tokens.contains(&model.tokenizer.id_of(it).unwrap())));
    let named = TextOptions { reasoning: "openai_gptoss".parse().ok(), ..TextOptions::default() };
    assert_eq!(mini("mixtral-mini", named.clone()).tool_format(), "openai".parse().ok());
    let off =
        TextOptions { tool_format: Some(Dialect::Harmony), reasoning: Some(ReasoningFormat::Off), ..named.clone() };
    for options in [TextOptions { tool_format: Some(Dialect::Hermes), ..named }, off] {
        let error = TextModel::load(&super::repository().join("tests/models/mixtral-mini"), options).err().unwrap();
        assert!(error.to_string().contains("openai_gptoss go together; drop both flags"), "{error}");
    }
}

#[test]
fn an_effort_becomes_the_nearest_that_the_model_knows() {
    let model = model();
    let prompt = |variables: Value| {
        let chat = Chat { variables: variables.as_object().cloned().unwrap(), ..chat(&[("user", "a")]) };
        model.prompt(&chat).map_or_else(|error| error.to_string(), |prompt| prompt.text)
    };
    let efforts = ["none", "minimal", "low", "medium", "high", "max"].map(|it| prompt(json!({"reasoning_effort": it})));
    assert_eq!(efforts, ["a low", "a low", "a low", "a medium", "a high", "a high"]);
    assert_eq!([json!({}), json!({"thinking": false})].map(prompt), ["a medium", "a low"]);
    assert_eq!(prompt(json!({"reasoning_effort": 3})), "this model's effort is low, medium or high, and not 3");
}

#[test]
#[ignore = "needs ../shared/published"]
fn the_template_shows_every_call_with_its_result_and_they_read_back() {
    let prompter = published_prompter("gpt-oss-120b");
    let parameters = json!({"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}});
    let tool = Tool { name: "f".into(), parameters: parameters.as_object().cloned(), ..Tool::default() };
    let mut chat = Chat { tools: vec![tool], ..chat(&[("system", "Be brief."), ("user", "Q")]) };
    chat.messages.extend(calls_and_results(&[("a", "f", r#"{"n": 2}"#), ("b", "g", "")], &[("b", "G"), ("a", "F")]));
    (chat.messages[2].content, chat.messages[2].reasoning) = ("Wait.".into(), Some("Hm.".into()));
    let prompt = prompter.prompt(&chat).unwrap();
    assert_eq!(prompt.layout, LAYOUT);
    assert!(prompt.text.contains("n?: number, // default: 1,"), "{}", prompt.text);
    let turn = prompt.text.split_once("Q<|end|>").unwrap().1;
    assert_eq!(
        turn,
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>\
         <|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>\
         <|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}<|call|>\
         <|start|>functions.g to=assistant<|channel|>commentary<|message|>\"G\"<|end|>\
         <|start|>assistant to=functions.f<|channel|>commentary json<|message|>{\"n\": 2}<|call|>\
         <|start|>functions.f to=assistant<|channel|>commentary<|message|>\"F\"<|end|><|start|>assistant"
    );
    let ([g, of_g], [f, of_f]) = (call("g", "{}"), call("f", r#"{"n": 2}"#));
    let expected = [reasoning("Hm."), content("Wait."), g, of_g, content("\"G\""), f, of_f, content("\"F\"")];
    assert_eq!(parse(LAYOUT, turn), expected);

    chat.messages.push(Message::new("assistant", "It is"));
    chat.ending = Ending::Continue;
    let prompt = prompter.prompt(&chat).unwrap();
    assert!(prompt.text.ends_with("final<|message|>It is") && !prompt.text.contains("Hm."), "{}", prompt.text);
    assert!(prompt.text.contains("Wait.") && prompt.layout == ReplyLayout::default());
    let error = prompter.prompt(&Chat { tool_choice: ToolChoice::Required, ..chat }).unwrap_err();
    assert!(error.to_string().starts_with("this model cannot call a tool in a message that it continues"), "{error}");
}
