//! Parses PTX into a tree. Names are resolved in `link`, and opcodes get their meaning in `isa`.

use std::collections::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Module {
    pub variables: Vec<Variable>,
    pub functions: Vec<Function>,
}

#[derive(Default)]
pub(crate) struct Function {
    pub is_kernel: bool,
    pub name: String,
    pub results: Vec<Variable>,
    pub params: Vec<Variable>,
    pub max_threads: Option<u32>,
    pub cluster: Option<[u32; 3]>,
    pub body: Vec<Statement>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Space {
    Register,
    Param,
    Local,
    Shared,
    Global,
}

pub(crate) struct Variable {
    pub space: Space,
    pub name: String,
    /// Zero for an array with no stated length, which is how dynamic shared memory is declared.
    pub size: usize,
    pub align: usize,
    pub initial: Vec<u8>,
}

pub(crate) enum Statement {
    Scope(Vec<Statement>),
    Declare(Vec<Variable>),
    Label(String),
    BranchTargets(String, Vec<Term>),
    Instruction { guard: Option<Term>, opcode: String, operands: Vec<Term>, origin: Origin },
}

pub(crate) enum Term {
    Name(String),
    Bits(u64),
    Decimal(f64),
    Not(Box<Term>),
    Offset(Box<Term>, u64),
    /// `{a, b}`, `(a, b)` or `a|b`.
    List(Vec<Term>),
    Address(Vec<Term>),
}

/// Where an instruction came from: its PTX line, and its CUDA line followed by those of the inlined calls.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub line: usize,
    pub source: Arc<str>,
}

type Result<T> = std::result::Result<T, String>;

pub(crate) fn parse(text: &str) -> Result<Module> {
    let mut parser = Parser { tokens: tokenize(text), next: 0 };
    parser.module().map_err(|problem| format!("PTX line {}: {problem}", parser.origin().line))
}

/// Splits the text into words and punctuation, and folds the `.loc` lines into each token's origin.
fn tokenize(text: &str) -> Vec<(&str, Origin)> {
    let files: HashMap<&str, &str> = text
        .lines()
        .filter_map(|line| line.trim().strip_prefix(".file")?.split_once('"'))
        .filter_map(|(number, rest)| Some((number.trim(), rest.split('"').next()?.rsplit('/').next()?)))
        .collect();
    let mut call_chains: HashMap<Vec<&str>, Arc<str>> = HashMap::new();
    let mut origin = Origin::default();
    let mut tokens = Vec::new();
    for line in text.lines() {
        origin.line += 1;
        let mut rest = line.split("//").next().unwrap_or(line).trim();
        let words: Vec<&str> = rest.split([' ', '\t', ',']).filter(|word| !word.is_empty()).collect();
        match words[..] {
            [".loc", file, line, column, ref inlined @ ..] => {
                let here = format!("{}:{line}", files.get(file).unwrap_or(&file));
                let caller = call_chains.get(&inlined[inlined.len().saturating_sub(3)..]);
                origin.source = caller.map_or(here.clone(), |caller| format!("{here} < {caller}")).into();
                call_chains.insert(vec![file, line, column], origin.source.clone());
                continue;
            }
            [".file" | ".version" | ".target" | ".address_size", ..] => continue,
            _ => {}
        }
        while !rest.is_empty() {
            let (token, after) = rest.split_at(token_length(rest));
            tokens.push((token, origin.clone()));
            rest = after.trim_start();
        }
    }
    tokens
}

fn token_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let mut length = 0;
    loop {
        match bytes[length..] {
            [b':', b':', ..] => length += 2,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_.$%".contains(&byte) || !byte.is_ascii() => length += 1,
            _ => return length.max(1),
        }
    }
}

