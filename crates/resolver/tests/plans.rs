//! Plans for real models' shapes, on every known card and on arbitrary ones.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use octavo_model::{Layout, Model};
use octavo_ops::{Format, Op, Program};
use octavo_resolver::{
    Backend, Card, Constant, DecodeConfig, Fault, GemmProblem, KernelFamily, Override, Plan, PlanError, PlanInputs,
    PlanOptions, TunedConfig, resolve,
};
use proptest::prelude::*;
use serde_json::{Value, json};

const FAMILIES: [&str; 4] = ["deepseek-v3", "mixtral", "llama", "granite"];
const FORMATS: [Format; 3] = [Format::Fp8Block, Format::Fp8Row, Format::Bf16];

/// One of eight ranks for DeepSeek, and the whole model for the others.
fn program(family: &str, format: Format) -> Program {
    let (mini, ranks, sizes) = match family {
        "deepseek-v3" => {
            let sizes = json!({
                "hidden_size": 7168, "q_lora_rank": 1536, "num_attention_heads": 128, "num_key_value_heads": 128,
                "intermediate_size": 18432, "moe_intermediate_size": 2048, "n_routed_experts": 256,
                "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "vocab_size": 129280,
            });
            ("deepseek-v3-mini", 8, sizes)
        }
        "granite" => {
            let sizes = json!({
                "architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "vocab_size": 49155,
                "hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8,
                "head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 0.015625,
                "embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6,
            });
            ("mixtral-mini", 1, sizes)
        }
        _ => {
            let mut sizes = json!({
                "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
                "head_dim": 128, "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": 32000,
            });
            if family == "llama" {
                (sizes["architectures"], sizes["model_type"]) = (json!(["LlamaForCausalLM"]), json!("llama"));
                sizes["vocab_size"] = json!(128256);
            }
            ("mixtral-mini", 1, sizes)
        }
    };
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/models/{mini}/config.json"));
    let mut config: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    sizes.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    config["quantization_config"] = match format {
        Format::Fp8Block => {
            json!({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]})
        }
        Format::Fp8Row => json!({"quant_method": "fp8", "activation_scheme": "dynamic"}),
        _ => Value::Null,
    };
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Model::open(folder.path()).unwrap().program(Layout::tensor_parallel(ranks), 0).unwrap()
}

fn plan(card: &str, options: &PlanOptions) -> Result<Plan, PlanError> {
    let (card, program) = (&Card::named(card).unwrap(), &program("deepseek-v3", Format::Fp8Block));
    resolve(PlanInputs { card, program, step_tokens: 8192, options })
}

fn forcing(backend: Backend) -> PlanOptions {
    PlanOptions { forced: Some(Override { backend, by: "SOME_VARIABLE=1".into() }), ..PlanOptions::default() }
}

/// Each kind of layer, with its back ends and the most tokens at which one hands over to the next.
fn summary(plan: &Plan) -> String {
    let mut kinds = BTreeMap::<_, BTreeSet<_>>::new();
    for planned in &plan.gemms {
        let backends = Vec::from_iter(planned.backends().map(|(tokens, backend)| format!("{backend} {tokens}")));
        let kind = planned.problem.to_string().split(' ').next().unwrap().to_owned();
        kinds.entry(backends.join(" ").rsplit_once(' ').unwrap().0.to_owned()).or_default().insert(kind);
    }
    let entries =
        kinds.into_iter().map(|(backends, kinds)| format!("{}: {backends}", Vec::from_iter(kinds).join(", ")));
    Vec::from_iter(entries).join("; ")
}

#[test]
fn a_large_fp8_matrix_s_first_tile_leaves_room_on_the_sm_for_the_kernels_around_it() {
    let (card, program) = (&Card::named("b200").unwrap(), &program("llama", Format::Fp8Row));
    for problem in GemmProblem::all(program) {
        for tokens in [1, 2, 4, 8] {
            let candidates = Backend::Latency.candidates(card, &problem, tokens);
            for (matrix, tile) in problem.matrices().into_iter().zip([candidates[0].tile, candidates[0].down_tile]) {
                assert!(tile.latency_shared_bytes(&matrix, 1) < 2 * card.shared_bytes / 3, "{problem}: {tile:?}");
            }
            assert!(candidates.iter().all(|&choice| Backend::Latency.accepts(card, &problem, choice)), "{problem}");
        }
    }
}

