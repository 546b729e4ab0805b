//! A body through its route, with no port: it is refused with a message, or answered to the end.
//!
//! An input is a byte each for the route and the model, a NUL, and the body.

#![no_main]

use std::collections::{HashMap, VecDeque};
use std::sync::LazyLock;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use octavo_engine::Engine;
use octavo_protocol::{Admission, Capacity, DeviceError, Executor, Logprobs, RowMasks, RowOutput, Step, Token, Work};
use octavo_server::{Limits, LoadedModel, ServerSettings};
use octavo_text::{Dialect, ReasoningFormat, TextModel, TextOptions};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tower_service::Service;

const ROUTES: [&str; 8] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/responses/input_tokens",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
];
const REPLY_TOKENS: usize = 48;

macro_rules! text_files {
    ($model:literal) => {
        [
            ("tokenizer.json", include_str!(concat!("../../tests/models/", $model, "/tokenizer.json"))),
            ("tokenizer_config.json", include_str!(concat!("../../tests/models/", $model, "/tokenizer_config.json"))),
        ]
    };
}

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
static SERVERS: LazyLock<[Router; 4]> = LazyLock::new(|| {
    let (deepseek, mixtral) = (text_files!("deepseek-v3-mini"), text_files!("mixtral-mini"));
    let usual = TextOptions::default;
    [
        server(deepseek, usual()),
        server(mixtral, usual()),
        server(
            deepseek,
            TextOptions { escape_control_tokens: true, reasoning: Some(ReasoningFormat::Leading), ..usual() },
        ),
        server(deepseek, TextOptions { tool_format: Some(Dialect::Hermes), ..usual() }),
    ]
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    octavo_fuzz::mutate(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [&[route, model], body] = octavo_fuzz::parts(input) else { return };
    let request = Request::post(ROUTES[usize::from(route) % ROUTES.len()]).header("content-type", "application/json");
    let request = request.body(Body::from(body.to_vec())).unwrap();
    let (status, reply) = RUNTIME.block_on(async {
        let response = SERVERS[usize::from(model) % SERVERS.len()].clone().call(request).await.unwrap();
        (response.status().as_u16(), to_bytes(response.into_body(), usize::MAX).await.unwrap())
    });
    let reply = str::from_utf8(&reply).unwrap();
    if status != 200 {
        let refusal: Value = serde_json::from_str(reply).unwrap();
        let has_message = refusal["error"]["message"].as_str().is_some_and(|message| !message.is_empty());
        return assert!([400, 404].contains(&status) && has_message, "{status}: {reply}");
    }
    let last = reply.trim_end().rsplit("\n\n").next().unwrap();
    let endings = ["{", "data: [DONE]", "event: message_stop", "event: response.completed", "event: response.inc"];
    // Bad words can leave a reply no token to go on with.
    let is_stuck = last.contains("leaves no token");
    assert!(is_stuck || endings.iter().any(|ending| last.starts_with(ending)), "{reply}");
});

fn server(files: [(&str, &str); 2], options: TextOptions) -> Router {
    let folder = tempfile::tempdir().unwrap();
    files.into_iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    let mut text = TextModel::load(folder.path(), options).unwrap();
    // With no end token a grammar is written out but not compiled, which would take most of the time.
    text.end_tokens.clear();
    let engine = Engine::start::<DeviceError>(Default::default(), || Ok(Box::new(Parrot::default()))).unwrap();
    let settings = ServerSettings {
        model_names: vec!["mini".into()],
        max_output_tokens: Some(REPLY_TOKENS),
        status_interval: None,
        limits: Limits { choices: 4, ..Limits::default() },
        ..ServerSettings::default()
    };
    octavo_server::router(settings, LoadedModel::new(text, engine))
}

/// A device that repeats the end of each prompt, so that an input steers its reply too.
#[derive(Default)]
struct Parrot {
    /// Each slot's sequence, and its tokens so far.
    slots: HashMap<usize, (Admission, usize)>,
    results: VecDeque<Vec<RowOutput>>,
    /// The index and slot of each row of the newest step that waits for masks.
    awaited: Vec<(usize, usize)>,
}

impl Executor for Parrot {
    fn capacity(&self) -> Capacity {
        Capacity {
            dp_ranks: 1,
            pages: 256,
            page_tokens: 64,
            host_pages: 0,
            max_num_seqs: 4,
            step_tokens: 2048,
            context_tokens: 2048,
            vocabulary: 640,
            draft_tokens: 0,
            window: None,
            window_parts: 1,
            pausable_layers: None,
        }
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.slots.extend(step.admitted.iter().map(|admission| (admission.slot, (admission.clone(), 0))));
        let score = |id, alternatives| Logprobs { logprob: -1.0, rank: 1, top: vec![(id, -1.0); alternatives] };
        let outputs = step.rows.iter().map(|row| {
            let mut output = RowOutput::default();
            if let Work::Prefill { tokens, next, score: Some(alternatives), .. } = &row.work {
                output.scores = tokens[1..].iter().chain(next).map(|&id| score(id, *alternatives)).collect();
            }
            if !matches!(row.work, Work::Prefill { next: Some(_), .. }) {
                let (Admission { tokens, sampling, .. }, generated) = self.slots.get_mut(&row.slot).unwrap();
                let id = tokens[(tokens.len().saturating_sub(REPLY_TOKENS) + *generated) % tokens.len()];
                *generated += 1;
                output.sampled.push(Token { id, logprobs: sampling.logprobs.map(|count| score(id, count)) });
            }
            output
        });
        self.results.push_back(outputs.collect());
        self.awaited = step.awaited.iter().map(|&index| (index, step.rows[index].slot)).collect();
        Ok(())
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        for (&(index, slot), _) in self.awaited.iter().zip(masks).filter(|(_, masks)| masks.is_empty()) {
            self.results.back_mut().unwrap()[index].sampled.clear();
            self.slots.get_mut(&slot).unwrap().1 -= 1;
        }
        Ok(())
    }

    fn collect(&mut self, _: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        Ok(self.results.pop_front().unwrap())
    }
}