struct Parser<'a> {
    tokens: Vec<(&'a str, Origin)>,
    next: usize,
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Result<Module> {
        let mut module = Module::default();
        loop {
            match self.peek() {
                "" => return Ok(module),
                ".visible" | ".weak" | ".extern" | ".common" | ";" => self.next += 1,
                ".entry" | ".func" => module.functions.extend(self.function()?),
                ".section" => self.skip_past("}")?,
                ".pragma" => self.skip_past(";")?,
                _ => module.variables.extend(self.variables()?),
            }
        }
    }

    /// Returns nothing for a prototype.
    fn function(&mut self) -> Result<Option<Function>> {
        let is_kernel = self.take()? == ".entry";
        let results = self.parameters()?;
        let name = self.take()?.to_owned();
        let mut function = Function { is_kernel, name, results, params: self.parameters()?, ..Function::default() };
        loop {
            match self.take()? {
                ";" => return Ok(None),
                "{" => return Ok(Some(Function { body: self.scope()?, ..function })),
                ".maxntid" | ".reqntid" => function.max_threads = Some(self.extents()?.iter().product()),
                ".reqnctapercluster" => function.cluster = Some(self.extents()?),
                ".minnctapersm" | ".maxnreg" | ".maxclusterrank" => self.next += 1,
                ".explicitcluster" | ".noreturn" => {}
                other => return Err(format!("unknown directive `{other}`")),
            }
        }
    }

    fn extents(&mut self) -> Result<[u32; 3]> {
        let mut extents = [self.number()? as u32, 1, 1];
        for extent in &mut extents[1..] {
            if self.eat(",") {
                *extent = self.number()? as u32;
            }
        }
        Ok(extents)
    }

    fn parameters(&mut self) -> Result<Vec<Variable>> {
        let mut parameters = Vec::new();
        if self.eat("(") {
            while !self.eat(")") {
                parameters.extend(self.variables()?);
            }
        }
        Ok(parameters)
    }

    /// One declaration, such as `.reg .b32 %r<9>, t` or `.global .align 4 .b8 table[2] = {1, 2}`.
    fn variables(&mut self) -> Result<Vec<Variable>> {
        let mut space = None;
        let mut element = 1;
        let mut align = None;
        let mut is_pointer = false;
        while self.peek().starts_with('.') {
            for word in self.take()?.split('.').skip(1) {
                match word {
                    "ptr" => is_pointer = true,
                    // After `.ptr`, the space and the alignment describe what is pointed at.
                    "align" if is_pointer => self.next += 1,
                    "align" => align = Some(self.number()? as usize),
                    "reg" => space = Some(Space::Register),
                    "param" => space = Some(Space::Param),
                    "local" => space = space.or(Some(Space::Local)),
                    "shared" => space = space.or(Some(Space::Shared)),
                    "global" | "const" => space = space.or(Some(Space::Global)),
                    "pred" => {}
                    "f16x2" | "bf16x2" => element = 4,
                    _ => match word.trim_start_matches(['b', 'u', 's', 'f']).parse::<usize>() {
                        Ok(bits) => element = bits / 8,
                        Err(_) => return Err(format!("unknown directive `.{word}`")),
                    },
                }
            }
        }
        let space = space.ok_or_else(|| format!("expected a declaration, found `{}`", self.peek()))?;
        let align = align.unwrap_or(element);
        let mut variables = Vec::new();
        loop {
            let name = self.take()?;
            let mut names = vec![name.to_owned()];
            if self.eat("<") {
                names = (0..self.number()?).map(|index| format!("{name}{index}")).collect();
                self.skip_past(">")?;
            }
            let mut size = element;
            while self.eat("[") {
                size *= if self.peek() == "]" { 0 } else { self.number()? as usize };
                self.skip_past("]")?;
            }
            let initial = if self.eat("=") { initial_bytes(&self.term()?, element)? } else { Vec::new() };
            variables.extend(names.into_iter().map(|name| Variable {
                space,
                name,
                size,
                align,
                initial: initial.clone(),
            }));
            if !self.eat(",") || self.peek().starts_with('.') {
                return Ok(variables);
            }
        }
    }

    fn scope(&mut self) -> Result<Vec<Statement>> {
        let mut statements = Vec::new();
        while !self.eat("}") {
            match self.peek() {
                ";" => self.next += 1,
                ".pragma" => self.skip_past(";")?,
                _ => statements.push(self.statement()?),
            }
        }
        Ok(statements)
    }

    fn statement(&mut self) -> Result<Statement> {
        if self.eat("{") {
            return Ok(Statement::Scope(self.scope()?));
        }
        if self.peek().starts_with('.') {
            return Ok(Statement::Declare(self.variables()?));
        }
        let origin = self.origin();
        let guard = if self.eat("@") { Some(self.term()?) } else { None };
        let mut word = self.take()?.to_owned();
        if self.eat(":") {
            let is_table = self.eat(".branchtargets");
            return Ok(if is_table {
                Statement::BranchTargets(word, self.terms(";")?)
            } else {
                Statement::Label(word)
            });
        }
        while self.peek().starts_with('.') {
            word += self.take()?;
        }
        Ok(Statement::Instruction { guard, opcode: word, operands: self.terms(";")?, origin })
    }

    fn terms(&mut self, end: &str) -> Result<Vec<Term>> {
        let mut terms = Vec::new();
        while !self.eat(end) {
            terms.push(self.term()?);
            self.eat(",");
        }
        Ok(terms)
    }

    fn term(&mut self) -> Result<Term> {
        let mut term = match self.take()? {
            "{" => Term::List(self.terms("}")?),
            "(" => Term::List(self.terms(")")?),
            "[" => Term::Address(self.terms("]")?),
            "!" => Term::Not(Box::new(self.term()?)),
            "-" => match literal(self.take()?)? {
                Term::Bits(bits) => Term::Bits(bits.wrapping_neg()),
                Term::Decimal(value) => Term::Decimal(-value),
                _ => return Err("expected a number after `-`".into()),
            },
            word => literal(word)?,
        };
        if self.eat("+") || self.peek() == "-" {
            term = Term::Offset(Box::new(term), self.number()?);
        }
        Ok(if self.eat("|") { Term::List(vec![term, self.term()?]) } else { term })
    }

    fn number(&mut self) -> Result<u64> {
        match self.term()? {
            Term::Bits(bits) => Ok(bits),
            _ => Err("expected a whole number".into()),
        }
    }

    fn peek(&self) -> &'a str {
        self.tokens.get(self.next).map_or("", |token| token.0)
    }

    fn origin(&self) -> Origin {
        self.tokens.get(self.next).or(self.tokens.last()).map(|token| token.1.clone()).unwrap_or_default()
    }

    fn take(&mut self) -> Result<&'a str> {
        let token = self.peek();
        self.next += 1;
        if token.is_empty() { Err("the text ends too soon".into()) } else { Ok(token) }
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.next += usize::from(found);
        found
    }

    fn skip_past(&mut self, token: &str) -> Result<()> {
        while self.take()? != token {}
        Ok(())
    }
}

fn literal(word: &str) -> Result<Term> {
    if !word.starts_with(|first: char| first.is_ascii_digit()) {
        return Ok(Term::Name(word.to_owned()));
    }
    let digits = word.trim_end_matches('U');
    let bits = match digits.get(..2) {
        Some("0x" | "0X" | "0f" | "0F" | "0d" | "0D") => u64::from_str_radix(&digits[2..], 16),
        Some("0b") => u64::from_str_radix(&digits[2..], 2),
        _ => digits.parse(),
    };
    bits.map(Term::Bits).or_else(|_| word.parse().map(Term::Decimal)).map_err(|_| format!("bad number `{word}`"))
}

fn initial_bytes(term: &Term, element: usize) -> Result<Vec<u8>> {
    match term {
        Term::Bits(bits) => Ok(bits.to_le_bytes()[..element].to_vec()),
        Term::List(terms) => {
            Ok(terms.iter().map(|term| initial_bytes(term, element)).collect::<Result<Vec<_>>>()?.concat())
        }
        _ => Err("only numbers are supported as initial values".into()),
    }
}