#[test]
fn a_few_tokens_past_whole_waves_run_apart_unless_the_plan_is_batch_invariant() {
    let (card, program) = (&Card::named("h100").unwrap(), &program("llama", Format::Fp8Row));
    let mlp = GemmProblem::all(program).into_iter().find(|it| matches!(it, GemmProblem::Mlp { .. })).unwrap();
    let plan = |batch_invariant| {
        let options = &PlanOptions { batch_invariant, ..PlanOptions::default() };
        resolve(PlanInputs { card, program, step_tokens: 8192, options }).unwrap()
    };
    let (plain, invariant) = (plan(false), plan(true));
    let parts = |tokens| plain.with_tail(&mlp, tokens).map(|parts| parts.map(|(tokens, _)| tokens));
    assert_eq!([1150, 2049].map(parts), [Some([0..1024, 1024..1150]), Some([0..2048, 2048..2049])]);
    assert_eq!([1, 256, 1024, 2000, 8192].map(parts), [const { None }; 5]);
    for tokens in 1..=8192 {
        assert_eq!(invariant.with_tail(&mlp, tokens), None);
        for (part, choice) in plain.with_tail(&mlp, tokens).into_iter().flatten() {
            assert!(!part.is_empty() && choice.backend == Backend::DeepGemm, "{part:?} of {tokens}");
        }
    }
}

#[test]
fn each_card_family_and_format_gets_the_recorded_plan() {
    let mut lines = String::new();
    for (family, format) in FAMILIES.into_iter().flat_map(|family| FORMATS.map(|format| (family, format))) {
        let program = &program(family, format);
        for name in Card::names() {
            for (has_cublaslt, library) in [(false, ""), (true, " with cuBLASLt")] {
                let (card, options) = (&Card { has_cublaslt, ..Card::named(name).unwrap() }, &PlanOptions::default());
                let plan = resolve(PlanInputs { card, program, step_tokens: 8192, options }).unwrap();
                lines += &format!("{family} {format:?} on {name}{library}: {}\n", summary(&plan));
            }
        }
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/plans.txt");
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(&path, &lines).unwrap();
    }
    let recorded = std::fs::read_to_string(path).unwrap();
    assert!(lines == recorded, "the plans have changed; if that is meant, run with UPDATE_SNAPSHOTS=1:\n{lines}");
}

#[test]
fn a_forced_back_end_runs_the_experts_at_every_size_and_no_dense_layer() {
    let (forced, free) =
        (plan("h100", &forcing(Backend::Latency)).unwrap(), plan("h100", &PlanOptions::default()).unwrap());
    assert_eq!(Vec::from_iter(forced.experts().unwrap().backends()), [(8192, Backend::Latency)]);
    assert!(forced.to_string().contains("deepgemm is off: because of SOME_VARIABLE=1"), "{forced}");
    for (forced, free) in forced.gemms.iter().zip(&free.gemms).filter(|(it, _)| !it.problem.is_experts()) {
        assert_eq!(forced.ranges, free.ranges);
    }
}

#[test]
fn a_forced_back_end_that_the_card_lacks_is_an_error_that_names_who_asked() {
    let error = plan("l40s", &forcing(Backend::DeepGemm)).unwrap_err().to_string();
    assert!(error.starts_with("SOME_VARIABLE=1 asks for deepgemm, which cannot run experts"), "{error}");
}

#[test]
fn a_b200_or_b300_runs_large_batches_on_deepgemm_and_without_it_on_cutlass() {
    let ruled_out = vec![Override { backend: Backend::DeepGemm, by: "a failed check".into() }];
    let without = PlanOptions { not_at_all: ruled_out, ..PlanOptions::default() };
    for (options, large) in [(PlanOptions::default(), Backend::DeepGemm), (without, Backend::Cutlass)] {
        for plan in ["b200", "b300"].map(|card| plan(card, &options).unwrap()) {
            assert_eq!(Vec::from_iter(plan.experts().unwrap().backends()), [(256, Backend::Latency), (8192, large)]);
            assert!(plan.to_string().contains("`octavo tune`"), "{plan}");
        }
    }
}

