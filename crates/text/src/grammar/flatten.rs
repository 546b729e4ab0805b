//! Writes a Lark grammar that has no recursion as one regular expression.
//!
//! A schema's `pattern` can hold a string to that, however a dialect escapes the string. The grammar's own terminals
//! could not simply be escaped: llguidance's lexer never backs up, and `\n` begins as `\"` does.

use std::collections::HashMap;

use super::GrammarError;

const MAX_DEPTH: usize = 64;

/// The terminals of Lark's library `common`.
const COMMON: &[(&str, &str)] = &[
    ("CNAME", r"[A-Za-z_][A-Za-z0-9_]*"),
    ("CPP_COMMENT", r"//.*"),
    ("CR", r"\r"),
    ("C_COMMENT", r"/\*(?:[^*]|\*+[^*/])*\*+/"),
    ("DECIMAL", r"\d+\.\d*|\.\d+"),
    ("DIGIT", r"\d"),
    ("ESCAPED_STRING", r#""(?:[^"\\\n]|\\.)*""#),
    ("FLOAT", r"\d+[eE][+-]?\d+|(?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?"),
    ("HEXDIGIT", r"[0-9A-Fa-f]"),
    ("INT", r"\d+"),
    ("LCASE_LETTER", r"[a-z]"),
    ("LETTER", r"[A-Za-z]"),
    ("LF", r"\n"),
    ("NEWLINE", r"(?:\r?\n)+"),
    ("NUMBER", r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"),
    ("SH_COMMENT", r"#.*"),
    ("SIGNED_FLOAT", r"[+-]?(?:\d+[eE][+-]?\d+|(?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?)"),
    ("SIGNED_INT", r"[+-]?\d+"),
    ("SIGNED_NUMBER", r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"),
    ("SQL_COMMENT", r"--.*"),
    ("UCASE_LETTER", r"[A-Z]"),
    ("WORD", r"[A-Za-z]+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
];

/// Each use of a rule repeats it, so a short grammar can come to more than `max_bytes`.
pub fn lark_to_regex(grammar: &str, max_bytes: usize) -> Result<String, GrammarError> {
    let mut reader = Reader { rest: grammar, rules: Rules::default() };
    reader.statements().map_err(|problem| {
        let line = 1 + grammar[..grammar.len() - reader.rest.len()].matches('\n').count();
        GrammarError(format!("line {line}: {problem}"))
    })?;
    let mut writer = Writer { rules: &reader.rules, open: Vec::new(), regex: String::new(), max_bytes };
    writer.rule("start").and_then(|()| writer.ignored()).map_err(GrammarError)?;
    Ok(writer.regex)
}

enum Word<'a> {
    Name(&'a str),
    /// A string or a pattern, as a regular expression with no `|` outside a group.
    Text(String),
    /// As a regular expression spells it.
    Operator(String),
}

#[derive(Default)]
struct Rules<'a> {
    bodies: HashMap<&'a str, Vec<Word<'a>>>,
    /// The alternatives that `%ignore` allows between terminals.
    ignored: Vec<Word<'a>>,
}

struct Reader<'a> {
    rest: &'a str,
    rules: Rules<'a>,
}

impl<'a> Reader<'a> {
    fn statements(&mut self) -> Result<(), String> {
        loop {
            self.rest = after_blank_lines(self.rest);
            if self.rest.is_empty() {
                return Ok(());
            } else if self.eat("%import") {
                self.import()?;
            } else if self.eat("%ignore") {
                let body = self.body()?;
                let or = (!self.rules.ignored.is_empty()).then(|| Word::Operator("|".into()));
                self.rules.ignored.extend(or.into_iter().chain(body));
            } else {
                // These marks and the priority shape only the parse tree.
                self.rest = self.rest.trim_start_matches(['?', '!']);
                let name = self.name()?;
                if self.eat(".") {
                    self.take_while(|it| it == '-' || it.is_ascii_digit());
                }
                self.expect(":")?;
                let body = self.body()?;
                self.define(name, body)?;
            }
        }
    }

    fn import(&mut self) -> Result<(), String> {
        self.expect("common")?;
        if self.eat(".") {
            let name = self.name()?;
            let alias = if self.eat("->") { self.name()? } else { name };
            return self.define_as_common(alias, name);
        }
        self.expect("(")?;
        loop {
            let name = self.name()?;
            self.define_as_common(name, name)?;
            if !self.eat(",") {
                return self.expect(")");
            }
        }
    }

    fn define_as_common(&mut self, alias: &'a str, name: &str) -> Result<(), String> {
        let (_, regex) = COMMON.iter().find(|(known, _)| *known == name).ok_or(format!("`common` has no `{name}`"))?;
        self.define(alias, vec![Word::Text(format!("(?:{regex})"))])
    }

    fn define(&mut self, name: &'a str, body: Vec<Word<'a>>) -> Result<(), String> {
        self.rules.bodies.insert(name, body).map_or(Ok(()), |_| Err(format!("`{name}` is defined twice")))
    }

    /// It goes on past a line's end inside brackets, or before a `|`.
    fn body(&mut self) -> Result<Vec<Word<'a>>, String> {
        let (mut words, mut closers) = (Vec::new(), Vec::new());
        loop {
            let ahead = after_blank_lines(self.rest);
            let line_has_ended = ahead.is_empty() || self.rest[..self.rest.len() - ahead.len()].contains('\n');
            if line_has_ended && closers.is_empty() && !ahead.starts_with('|') {
                return Ok(words);
            }
            self.rest = ahead;
            if self.eat("->") {
                self.name()?;
                continue;
            }
            let operator = |text: &str| Word::Operator(text.into());
            words.push(match ahead.chars().next() {
                None => return Err("a bracket is never closed".into()),
                Some('"') => Word::Text(self.string_or_range()?),
                Some('/') => Word::Text(self.pattern()?),
                Some('~' | '{') => Word::Operator(self.count()?),
                Some('(' | '[') => {
                    closers.push(if ahead.starts_with('(') { ')' } else { ']' });
                    self.rest = &ahead[1..];
                    operator("(?:")
                }
                Some(closer) if closers.pop_if(|last| *last == closer).is_some() => {
                    self.rest = &ahead[1..];
                    operator(if closer == ')' { ")" } else { ")?" })
                }
                Some('|' | '?' | '*' | '+') => {
                    self.rest = &ahead[1..];
                    operator(&ahead[..1])
                }
                Some(_) => Word::Name(self.name()?),
            });
        }
    }

    fn string_or_range(&mut self) -> Result<String, String> {
        let text = self.string()?;
        if self.eat("..") {
            let last = self.string()?;
            if [&text, &last].iter().any(|end| end.chars().count() != 1) {
                return Err("each end of a range must be one character".into());
            }
            return Ok(format!("[{}-{}]", escape(&text), escape(&last)));
        }
        Ok(self.with_flags(&escape(&text)))
    }

    fn string(&mut self) -> Result<String, String> {
        let inside = self.between('"')?;
        serde_json::from_str(&format!("\"{inside}\"")).map_err(|_| "a string must be escaped as in JSON".into())
    }

    fn pattern(&mut self) -> Result<String, String> {
        let regex = self.between('/')?;
        Ok(self.with_flags(regex))
    }

    fn with_flags(&mut self, regex: &str) -> String {
        format!("(?{}:{regex})", self.take_while(|flag| "imsux".contains(flag)))
    }

    /// `~ 2`, `~ 2..4`, or a regular expression's braces.
    fn count(&mut self) -> Result<String, String> {
        let has_braces = !self.eat("~") && self.eat("{");
        let least = self.digits();
        let most = if self.eat(if has_braces { "," } else { ".." }) { self.digits() } else { least };
        if has_braces {
            self.expect("}")?;
        }
        match (least, most) {
            ("", "") => Err("a count has no number".into()),
            ("", _) => Ok(format!("{{0,{most}}}")),
            _ => Ok(format!("{{{least},{most}}}")),
        }
    }

    fn between(&mut self, quote: char) -> Result<&'a str, String> {
        self.expect(&quote.to_string())?;
        let mut is_escaped = false;
        let inside = self.take_while(|character| {
            let goes_on = is_escaped || character != quote;
            is_escaped = !is_escaped && character == '\\';
            goes_on
        });
        self.rest = self.rest.strip_prefix(quote).ok_or(format!("a {quote} is never closed"))?;
        Ok(inside)
    }

    fn name(&mut self) -> Result<&'a str, String> {
        self.skip_spaces();
        let name = self.take_while(|it| it == '_' || it.is_ascii_alphanumeric());
        if name.is_empty() { Err(self.unexpected("a name")) } else { Ok(name) }
    }

    fn digits(&mut self) -> &'a str {
        self.skip_spaces();
        self.take_while(|it| it.is_ascii_digit())
    }

    fn expect(&mut self, text: &str) -> Result<(), String> {
        if self.eat(text) { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    fn unexpected(&self, wanted: &str) -> String {
        let found = String::from_iter(self.rest.trim_start().chars().take(20).take_while(|it| !it.is_whitespace()));
        format!("expected {wanted}, but found `{found}`")
    }

    fn eat(&mut self, text: &str) -> bool {
        let after = self.rest.trim_start_matches([' ', '\t']).strip_prefix(text);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn skip_spaces(&mut self) {
        self.rest = self.rest.trim_start_matches([' ', '\t']);
    }

    fn take_while(&mut self, mut belongs: impl FnMut(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|it| !belongs(it)).unwrap_or(self.rest.len()));
        taken
    }
}

/// Comments count as blank.
fn after_blank_lines(mut text: &str) -> &str {
    loop {
        text = text.trim_start();
        if !text.starts_with("//") && !text.starts_with('#') {
            return text;
        }
        text = text.trim_start_matches(|it| it != '\n');
    }
}

fn escape(text: &str) -> String {
    let spell = |it: char| if it.is_alphanumeric() { it.to_string() } else { format!(r"\x{{{:x}}}", u32::from(it)) };
    text.chars().map(spell).collect()
}

fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(|it: char| it.is_ascii_uppercase())
}

