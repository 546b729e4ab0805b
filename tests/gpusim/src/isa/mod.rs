//! What each PTX instruction does. An instruction is decoded once, to a closure that runs it for a whole warp.

mod block_scaled;
mod control;
mod convert;
mod copy;
mod float;
pub(crate) mod formats;
mod integer;
mod lanewise;
mod matrix;
mod memory;
mod sync;
mod tcgen05;
mod warp;
mod wgmma;

use std::cell::Cell;
use std::collections::BTreeMap;

pub(crate) use wgmma::PendingProducts;

use crate::error::{Result, require};
use crate::machine::{Context, Flow, Space, lanes};
use crate::ptx::{Instruction, Operand, Program, Slot};

type Run = Box<dyn Fn(&mut Context) -> Result<Flow> + Send + Sync>;

pub(crate) struct Decoded {
    pub guard: Option<(Slot, bool)>,
    pub members: Members,
    pub run: Run,
}

/// The lanes that must reach an instruction before it runs.
#[derive(Clone, Copy)]
pub(crate) enum Members {
    Any,
    WholeWarp,
    Listed(Slot),
}

pub(crate) fn decode(program: &Program) -> Result<Vec<Decoded>> {
    let mut code = Vec::new();
    let mut unknown = BTreeMap::new();
    for instruction in &program.instructions {
        let op = Op::new(instruction);
        match op.decode() {
            Some(run) => code.push(Decoded { guard: instruction.guard, members: op.members.get(), run }),
            None => _ = unknown.entry(&instruction.opcode).or_insert_with(|| format!("\n  {instruction}")),
        }
    }
    require!(unknown.is_empty(), NOT_SUPPORTED, "not simulated:{}", unknown.into_values().collect::<String>());
    Ok(code)
}

/// An instruction being decoded. Decoders return `None` for a form that they do not know.
struct Op<'a> {
    name: &'a str,
    modifiers: Vec<&'a str>,
    /// One bit for each modifier that a decoder has understood. Any other makes the instruction unknown.
    understood: Cell<u64>,
    operands: &'a [Operand],
    members: Cell<Members>,
}

impl<'a> Op<'a> {
    fn new(instruction: &'a Instruction) -> Self {
        let mut parts = instruction.opcode.split('.');
        let name = parts.next().unwrap_or_default();
        let operands = &instruction.operands;
        let members = Members::Any.into();
        Self { name, modifiers: parts.collect(), understood: 0.into(), operands, members }
    }

    fn decode(&self) -> Option<Run> {
        let is_float = self.modifiers.last().is_some_and(|last| last.starts_with('f') || last.starts_with("bf"));
        let run = match self.name {
            "bra" | "brx" | "ret" | "exit" | "trap" | "nanosleep" | "griddepcontrol" | "setmaxnreg" => {
                control::decode(self)
            }
            "mov" | "selp" | "cvt" | "cvta" | "mapa" | "isspacep" => convert::decode(self),
            "ld" | "ldu" | "st" | "atom" | "red" | "prefetch" | "createpolicy" => memory::decode(self),
            "shfl" | "vote" | "match" | "redux" | "elect" | "activemask" => warp::decode(self),
            "bar" | "barrier" | "mbarrier" | "fence" | "membar" => sync::decode(self),
            "cp" => copy::decode(self),
            "mma" | "ldmatrix" | "stmatrix" | "movmatrix" => matrix::decode(self),
            "wgmma" => wgmma::decode(self),
            "tcgen05" => tcgen05::decode(self),
            _ if is_float => float::decode(self),
            _ => integer::decode(self),
        };
        run.filter(|_| self.understood.get().count_ones() as usize == self.modifiers.len())
    }

    /// Takes the first modifier that `meaning` understands.
    fn take<T>(&self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut unread = self.modifiers.iter().enumerate().filter(|(index, _)| self.understood.get() >> index & 1 == 0);
        let (index, meant) = unread.find_map(|(index, modifier)| Some((index, meaning(modifier)?)))?;
        self.understood.set(self.understood.get() | 1 << index);
        Some(meant)
    }