#[test]
fn block_scaled_mmas_run_only_microscaled_weights_on_tcgen05_and_the_plan_says_why() {
    for (card, format, is_microscaled, large, reason) in [
        ("b200", Format::Fp8Block, true, Backend::DeepGemm, Some("uses block-scaled MMAs, since")),
        ("b200", Format::Fp8Block, false, Backend::DeepGemm, Some("uses f32 scales, since")),
        ("gb300", Format::Mxfp4, true, Backend::DeepGemm, Some("uses block-scaled MMAs, since")),
        ("gb200", Format::Mxfp4, false, Backend::Cutlass, Some("is off: tcgen05 would round activations")),
        ("b300", Format::Nvfp4, true, Backend::DeepGemm, Some("uses block-scaled MMAs, with each activation as two")),
        ("b300", Format::Int4, false, Backend::Cutlass, Some("is off: tcgen05 takes four-bit weights only if")),
        ("h100", Format::Nvfp4, true, Backend::DeepGemm, None),
    ] {
        let mut program = program("mixtral", Format::Fp8Block);
        for matrix in program.matrices.iter_mut().filter(|matrix| matrix.experts > 1) {
            (matrix.format, matrix.is_microscaled) = (format, is_microscaled);
        }
        let (card, options) = (&Card::named(card).unwrap(), &PlanOptions::default());
        let plan = resolve(PlanInputs { card, program: &program, step_tokens: 8192, options }).unwrap();
        let experts = plan.experts().unwrap();
        assert_eq!(experts.backends().last(), Some((8192, large)), "{experts}");
        let text = experts.to_string();
        let said = text.lines().find_map(|line| line.strip_prefix("    deepgemm "));
        assert_eq!(said.zip(reason).map(|(said, reason)| &said[..reason.len()]).or(said), reason, "{text}");
    }
}

#[test]
fn a_shape_s_measurements_serve_its_microscaled_twin_only_where_both_run_alike() {
    let plain = program("llama", Format::Fp8Block);
    let mut microscaled = plain.clone();
    microscaled.matrices.iter_mut().for_each(|matrix| matrix.is_microscaled = matrix.format == Format::Fp8Block);
    for (name, is_shared) in [("h20", true), ("b200", false)] {
        let (card, problem) = (&Card::named(name).unwrap(), &GemmProblem::all(&plain)[0]);
        let mut config = TunedConfig::new("measured", card.clone());
        config.record_gemm(problem, 64, &[(Backend::DeepGemm.candidates(card, problem, 64)[0], 1.0)]);
        let options = &PlanOptions { tuned: Some(config), ..PlanOptions::default() };
        let is_tuned =
            |program| resolve(PlanInputs { card, program, step_tokens: 64, options }).unwrap().gemms[0].is_tuned;
        assert_eq!([&plain, &microscaled].map(is_tuned), [true, is_shared], "on {name}");
    }
}

#[test]
fn a_gpu_plays_only_the_cards_whose_instructions_and_shared_memory_it_has() {
    let named = |name| Card::named(name).unwrap();
    let roles =
        |name| Vec::from_iter(Card::names().filter(|&other| named(name).standing_in_for(&named(other)).is_ok()));
    assert_eq!(roles("a100"), ["a100"]);
    assert_eq!(roles("l40s"), ["l40s"]);
    assert_eq!(roles("h100"), Vec::from_iter(Card::names()));
    assert_eq!(roles("b200"), ["a100", "l40s", "b200", "gb200", "b300", "gb300", "rtx-pro-6000"]);
    assert_eq!(roles("rtx-pro-6000"), ["l40s", "rtx-pro-6000"]);

    let (program, options) = (&program("deepseek-v3", Format::Fp8Block), &PlanOptions::default());
    for (real, large) in [("h100", Backend::Cutlass), ("b300", Backend::DeepGemm)] {
        let card = &named(real).standing_in_for(&named("b200")).unwrap();
        let plan = resolve(PlanInputs { card, program, step_tokens: 8192, options }).unwrap();
        assert_eq!(plan.experts().unwrap().backends().last(), Some((8192, large)), "{plan}");
    }
}

