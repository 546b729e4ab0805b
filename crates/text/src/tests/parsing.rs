use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::elements::schemas;
use super::{call, content, reasoning, with_think_tags};
use crate::dialect::Thinking;
use crate::parse::Parser;
use crate::{Delta, Dialect, ReplyLayout, ToolSchemas};

fn tools() -> ToolSchemas {
    schemas(json!({"properties": {"long": {"type": "string"}}}))
}

fn parse_pieces<'a>(layout: ReplyLayout, tools: &ToolSchemas, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Delta> {
    let mut parser = Parser::new(layout, tools.clone());
    let mut deltas = Vec::new();
    pieces.into_iter().for_each(|piece| parser.push(piece, &mut deltas));
    parser.finish(true, &mut deltas);
    deltas
}

#[track_caller]
fn parse(layout: ReplyLayout, text: &str) -> Vec<Delta> {
    parse_with(layout, &tools(), text)
}

/// Parses the text twice: whole, and a character at a time.
#[track_caller]
pub(super) fn parse_with(layout: ReplyLayout, tools: &ToolSchemas, text: &str) -> Vec<Delta> {
    let whole = parse_pieces(layout, tools, [text]);
    assert_eq!(parse_pieces(layout, tools, text.split_inclusive(|_| true)), whole);
    whole
}

pub(super) fn calling(dialect: Dialect) -> ReplyLayout {
    ReplyLayout { tools: Some(dialect), ..ReplyLayout::default() }
}

fn thinking(thinking: Thinking) -> ReplyLayout {
    ReplyLayout { thinking, ..ReplyLayout::default() }
}

#[test]
fn reasoning_runs_to_its_closing_tag() {
    let split = [reasoning("abc def"), content("xyz")];
    assert_eq!(parse(thinking(Thinking::Already), "abc def</think>xyz"), split);
    assert_eq!(parse(thinking(Thinking::Already), "<think>abc def</think>xyz"), split);
    assert_eq!(parse(thinking(Thinking::Maybe), "<think>abc def</think>xyz"), split);
    assert_eq!(parse(thinking(Thinking::Already), "cut short</thi"), [reasoning("cut short</thi")]);
    assert_eq!(parse(thinking(Thinking::Maybe), "<thin> is <think>"), [content("<thin> is <think>")]);
    assert_eq!(parse(thinking(Thinking::Never), "<think>a</think>"), [content("<think>a</think>")]);
}

