use super::{call, content, deepseek, mixtral, reasoning};
use crate::dialect::Thinking;
use crate::{Delta, Dialect, ReaderOptions, ReplyLayout, ReplyReader, TextModel, TokenId};

fn read_tokens(model: &TextModel, options: ReaderOptions, tokens: &[TokenId]) -> (Vec<Delta>, Option<String>) {
    let mut reader = ReplyReader::new(model.tokenizer.clone(), options);
    let mut deltas = Vec::new();
    let stop = tokens.iter().find_map(|&token| reader.push(token, &mut deltas));
    reader.finish(&mut deltas);
    (deltas, stop)
}

fn read(model: &TextModel, options: ReaderOptions, text: &str) -> (Vec<Delta>, Option<String>) {
    read_tokens(model, options, &model.tokenizer.encode(text, false).unwrap())
}

fn stopping_at(stops: &[&str]) -> ReaderOptions {
    ReaderOptions { stop_strings: stops.iter().map(|&stop| stop.into()).collect(), ..ReaderOptions::default() }
}

#[test]
fn any_tokens_read_as_their_bytes_would_at_once() {
    let mut random = fastrand::Rng::with_seed(1);
    for model in [deepseek(), mixtral()] {
        for _ in 0..300 {
            let tokens: Vec<_> = (0..30).map(|_| random.u32(..645)).collect();
            let bytes: Vec<_> = tokens.iter().flat_map(|&token| model.tokenizer.bytes(token)).copied().collect();
            let options = ReaderOptions { keep_special_tokens: true, ..ReaderOptions::default() };
            assert_eq!(read_tokens(&model, options, &tokens).0, [content(&String::from_utf8_lossy(&bytes))]);
        }
    }
}

#[test]
fn text_survives_both_kinds_of_tokenizer() {
    let text = " café  山川 🙂한\n";
    for model in [deepseek(), mixtral()] {
        assert_eq!(read(&model, ReaderOptions::default(), text).0, [content(text)]);
    }
}

#[test]
fn the_stop_string_that_ends_first_ends_the_reply() {
    let model = deepseek();
    let text = "red rain green cloud";
    assert_eq!(read(&model, stopping_at(&["rain green", "n g"]), text), (vec![content("red rai")], Some("n g".into())));
    assert_eq!(read(&model, stopping_at(&["clouds"]), text), (vec![content(text)], None));
    let keeping = ReaderOptions { keep_stop_string: true, ..stopping_at(&["gre"]) };
    assert_eq!(read(&model, keeping, text).0, [content("red rain gre")]);
    let late = ReaderOptions { min_tokens: 3, ..stopping_at(&["1"]) };
    assert_eq!(read(&model, late, "11121").0, [content("1112")]);
}

#[test]
fn a_stop_string_does_not_upset_the_reasoning() {
    let layout = ReplyLayout { thinking: Thinking::Already, ..ReplyLayout::default() };
    for stop in ["NEVER-SEEN", "f</think>NEVER", "think>x!"] {
        let (deltas, _) = read(&deepseek(), ReaderOptions { layout, ..stopping_at(&[stop]) }, "abc def</think>xyz");
        assert_eq!(deltas, [reasoning("abc def"), content("xyz")]);
    }
}

#[test]
fn a_special_marker_reaches_the_parser_and_not_the_client() {
    let layout = ReplyLayout { tools: Some(Dialect::Mistral), ..ReplyLayout::default() };
    let read = |text| read(&mixtral(), ReaderOptions { layout, ..ReaderOptions::default() }, text).0;
    assert_eq!(read(r#"[TOOL_CALLS] [{"name": "f", "arguments": {}}]"#), call("f", "{}"));
    assert_eq!(read("a[TOOL_CALLS] b<s>"), [content("a b")]);
}