#[test]
fn cublaslt_takes_an_untuned_dense_layer_only_where_it_is_safe() {
    let card = &Card { has_cublaslt: true, ..Card::named("l40s").unwrap() };
    let uses_it = |program: &Program, options: &PlanOptions| {
        let plan = resolve(PlanInputs { card, program, step_tokens: 8192, options }).unwrap();
        plan.gemms.iter().flat_map(|problem| problem.backends()).any(|(_, backend)| backend == Backend::CublasLt)
    };
    let (mut program, free) = (program("llama", Format::Fp8Row), PlanOptions::default());
    assert!(uses_it(&program, &free));
    assert!(!uses_it(&program, &PlanOptions { batch_invariant: true, ..PlanOptions::default() }));
    program.rank.count = 2;
    assert!(!uses_it(&program, &free));
}

#[test]
fn on_hopper_an_untuned_dense_layer_gets_our_own_kernels() {
    let card = &Card { has_cublaslt: true, ..Card::named("h100").unwrap() };
    let program = &program("granite", Format::Fp8Block);
    let largest_dense = |options: &PlanOptions| {
        let plan = resolve(PlanInputs { card, program, step_tokens: 8192, options }).unwrap();
        let range = plan.gemms[0].ranges.last().unwrap();
        assert_eq!(range.source, "rule of thumb");
        range.choice.backend
    };
    let not_at_all = vec![Override { backend: Backend::DeepGemm, by: "a variable".into() }];
    assert_eq!(largest_dense(&PlanOptions::default()), Backend::DeepGemm);
    assert_eq!(largest_dense(&PlanOptions { not_at_all, ..PlanOptions::default() }), Backend::CublasLt);
}

#[test]
fn a_config_that_chose_cublaslt_gives_its_next_choice_where_that_is_absent() {
    let (program, card) = (&program("llama", Format::Fp8Row), Card::named("l40s").unwrap());
    let (problem, equipped) = (GemmProblem::all(program)[0], Card { has_cublaslt: true, ..card.clone() });
    let [library, own] =
        [Backend::CublasLt, Backend::Cutlass].map(|it| *it.candidates(&equipped, &problem, 64).last().unwrap());
    let mut config = TunedConfig::new("unused", equipped.clone());
    config.record_gemm(&problem, 64, &[(library, 10.0), (own, 11.0)]);
    let tuned = Some(TunedConfig::parse("mine.json", &config.to_json()).unwrap());
    let options = &PlanOptions { tuned, ..PlanOptions::default() };
    let chosen = |card| resolve(PlanInputs { card, program, step_tokens: 64, options }).unwrap().choice(&problem, 64);
    assert_eq!([chosen(&equipped), chosen(&card)], [library, own]);
}

/// Says that `cutlass` runs the experts fastest at one token, which no rule of thumb would.
fn surprising_config(card: &str) -> (GemmProblem, String) {
    let (problem, card) =
        (plan(card, &PlanOptions::default()).unwrap().experts().unwrap().problem, Card::named(card).unwrap());
    let last = |backend: Backend| *backend.candidates(&card, &problem, 1).last().unwrap();
    let timings = [(last(Backend::Latency), 30.0), (last(Backend::Cutlass), 20.0)];
    let mut config = TunedConfig::new("unused", card.clone());
    config.record_gemm(&problem, 1, &timings);
    (problem, config.to_json())
}

fn with_config(card: &str, text: &str, options: PlanOptions) -> Result<Plan, PlanError> {
    plan(card, &PlanOptions { tuned: Some(TunedConfig::parse("mine.json", text)?), ..options })
}

#[test]
fn the_user_s_measurements_come_first_however_the_file_was_saved() {
    let (problem, text) = surprising_config("h100");
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let plan = with_config("h100", &text, PlanOptions::default()).unwrap();
    assert_eq!([1, 2].map(|tokens| plan.choice(&problem, tokens).backend), [Backend::Cutlass, Backend::Latency]);
    assert_eq!(plan.experts().unwrap().ranges[0].source, "tuned in mine.json");

    let forced = with_config("h100", &text, forcing(Backend::Latency)).unwrap();
    assert_eq!(Some(&forced.choice(&problem, 1)), Backend::Latency.candidates(&forced.card, &problem, 1).last());
    let elsewhere = with_config("h200", &text, PlanOptions::default()).unwrap();
    assert!(elsewhere.to_string().contains("tuned in mine.json for another card, NVIDIA H100"), "{elsewhere}");
}

