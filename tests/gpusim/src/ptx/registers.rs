//! Renumbers registers so that short-lived ones share rows. PTX names thousands; a few hundred stay in the CPU's cache.

use std::collections::HashSet;

use super::link::{Instruction, Operand, Program, Slot};

#[derive(Clone, Copy)]
struct Life {
    /// The register is written first, and never mentioned beyond the next branch target.
    is_temporary: bool,
    region: usize,
    last_mention: usize,
}

pub(super) fn compact(program: &mut Program) {
    let lives = lives(program);
    let mut rows = vec![None; lives.len()];
    let mut count = 0;
    let mut fresh_row = || (count, count += 1).0;
    for (_, slot) in &mut program.specials {
        if let Slot::Register(register) = slot {
            *register = *rows[*register as usize].insert(fresh_row());
        }
    }
    let mut free = Vec::new();
    for (index, instruction) in program.instructions.iter_mut().enumerate() {
        let mut ended = Vec::new();
        for (register, _) in mentions(instruction) {
            let life = lives[*register as usize].expect("every mention has a life");
            let reused = || if life.is_temporary { free.pop() } else { None };
            let row = &mut rows[*register as usize];
            *register = *row.insert(row.or_else(reused).unwrap_or_else(&mut fresh_row));
            if life.is_temporary && life.last_mention == index && !ended.contains(register) {
                ended.push(*register);
            }
        }
        free.extend(ended);
    }
    program.registers = count;
}

fn lives(program: &mut Program) -> Vec<Option<Life>> {
    let mut targets = HashSet::<usize>::new();
    for operand in program.instructions.iter().flat_map(|instruction| &instruction.operands) {
        if let Operand::Targets(these) = operand {
            targets.extend(these);
        }
    }
    let mut lives = vec![None; program.registers as usize];
    let mut region = 0;
    for (index, instruction) in program.instructions.iter_mut().enumerate() {
        region += usize::from(targets.contains(&index));
        for (register, is_write) in mentions(instruction) {
            let life =
                lives[*register as usize].get_or_insert(Life { is_temporary: is_write, region, last_mention: 0 });
            life.is_temporary &= life.region == region;
            life.last_mention = index;
        }
    }
    lives
}

/// Each register that the instruction names, sources first, and whether it is sure to be overwritten.
fn mentions(instruction: &mut Instruction) -> Vec<(&mut u32, bool)> {
    let reads_first_operand = ["wgmma", "bar", "brx", "nanosleep"].iter().any(|op| instruction.opcode.starts_with(op));
    let overwrites = instruction.guard.is_none() && !reads_first_operand;
    let mut slots: Vec<_> = instruction.guard.iter_mut().map(|(slot, _)| (slot, false)).collect();
    for (position, operand) in instruction.operands.iter_mut().enumerate().rev() {
        match operand {
            Operand::Values(values) => slots.extend(values.iter_mut().map(|slot| (slot, overwrites && position == 0))),
            Operand::Address { base, coordinates, .. } => {
                slots.extend(coordinates.iter_mut().chain([base]).map(|slot| (slot, false)));
            }
            Operand::Targets(_) | Operand::Timer => {}
        }
    }
    let registers = slots.into_iter().filter_map(|(slot, is_write)| match slot {
        Slot::Register(register) => Some((register, is_write)),
        Slot::Constant(_) => None,
    });
    registers.collect()
}
