//! Reasoning and tool calls in every dialect: however a reply is cut into tokens, it reads as it does whole.
//!
//! An input is a byte each for the dialect, the layout and the cuts, and then the reply.

#![no_main]

#[path = "../../crates/text/src/dialect/mod.rs"]
#[allow(dead_code, unused_imports)]
mod dialect;
#[path = "../../crates/text/src/json_schema/mod.rs"]
#[allow(dead_code)]
mod json_schema;
#[path = "../../crates/text/src/parse/mod.rs"]
#[allow(dead_code, unused_imports)]
mod parse;

use std::sync::Arc;

use dialect::{Dialect, ReplyLayout, Thinking};
use parse::{Delta, Parser, ToolSchemas};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [which, switches, cuts, text @ ..] = input else { return };
    let text = &*String::from_utf8_lossy(text);
    let thinking = [Thinking::Never, Thinking::Maybe, Thinking::Already, Thinking::Already][usize::from(switches & 3)];
    let thinking = if thinking == Thinking::Maybe && switches & 16 != 0 { Thinking::MaybeOnNewLine } else { thinking };
    let tools = Dialect::ALL.get(usize::from(*which) % (Dialect::ALL.len() + 1)).copied();
    let thinking = if tools == Some(Dialect::Harmony) { Thinking::Channels } else { thinking };
    let layout =
        ReplyLayout { thinking, unopened: switches & 3 == 3, tools, one_call: switches & 4 != 0, must_call: false };
    let schema = serde_json::from_str(r#"{"properties": {"x": {"type": "string"}}}"#).unwrap();
    let schemas = ToolSchemas(Arc::new([("a".into(), Arc::new(schema))].into()));
    let parse = |pieces: &mut dyn Iterator<Item = &str>| {
        let (mut parser, mut deltas) = (Parser::new(layout, schemas.clone()), Vec::new());
        pieces.for_each(|piece| parser.push(piece, &mut deltas));
        parser.finish(switches & 8 == 0, &mut deltas);
        deltas
    };

    let whole = parse(&mut [text].into_iter());
    assert_eq!(parse(&mut text.split_inclusive(|_| true)), whole, "{layout:?} {text:?}");
    let mut random = fastrand::Rng::with_seed((*cuts).into());
    assert_eq!(parse(&mut text.split_inclusive(|_| random.u8(..8) == 0)), whole, "{layout:?} {text:?}");

    // The routes add arguments to the delta before them.
    for (index, _) in whole.iter().enumerate().filter(|(_, delta)| matches!(delta, Delta::Arguments(_))) {
        assert!(matches!(whole[..index], [.., Delta::Call(_)]), "{layout:?} {text:?}: {whole:?}");
    }
    let names =
        Vec::from_iter(whole.iter().filter_map(|it| if let Delta::Call(name) = it { Some(name) } else { None }));
    assert!(names.len() <= 1 || !layout.one_call, "{layout:?} {text:?}: {whole:?}");
    assert!(names.iter().all(|name| dialect::is_name(name)), "{layout:?} {text:?}: {whole:?}");
    if thinking == Thinking::Never && names.is_empty() && !text.is_empty() {
        assert_eq!(whole, [Delta::Content(text.into())], "{layout:?}");
    }
});
