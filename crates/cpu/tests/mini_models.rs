//! The executor on the trained mini models, driven by hand.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use octavo_cpu::{CpuExecutor, CpuSettings};
use octavo_model::{Layout, Model};
use octavo_ops::Mesh;
use octavo_protocol::{Admission, Executor, Guess, Row, RowOutput, Sampling, Step, Token, TokenId, Work};

const MODELS: [&str; 2] = ["deepseek-v3-mini", "mixtral-mini"];
const SLOT_PAGES: u32 = 16;
const SETTINGS: CpuSettings = CpuSettings {
    offload_bytes: 0,
    float32: false,
    max_num_seqs: 4,
    step_tokens: 512,
    context_tokens: 400,
    draft_tokens: 0,
    kv_cache_bytes: Some(64 << 20),
};

fn folder(model: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../../tests/models", model].iter().collect()
}

fn try_start(model: &str, ranks: usize, settings: CpuSettings) -> Result<CpuExecutor, String> {
    let mesh = Mesh { expert_parallel: ranks > 1, ..Mesh::tensor_parallel(ranks) };
    let layout = Layout { mesh, draft: settings.draft_tokens > 0 && model == MODELS[0] };
    let ranks = Model::open(&folder(model)).unwrap().load(layout).unwrap();
    CpuExecutor::new(ranks, settings).map_err(|error| error.0)
}

fn start(model: &str, ranks: usize, settings: CpuSettings) -> CpuExecutor {
    try_start(model, ranks, settings).unwrap()
}

/// A prompt of 129 tokens, and transformers' scores for it.
fn recorded(model: &str) -> (Vec<TokenId>, Vec<f32>) {
    let lines = std::fs::read_to_string(folder(model).join("logprobs.jsonl")).unwrap();
    let case: serde_json::Value = serde_json::from_str(lines.lines().nth(3).unwrap()).unwrap();
    (serde_json::from_value(case["prompt"].clone()).unwrap(), serde_json::from_value(case["logprobs"].clone()).unwrap())
}

fn admit(slot: usize, prompt: &[TokenId], sampling: &Sampling) -> Admission {
    Admission {
        slot,
        tokens: prompt.into(),
        prompt_len: prompt.len(),
        sampling: Arc::new(sampling.clone()),
        duplicate: None,
    }
}

/// Scores `length` tokens from `start` on. Each slot has pages of its own, in reverse.
fn prefill(slot: usize, prompt: &[TokenId], start: usize, length: usize) -> Row {
    let end = prompt.len().min(start + length);
    let pages = (0..SLOT_PAGES).rev().map(|page| slot as u32 * SLOT_PAGES + page).filter(|_| start == 0);
    let work =
        Work::Prefill { start, tokens: prompt[start..end].into(), next: prompt.get(end).copied(), score: Some(2) };
    Row { slot, new_pages: pages.collect(), new_window_pages: Vec::new(), work, mask: None }
}

fn decode(slot: usize) -> Row {
    Row {
        slot,
        new_pages: Vec::new(),
        new_window_pages: Vec::new(),
        work: Work::Decode { max_position: SETTINGS.context_tokens },
        mask: None,
    }
}

fn run(executor: &mut CpuExecutor, admitted: Vec<Admission>, rows: Vec<Row>) -> Vec<RowOutput> {
    let drafts = executor.capacity().draft_tokens;
    executor.submit(&Step { admitted, rows, drafts, ..Step::default() }).unwrap();
    executor.collect(Duration::from_secs(120)).unwrap()
}

fn run_alone(executor: &mut CpuExecutor, prompt: &[TokenId], sampling: &Sampling) -> RowOutput {
    run(executor, vec![admit(0, prompt, sampling)], vec![prefill(0, prompt, 0, prompt.len())]).remove(0)
}

/// The first `count` tokens, and how many steps they took.
fn generate(executor: &mut CpuExecutor, prompt: &[TokenId], sampling: &Sampling, count: usize) -> (Vec<Token>, usize) {
    let mut tokens = run_alone(executor, prompt, sampling).sampled;
    let mut steps = 1;
    while tokens.len() < count {
        tokens.append(&mut run(executor, Vec::new(), vec![decode(0)])[0].sampled);
        steps += 1;
    }
    tokens.truncate(count);
    (tokens, steps)
}

#[test]
fn prompt_scores_match_transformers_on_one_rank_and_on_two() {
    for (model, ranks) in MODELS.into_iter().flat_map(|model| [(model, 1), (model, 2)]) {
        let (prompt, expected) = recorded(model);
        let mut executor = start(model, ranks, CpuSettings { float32: true, ..SETTINGS });
        let scores = run_alone(&mut executor, &prompt, &Sampling::default()).scores;
        assert_eq!(scores.len(), expected.len());
        let error: f32 = scores.iter().zip(&expected).map(|(ours, theirs)| (ours.logprob - theirs).abs()).sum();
        assert!(error < 0.001 * scores.len() as f32, "{model} on {ranks} ranks is off by {error} in all");
    }
}

#[test]
fn a_token_gets_the_same_bits_in_any_batch_and_any_chunks() {
    let sampling = Sampling { logprobs: Some(2), ..Sampling::default() };
    let mut random = fastrand::Rng::with_seed(0);
    for (model, float32) in MODELS.into_iter().flat_map(|model| [(model, false), (model, true)]) {
        let prompt = recorded(model).0;
        let mut executor = start(model, 1, CpuSettings { float32, ..SETTINGS });
        let alone = run_alone(&mut executor, &prompt, &sampling);

        let mut mixed = RowOutput::default();
        let mut start = 0;
        while start < prompt.len() {
            let length = random.choice([1, 2, 3, 7, 13, 33]).unwrap();
            let other = &prompt[random.usize(100..128)..];
            let mut admitted = vec![admit(1, other, &sampling)];
            admitted.extend((start == 0).then(|| admit(2, &prompt, &sampling)));
            let rows = vec![prefill(1, other, 0, other.len()), prefill(2, &prompt, start, length), decode(0)];
            let output = run(&mut executor, admitted, rows).remove(1);
            mixed.scores.extend(output.scores);
            mixed.sampled.extend(output.sampled);
            start += length;
        }
        assert_eq!(mixed, alone, "{model}");
    }
}

