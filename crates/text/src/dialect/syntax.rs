//! The words in which a dialect spells its calls.

use serde_json::{Map, Value};

/// Calls are written as `opener open CALL separator CALL … close`, and each `CALL` as
/// `before_name NAME before_arguments ARGUMENTS after_arguments`.
pub(crate) struct Syntax {
    pub opener: &'static str,
    pub open: &'static str,
    pub before_name: &'static str,
    pub before_arguments: &'static str,
    pub after_arguments: &'static str,
    pub separator: &'static str,
    pub close: &'static str,
    /// The parts of this syntax that a vocabulary may hold as single tokens.
    pub markers: &'static [&'static str],
    /// The parser takes any of these as the start of calls, since models are looser than their templates.
    pub openers: &'static [&'static str],
    /// The parser skips these and whitespace between calls, in any order.
    pub filler: &'static [&'static str],
    /// How the parser finds a call's name.
    pub head: Head,
    /// The characters that end a name here, besides those that do in every dialect.
    pub name_ends: &'static str,
    /// The arguments are elements with these tags, or else a JSON object.
    pub parameters: Option<ParameterTags>,
}

/// Each argument is written as `before_key KEY after_key MARK before_value padding VALUE padding end_tag gap`. A string
/// is written as it is, and any other value as JSON.
pub(crate) struct ParameterTags {
    pub before_key: &'static str,
    pub after_key: &'static str,
    /// Without these, only the tool's schema tells a string from JSON.
    pub marks: Option<TypeMarks>,
    pub before_value: &'static str,
    pub padding: &'static str,
    pub end_tag: &'static str,
    pub gap: &'static str,
    /// Stands in place of the arguments of a call that has none.
    pub if_none: &'static str,
    /// Any of these may follow the last argument.
    pub call_ends: &'static [&'static str],
}

#[derive(Clone, Copy, Default)]
pub(crate) struct TypeMarks {
    pub string: &'static str,
    pub json: &'static str,
}

pub(crate) enum Head {
    /// A JSON object with a name and arguments.
    Object,
    /// A bare name between these words.
    Bare { before: &'static [&'static str], after: &'static str },
    /// An id, `functions.NAME:INDEX`, and then `before_arguments`.
    Numbered,
}

impl Syntax {
    /// `[{"name": "f", "arguments": {…}}, …]`, of which several dialects are variations.
    pub(super) const JSON_LIST: Self = Self {
        opener: "",
        open: "[",
        before_name: "{\"name\": \"",
        before_arguments: "\", \"arguments\": ",
        after_arguments: "}",
        separator: ", ",
        close: "]",
        markers: &[],
        openers: &[],
        filler: &["[", ",", "]"],
        head: Head::Object,
        name_ends: "",
        parameters: None,
    };

    /// Pairs of a name and its arguments in JSON, as the model would write them.
    pub(crate) fn write<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
        self.write_after(0, calls)
    }

    /// As [`Self::write`], in a conversation that has had so many calls.
    pub(crate) fn write_after<'a>(
        &self,
        earlier: usize,
        calls: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> String {
        let Self { opener, open, before_name, before_arguments, after_arguments, separator, close, .. } = self;
        let write = |(index, (name, arguments)): (usize, (&str, &str))| {
            let number = if matches!(self.head, Head::Numbered) { format!(":{index}") } else { String::new() };
            let arguments = self.parameters.as_ref().map_or(arguments.into(), |tags| tags.write(arguments));
            format!("{before_name}{name}{number}{before_arguments}{arguments}{after_arguments}")
        };
        let calls = (earlier..).zip(calls).map(write).collect::<Vec<_>>().join(separator);
        format!("{opener}{open}{calls}{close}")
    }

    pub(crate) fn ends_name(&self, character: char) -> bool {
        ends_any_name(character) || self.name_ends.contains(character)
    }
}

impl ParameterTags {
    /// The members of a JSON object as elements.
    pub(crate) fn write(&self, arguments: &str) -> String {
        let Self { before_key, after_key, before_value, padding, end_tag, gap, if_none, .. } = self;
        let TypeMarks { string, json } = self.marks.unwrap_or_default();
        let write = |(key, value): (String, Value)| {
            let (mark, value) = value.as_str().map_or_else(|| (json, value.to_string()), |text| (string, text.into()));
            format!("{before_key}{key}{after_key}{mark}{before_value}{padding}{value}{padding}{end_tag}{gap}")
        };
        let members = serde_json::from_str::<Map<String, Value>>(arguments).unwrap_or_default();
        if members.is_empty() { (*if_none).into() } else { members.into_iter().map(write).collect() }
    }
}

/// What some dialects put before a tool's name.
pub(crate) const FUNCTIONS: &str = "functions.";

pub(crate) fn numbered_id(name: &str, index: usize) -> String {
    format!("{FUNCTIONS}{name}:{index}")
}

/// The longest name of a tool or of a parameter in an element, in bytes.
pub(crate) const MAX_NAME_BYTES: usize = 256;

/// Whether this can be a tool's name. A dialect may rule out more, by its `name_ends`.
pub(crate) fn is_name(name: &str) -> bool {
    is_key(name) && name.trim() == name && !name.contains(ends_any_name)
}

/// Whether this can be the key of a parameter in an element.
pub(crate) fn is_key(key: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&key.len()) && !key.contains(char::is_control)
}

fn ends_any_name(character: char) -> bool {
    character.is_control() || "<[{\"`\\".contains(character)
}
