//! No card has run attention on tcgen05, so its machine code is held to what it must contain.

use octavo_resolver::{Card, PlanOptions};

use super::assembly::Assembly;
use super::models::{Shape, rank_plan, settings};
use crate::jit::Compiler;

#[test]
fn attention_multiplies_in_tensor_memory() {
    let card = &Card::named("b300").unwrap();
    let prefills = [Shape::Llama, Shape::DeepSeekRank].map(|shape| (shape, "prefill_tcgen05", "UBLKCP"));
    let decodes = [(Shape::DeepSeek, "UBLKCP"), (Shape::DeepSeekV32, "LDGSTS"), (Shape::DeepSeekV4Flash, "LDGSTS")];
    for (shape, entry, load) in
        prefills.into_iter().chain(decodes.map(|(shape, load)| (shape, "mla_decode_tcgen05", load)))
    {
        let planned = rank_plan(&shape.whole(), card, &PlanOptions::default(), &settings(8192, 0));
        let kernel = planned.launches.keys().find(|kernel| kernel.entry() == entry).unwrap();
        let compiled = Compiler::new(card.capability).unwrap().compile(kernel).unwrap();
        let assembly = Assembly::of(&compiled.cubin);
        assert!(!assembly.spills_in_a_main_loop(), "{kernel} spills in a main loop");
        let code = assembly.0;
        for instruction in [load, "UTCHMMA tmem", "UTCBAR", "LDTM.16dp256bit", "STTM.16dp128bit"] {
            assert!(code.contains(instruction), "{kernel} has no {instruction}");
        }
        assert!(!code.contains(" HMMA"), "{kernel} uses mma.sync");
    }
}