#[test]
fn decoding_and_scoring_agree_to_the_bit() {
    for model in MODELS {
        let mut prompt = recorded(model).0[..20].to_vec();
        let mut executor = start(model, 1, SETTINGS);
        let sampling = Sampling { logprobs: Some(2), ..Sampling::default() };
        let (tokens, _) = generate(&mut executor, &prompt, &sampling, 20);
        prompt.extend(tokens.iter().map(|token| token.id));
        let scores = run_alone(&mut executor, &prompt, &sampling).scores;
        assert_eq!(scores[19..], tokens.into_iter().flat_map(|token| token.logprobs).collect::<Vec<_>>());
    }
}

#[test]
fn drafts_save_steps_and_change_no_token() {
    let prompt = &recorded(MODELS[0]).0[..20];
    let greedy = Sampling { temperature: 0.0, logprobs: Some(1), ..Sampling::default() };
    let warm = Sampling { temperature: 1.5, top_k: 50, frequency_penalty: 0.5, seed: 7, ..greedy.clone() };
    for (ranks, draft_tokens) in [(1, 1), (1, 7), (2, 2)] {
        let mut plain = start(MODELS[0], ranks, SETTINGS);
        let mut drafting = start(MODELS[0], ranks, CpuSettings { draft_tokens, ..SETTINGS });
        for sampling in [&greedy, &warm] {
            let (tokens, steps) = generate(&mut drafting, prompt, sampling, 60);
            assert_eq!(tokens, generate(&mut plain, prompt, sampling, 60).0);
            assert!(steps < 60, "no draft was accepted");
        }
    }
}

#[test]
fn a_masked_row_keeps_to_its_mask_and_fails_alone_when_nothing_is_allowed() {
    let prompt = &recorded(MODELS[0]).0[..20];
    let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
    let mut executor = start(MODELS[0], 1, CpuSettings { draft_tokens: 2, ..SETTINGS });
    let admitted = (0..3).map(|slot| admit(slot, prompt, &sampling)).collect();
    run(&mut executor, admitted, (0..3).map(|slot| prefill(slot, prompt, 0, prompt.len())).collect());
    for _ in 0..20 {
        let masked = |slot, word| Row { mask: Some([word; 20].into()), ..decode(slot) };
        let outputs = run(&mut executor, Vec::new(), vec![masked(0, u32::MAX), masked(1, 0), masked(2, 1 << 5)]);
        assert_eq!(outputs.iter().map(|output| output.not_finite).collect::<Vec<_>>(), [false, true, false]);
        assert!(outputs[2].sampled.iter().all(|token| token.id % 32 == 5));
    }
}

#[test]
fn right_guesses_are_accepted_as_far_as_the_masks_reach() {
    let prompt = &recorded(MODELS[1]).0[..20];
    let sampling = Sampling { temperature: 1.5, frequency_penalty: 0.5, ..Sampling::default() };
    let mut executor = start(MODELS[1], 2, CpuSettings { draft_tokens: 7, ..SETTINGS });
    let (expected, _) = generate(&mut executor, prompt, &sampling, 30);
    let mut tokens = run_alone(&mut executor, prompt, &sampling).sampled;
    // The masks that come, the draft that is wrong, and the tokens that the row must give.
    for (masks, wrong, count) in [(8, 7, 8), (0, 7, 0), (3, 7, 3), (8, 4, 5), (8, 0, 1)] {
        let mut guessed: Vec<_> = expected[tokens.len() - 1..][..9].iter().map(|token| token.id).collect();
        guessed[1 + wrong] ^= 1;
        let guesses = vec![Guess { slot: 0, start: prompt.len() + tokens.len() - 1, tokens: guessed }];
        let step = Step { rows: vec![decode(0)], drafts: 7, guesses, awaited: vec![0], ..Step::default() };
        executor.submit(&step).unwrap();
        executor.supply_masks(&[vec![None; masks]]).unwrap();
        let sampled = executor.collect(Duration::from_secs(120)).unwrap().remove(0).sampled;
        assert_eq!(sampled, expected[tokens.len()..][..count]);
        tokens.extend(sampled);
    }
}

#[test]
fn a_cache_that_cannot_be_had_is_refused() {
    let refusal =
        |bytes| try_start(MODELS[1], 1, CpuSettings { kv_cache_bytes: Some(bytes), ..SETTINGS }).err().unwrap();
    assert!(refusal(1000).contains("one page takes 98304 bytes"));
    if cfg!(target_os = "linux") {
        assert!(refusal(1 << 60).contains("lower --kv-cache-memory-bytes"));
    }
}

#[test]
fn a_rank_that_fails_is_reported_and_nothing_waits_for_it() {
    let mut executor = start(MODELS[1], 2, SETTINGS);
    let row = Row { new_pages: vec![u32::MAX], ..prefill(0, &[1, 2], 0, 2) };
    let admitted = vec![admit(0, &[1, 2], &Sampling::default())];
    executor.submit(&Step { admitted, rows: vec![row], ..Step::default() }).unwrap();
    let error = executor.collect(Duration::from_secs(120)).unwrap_err().0;
    assert!(error.contains("has panicked") && error.contains("out of range"), "{error}");
}
