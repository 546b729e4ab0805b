//! Tool calls in any [`Syntax`]. A call counts from the moment that its name and the start of its arguments have
//! come; text that never gets so far stays content.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::Delta;
use super::parameters::{ParameterReader, ToolSchemas};
use super::scan::{Cursor, Halt, ObjectEnd, partial_suffix};
use crate::dialect::{FUNCTIONS, Head, MAX_NAME_BYTES, Syntax, is_name};

enum State {
    /// Whitespace before the first word, which is dropped if a call follows.
    Blank,
    Prose,
    /// After an opener or a call.
    Between,
    Arguments(ObjectEnd),
    Parameters(ParameterReader),
    /// What is left of a call's object after its arguments.
    Remainder(ObjectEnd),
    /// An object whose keys come in an unusual order, so that it has to be read whole.
    Object {
        start: usize,
        end: ObjectEnd,
    },
}

pub(super) struct CallParser {
    syntax: &'static Syntax,
    schemas: ToolSchemas,
    one_call: bool,
    state: State,
    /// Text that has been neither reported nor dropped, and how much of it has been read.
    held: String,
    read: usize,
    calls: usize,
    /// No call has followed the latest opener, so the opener and all since may yet be content.
    tentative: bool,
}

impl CallParser {
    pub(super) fn new(syntax: &'static Syntax, schemas: ToolSchemas, one_call: bool) -> Self {
        Self { syntax, schemas, one_call, state: State::Blank, held: String::new(), read: 0, calls: 0, tentative: true }
    }

    pub(super) fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        self.held += text;
        while let Some(next) = self.advance(deltas) {
            self.state = next;
        }
    }

    pub(super) fn finish(&mut self, ended_turn: bool, deltas: &mut Vec<Delta>) {
        if let State::Parameters(reader) = &mut self.state {
            let json = reader.finish(&self.held, ended_turn);
            return self.report(Delta::Arguments(json), deltas);
        }
        let start = if let State::Object { start, .. } = self.state { start } else { self.read };
        self.give_up(start, self.held.len(), deltas);
    }

    /// The next state, or none when more text is needed.
    fn advance(&mut self, deltas: &mut Vec<Delta>) -> Option<State> {
        let unread = &self.held[self.read..];
        match &mut self.state {
            State::Blank => {
                let bare_call = self.syntax.opener.is_empty() && unread.trim_start().starts_with('{');
                self.read = self.held.len() - unread.trim_start().len();
                (self.read < self.held.len()).then_some(if bare_call { State::Between } else { State::Prose })
            }
            State::Prose => self.prose(deltas),
            State::Between => self.between(deltas),
            State::Arguments(end) => {
                let length = end.find(unread);
                let arguments = self.take(length.unwrap_or(self.held.len()));
                self.report(Delta::Arguments(arguments), deltas);
                length.map(|_| match self.syntax.head {
                    Head::Object => State::Remainder(ObjectEnd::inside()),
                    Head::Bare { .. } | Head::Numbered => State::Between,
                })
            }
            State::Parameters(reader) => {
                let (mut rest, mut json) = (unread, String::new());
                let is_closed = reader.read(&mut rest, &mut json);
                self.take(self.held.len() - rest.len());
                self.report(Delta::Arguments(json), deltas);
                is_closed.then_some(State::Between)
            }
            State::Remainder(end) => {
                let length = end.find(unread);
                self.take(length.unwrap_or(self.held.len()));
                length.map(|_| State::Between)
            }
            State::Object { start, end } => {
                let start = *start;
                let length = end.find(unread);
                self.read += length.unwrap_or(unread.len());
                length.map(|_| self.whole_object(start, deltas))
            }
        }
    }

    fn prose(&mut self, deltas: &mut Vec<Delta>) -> Option<State> {
        let unread = &self.held[self.read..];
        let openers = self.syntax.openers.iter();
        let found = openers.clone().filter_map(|opener| Some((unread.find(opener)?, opener.len()))).min();
        let undecided = openers.map(|opener| partial_suffix(unread, opener)).max().unwrap_or(0);
        let prose = found.map_or(unread.len() - undecided, |(start, _)| start);
        if prose > 0 {
            Delta::Content(self.take(self.read + prose)).append_to(deltas);
        }
        self.read += found?.1;
        self.tentative = true;
        Some(State::Between)
    }

    fn between(&mut self, deltas: &mut Vec<Delta>) -> Option<State> {
        let mut cursor = Cursor(&self.held[self.read..]);
        let halt = loop {
            if let Err(halt) = cursor.one_of(self.syntax.filler) {
                break halt;
            }
        };
        self.read = self.held.len() - cursor.0.len();
        if let Halt::Incomplete = halt {
            return None;
        }
        let is_object = matches!(self.syntax.head, Head::Object) && cursor.0.starts_with('{');
        match head(self.syntax, &mut cursor) {
            Ok(name) => {
                let name = name.to_owned();
                let has_arguments = cursor.0.starts_with('{');
                let reader =
                    self.syntax.parameters.as_ref().map(|tags| ParameterReader::new(tags, &self.schemas, &name));
                self.begin_call(name, self.held.len() - cursor.0.len(), deltas);
                if let Some(reader) = reader {
                    self.report(Delta::Arguments("{".into()), deltas);
                    return Some(State::Parameters(reader));
                }
                if has_arguments {
                    return Some(State::Arguments(ObjectEnd::default()));
                }
                self.report(Delta::Arguments("{}".into()), deltas);
                Some(State::Between)
            }
            Err(Halt::Incomplete) => None,
            Err(Halt::Mismatch) if is_object => Some(State::Object { start: self.read, end: ObjectEnd::default() }),
            Err(Halt::Mismatch) => Some(self.give_up(self.read, self.read, deltas)),
        }
    }

    fn whole_object(&mut self, start: usize, deltas: &mut Vec<Delta>) -> State {
        #[derive(Deserialize)]
        struct Call<'a> {
            name: String,
            #[serde(borrow, alias = "parameters")]
            arguments: Option<&'a RawValue>,
        }
        // With no opener to announce a call, an object that only has a name is an answer in JSON.
        let implied = (!self.syntax.opener.is_empty()).then_some("{}");
        let call = serde_json::from_str::<Call>(&self.held[start..self.read]).ok().and_then(|call| {
            let arguments = call.arguments.map(RawValue::get).or(implied).filter(|text| text.starts_with('{'))?;
            is_name(call.name.trim()).then(|| (call.name.trim().to_owned(), arguments.to_owned()))
        });
        let Some((name, arguments)) = call else { return self.give_up(start, self.read, deltas) };
        self.begin_call(name, self.read, deltas);
        self.report(Delta::Arguments(arguments), deltas);
        State::Between
    }

    fn begin_call(&mut self, name: String, head_end: usize, deltas: &mut Vec<Delta>) {
        self.take(head_end);
        self.tentative = false;
        self.calls += 1;
        self.report(Delta::Call(name), deltas);
    }

    fn report(&self, delta: Delta, deltas: &mut Vec<Delta>) {
        if self.calls == 1 || !self.one_call {
            delta.append_to(deltas);
        }
    }

    /// `held[start..end]` is no call after all. What precedes it is content too, unless it closed an earlier call.
    fn give_up(&mut self, start: usize, end: usize, deltas: &mut Vec<Delta>) -> State {
        let start = if self.tentative { 0 } else { start };
        Delta::Content(self.take(end).split_off(start)).append_to(deltas);
        State::Prose
    }

    fn take(&mut self, length: usize) -> String {
        self.read = 0;
        self.held.drain(..length).collect()
    }
}

