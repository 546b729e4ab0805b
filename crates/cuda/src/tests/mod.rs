//! NVRTC needs no GPU, so kernels are compiled for every architecture that octavo claims.

mod assembly;
mod launch_lists;
mod plans;
mod record;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use octavo_model::{Layout, Model};
use octavo_ops::Program;
use octavo_resolver::{Card, PlanInputs, PlanOptions, resolve};
use rayon::prelude::*;
use serde_json::{Value, json};

use self::assembly::Assembly;
use crate::driver::Launch;
use crate::jit::Compiler;
use crate::runtime::{GpuSettings, planned_launches};
use crate::verify::harness::rehearse;
use crate::verify::{Size, cases};

/// The shapes of `tests/yardstick/make_checkpoint.py`, as changes to a mini model's config.
fn yardstick_shapes() -> [(&'static str, Value); 5] {
    let deepseek = |heads, dense, expert, vocabulary| {
        json!({
            "hidden_size": 7168, "q_lora_rank": 1536, "num_attention_heads": heads, "num_key_value_heads": heads,
            "intermediate_size": dense, "moe_intermediate_size": expert, "vocab_size": vocabulary,
            "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        })
    };
    let wide = |architecture, model_type, vocabulary| {
        json!({
            "architectures": [architecture], "model_type": model_type, "vocab_size": vocabulary,
            "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
        })
    };
    let granite = json!({
        "architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "vocab_size": 49155,
        "hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 8, "quantization_config": null,
        "attention_multiplier": 0.015625, "embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6,
    });
    [
        ("deepseek-v3-mini", deepseek(16, 2304, 256, 16160)),
        ("deepseek-v3-mini", deepseek(128, 18432, 2048, 129_280)),
        ("mixtral-mini", wide("MixtralForCausalLM", "mixtral", 32000)),
        ("mixtral-mini", wide("LlamaForCausalLM", "llama", 128_256)),
        ("mixtral-mini", granite),
    ]
}

fn program(shape: (&str, Value)) -> Program {
    first_rank(shape, Layout::default())
}

fn first_rank((mini, changes): (&str, Value), layout: Layout) -> Program {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/models/{mini}/config.json"));
    let mut config: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    changes.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Model::open(folder.path()).unwrap().program(layout, 0).unwrap()
}

/// What the card's plans launch; and, of each file that they leave out, what the checks at real shapes launch.
fn launches(card: &Card, programs: &[Program]) -> Vec<Launch> {
    let settings = GpuSettings {
        device: 0,
        max_num_seqs: 256,
        step_tokens: 8192,
        context_tokens: 16384,
        draft_tokens: 0,
        memory_utilization: 1.0,
        kv_cache_bytes: None,
    };
    // The cache's format and the library touch different kernels, so one more plan covers both.
    let options = &PlanOptions { fp8_kv_cache: card.has_cublaslt && card.converts_fp8(), ..PlanOptions::default() };
    let planned = |program| {
        let inputs = PlanInputs { card, program, step_tokens: settings.step_tokens, options };
        planned_launches(program, &resolve(inputs).unwrap(), &settings)
    };
    let mut launches: Vec<_> = programs.iter().flat_map(planned).collect();
    let files: BTreeSet<_> = launches.iter().map(|launch| launch.kernel.file).collect();
    let real_shapes = cases::all(card).into_par_iter().filter(|case| case.size != Size::Small);
    let checked: Vec<_> = real_shapes.flat_map(|case| rehearse(card, &case.build).unwrap().launches).collect();
    for launch in launches.iter().chain(&checked) {
        assert!(launch.shared_bytes <= card.shared_bytes, "{} needs too much shared memory on {card}", launch.kernel);
    }
    launches.extend(checked.into_iter().filter(|launch| !files.contains(launch.kernel.file)));
    launches
}

/// No card has run the tcgen05 kernels, so their machine code is held to what it must contain.
fn missing_instruction(card: &Card, launch: &Launch, cubin: &[u8]) -> Option<&'static str> {
    let code = (card.has_tensor_memory() && launch.kernel.file.contains("deepgemm")).then(|| Assembly::of(cubin))?;
    let product = if launch.kernel.constants.contains(&("FP8_INPUT", 1)) { "UTCQMMA" } else { "UTCHMMA" };
    ["UTMALDG", "UTCATOMSWS", product, "UTCBAR", "LDTM.16dp256bit"].into_iter().find(|name| !code.0.contains(name))
}

fn fault(card: &Card, launch: &Launch) -> Option<String> {
    let compiled = match Compiler::new(card.capability).unwrap().compile(&launch.kernel) {
        Ok(compiled) => compiled,
        Err(error) => return Some(format!("on {card}, {error}")),
    };
    let (cubin, log) = (&compiled.cubin, &compiled.log);
    let spilled = compiled.reported(" bytes spill stores").expect("the assembler reports spills");
    let problem = if compiled.reported(" bytes smem").unwrap_or(0) + launch.shared_bytes > card.shared_bytes {
        format!("has no room for {} more bytes of shared memory", launch.shared_bytes)
    } else if spilled > 0 && Assembly::of(cubin).spills_in_a_main_loop() {
        "spills in a main loop".into()
    } else if let Some(instruction) = missing_instruction(card, launch, cubin) {
        format!("has no {instruction}")
    } else if log.contains("Performance Loss") {
        "is slowed by the assembler".into()
    } else {
        return None;
    };
    Some(format!("on {card}, {} {problem}:\n{log}", launch.kernel))
}

#[test]
fn every_kernel_compiles_and_fits_on_every_card() {
    let [_, whole_deepseek, ..] = yardstick_shapes();
    let programs = Vec::from_iter(
        yardstick_shapes()
            .map(program)
            .into_iter()
            .chain([first_rank(whole_deepseek, Layout { ranks: 8, ..Layout::default() })]),
    );
    let both_ways = |card: Card| [Card { has_cublaslt: true, ..card.clone() }, card];
    let cards = Vec::from_iter(Card::names().filter_map(Card::named).flat_map(both_ways));
    let mut variants = BTreeMap::new();
    for card in &cards {
        let target = Compiler::target(card.capability, Compiler::new(card.capability).unwrap().version);
        for launch in launches(card, &programs) {
            variants.insert((launch.kernel.to_string(), target.clone()), (card, launch));
        }
    }
    let is_used = |file: &&str| variants.values().any(|(_, launch)| launch.kernel.file == *file);
    let unused: Vec<_> = Compiler::kernel_files().filter(|file| !is_used(file)).collect();
    assert_eq!(unused, ["verify/read_memory.cu"], "every other kernel is in a plan, or has a check at real shapes");

    let variants = Vec::from_iter(variants.into_values());
    let (passed, mut lines, mut due) = (record::read(), Vec::new(), Vec::new());
    for of_file in variants.chunk_by(|a, b| a.1.kernel.file == b.1.kernel.file) {
        let (line, mut capabilities) = (record::line(of_file), BTreeSet::new());
        // An unchanged file is still tried once for each kind of card.
        due.extend(of_file.iter().filter(|(card, _)| !passed.contains(&line) || capabilities.insert(card.capability)));
        lines.push(line);
    }
    let faults: Vec<_> = due.par_iter().with_max_len(1).filter_map(|(card, launch)| fault(card, launch)).collect();
    println!("compiled {} of {} kernels", due.len(), variants.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    record::update(&lines);
}
