//! How many tokens a second the front end streams when the device takes no time.
//!
//! `cargo run --release -p octavo-server --example front_end_bench [CLIENTS [TOKENS]]`
//!
//! The engine, the server and the clients share this process and its cores.

use std::collections::VecDeque;
use std::error::Error;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use octavo_engine::Engine;
use octavo_protocol::{Capacity, DeviceError, Executor, RowMasks, RowOutput, Step, Token, TokenId, Work};
use octavo_server::{LoadedModel, Server, ServerSettings};
use octavo_text::{TextModel, TextOptions};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

type Result<T, E = Box<dyn Error + Send + Sync>> = std::result::Result<T, E>;

/// An executor that writes the same words over and over, and takes no time.
struct Parrot {
    capacity: Capacity,
    words: Vec<TokenId>,
    steps: usize,
    results: VecDeque<Vec<RowOutput>>,
}

impl Executor for Parrot {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.steps += 1;
        let token = Token { id: self.words[self.steps % self.words.len()], logprobs: None };
        let outputs = step.rows.iter().map(|row| match row.work {
            Work::Prefill { next: Some(_), .. } => RowOutput::default(),
            _ => RowOutput { sampled: vec![token.clone()], ..RowOutput::default() },
        });
        self.results.push_back(outputs.collect());
        Ok(())
    }

    fn supply_masks(&mut self, _: &[RowMasks]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn collect(&mut self, _: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        self.results.pop_front().ok_or_else(|| DeviceError("no step is in flight".into()))
    }
}

/// Streams one reply, and gives its number of chunks.
async fn stream(address: SocketAddr, path: &str, body: Value) -> Result<usize> {
    let mut socket = TcpStream::connect(address).await?;
    let body = body.to_string();
    let headers = format!("Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
    socket
        .write_all(format!("POST {path} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{body}").as_bytes())
        .await?;
    let mut reply = BufReader::new(socket);
    let mut line = Vec::new();
    let mut chunks = 0;
    while reply.read_until(b'\n', &mut line).await? > 0 {
        chunks += usize::from(line.starts_with(b"data: {\"id\""));
        line.clear();
    }
    Ok(chunks)
}

/// The time that this process has spent on any core, which other work on the machine does not stretch. Linux only.
fn cpu_time() -> Option<Duration> {
    let status = std::fs::read_to_string("/proc/self/stat").ok()?;
    let user_and_system = status.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let hundredths: Option<u64> = user_and_system.map(|ticks| ticks.parse::<u64>().ok()).sum();
    Some(Duration::from_millis(10 * hundredths?))
}

#[tokio::main]
async fn main() -> Result<()> {
    let argument = |position, default| std::env::args().nth(position).map_or(Ok(default), |text| text.parse::<usize>());
    let clients = argument(1, 256)?;
    let tokens = argument(2, 2000)?;

    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models/deepseek-v3-mini");
    let text = TextModel::load(&folder, TextOptions::default())?;
    let context_tokens = tokens + 64;
    let pages = clients * context_tokens.div_ceil(32);
    let capacity = Capacity {
        dp_ranks: 1,
        pages,
        page_tokens: 32,
        host_pages: 0,
        max_num_seqs: clients,
        step_tokens: 8192,
        context_tokens,
        vocabulary: 640,
        draft_tokens: 0,
        window: None,
        window_parts: 1,
        pausable_layers: None,
    };
    let words = text.tokenizer.encode(" rain green cloud tiger café 山川 basil red salt.", false)?;
    let parrot = Parrot { capacity, words, steps: 0, results: VecDeque::new() };
    let engine = Engine::start::<DeviceError>(Default::default(), || Ok(Box::new(parrot)))?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let server =
        Server::start(listener, ServerSettings { model_names: vec!["parrot".into()], ..ServerSettings::default() })?;
    server.serve(LoadedModel::new(text, engine));

    let chat = json!({"messages": [{"role": "user", "content": "Go on."}], "stream": true, "max_tokens": tokens});
    let completion = json!({"prompt": "Go on.", "stream": true, "max_tokens": tokens});
    for (path, body, role_chunks) in [("/v1/completions", completion, 0), ("/v1/chat/completions", chat, 1)] {
        let began = Instant::now();
        let spent = cpu_time();
        let streams: JoinSet<_> = (0..clients).map(|_| stream(address, path, body.clone())).collect();
        for chunks in streams.join_all().await {
            assert_eq!(chunks?, role_chunks + tokens, "a stream lost tokens");
        }
        let rate = (clients * tokens) as f64 / began.elapsed().as_secs_f64();
        let cost = cpu_time().zip(spent).map(|(now, before)| (now - before) / (clients * tokens) as u32);
        let cost = cost.map_or(String::new(), |cost| format!("; {cost:.1?} of CPU time a token"));
        println!("{path}: {rate:.0} tokens/s to {clients} clients{cost}");
    }
    Ok(())
}
