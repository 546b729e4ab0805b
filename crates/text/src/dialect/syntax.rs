//! The words in which a dialect spells its calls.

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
}

pub(crate) enum Head {
    /// A JSON object with a name and arguments.
    Object,
    /// A bare name between these words.
    Bare { before: &'static [&'static str], after: &'static str },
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
    };

    /// Pairs of a name and its arguments, as the model would write them.
    pub(crate) fn write<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
        let Self { opener, open, before_name, before_arguments, after_arguments, separator, close, .. } = self;
        let write = |(name, arguments)| format!("{before_name}{name}{before_arguments}{arguments}{after_arguments}");
        let calls = calls.into_iter().map(write).collect::<Vec<_>>().join(separator);
        format!("{opener}{open}{calls}{close}")
    }
}

/// The longest name of a tool, in bytes.
pub(crate) const MAX_NAME_BYTES: usize = 256;

/// Whether this can be written as a tool's name and read back.
pub(crate) fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.trim() == name && !name.contains(ends_name)
}

/// Whether a character ends a tool's name.
pub(crate) fn ends_name(character: char) -> bool {
    character.is_control() || "<[{\"`\\".contains(character)
}
