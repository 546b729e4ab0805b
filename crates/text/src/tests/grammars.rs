use serde_json::{Value, json};

use super::{content, deepseek, mini, mixtral, weather_tool, with_think_tags};
use crate::{
    Answer, Chat, Constraint, Delta, Dialect, Grammar, GrammarError, GrammarSetup, Grammars, Message, ReaderOptions,
    ReasoningFormat, ReplyReader, TextModel, TextOptions, TokenId, Tool, ToolChoice,
};

/// The mini models' logits, of which the DeepSeek tokenizer fills 629.
const WIDTH: usize = 640;
const END: TokenId = 1;

pub(super) struct Rig {
    model: TextModel,
    reader: ReaderOptions,
    constraint: Constraint,
}

impl Rig {
    pub(super) fn new(model: TextModel, chat: Chat, answer: Option<Answer>) -> Result<Self, GrammarError> {
        let chat = Chat { messages: vec![Message::new("user", "a")], ..chat };
        let layout = model.prompt(&chat).unwrap().layout;
        let grammar = Grammar::for_chat(&chat, layout, answer.as_ref(), &model)?.unwrap();
        let constraint = Grammars::new(GrammarSetup::new(&model, WIDTH))?.compile(grammar, &|| false)?;
        let reader = ReaderOptions { layout, tools: model.tool_schemas(&chat), ..ReaderOptions::default() };
        Ok(Self { constraint, model, reader })
    }

    /// What a client gets of a whole turn.
    pub(super) fn read(&self, text: &str) -> Vec<Delta> {
        let (mut reader, mut deltas) =
            (ReplyReader::new(self.model.tokenizer.clone(), self.reader.clone()), Vec::new());
        self.model
            .tokenizer
            .encode(text, false)
            .unwrap()
            .into_iter()
            .for_each(|token| _ = reader.push(token, &mut deltas));
        reader.finish_turn(&mut deltas);
        deltas
    }

    /// Whether the grammar takes this text and then the end token.
    pub(super) fn takes(&self, text: &str) -> bool {
        self.takes_tokens(&self.model.tokenizer.encode(text, false).unwrap())
    }

    fn takes_tokens(&self, tokens: &[TokenId]) -> bool {
        let mut constraint = self.constraint.clone();
        let mut take = |&token: &TokenId| allowed(&mut constraint).contains(&token) && constraint.accept(token).is_ok();
        tokens.iter().chain(&[END, END]).all(&mut take)
    }

    /// A reply whose every token is drawn evenly from those allowed.
    pub(super) fn wander(&self, seed: u64) -> Vec<Delta> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut constraint = self.constraint.clone();
        let mut reader = ReplyReader::new(self.model.tokenizer.clone(), self.reader.clone());
        let mut deltas = Vec::new();
        loop {
            let token = random.choice(allowed(&mut constraint)).unwrap();
            if token == END {
                reader.finish(&mut deltas);
                return deltas;
            }
            constraint.accept(token).unwrap();
            reader.push(token, &mut deltas);
        }
    }
}