#[test]
fn a_damaged_config_is_an_error_that_names_the_file_and_the_key() {
    let (problem, text) = surprising_config("h100");
    for (damaged, key) in [
        (text[..text.len() / 2].into(), "its JSON".into()),
        (text.replace("\"version\": 2", "\"version\": 3"), "`version`".into()),
        (text.replace("\"sms\":132", "\"sms\":0"), "`card.sms`".into()),
        (text.replace("cutlass", "triton"), format!("`layers.{problem}[1].backend`")),
        (text.replace("\"tokens\":1", "\"tokens\":3"), format!("`layers.{problem}[0]`")),
        (text.replace("\"tile\":[", "\"tile\":[7"), format!("`layers.{problem}[0]`")),
    ] {
        let error = with_config("h100", &damaged, PlanOptions::default()).unwrap_err().to_string();
        assert!(error.contains("mine.json") && error.contains(&key), "{key}: {error}");
    }
}

/// Changes attention at one row, the all-reduce and a constant, each to what no rule of thumb would choose.
fn config_beyond_gemms() -> (DecodeConfig, String) {
    let untuned = plan("h100", &PlanOptions::default()).unwrap();
    let attention = untuned.attention[0].problem;
    let decode = *attention.candidates(&untuned.card, 1).last().unwrap();
    assert_ne!(decode, untuned.attention[0].decode_config(1));
    let mut config = TunedConfig::new("unused", untuned.card.clone());
    config.record_decode(&attention, 1, decode);
    config.record_all_reduce(&untuned.comm.unwrap().problem, 5);
    config.record_constant(Constant::PdlWaitNanos, 1234);
    (decode, config.to_json())
}

#[test]
fn a_config_sets_attention_the_all_reduce_and_the_constants() {
    let (decode, text) = config_beyond_gemms();
    let plan = with_config("h100", &text, PlanOptions::default()).unwrap();
    assert_eq!(plan.attention[0].decode_config(1), decode);
    assert_eq!(plan.comm.as_ref().unwrap().one_shot_max_tokens, 5);
    assert!(plan.to_string().contains("constants: pdl_wait_nanos 1234 (tuned in mine.json)"), "{plan}");

    let invariant =
        with_config("h100", &text, PlanOptions { batch_invariant: true, ..PlanOptions::default() }).unwrap();
    assert!(invariant.attention[0].decode.windows(2).all(|pair| pair[0].choice == pair[1].choice));
}

#[test]
fn damage_beyond_the_gemms_is_named_too() {
    let (_, text) = config_beyond_gemms();
    for (old, new, fault) in [
        (
            "\"stages\":3",
            "\"stages\":9",
            "`attention.mla 16 heads, bf16 cache, hopper kernels[0]`: there is no such kernel",
        ),
        ("\"tokens\":1", "\"tokens\":3", "`tokens` must be a power of two"),
        ("1234", "123456", "`constants.pdl_wait_nanos`: it is 123456, and must be from 0 to 4000"),
        ("pdl_wait_nanos", "pdl_wait", "unknown variant `pdl_wait`"),
    ] {
        let error = with_config("h100", &text.replace(old, new), PlanOptions::default()).unwrap_err().to_string();
        assert!(error.contains("mine.json") && error.contains(fault), "{error}");
    }
}

#[test]
fn a_config_of_version_1_opens_whole_and_loses_nothing_when_it_is_saved_again() {
    let text = r#"{"version": 1,
        "card": {"name":"NVIDIA H200","capability":90,"sms":132,"shared_bytes":232448,"memory_bytes":150051225600},
        "layers": {"project 2112x7168 fp8-block": [{"tokens":1,"backend":"latency","tile":[1,16,7,1,2],"micros":7.5}]}}"#;
    let plan = with_config("h200", text, PlanOptions::default()).unwrap();
    assert_eq!(<[usize; 5]>::from(plan.gemms[0].ranges[0].choice.tile), [1, 16, 7, 1, 2]);
    let old: Value = serde_json::from_str(text).unwrap();
    let saved: Value = serde_json::from_str(&TunedConfig::parse("old.json", text).unwrap().to_json()).unwrap();
    assert_eq!([&saved["card"], &saved["layers"]], [&old["card"], &old["layers"]]);
}