/// Reads up to a call's arguments, and gives its name.
fn head<'a>(syntax: &Syntax, cursor: &mut Cursor<'a>) -> Result<&'a str, Halt> {
    let (name, may_follow) = match syntax.head {
        Head::Object => {
            cursor.all_of(&["{", "\"name\"", ":", "\""])?;
            let name = cursor.name(syntax, MAX_NAME_BYTES)?;
            cursor.all_of(&["\"", ","])?;
            cursor.one_of(&["\"arguments\"", "\"parameters\""])?;
            cursor.one_of(&[":"])?;
            (name, "{")
        }
        Head::Bare { before, after } => {
            cursor.all_of(before)?;
            let name = cursor.name(syntax, MAX_NAME_BYTES)?;
            cursor.one_of(&[after])?;
            // A call with no arguments may go straight to its closing marker or fence.
            (name, "{<`")
        }
        Head::Numbered => {
            let id = cursor.name(syntax, 2 * MAX_NAME_BYTES)?;
            cursor.one_of(&[syntax.before_arguments])?;
            let id = id.strip_prefix(FUNCTIONS).unwrap_or(id);
            let numbered = id.rsplit_once(':').filter(|(_, index)| index.bytes().all(|byte| byte.is_ascii_digit()));
            (Some(numbered.map_or(id, |(name, _)| name)).filter(|name| is_name(name)).ok_or(Halt::Mismatch)?, "{<")
        }
    };
    if let Some(tags) = &syntax.parameters {
        return cursor.is_at_parameter_or_end(tags).map(|()| name);
    }
    if may_follow.contains(cursor.peek()?) { Ok(name) } else { Err(Halt::Mismatch) }
}