#[test]
fn a_call_in_reasoning_counts_only_if_the_turn_ends_with_that_open() {
    for dialect in with_think_tags().into_iter().filter(|&dialect| dialect != Dialect::Llama) {
        let layout = ReplyLayout { thinking: Thinking::Already, ..calling(dialect) };
        let text = format!("Hm. {}", dialect.syntax().write([("f", r#"{"a": 1}"#)]));
        let [name, arguments] = call("f", r#"{"a": 1}"#);
        assert_eq!(parse(layout, &text), [reasoning("Hm. "), name, arguments], "{dialect:?}");
        assert_eq!(parse(layout, &format!("{text}</think>No.")), [reasoning(&text), content("No.")], "{dialect:?}");
        let mention = format!("A {} opens one", dialect.syntax().opener);
        assert_eq!(parse(layout, &mention), [reasoning(&mention)], "{dialect:?}");

        let (mut cut_short, mut deltas) = (Parser::new(layout, tools()), Vec::new());
        cut_short.push(&text, &mut deltas);
        cut_short.finish(false, &mut deltas);
        assert_eq!(deltas, [reasoning(&text)], "{dialect:?}");
    }
}

#[test]
fn reasoning_that_no_tag_opened_or_closed_is_the_answer() {
    let unopened = ReplyLayout { unopened: true, ..thinking(Thinking::Already) };
    assert_eq!(parse(unopened, "Paris."), [reasoning("Paris."), content("Paris.")]);
    assert_eq!(parse(unopened, "Hm.</think>Paris."), [reasoning("Hm."), content("Paris.")]);
    assert_eq!(parse(unopened, "<think>Hm."), [reasoning("Hm.")]);
}

#[test]
fn each_family_s_calls_are_found() {
    let samples = [
        (
            Dialect::DeepSeekV3,
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>a\n```json\n{\"x\": 1}\n```<｜tool▁call▁end｜>\n\
             <｜tool▁call▁begin｜>function<｜tool▁sep｜>b\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (
            Dialect::DeepSeekV31,
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>a<｜tool▁sep｜>{\"x\": 1}<｜tool▁call▁end｜>\
             <｜tool▁call▁begin｜>b<｜tool▁sep｜><｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (
            Dialect::DeepSeekV32,
            "\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"a\">\n\
             <｜DSML｜parameter name=\"x\" string=\"false\">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
             <｜DSML｜invoke name=\"b\">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
        ),
        (
            Dialect::DeepSeekV4,
            "<｜DSML｜tool_calls><｜DSML｜invoke name=\"a\"><｜DSML｜parameter name=\"x\">1</｜DSML｜parameter>\
             </｜DSML｜invoke><｜DSML｜invoke name=\"b\"></｜DSML｜tool_calls>",
        ),
        (
            Dialect::Mistral,
            r#"[TOOL_CALLS] [{"name": "a", "arguments": {"x": 1}, "id": "abc}12345"}, {"arguments": {}, "name": "b"}]"#,
        ),
        (Dialect::MistralV11, r#"[TOOL_CALLS]a[ARGS]{"x": 1}[TOOL_CALLS]b[ARGS]{}"#),
        (Dialect::Llama, r#"{"name": "a", "parameters": {"x": 1}}; {"name":"b","arguments":{}}"#),
        (
            Dialect::Llama,
            r#"<|python_tag|>{"type":"function","name":"a", "parameters": {"x": 1}};{"name": "b", "parameters": {}}"#,
        ),
        (Dialect::Granite, r#"<tool_call>[{"name": "a", "arguments": {"x": 1}}, {"name": "b"}]"#),
        (Dialect::Granite, r#"<|tool_call|>[{"arguments": {"x": 1}, "name": "a"},{"name": "b", "arguments": {}}]"#),
        (
            Dialect::Hermes,
            "\n\n<tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": 1}}\n</tool_call>\n\
             <tool_call>\n{\"name\": \"b\", \"arguments\": {}}\n</tool_call>\n",
        ),
        (
            Dialect::Kimi,
            "<|tool_calls_section_begin|><|tool_call_begin|> functions.a:12 <|tool_call_argument_begin|>{\"x\": 1}\
             <|tool_call_end|><|tool_call_begin|>b<|tool_call_argument_begin|><|tool_call_end|><|tool_calls_section_end|>",
        ),
        (
            Dialect::Qwen3Coder,
            "<tool_call>\n<function=a>\n<parameter=x>1</parameter>\n</tool_call>\n\
             <tool_call>\n<function=b>\n</function>\n</tool_call>",
        ),
        (
            Dialect::Glm45,
            "\n<tool_call>a<arg_key>x</arg_key> <arg_value>1</arg_value></tool_call>\n<tool_call>b\n</tool_call>",
        ),
        (
            Dialect::Glm47,
            "<tool_call>a\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call><tool_call>b</tool_call>",
        ),
        (
            Dialect::MiniMax,
            "\n<minimax:tool_call>\n<invoke name=\"a\">\n<parameter name=\"x\">1</parameter>\n</invoke>\n\
             <invoke name=\"b\"></invoke>\n</minimax:tool_call>",
        ),
    ];
    for (dialect, text) in samples {
        assert_eq!(parse(calling(dialect), text), [call("a", r#"{"x": 1}"#), call("b", "{}")].concat(), "{dialect:?}");
        assert_eq!(
            parse(ReplyLayout { one_call: true, ..calling(dialect) }, text),
            call("a", r#"{"x": 1}"#),
            "{dialect:?}"
        );
    }
}

#[test]
fn arguments_keep_their_end_whatever_their_strings_hold() {
    let tricky = r#"{"s": "} \" \\", "t": "```<｜tool▁call▁end｜></tool_call>[TOOL_CALLS]"}"#;
    for dialect in with_think_tags() {
        for arguments in [r#"{"qty": 507}"#, r#"{"p": {"q":"r"}}"#, tricky] {
            assert_eq!(parse(calling(dialect), &dialect.syntax().write([("f", arguments)])), call("f", arguments));
        }
    }
}

#[test]
fn arguments_stream_before_they_end() {
    for dialect in with_think_tags() {
        let text = dialect.syntax().write([("f", r#"{"long": "ab…"}"#)]);
        let mut parser = Parser::new(calling(dialect), tools());
        let mut deltas = Vec::new();
        parser.push(text.split('…').next().unwrap(), &mut deltas);
        assert_eq!(deltas, call("f", r#"{"long": "ab"#), "{dialect:?}");
    }
}

#[test]
fn prose_around_calls_is_content() {
    for dialect in with_think_tags().into_iter().filter(|&dialect| dialect != Dialect::Llama) {
        let text = format!("Let me see. {} Done.", dialect.syntax().write([("f", "{}")]));
        let [name, arguments] = call("f", "{}");
        assert_eq!(parse(calling(dialect), &text), [content("Let me see. "), name, arguments, content("Done.")]);
    }
}

#[test]
fn what_is_no_call_stays_content() {
    for (dialect, text) in [
        (Dialect::Llama, r#" {"name": "Ada", "age": 36}"#),
        (Dialect::Llama, r#"Use {"name": "f", "parameters": {}} like this"#),
        (Dialect::Hermes, "a <tool_call> is a tag, and so is <tool_"),
        (Dialect::Hermes, "<tool_call>{'name': 'f'}</tool_call>"),
        (Dialect::Mistral, "[TOOL_CALLS] []"),
        (Dialect::DeepSeekV31, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_wea"),
    ] {
        assert_eq!(parse(calling(dialect), text), [content(text)]);
    }
}

#[test]
fn a_name_that_no_tool_can_have_is_no_call_wherever_its_key_stands() {
    for name in ["", " ", "a[0]", r"a\nb", &"a".repeat(257)] {
        for text in [
            format!(r#"{{"name": "{name}", "arguments": {{}}}}"#),
            format!(r#"{{"arguments": {{}}, "name": "{name}"}}"#),
        ] {
            assert_eq!(parse(calling(Dialect::Llama), &text), [content(&text)]);
        }
    }
    assert_eq!(parse(calling(Dialect::Llama), r#"{"arguments": {}, "name": " f "}"#), call("f", "{}"));
}

/// Replies made of one dialect's own words and whole calls, with other text between them.
fn replies() -> impl Strategy<Value = (ReplyLayout, String)> {
    let thinking = select(&[Thinking::Never, Thinking::Maybe, Thinking::MaybeOnNewLine, Thinking::Already]);
    (select(with_think_tags()), thinking, any::<[bool; 2]>()).prop_flat_map(
        |(dialect, thinking, [one_call, unopened])| {
            let syntax = dialect.syntax();
            let parts =
                [syntax.open, syntax.before_name, syntax.before_arguments, syntax.after_arguments, syntax.close];
            let other = ["<think>", "</think>", "{", "}", "\"", "\\", "<", " ", "\n", "f", "é🙂", r#"{"name": "g"}"#];
            let tags =
                syntax.parameters.iter().flat_map(|it| [it.before_key, it.after_key, it.before_value, it.end_tag]);
            let marks = syntax.parameters.iter().flat_map(|it| it.marks).flat_map(|it| [it.string, it.json]);
            let tags = Vec::from_iter(tags.chain(marks));
            let words = [&parts, &tags[..], syntax.markers, syntax.openers, syntax.filler, &other].concat();
            let calls = syntax.write([("f", r#"{"a": {"b": "}"}, "long": "x\n"}"#), ("g", "{}")]);
            let part_of_calls =
                (0..=calls.chars().count()).prop_map(move |length| calls.chars().take(length).collect());
            let word = prop_oneof![4 => select(words).prop_map(String::from), 1 => part_of_calls];
            let layout = ReplyLayout {
                thinking,
                unopened: unopened && thinking == Thinking::Already,
                tools: Some(dialect),
                one_call,
                must_call: false,
            };
            prop::collection::vec(word, 0..16).prop_map(move |words| (layout, words.concat()))
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 8000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn the_result_does_not_depend_on_how_the_text_is_cut((layout, text) in replies(), seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let whole = parse(layout, &text);
        prop_assert_eq!(&parse_pieces(layout, &tools(), text.split_inclusive(|_| random.u8(..5) == 0)), &whole);
        if layout.thinking == Thinking::Never && !whole.iter().any(|delta| matches!(delta, Delta::Call(_))) {
            prop_assert_eq!(whole, Vec::from_iter((!text.is_empty()).then(|| content(&text))));
        }
    }
}
