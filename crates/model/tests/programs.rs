//! Programs from configs alone, and from the mini models' checkpoints. Their arithmetic is tested on the CPU.

use std::path::{Path, PathBuf};

use octavo_checkpoint::Config;
use octavo_model::{Layout, Model};
use octavo_ops::{Format, MatrixId, Mesh, Op, PackedPages, Program, WeightSource};
use serde_json::{Value, json};

const DEEPSEEK: &str = "deepseek-v3-mini";
const MIXTRAL: &str = "mixtral-mini";

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn mini(name: &str) -> PathBuf {
    repository("tests/models").join(name)
}

fn ranks(ranks: usize) -> Layout {
    Layout::tensor_parallel(ranks)
}

fn expert_parallel(dp: usize, tp: usize) -> Layout {
    Layout { mesh: Mesh { dp, tp, dcp: 1, expert_parallel: true }, draft: false }
}

/// The last rank's program for a mini model's config with some keys replaced.
fn plan(name: &str, changes: Value, layout: Layout) -> Result<Program, String> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(mini(name).join("config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Model::open(folder.path())
        .and_then(|model| model.program(layout, layout.mesh.ranks() - 1))
        .map_err(|error| error.to_string())
}

fn kinds(ops: &[Op]) -> String {
    ops.iter().map(|op| format!("{op:?}").split('(').next().unwrap().to_owned()).collect::<Vec<_>>().join(" ")
}

fn assert_close(ours: f32, expected: f32) {
    assert!((ours / expected - 1.0).abs() < 1e-6, "{ours} is not {expected}");
}

#[test]
fn a_plan_equals_the_program_that_the_tensors_give() {
    let all = Layout { draft: true, ..expert_parallel(1, 2) };
    for (name, layout) in [(DEEPSEEK, ranks(1)), (DEEPSEEK, all), (MIXTRAL, ranks(1)), (MIXTRAL, ranks(4))] {
        let model = Model::open(&mini(name)).unwrap();
        for (rank, (program, _)) in model.load(layout).unwrap().into_iter().enumerate() {
            assert_eq!(program, model.program(layout, rank).unwrap());
        }
    }
}

#[test]
fn projections_of_one_input_are_fused_where_blocks_allow() {
    let attention = |name, changes, count: usize| kinds(&plan(name, changes, ranks(1)).unwrap().ops[2..2 + count]);
    assert_eq!(attention(MIXTRAL, json!({}), 2), "Linear Gqa");
    assert_eq!(attention(DEEPSEEK, json!({}), 4), "Linear Norm Linear Mla");
    assert_eq!(attention(DEEPSEEK, json!({"q_lora_rank": null}), 2), "Linear Mla");
    assert_eq!(attention(DEEPSEEK, json!({"q_lora_rank": 192}), 5), "Linear Linear Norm Linear Mla");
}

#[test]
fn layers_share_buffers_and_tied_embeddings_are_one_matrix() {
    let deep = plan(MIXTRAL, json!({"num_hidden_layers": 30, "tie_word_embeddings": true}), ranks(1)).unwrap();
    assert_eq!((deep.buffers.len(), deep.kv_caches.len()), (5, 30));
    assert!(matches!(&deep.ops[0], Op::Embed(embed) if embed.table == deep.head.weight));
}

#[test]
fn under_expert_parallelism_one_rank_holds_the_shared_expert() {
    let held = |(program, _): &(Program, _)| match program.ops.iter().find(|op| matches!(op, Op::Experts(_))) {
        Some(Op::Experts(op)) => (op.local_experts.clone(), op.shared, program.matrix(op.down).experts),
        _ => unreachable!(),
    };
    let loaded = Model::open(&mini(DEEPSEEK)).unwrap().load(expert_parallel(1, 2)).unwrap();
    assert_eq!(loaded.iter().map(held).collect::<Vec<_>>(), [(0..8, 1, 9), (8..16, 0, 8)]);
}

#[test]
fn rows_read_alike_in_any_pieces() {
    let (program, weights) = Model::open(&mini(MIXTRAL)).unwrap().load(ranks(2)).unwrap().remove(1);
    for (index, matrix) in program.matrices.iter().enumerate() {
        let (id, mut whole, mut pieces) = (MatrixId(index), vec![1; matrix.bytes()], vec![2; matrix.bytes()]);
        weights.read_rows(id, 0..matrix.experts * matrix.rows, &mut whole).unwrap();
        for (first, piece) in (0..).step_by(171).zip(pieces.chunks_mut(171 * matrix.row_bytes())) {
            weights.read_rows(id, first..first + piece.len() / matrix.row_bytes(), piece).unwrap();
        }
        assert!(whole == pieces);
        assert_eq!(weights.scales(id).unwrap().len(), matrix.scale_count());
    }
}

#[test]
fn stretched_frequencies_have_their_known_values() {
    let kimi = json!({"rope_theta": 5e4, "rope_scaling": {"type": "yarn", "rope_type": "yarn", "factor": 32.0,
        "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}});
    for (changes, [pair_16, pair_20, softmax_scale]) in
        [(json!({}), [5.5e-3, 7.905694e-4, 0.1352338]), (kimi, [4.472136e-3, 3.614047e-5, 0.1308608])]
    {
        let program = plan(DEEPSEEK, changes, ranks(1)).unwrap();
        let Op::Mla(attend) = &program.ops[5] else { unreachable!() };
        assert_close(program.rope.frequencies[16], pair_16);
        assert_close(program.rope.frequencies[20], pair_20);
        assert_close(attend.softmax_scale, softmax_scale);
        assert_eq!(program.rope.gain, 1.0);
    }
    let llama3 = json!({"rope_theta": null, "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8,
        "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}});
    assert_close(plan(MIXTRAL, llama3, ranks(1)).unwrap().rope.frequencies[32], 5.248462e-4);
    let plain_yarn = json!({"rope_scaling": {"type": "yarn", "factor": 40}});
    assert_close(plan(MIXTRAL, plain_yarn, ranks(1)).unwrap().rope.gain, 1.3688879);
}

fn compressed_tensors(weights: Value) -> Value {
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}})
}

#[test]
fn the_quantization_config_gives_a_plan_its_formats() {
    for (section, format) in [
        (Value::Null, Format::Bf16),
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128]}), Format::Fp8Block),
        (json!({"quant_algo": "FP8"}), Format::Fp8Row),
        (compressed_tensors(json!({"type": "float", "num_bits": 8, "strategy": "channel"})), Format::Fp8Row),
        (compressed_tensors(json!({"strategy": "block", "block_structure": [128, 128]})), Format::Fp8Block),
    ] {
        let program = plan(MIXTRAL, json!({"quantization_config": section}), ranks(1)).unwrap();
        assert_eq!((program.matrices[1].format, program.matrix(program.head.weight).format), (format, Format::Bf16));
    }
}