    fn one_of(&self, choices: &[&str]) -> Option<&'a str> {
        self.take(|modifier| choices.contains(&modifier).then_some(modifier))
    }

    fn has(&self, modifier: &str) -> bool {
        self.one_of(&[modifier]).is_some()
    }

    /// Accepts modifiers that change nothing in a simulation.
    fn ignore(&self, modifiers: &[&str]) {
        while self.one_of(modifiers).is_some() {}
    }

    fn ignore_cache_hints(&self) {
        self.ignore(&["ca", "cg", "cs", "lu", "wb", "wt", "L1", "L2"]);
        while self.take(|hint| (hint.starts_with("L1::") || hint.starts_with("L2::")).then_some(())).is_some() {}
    }

    fn ignore_ordering(&self) {
        self.ignore(&["weak", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster", "gpu", "sys"]);
    }

    /// The next type, such as `u32` or `e4m3x2`.
    fn ty(&self) -> Option<&'a str> {
        self.take(|word| {
            let width = word.trim_start_matches(['b', 'u', 's', 'f', 'e', 't']);
            (word == "pred" || width != word && width.starts_with(|c: char| c.is_ascii_digit())).then_some(word)
        })
    }

    fn space(&self) -> Option<Space> {
        self.take(|word| match word.split("::").next()? {
            "global" | "const" => Some(Space::Global),
            "shared" => Some(Space::Shared),
            "local" | "param" => Some(Space::Generic),
            _ => None,
        })
    }

    /// Makes the instruction wait for every lane of the warp.
    fn converge(&self) {
        self.ignore(&["sync", "aligned"]);
        self.members.set(Members::WholeWarp);
    }

    fn values(&self, position: usize) -> Option<Vec<Slot>> {
        match self.operands.get(position)? {
            Operand::Values(slots) => Some(slots.clone()),
            _ => None,
        }
    }

    fn vector<const N: usize>(&self, position: usize) -> Option<[Slot; N]> {
        self.values(position)?.try_into().ok()
    }

    fn value(&self, position: usize) -> Option<Slot> {
        self.vector(position).map(|[slot]| slot)
    }

    fn address(&self, position: usize) -> Option<Address> {
        match *self.operands.get(position)? {
            Operand::Address { base, offset, .. } => Some(Address { base, offset }),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
struct Address {
    base: Slot,
    offset: u64,
}

impl Address {
    #[inline(always)]
    fn get(self, cx: &Context) -> u64 {
        cx[self.base][cx.lane].wrapping_add(self.offset)
    }
}

fn bits_of(ty: &str) -> Option<u32> {
    let (scalar, count) = ty.strip_suffix("x2").map_or((ty, 1), |scalar| (scalar, 2));
    Some(count * scalar.trim_start_matches(char::is_alphabetic).parse::<u32>().ok()?)
}

/// An instruction that decides where its lanes go next.
fn flow(run: impl Fn(&mut Context) -> Result<Flow> + Send + Sync + 'static) -> Option<Run> {
    Some(Box::new(run))
}

/// An instruction that runs once for the warp, compiled for the CPU's vector unit.
fn once(run: impl Fn(&mut Context) -> Result + Send + Sync + 'static) -> Option<Run> {
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt"))]
    unsafe fn vectorised(run: &impl Fn(&mut Context) -> Result, cx: &mut Context) -> Result<Flow> {
        run(cx).map(|()| Flow::Next)
    }
    // SAFETY: `cuInit` fails on a CPU without these features.
    flow(move |cx| unsafe { vectorised(&run, cx) })
}

/// An instruction that runs for one active lane after another, as `cx.lane`.
fn each_lane(run: impl Fn(&mut Context, usize) -> Result + Send + Sync + 'static) -> Option<Run> {
    once(
        #[inline(always)]
        move |cx| {
            for lane in lanes(cx.mask) {
                cx.lane = lane;
                run(cx, lane)?;
            }
            Ok(())
        },
    )
}

fn nothing() -> Option<Run> {
    flow(|_| Ok(Flow::Next))
}
