//! Flattens one kernel: resolves its names, lays out its memory and inlines its calls.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use super::registers;
use super::syntax::{Function, Module, Origin, Space, Statement, Term, Variable};
use crate::machine::{LOCAL_WINDOW, PARAM_WINDOW, SHARED_START};

/// A row of 32 values, one for each lane.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Slot {
    Register(u32),
    Constant(u32),
}

pub(crate) enum Operand {
    /// One value, a vector or a `d|p` pair.
    Values(Vec<Slot>),
    /// `[base + offset]`, or `[tensor_map, {coordinates}]`.
    Address {
        base: Slot,
        offset: u64,
        coordinates: Vec<Slot>,
    },
    Targets(Vec<usize>),
    Timer,
}

pub(crate) struct Instruction {
    /// The predicate, and the value that it must have.
    pub guard: Option<(Slot, bool)>,
    pub opcode: String,
    pub operands: Vec<Operand>,
    origin: Origin,
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{}` at PTX line {}", self.opcode, self.origin.line)?;
        if self.origin.source.is_empty() { Ok(()) } else { write!(f, " ({})", self.origin.source) }
    }
}

#[derive(Default)]
pub(crate) struct Program {
    pub name: String,
    pub instructions: Vec<Instruction>,
    pub registers: u32,
    pub constants: Vec<u64>,
    /// The registers such as `%tid.x`, which are filled in when a warp starts.
    pub specials: Vec<(String, Slot)>,
    pub params: Vec<Range<usize>>,
    pub local_bytes: usize,
    /// Static shared memory, with the padding that aligns the dynamic part.
    pub shared_bytes: usize,
    pub max_threads: Option<u32>,
    pub cluster: Option<[u32; 3]>,
}

#[derive(Clone)]
enum Symbol {
    Register(Slot),
    Address(u64),
    DynamicShared,
    Labels(Vec<usize>),
}

type Result<T> = std::result::Result<T, String>;

/// `globals` gives the address of each of the module's variables in global memory.
pub(crate) fn link(module: &Module, kernel: &Function, globals: &HashMap<String, u64>) -> Result<Program> {
    let program = Program {
        name: kernel.name.clone(),
        max_threads: kernel.max_threads,
        cluster: kernel.cluster,
        ..<_>::default()
    };
    let outermost = globals.iter().map(|(name, &address)| (name.as_str(), Symbol::Address(address))).collect();
    let mut linker =
        Linker { module, program, scopes: vec![outermost], labels: Vec::new(), returns: Vec::new(), dynamic_align: 1 };
    // Constant 0 is the address of dynamic shared memory, which is known only at the end.
    linker.program.constants.push(0);
    for param in &kernel.params {
        let start = linker.program.params.last().map_or(0, |last| last.end).next_multiple_of(param.align);
        linker.program.params.push(start..start + param.size);
        linker.scopes[0].insert(&param.name, Symbol::Address(PARAM_WINDOW + start as u64));
    }
    linker.scope(&kernel.body)?;
    linker.emit("exit", Vec::new());

    let Linker { mut program, labels, dynamic_align, .. } = linker;
    let dynamic_start = (SHARED_START + program.shared_bytes).next_multiple_of(dynamic_align);
    program.shared_bytes = dynamic_start - SHARED_START;
    program.constants[0] = dynamic_start as u64;
    for operand in program.instructions.iter_mut().flat_map(|instruction| &mut instruction.operands) {
        if let Operand::Targets(targets) = operand {
            targets.iter_mut().for_each(|target| *target = labels[*target]);
        }
    }
    registers::compact(&mut program);
    Ok(program)
}

struct Linker<'a> {
    module: &'a Module,
    program: Program,
    scopes: Vec<HashMap<&'a str, Symbol>>,
    /// The instruction that each label stands before.
    labels: Vec<usize>,
    /// The label after each call that is being inlined.
    returns: Vec<usize>,
    dynamic_align: usize,
}

impl<'a> Linker<'a> {
    fn scope(&mut self, statements: &'a [Statement]) -> Result<()> {
        self.scopes.push(HashMap::new());
        for statement in statements {
            if let Statement::Label(name) = statement {
                let label = self.new_label();
                self.define(name, Symbol::Labels(vec![label]));
            }
        }
        for statement in statements {
            match statement {
                Statement::Scope(inner) => self.scope(inner)?,
                Statement::Declare(variables) => {
                    for variable in variables {
                        let symbol = self.allocate(variable);
                        self.define(&variable.name, symbol);
                    }
                }
                Statement::Label(name) => {
                    if let Symbol::Labels(labels) = self.symbol(name)? {
                        self.labels[labels[0]] = self.program.instructions.len();
                    }
                }
                Statement::BranchTargets(name, terms) => {
                    let mut labels = Vec::new();
                    for term in terms {
                        let Operand::Targets(label) = self.operand(term, "")? else { return Err("not a label".into()) };
                        labels.extend(label);
                    }
                    self.define(name, Symbol::Labels(labels));
                }
                Statement::Instruction { guard, opcode, operands, origin } => self
                    .instruction(guard.as_ref(), opcode, operands, origin)
                    .map_err(|problem| format!("PTX line {}: {problem}", origin.line))?,
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn instruction(&mut self, guard: Option<&Term>, opcode: &str, terms: &[Term], origin: &Origin) -> Result<()> {
        let guard = match guard {
            Some(Term::Not(predicate)) => Some((self.value(predicate, opcode)?, false)),
            Some(predicate) => Some((self.value(predicate, opcode)?, true)),
            None => None,
        };
        let (opcode, operands) = match (opcode, self.returns.last()) {
            ("call" | "call.uni", _) if guard.is_none() => return self.inline(terms),
            ("ret", Some(&label)) => ("bra", vec![Operand::Targets(vec![label])]),
            _ => (opcode, terms.iter().map(|term| self.operand(term, opcode)).collect::<Result<_>>()?),
        };
        self.program.instructions.push(Instruction { guard, opcode: opcode.into(), operands, origin: origin.clone() });
        Ok(())
    }

    fn inline(&mut self, terms: &[Term]) -> Result<()> {
        let (results, name, arguments): (&[Term], _, &[Term]) = match terms {
            [Term::List(results), Term::Name(name), Term::List(arguments)] => (results, name, arguments),
            [Term::Name(name), Term::List(arguments)] => (&[], name, arguments),
            _ => return Err("indirect calls are not supported".into()),
        };
        let Some(callee) = self.module.functions.iter().find(|function| function.name == *name) else {
            let operands = arguments.iter().map(|term| self.operand(term, "")).collect::<Result<_>>()?;
            self.emit(name, operands);
            return Ok(());
        };
        if self.returns.len() > 32 {
            return Err(format!("`{name}` is recursive"));
        }
        let mut bound = HashMap::new();
        for (formal, actual) in callee.results.iter().chain(&callee.params).zip(results.iter().chain(arguments)) {
            let Term::Name(actual) = actual else { return Err("a call's arguments must be names".into()) };
            bound.insert(formal.name.as_str(), self.symbol(actual)?);
        }
        let after = self.new_label();
        self.scopes.push(bound);
        self.returns.push(after);
        self.scope(&callee.body)?;
        self.returns.pop();
        self.scopes.pop();
        self.labels[after] = self.program.instructions.len();
        Ok(())
    }

    fn operand(&mut self, term: &Term, opcode: &str) -> Result<Operand> {
        Ok(match term {
            Term::List(terms) => Operand::Values(self.values(terms, opcode)?),
            Term::Address(terms) => {
                let (base, offset) = match terms.first().ok_or("an empty address")? {
                    Term::Offset(base, offset) => (&**base, *offset),
                    base => (base, 0),
                };
                let coordinates = match &terms[1..] {
                    [Term::List(coordinates)] => coordinates,
                    bare => bare,
                };
                Operand::Address { base: self.value(base, opcode)?, offset, coordinates: self.values(coordinates, "")? }
            }
            Term::Name(name) if name.starts_with("%clock") || name.starts_with("%globaltimer") => Operand::Timer,
            Term::Name(name) if let Symbol::Labels(labels) = self.symbol(name)? => Operand::Targets(labels),
            _ => Operand::Values(vec![self.value(term, opcode)?]),
        })
    }

    fn values(&mut self, terms: &[Term], opcode: &str) -> Result<Vec<Slot>> {
        terms.iter().map(|term| self.value(term, opcode)).collect()
    }

    fn value(&mut self, term: &Term, opcode: &str) -> Result<Slot> {
        Ok(match term {
            Term::Bits(bits) => self.constant(*bits),
            Term::Decimal(value) if opcode.ends_with("f64") => self.constant(value.to_bits()),
            Term::Decimal(value) => self.constant((*value as f32).to_bits().into()),
            Term::Name(name) => match self.symbol(name)? {
                Symbol::Register(slot) => slot,
                Symbol::Address(address) => self.constant(address),
                Symbol::DynamicShared => Slot::Constant(0),
                Symbol::Labels(_) => return Err(format!("the label `{name}` is not a value")),
            },
            Term::Not(predicate) => {
                let predicate = self.value(predicate, opcode)?;
                self.temporary("not.pred", &[predicate])
            }
            Term::Offset(base, offset) => {
                let terms = [self.value(base, opcode)?, self.constant(*offset)];
                self.temporary("add.u64", &terms)
            }
            Term::List(_) | Term::Address(_) => return Err("expected a single value".into()),
        })
    }

    fn symbol(&mut self, name: &str) -> Result<Symbol> {
        if let Some(symbol) = self.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            return Ok(symbol.clone());
        }
        // A module's shared variables take room only in the kernels that use them.
        if let Some(variable) = self.module.variables.iter().find(|variable| variable.name == name) {
            let symbol = self.allocate(variable);
            self.scopes[0].insert(&variable.name, symbol.clone());
            return Ok(symbol);
        }
        if let Some((_, slot)) = self.program.specials.iter().find(|(special, _)| special == name) {
            return Ok(Symbol::Register(*slot));
        }
        let slot = self.new_register();
        match name {
            "_" => {}
            _ if name.starts_with('%') || name == "WARP_SZ" => self.program.specials.push((name.into(), slot)),
            _ => return Err(format!("`{name}` is not declared")),
        }
        Ok(Symbol::Register(slot))
    }

    fn allocate(&mut self, variable: &Variable) -> Symbol {
        let (start, used) = match variable.space {
            Space::Register => return Symbol::Register(self.new_register()),
            Space::Shared if variable.size == 0 => {
                self.dynamic_align = self.dynamic_align.max(variable.align).max(16);
                return Symbol::DynamicShared;
            }
            Space::Shared => (SHARED_START as u64, &mut self.program.shared_bytes),
            // The arguments of calls live in local memory too.
            _ => (LOCAL_WINDOW, &mut self.program.local_bytes),
        };
        let offset = used.next_multiple_of(variable.align);
        *used = offset + variable.size;
        Symbol::Address(start + offset as u64)
    }

    fn define(&mut self, name: &'a str, symbol: Symbol) {
        self.scopes.last_mut().expect("a scope is open").insert(name, symbol);
    }

    fn constant(&mut self, bits: u64) -> Slot {
        let constants = &mut self.program.constants;
        let index = (1..constants.len()).find(|&index| constants[index] == bits).unwrap_or_else(|| {
            constants.push(bits);
            constants.len() - 1
        });
        Slot::Constant(index as u32)
    }

    fn temporary(&mut self, opcode: &str, sources: &[Slot]) -> Slot {
        let result = self.new_register();
        self.emit(opcode, [result].iter().chain(sources).map(|&slot| Operand::Values(vec![slot])).collect());
        result
    }

    fn emit(&mut self, opcode: &str, operands: Vec<Operand>) {
        let origin = self.program.instructions.last().map(|last| last.origin.clone()).unwrap_or_default();
        self.program.instructions.push(Instruction { guard: None, opcode: opcode.into(), operands, origin });
    }

    fn new_register(&mut self) -> Slot {
        self.program.registers += 1;
        Slot::Register(self.program.registers - 1)
    }

    fn new_label(&mut self) -> usize {
        self.labels.push(0);
        self.labels.len() - 1
    }
}