#[test]
fn a_matrix_is_microscaled_only_if_its_activations_are_declared_so() {
    let fp4 = json!({"type": "float", "num_bits": 4});
    let mut with_inputs = compressed_tensors(fp4.clone());
    with_inputs["config_groups"]["group_0"]["input_activations"] = fp4.clone();
    for (section, is_microscaled) in [
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}), true),
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128]}), false),
        (json!({"quant_method": "fp8", "scale_fmt": "ue8m0"}), false),
        (json!({"quant_method": "mxfp4"}), false),
        (json!({"quant_algo": "NVFP4"}), true),
        (with_inputs, true),
        (compressed_tensors(fp4), false),
    ] {
        let program = plan(MIXTRAL, json!({"quantization_config": section}), ranks(1)).unwrap();
        assert_eq!(program.matrices[1].is_microscaled, is_microscaled, "{section}");
        assert!(!program.matrix(program.head.weight).is_microscaled);
    }
}

#[test]
fn what_would_change_the_result_and_is_not_built_is_refused_by_name() {
    for (name, key, value, named) in [
        (MIXTRAL, "architectures", json!(["Llama4ForCausalLM"]), "served are DeepseekV3ForCausalLM, "),
        (MIXTRAL, "attention_bias", json!(true), "true"),
        (MIXTRAL, "mlp_bias", json!(true), "true"),
        (MIXTRAL, "hidden_act", json!("gelu"), "gelu"),
        (MIXTRAL, "sliding_window", json!(4096), "4096"),
        (MIXTRAL, "partial_rotary_factor", json!(0.5), "0.5"),
        (MIXTRAL, "rope_scaling", json!({"type": "dynamic", "factor": 2}), "dynamic"),
        (MIXTRAL, "rope_scaling", json!({"factor": 2}), "rope_type"),
        (MIXTRAL, "num_experts_per_tok", json!(9), "from 1 to 8"),
        (MIXTRAL, "num_key_value_heads", json!(3), "does not divide"),
        (MIXTRAL, "quantization_config", json!({"quant_method": "awq"}), "awq"),
        (MIXTRAL, "quantization_config", json!({"quant_algo": "W4A8_AWQ"}), "only FP8 and NVFP4 are served"),
        (MIXTRAL, "quantization_config", json!({"quant_algo": "NVFP4", "group_size": 32}), "32, but only 16"),
        (
            MIXTRAL,
            "quantization_config",
            json!({"quant_algo": "NVFP4", "ignore": ["re:("]}),
            "list the modules by name",
        ),
        (
            MIXTRAL,
            "quantization_config",
            compressed_tensors(json!({"type": "int", "num_bits": 4, "group_size": 128})),
            "128, but only 32",
        ),
        (MIXTRAL, "quantization_config", json!({"quant_method": "fp8", "weight_block_size": [64, 64]}), "[64,64]"),
        (MIXTRAL, "quantization_config", compressed_tensors(json!({"type": "int"})), "int"),
        (DEEPSEEK, "scoring_func", json!("softmax"), "softmax"),
        (DEEPSEEK, "topk_method", json!("greedy"), "greedy"),
        (DEEPSEEK, "rope_interleave", json!(false), "false"),
        (DEEPSEEK, "n_group", json!(3), "does not divide"),
    ] {
        let error = plan(name, json!({key: value}), ranks(1)).unwrap_err();
        assert!(error.contains(&format!("`{key}")) && error.contains(named), "{error}");
    }
    assert!(plan(MIXTRAL, json!({}), Layout { draft: true, ..ranks(1) }).unwrap_err().contains("no draft layer"));
}