#[test]
fn nccl_carries_what_the_custom_all_reduce_cannot_and_says_why() {
    let faults = vec![Fault { family: KernelFamily::CustomAllReduce, reason: "a row is wrong".into() }];
    let options = PlanOptions { faults, ..PlanOptions::default() };
    let printed = plan("h100", &options).unwrap().to_string();
    assert!(
        printed.contains("nccl\n    custom is off: our own all-reduce failed its check: a row is wrong"),
        "{printed}"
    );
    let error = plan("h100", &PlanOptions { batch_invariant: true, ..options }).unwrap_err().to_string();
    assert!(error.starts_with("--batch-invariant cannot be kept with NCCL"), "{error}");
}

/// A change to a back end's candidates must not leave the built-in measurements unused.
#[test]
fn the_built_in_configs_hold_only_real_candidates() {
    let files = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../configs")).unwrap();
    for path in files.map(|file| file.unwrap().path()).filter(|path| path.extension().is_some_and(|it| it == "json")) {
        let config = TunedConfig::parse(&path.to_string_lossy(), &std::fs::read_to_string(&path).unwrap()).unwrap();
        let (card, options) = (&config.card().clone(), &PlanOptions { tuned: Some(config), ..PlanOptions::default() });
        for (family, format) in FAMILIES.into_iter().flat_map(|family| FORMATS.map(|format| (family, format))) {
            resolve(PlanInputs { card, program: &program(family, format), step_tokens: 1, options }).unwrap();
        }
    }
}

fn any_card() -> impl Strategy<Value = Card> {
    let capability = prop::sample::select(&[75, 80, 86, 89, 90, 100, 103, 110, 120, 121][..]);
    let shared_kib = prop::sample::select(&[64usize, 99, 163, 227][..]);
    (capability, 1..200usize, shared_kib, any::<bool>()).prop_map(|(capability, sms, kib, has_cublaslt)| {
        let (name, shared_bytes) = ("a card".into(), kib << 10);
        Card { name, capability, sms, shared_bytes, memory_bytes: 1 << 36, stand_in: None, has_cublaslt }
    })
}

fn any_wish() -> impl Strategy<Value = Option<Override>> {
    let backend = prop::sample::select(&Backend::ALL[..]);
    prop::option::weighted(0.3, backend.prop_map(|backend| Override { backend, by: "a flag".into() }))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::with_cases(200)
    })]

    #[test]
    fn any_facts_give_a_runnable_plan_or_reasons(
        card in any_card(),
        (family, format) in (0..FAMILIES.len(), 0..FORMATS.len()),
        (rows, cols) in (1..40usize, 1..40usize),
        step_tokens in 1..20_000usize,
        (forced, ruled_out) in (any_wish(), any_wish()),
    ) {
        let mut program = program(FAMILIES[family], FORMATS[format]);
        let odd = program.ops.iter().find_map(|op| if let Op::Linear(op) = op { Some(op.weight) } else { None }).unwrap();
        (program.matrices[odd.0].rows, program.matrices[odd.0].cols) = (24 * rows, 64 * cols);
        let options = PlanOptions { forced, not_at_all: Vec::from_iter(ruled_out), ..PlanOptions::default() };
        let plan = match resolve(PlanInputs { card: &card, program: &program, step_tokens, options: &options }) {
            Ok(plan) => plan,
            Err(error) => {
                let reasons = ["is older than", "a flag asks for", "(latency: ", "too little shared memory"];
                prop_assert!(reasons.iter().any(|reason| error.to_string().contains(reason)), "{error}");
                return Ok(());
            }
        };
        for problem in GemmProblem::all(&program) {
            for tokens in problem.sizes(&program, step_tokens) {
                let choice = plan.choice(&problem, tokens);
                prop_assert!(choice.backend.accepts(&card, &problem, choice));
                prop_assert!(choice.backend != Backend::DeepGemm || [90, 100, 103].contains(&card.capability));
                let is_clustered = choice.tile.cluster > 1 || choice.down_tile.cluster > 1;
                prop_assert!(!is_clustered || (90..120).contains(&card.capability));
                prop_assert!(options.not_at_all.iter().all(|wish| wish.backend != choice.backend));
                prop_assert!(!problem.is_experts() || options.forced.iter().all(|wish| wish.backend == choice.backend));
            }
        }
    }
}