fn allowed(constraint: &mut Constraint) -> Vec<TokenId> {
    let mask = constraint.mask().unwrap();
    assert_eq!(mask.len(), WIDTH / 32);
    (0..WIDTH as TokenId).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

pub(super) fn schema(schema: Value) -> Option<Answer> {
    schema.as_object().cloned().map(Answer::Json)
}

fn with_tools(tool_choice: ToolChoice) -> Chat {
    let tools = vec![weather_tool(), Tool { name: "get".into(), ..Tool::default() }];
    Chat { tools, tool_choice, ..Chat::default() }
}

#[test]
fn every_reply_under_a_forced_call_parses_as_calls_that_fit() {
    // The first tokenizer can spell every format's markers; the second has Mistral's as a special token.
    let spelled = with_think_tags().into_iter().map(|format| (format, "deepseek-v3-mini"));
    let special = [Dialect::Mistral, Dialect::MistralV11].map(|format| (format, "mixtral-mini"));
    for (format, name) in spelled.chain(special) {
        let options =
            TextOptions { tool_format: Some(format), reasoning: Some(ReasoningFormat::Off), ..Default::default() };
        let rig = Rig::new(mini(name, options), with_tools(ToolChoice::Required), None).unwrap();
        let own_words = format.syntax().write([("get_weather", r#"{"city": "Oslo"}"#), ("get", "{}")]);
        assert!(rig.takes(&own_words) && !rig.takes("No."), "{format:?} on {name}");
        for deltas in (0..10).map(|seed| rig.wander(seed)) {
            assert!(!deltas.is_empty());
            for pair in deltas.chunks(2) {
                let [Delta::Call(name), Delta::Arguments(arguments)] = pair else { panic!("{format:?}: {deltas:?}") };
                let arguments: Value = serde_json::from_str(arguments).unwrap();
                assert!(if name == "get" { arguments == json!({}) } else { arguments["city"].is_string() });
            }
        }
    }
}

#[test]
fn a_named_choice_allows_one_call_of_that_tool() {
    let rig = Rig::new(mixtral(), with_tools(ToolChoice::Named("get".into())), schema(json!({"const": 1}))).unwrap();
    let get = r#"{"name": "get", "arguments": {}}"#;
    assert!(rig.takes(&format!("[TOOL_CALLS] [{get}]")));
    assert!(!rig.takes(&format!("[TOOL_CALLS] [{get}, {get}]")) && !rig.takes("1"));
    assert!(!rig.takes(r#"[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Oslo"}}]"#));
}

#[test]
fn with_a_free_choice_the_reply_is_the_answer_or_calls() {
    let rig = Rig::new(mixtral(), with_tools(ToolChoice::Auto), schema(json!({"const": 1}))).unwrap();
    assert!(rig.takes("1") && rig.takes(r#"[TOOL_CALLS][{"name": "get", "arguments": {}}]"#) && !rig.takes("2"));
}

#[test]
fn a_strict_tool_leaves_prose_free_and_binds_calls() {
    for format in with_think_tags() {
        let model = mini("deepseek-v3-mini", TextOptions { tool_format: Some(format), ..TextOptions::default() });
        let chat = Chat { tools: vec![Tool { strict: true, ..weather_tool() }], ..Chat::default() };
        let rig = Rig::new(model, chat, None).unwrap();
        let call = |arguments| format!("Hm.</think>{}", format.syntax().write([("get_weather", arguments)]));
        assert!(rig.takes("Hm.</think>It is warm.") && rig.takes(&call(r#"{"city": "Oslo"}"#)), "{format:?}");
        assert!(!rig.takes(&call(r#"{"city": "Rome"}"#)), "{format:?}");
    }
}

#[test]
fn the_grammar_binds_after_the_reasoning_however_its_end_is_spelled() {
    let rig = Rig::new(deepseek(), Chat::default(), schema(json!({"type": "integer"}))).unwrap();
    assert!(rig.takes("free {text</think>\n\n12"));
    assert!(!rig.takes("free text") && !rig.takes("free</think>twelve"));
    let in_pieces = ["a</th", "ink>", "7"].map(|piece| rig.model.tokenizer.encode(piece, false).unwrap());
    assert!(rig.takes_tokens(&in_pieces.concat()));
    assert!(allowed(&mut rig.constraint.clone()).iter().all(|&token| token < 629));
}

#[test]
fn a_model_may_open_its_own_reasoning_under_a_grammar() {
    let options = TextOptions { chat_template: Some("{# </think> #}Go".into()), ..TextOptions::default() };
    let rig = Rig::new(mini("deepseek-v3-mini", options), Chat::default(), Some(Answer::Regex("a+".into()))).unwrap();
    assert!(rig.takes("aa") && rig.takes("<think>b</think>a") && !rig.takes("b</think>a"));
}

#[test]
fn regexes_choices_and_lark_are_matched_exactly() {
    let rig = |answer| Rig::new(mixtral(), Chat::default(), Some(answer)).unwrap();
    let choices = ["a \"b\"", "a", "é/\n"];
    let regex = rig(Answer::Regex(r"\d/\d".into()));
    let choice = rig(Answer::Choice(choices.map(String::from).into()));
    assert!((0..20).all(|seed| choices.iter().any(|text| choice.wander(seed) == [content(text)])));
    assert!(regex.takes("1/2") && !regex.takes(" 1/2") && !regex.takes("1/"));
    assert!(rig(Answer::Grammar("start: \"(\" start? \")\"".into())).takes("(())"));
}

#[test]
fn whitespace_in_json_is_bounded_whatever_the_schema_says() {
    let asked = json!({"type": "array", "x-guidance": {"whitespace_pattern": " *"}});
    let rig = Rig::new(mixtral(), Chat::default(), schema(asked)).unwrap();
    assert!(rig.takes("[\n    1,\n    2\n]") && !rig.takes(&format!("[{}]", " ".repeat(100))));
}

#[test]
fn a_bad_grammar_is_refused_before_the_reasoning() {
    for (answer, fault) in [
        (schema(json!({"type": "strng"})), "`type` at #"),
        (Some(Answer::Regex("(".into())), "unclosed group"),
        (Some(Answer::Grammar("start: word".into())), "unknown name: \"word\""),
    ] {
        let error = Rig::new(deepseek(), Chat::default(), answer).err().unwrap().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn an_object_may_have_a_thousand_properties() {
    let names = |count: usize| (0..count).map(|index| format!("k{index}"));
    let properties = |count| names(count).map(|name| (name, json!(true))).collect::<Value>();
    let required = |count| json!({"required": Vec::from_iter(names(count))});
    for answer in [schema(required(1001)), schema(json!({"items": {"properties": properties(1001)}}))] {
        let error = Rig::new(mixtral(), Chat::default(), answer).err().unwrap();
        assert!(error.to_string().ends_with("the limit is 1000"), "{error}");
    }
    let tool = Tool { name: "f".into(), parameters: required(1001).as_object().cloned(), ..Tool::default() };
    let forced = Chat { tools: vec![tool], tool_choice: ToolChoice::Required, ..Chat::default() };
    assert!(Rig::new(mixtral(), forced, None).err().unwrap().to_string().contains("1001 properties"));
    let widest = Rig::new(mixtral(), Chat::default(), schema(json!({"properties": properties(1000)}))).unwrap();
    assert!(widest.takes(r#"{"k1": 1, "k999": 2}"#));
}
