//! Translates GBNF, the grammar notation of llama.cpp and xgrammar, into Lark.
//!
//! A rule that leads to no recursion becomes a terminal. llguidance matches those in its lexer, which is far faster
//! than its parser.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use serde_json::json;

use super::GrammarError;

/// Whether the first rule is defined by `::=`.
pub(super) fn is_gbnf(grammar: &str) -> bool {
    let mut lexer = Lexer::new(grammar);
    matches!([lexer.next(), lexer.next()], [Ok(Some(Word::Name(_))), Ok(Some(Word::Defines))])
}

pub(super) fn to_lark(grammar: &str) -> Result<String, GrammarError> {
    let rules = read_rules(grammar)?;
    let mut numbers = HashMap::new();
    for (number, (name, _)) in rules.iter().enumerate() {
        if numbers.insert(name.as_str(), number).is_some() {
            return Err(GrammarError(format!("the rule `{name}` is defined twice")));
        }
    }
    let number = |name: &str| numbers.get(name).copied().ok_or_else(|| GrammarError(format!("has no rule `{name}`")));
    let uses = rules.iter().map(|(_, body)| body.iter().filter_map(Word::name).map(number).collect());
    let is_regular = without_recursion(&uses.collect::<Result<Vec<_>, _>>()?);
    let symbol = |number: usize| format!("{}_{number}", if is_regular[number] { "RULE" } else { "rule" });

    let mut lark = format!("start: {}\n", symbol(number("root")?));
    for (defined, (_, body)) in rules.iter().enumerate() {
        lark += &format!("{}:", symbol(defined));
        let mut is_empty = true;
        for word in body {
            let text = match word {
                Word::Name(name) => &symbol(number(name)?),
                Word::Lark(text) => text,
                Word::Defines => return Err(GrammarError("has a `::=` with no name before it".into())),
            };
            lark += if is_empty && (text == "|" || text == ")") { " \"\" " } else { " " };
            lark += text;
            is_empty = text == "|" || text == "(";
        }
        lark += if is_empty { " \"\"\n" } else { "\n" };
    }
    Ok(lark)
}

/// A rule runs to the next `name ::=`, over any number of lines.
fn read_rules(grammar: &str) -> Result<Vec<(String, Vec<Word>)>, GrammarError> {
    let mut lexer = Lexer::new(grammar);
    let mut rules: Vec<(String, Vec<Word>)> = Vec::new();
    let mut words = Vec::new();
    while let Some(word) = lexer.next().map_err(|problem| GrammarError(format!("line {}: {problem}", lexer.line)))? {
        words.push(word);
    }
    let mut words = words.into_iter().peekable();
    while let Some(word) = words.next() {
        match word {
            Word::Name(name) if words.next_if_eq(&Word::Defines).is_some() => rules.push((name, Vec::new())),
            word => rules.last_mut().ok_or(GrammarError("must begin with `name ::=`".into()))?.1.push(word),
        }
    }
    Ok(rules)
}

/// For each rule, whether no cycle can be reached from it. `uses` lists the rules in each one's body.
fn without_recursion(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        used.iter().for_each(|&rule| users[rule].push(user));
    }
    let mut unsettled: Vec<_> = uses.iter().map(Vec::len).collect();
    let mut settled: Vec<_> = (0..uses.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            settled.extend((unsettled[user] == 0).then_some(user));
        }
    }
    unsettled.into_iter().map(|count| count == 0).collect()
}

#[derive(PartialEq)]
enum Word {
    Name(String),
    Defines,
    /// A string, a class or an operator, as Lark spells it.
    Lark(String),
}

impl Word {
    fn name(&self) -> Option<&str> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }
}

struct Lexer<'a> {
    characters: Peekable<Chars<'a>>,
    line: usize,
}

impl<'a> Lexer<'a> {
    fn new(grammar: &'a str) -> Self {
        Self { characters: grammar.chars().peekable(), line: 1 }
    }

    fn next(&mut self) -> Result<Option<Word>, String> {
        let is_name = |character: char| character.is_ascii_alphanumeric() || "-_".contains(character);
        while let Some(first) = self.characters.next() {
            let lark = match first {
                '#' => {
                    self.take_while(|character| character != '\n');
                    continue;
                }
                _ if first.is_whitespace() => {
                    self.line += usize::from(first == '\n');
                    continue;
                }
                _ if is_name(first) => return Ok(Some(Word::Name(format!("{first}{}", self.take_while(is_name))))),
                ':' if self.skip(':') && self.skip('=') => return Ok(Some(Word::Defines)),
                '"' => self.string()?,
                '[' => self.class()?,
                '{' => self.repetition()?,
                '.' => "/(?s:.)/".into(),
                '(' | ')' | '|' | '*' | '+' | '?' => first.into(),
                _ => return Err(format!("{first:?} is not GBNF")),
            };
            return Ok(Some(Word::Lark(lark)));
        }
        Ok(None)
    }

    fn skip(&mut self, expected: char) -> bool {
        self.characters.next_if_eq(&expected).is_some()
    }

    fn take_while(&mut self, test: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.characters.next_if(|&character| test(character))).collect()
    }

    fn string(&mut self) -> Result<String, String> {
        let mut text = String::new();
        while !self.skip('"') {
            text.push(self.character()?);
        }
        Ok(json!(text).to_string().replace('\x7f', r"\u007f"))
    }

    fn class(&mut self) -> Result<String, String> {
        let mut regex = String::from(if self.skip('^') { "/[^" } else { "/[" });
        let spell = |character: char| format!(r"\x{{{:x}}}", u32::from(character));
        while !self.skip(']') {
            regex += &spell(self.character()?);
            if self.skip('-') {
                let is_last = self.characters.peek() == Some(&']');
                regex += &if is_last { spell('-') } else { format!("-{}", spell(self.character()?)) };
            }
        }
        Ok(regex + "]/")
    }

    fn repetition(&mut self) -> Result<String, String> {
        let counts = self.take_while(|character| character.is_ascii_digit() || ", ".contains(character));
        self.skip('}').then(|| format!("{{{counts}}}")).ok_or("a repetition is `{m}`, `{m,}` or `{m,n}`".into())
    }

    /// One character of a string or a class.
    fn character(&mut self) -> Result<char, String> {
        let mut next = || self.characters.next().ok_or("a string or a class is not closed");
        let first = next()?;
        if first != '\\' {
            return Ok(first);
        }
        let digits = match next()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            other if other.is_ascii_alphanumeric() => return Err(format!("`\\{other}` is not an escape in GBNF")),
            other => return Ok(other),
        };
        let hex: String = self.characters.by_ref().take(digits).collect();
        u32::from_str_radix(&hex, 16).ok().and_then(char::from_u32).ok_or(format!("{hex:?} is not a character's code"))
    }
}
