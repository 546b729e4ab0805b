//! Branches, exits, and the instructions that speak to the scheduler.

use super::{Op, Run, flow, nothing, once};
use crate::error::fail;
use crate::machine::{Flow, Piece, lanes};
use crate::ptx::Operand;

pub(super) fn decode(op: &Op) -> Option<Run> {
    op.ignore(&["uni", "u32"]);
    match (op.name, op.operands) {
        ("bra", [Operand::Targets(targets)]) => {
            let target = targets[0];
            flow(move |_| Ok(Flow::Jump(target)))
        }
        ("brx", [_, Operand::Targets(targets)]) if op.has("idx") => {
            let index = op.value(0)?;
            let targets = targets.clone();
            flow(move |cx| {
                for lane in lanes(cx.mask) {
                    let Some(&target) = targets.get(cx[index][lane] as u32 as usize) else {
                        fail!(LAUNCH_FAILED, "an index past the table of branches")
                    };
                    cx.warp.add_path(target, 1 << lane, false);
                }
                Ok(Flow::Scattered)
            })
        }
        ("ret" | "exit", []) => flow(|cx| {
            cx.warp.bulk_stores.take(cx.mask, 0).into_iter().for_each(Piece::land);
            Ok(Flow::Exit)
        }),
        ("trap", []) => flow(|_| fail!(LAUNCH_FAILED, "the kernel trapped")),
        ("nanosleep", _) => once(|cx| {
            cx.warp.has_polled = true;
            Ok(())
        }),
        ("griddepcontrol", []) if op.has("wait") => flow(|cx| {
            if !cx.block().predecessor_is_done {
                cx.warp.awaits_predecessor = true;
                return Ok(Flow::Wait);
            }
            cx.warp.clock.predecessor_is_done = true;
            Ok(Flow::Next)
        }),
        ("griddepcontrol", []) if op.has("launch_dependents") => once(|cx| {
            cx.launch.released_early.update(|early| early || !cx.warp.clock.predecessor_is_done);
            Ok(())
        }),
        ("setmaxnreg", _) => {
            op.converge();
            op.one_of(&["inc", "dec"]).and_then(|_| nothing())
        }
        _ => None,
    }
}