struct Writer<'a> {
    rules: &'a Rules<'a>,
    /// The rules that are being written, outermost first.
    open: Vec<&'a str>,
    regex: String,
    max_bytes: usize,
}

impl<'a> Writer<'a> {
    fn rule(&mut self, name: &'a str) -> Result<(), String> {
        if self.open.contains(&name) {
            return Err(format!(
                "`{name}` refers to itself, which cannot be enforced here; repeat with * or + instead"
            ));
        }
        if self.open.len() == MAX_DEPTH {
            return Err(format!("has rules nested more than {MAX_DEPTH} deep"));
        }
        let body = self.rules.bodies.get(name).ok_or_else(|| format!("has no rule `{name}`"))?;
        self.open.push(name);
        self.group(body, !is_terminal(name))?;
        self.open.pop();
        Ok(())
    }

    /// Only in a rule may ignored text come before each terminal.
    fn group(&mut self, words: &'a [Word<'a>], is_rule: bool) -> Result<(), String> {
        self.push("(?:")?;
        for word in words {
            match word {
                Word::Operator(operator) => self.push(operator)?,
                Word::Text(regex) => self.terminal(is_rule, |writer| writer.push(regex))?,
                Word::Name(name) if is_terminal(name) => self.terminal(is_rule, |writer| writer.rule(name))?,
                Word::Name(name) if is_rule => self.rule(name)?,
                Word::Name(name) => return Err(format!("a terminal cannot hold the rule `{name}`")),
            }
        }
        self.push(")")
    }

    fn terminal(&mut self, has_gap: bool, write: impl FnOnce(&mut Self) -> Result<(), String>) -> Result<(), String> {
        self.push("(?:")?;
        if has_gap {
            self.ignored()?;
        }
        write(self)?;
        self.push(")")
    }

    fn ignored(&mut self) -> Result<(), String> {
        if self.rules.ignored.is_empty() {
            return Ok(());
        }
        self.group(&self.rules.ignored, false)?;
        self.push("*")
    }

    fn push(&mut self, text: &str) -> Result<(), String> {
        if self.regex.len() + text.len() > self.max_bytes {
            return Err("is too large to enforce once each use of a rule is written out".into());
        }
        self.regex += text;
        Ok(())
    }
}