/// What makes a mini model's config another family's.
fn other_families() -> [(&'static str, Value); 7] {
    let qwen = json!({"architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": true, "moe_intermediate_size": 128,
        "decoder_sparse_step": 1, "mlp_only_layers": []});
    let minimax = json!({"architectures": ["MiniMaxM2ForCausalLM"], "rotary_dim": 64, "num_mtp_modules": 3});
    let gpt_oss = json!({"architectures": ["GptOssForCausalLM"], "sliding_window": 128, "layer_types": null,
        "quantization_config": {"quant_method": "mxfp4"}});
    let glm = json!({"architectures": ["Glm4MoeForCausalLM"], "partial_rotary_factor": 0.5, "head_dim": 128});
    let kimi = json!({"architectures": ["KimiK25ForConditionalGeneration"], "text_config": {}});
    let glm_5 = json!({"architectures": ["GlmMoeDsaForCausalLM"], "index_n_heads": 8, "index_head_dim": 128,
        "index_topk": 16, "index_topk_freq": 2, "index_skip_topk_offset": 1, "index_topk_pattern": null,
        "indexer_types": null, "mlp_layer_types": null});
    let v4 = json!({"architectures": ["DeepseekV4ForCausalLM"], "num_hidden_layers": 3, "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1, "sliding_window": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 512,
        "o_groups": 2, "o_lora_rank": 128, "index_n_heads": 8, "index_head_dim": 128, "index_topk": 16, "hc_eps": 1e-6,
        "hc_mult": 4, "hc_sinkhorn_iters": 20, "compress_rope_theta": 160_000, "n_group": 1, "swiglu_limit": 10,
        "scoring_func": "sqrtsoftplus", "expert_dtype": "fp4"});
    [
        (MIXTRAL, qwen),
        (MIXTRAL, minimax),
        (MIXTRAL, gpt_oss),
        (DEEPSEEK, glm),
        (DEEPSEEK, kimi),
        (DEEPSEEK, glm_5),
        (DEEPSEEK, v4),
    ]
}

fn with(mut changes: Value, key: &str, value: &Value) -> Value {
    changes[key] = value.clone();
    changes
}

#[test]
fn each_family_refuses_by_name_the_designs_that_it_is_not_built_for() {
    let [qwen, minimax, gpt_oss, glm, kimi, glm_5, v4] = &other_families();
    for ((name, changes), key, value, said) in [
        (qwen, "norm_topk_prob", json!(false), "is false, but only true is served"),
        (qwen, "norm_topk_prob", json!(null), "is missing"),
        (qwen, "use_sliding_window", json!(true), "is true, but only false is served"),
        (minimax, "attn_type_list", json!([1, 0]), "has linear attention"),
        (minimax, "qk_norm_type", json!("per_head"), r#"is "per_head", but only "per_layer" is served"#),
        (minimax, "partial_rotary_factor", json!(1), "is 1, but another key turns 64 of a head's 128 values"),
        (gpt_oss, "swiglu_limit", json!(10), "is 10, but only 7 is served"),
        (gpt_oss, "quantization_config", json!(null), "is missing, but GPT-OSS is served only in mxfp4"),
        (gpt_oss, "layer_types", json!(["full_attention"]), "must say sliding_attention or full_attention for each"),
        (glm, "partial_rotary_factor", json!(2), "or `rotary_dim` turns 256 values, but must turn from 2 to"),
        (kimi, "text_config", json!(null), "is missing"),
        (v4, "hc_mult", json!(2), "is 2, but only 4 is served"),
        (v4, "swiglu_limit", json!(7), "is 7, but only 10 is served"),
        (v4, "compress_ratios", json!([0, 2, 128]), "must be 0, 4 or 128 for each of the 3 layers"),
        (v4, "expert_dtype", json!("int4"), r#"is "int4", but only fp4 and fp8 are served"#),
        (v4, "rope_parameters", json!({"main": {}}), "is not read for this model"),
        (glm_5, "index_head_dim", json!(32), "is 32, but RoPE turns 64 of its values"),
        (glm_5, "index_topk_pattern", json!("SFFFFF"), "must mark each of the"),
        (glm_5, "indexer_types", json!(["full"]), "must mark each of the"),
        (glm_5, "mlp_layer_types", json!(["sparse", "dense"]), r#"must be "dense" for the first_k_dense_replace (1)"#),
    ] {
        plan(name, changes.clone(), ranks(1)).unwrap();
        let error = plan(name, with(changes.clone(), key, &value), ranks(1)).unwrap_err();
        assert!(error.contains(&format!("`{key}` {said}")), "{error}");
    }
}

#[test]
fn numbers_that_would_overflow_are_refused() {
    let yarn = |key: &str, value: f64| json!({"type": "yarn", "factor": 2, key: value});
    let not_finite = "`rope_theta` and RoPE's scaling give an angle or a gain that is not finite; restore";
    for (changes, said) in [
        (json!({"rms_norm_eps": 1e39}), "`rms_norm_eps` is 1e39, but must fit an f32: from 1.2e-38 to 3.4e38"),
        (json!({"routed_scaling_factor": 1e-60}), "`routed_scaling_factor` is 1e-60, but must fit an f32"),
        (json!({"rope_theta": 1, "rope_scaling": yarn("factor", 2.0)}), not_finite),
        (json!({"rope_theta": 1e-37, "rope_scaling": null}), not_finite),
        (json!({"rope_scaling": yarn("mscale_all_dim", 1e30)}), not_finite),
        (
            json!({"num_attention_heads": 1 << 24, "q_lora_rank": 1 << 24, "qk_nope_head_dim": 1 << 23}),
            "`hidden_size` and the other sizes imply weights of the shape [1, 140738562097152, 16777216], which no",
        ),
    ] {
        let error = plan(DEEPSEEK, changes, ranks(1)).unwrap_err();
        assert!(error.contains(said), "{error}");
    }
}

#[test]
fn no_value_of_any_key_panics() {
    let odd = [json!(null), json!(0), json!(-1), json!(1), json!(3), json!(1e18), json!("x"), json!([]), json!({})];
    for (name, changes) in [(DEEPSEEK, json!({})), (MIXTRAL, json!({}))].into_iter().chain(other_families()) {
        let config: Value = serde_json::from_slice(&std::fs::read(mini(name).join("config.json")).unwrap()).unwrap();
        let keys = [&config, &changes].into_iter().flat_map(|keys| keys.as_object().unwrap().keys());
        for (key, value) in keys.flat_map(|key| odd.iter().map(move |value| (key, value))) {
            if let Err(error) = plan(name, with(changes.clone(), key, value), ranks(1)) {
                let is_named = error.contains("config.json: `") || error.contains("would split its four-bit groups");
                assert!(is_named, "{key} = {value}: {error}");
            }
        }
    }
}

#[test]
fn a_size_that_does_not_divide_is_refused_with_those_that_do() {
    let error = plan(DEEPSEEK, json!({}), ranks(2)).unwrap_err();
    assert!(error.contains("128 rows of `model.layers.1.mlp.experts.0.gate_proj`"), "{error}");
    assert!(error.ends_with("sizes that work are 1, or 2 with --enable-expert-parallel"), "{error}");
    let error = plan(MIXTRAL, json!({}), ranks(3)).unwrap_err();
    assert_eq!(error, "4 attention heads do not divide among 3 ranks; the tensor-parallel sizes that work are 1, 2, 4");
}

/// The published configs are other people's files, so they lie beside the repository and not in it.
#[test]
#[ignore = "needs ../shared/published"]
fn published_configs_build_or_name_their_architecture() {
    let published = repository("../shared/published");
    let families = repository("../shared/published-families");
    let list = |folder| std::fs::read_dir(folder).expect("this test needs the published configs in ../shared");
    let folders = list(&published).chain(list(&families));
    for folder in folders.map(|entry| entry.unwrap().path()).filter(|folder| folder.join("config.json").exists()) {
        let is_served = !["V2", "K3", "Qwen3.5"].iter().any(|name| folder.to_string_lossy().contains(name));
        match Model::open(&folder) {
            Ok(model) => assert!(model.program(ranks(1), 0).is_ok() && is_served, "{}", folder.display()),
            Err(error) => assert!(!is_served && error.to_string().contains("`architectures`"), "{error}"),
        }
    }
    let plan = |name: &str, layout| Model::open(&published.join(name)).unwrap().program(layout, 0);
    let whole = plan("DeepSeek-R1", Layout { draft: true, ..ranks(1) }).unwrap();
    let gibibytes = whole.matrices.iter().map(|matrix| matrix.bytes()).sum::<usize>() >> 30;
    assert_eq!(gibibytes, 637, "the files' 641 GiB, less the draft layer's copies of the embeddings and the head");
    assert!(plan("DeepSeek-R1", ranks(32)).unwrap_err().to_string().ends_with("1, 2, 4, 8, 16"));
    assert_eq!(plan("nvidia-Llama-3.1-70B-Instruct-FP8", ranks(16)).unwrap().matrices[1].format, Format::Fp8Row);

    let indexed_layers = |changes: Value| {
        let folder = families.join("GLM-5.2-FP8");
        let config = Config::read(&folder.join("config.json")).unwrap().overridden(changes.as_object().unwrap(), "");
        let program = Model::with_config(&folder, config).unwrap().program(ranks(8), 0).unwrap();
        let layers = program.ops.iter().filter_map(|op| if let Op::Mla(op) = op { Some(op) } else { None });
        Vec::from_iter(layers.enumerate().filter_map(|(index, op)| op.indexer().map(|_| index)))
    };
    let listed = indexed_layers(json!({}));
    assert_eq!((listed.len(), &listed[..5]), (21, &[0, 1, 2, 6, 10][..]));
    assert_eq!(indexed_layers(json!({"indexer_types": null})), listed, "the frequency gives the published list");

    let flash = Model::open(&families.join("DeepSeek-V4-Flash")).unwrap().program(ranks(1), 0).unwrap();
    let packed = PackedPages::of(&flash, 64).unwrap();
    assert_eq!((packed.page_values, packed.window_parts), (21 * 16 * (512 + 128) + 20 * 512, 32));

    // The formats of the last layer's output projection, of any shared experts that run apart, and of its experts.
    let formats = |folder: PathBuf| {
        let program = Model::open(&folder).unwrap().program(ranks(1), 0).unwrap();
        let last_ops = program.ops.iter().rev().take_while(|op| !matches!(op, Op::Gqa(_) | Op::Mla(_)));
        let matrices = Vec::from_iter(last_ops.filter_map(|op| op.matrices().pop()));
        Vec::from_iter(matrices.into_iter().rev().map(|id| program.matrix(id).format))
    };
    assert_eq!(formats(published.join("gpt-oss-120b")), [Format::Bf16, Format::Mxfp4]);
    assert_eq!(formats(families.join("Kimi-K2.5")), [Format::Bf16, Format::Bf16, Format::Int4]);
    assert_eq!(formats(families.join("nvidia-Kimi-K2.6-NVFP4")), [Format::Bf16, Format::Bf16, Format::Nvfp4]);
    assert_eq!(formats(families.join("nvidia-DeepSeek-V3.1-NVFP4")), [Format::Nvfp4, Format::Nvfp4]);
}
