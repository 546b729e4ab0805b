//! No card has run attention on tcgen05, so its machine code is held to what it must contain.

use octavo_resolver::{Card, PlanOptions};

use super::assembly::Assembly;
use super::models::{Shape, rank_plan, settings};
use crate::jit::Compiler;

#[test]
fn prefill_multiplies_in_tensor_memory() {
    let card = &Card::named("b300").unwrap();
    for shape in [Shape::Llama, Shape::DeepSeekRank] {
        let planned = rank_plan(&shape.whole(), card, &PlanOptions::default(), &settings(8192, 0));
        let kernel = planned.launches.keys().find(|kernel| kernel.file == "attention/prefill_tcgen05.cu").unwrap();
        let compiled = Compiler::new(card.capability).unwrap().compile(kernel).unwrap();
        let code = Assembly::of(&compiled.cubin).0;
        for instruction in ["UBLKCP", "UTCHMMA tmem", "UTCBAR", "LDTM.16dp256bit", "STTM.16dp128bit"] {
            assert!(code.contains(instruction), "{kernel} has no {instruction}");
        }
        assert!(!code.contains(" HMMA"), "{kernel} uses mma.sync");
    }
}
