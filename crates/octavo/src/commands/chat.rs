//! `octavo chat`: a terminal client.

use std::io::{IsTerminal, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::builder::styling::Style;
use serde_json::{Value, json};

use crate::client::{Client, ClientArgs};

#[derive(clap::Args)]
pub(crate) struct ChatArgs {
    /// Send this one message, print the reply and exit
    #[arg(short, long, value_name = "MESSAGE")]
    quick: Option<String>,
    /// Begin the conversation with this system message
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Zero is greedy [default: the model's]
    #[arg(long)]
    temperature: Option<f64>,
    /// The longest reply [default: the rest of the context]
    #[arg(long)]
    max_tokens: Option<u32>,
    #[command(flatten)]
    server: ClientArgs,
}

pub(crate) async fn run(args: ChatArgs) -> Result<()> {
    let client = Client::connect(args.server).await?;
    let opening: Vec<_> = args.system_prompt.iter().map(|text| json!({"role": "system", "content": text})).collect();
    let options = json!({"temperature": args.temperature, "max_tokens": args.max_tokens});
    let mut chat = Chat { client, options, messages: opening.clone() };
    if let Some(message) = args.quick {
        return chat.say(&message).await;
    }
    let interactive = std::io::stdin().is_terminal();
    if interactive {
        eprintln!("Talking to {}. /clear starts again, and Ctrl-D quits.", printable(&chat.client.model));
    }
    loop {
        if interactive {
            eprint!("\n> ");
        }
        let Some(line) = std::io::stdin().lines().next() else { return Ok(()) };
        match line.context("cannot read the message")?.trim() {
            "" => {}
            "/clear" => chat.messages.clone_from(&opening),
            message => match chat.say(message).await {
                Err(error) if interactive => eprintln!("error: {error:#}"),
                result => result?,
            },
        }
    }
}

struct Chat {
    client: Client,
    options: Value,
    messages: Vec<Value>,
}

impl Chat {
    /// Streams the answer to stdout, and the reasoning and the speed to stderr. A failed turn is forgotten.
    async fn say(&mut self, message: &str) -> Result<()> {
        let dim = if std::io::stderr().is_terminal() { Style::new().dimmed() } else { Style::new() };
        let asked = json!({"role": "user", "content": message});
        let mut body = self.options.clone();
        body["messages"] = self.messages.iter().chain([&asked]).cloned().collect();

        let sent = Instant::now();
        let mut chunks = self.client.stream("/v1/chat/completions", body).await?;
        let mut answer = String::new();
        let mut is_reasoning = false;
        let mut first_chunk = None;
        let mut tokens = 0;
        let mut hit_limit = false;
        while let Some(chunk) = chunks.next().await? {
            first_chunk.get_or_insert_with(Instant::now);
            tokens = chunk["usage"]["completion_tokens"].as_u64().unwrap_or(tokens);
            hit_limit |= chunk["choices"][0]["finish_reason"] == "length";
            let delta = |field: &str| chunk["choices"][0]["delta"][field].as_str().filter(|text| !text.is_empty());
            if let Some(thought) = delta("reasoning").or(delta("reasoning_content")) {
                is_reasoning = true;
                eprint!("{dim}{}{dim:#}", printable(thought));
            }
            if let Some(text) = delta("content") {
                if std::mem::take(&mut is_reasoning) {
                    eprintln!();
                }
                answer += text;
                show(&printable(text))?;
            }
        }
        show("\n")?;
        if let Some(first) = first_chunk.filter(|_| tokens > 1) {
            let rate = (tokens - 1) as f64 / first.elapsed().as_secs_f64();
            let wait = first - sent;
            let end = if hit_limit { ", cut at the length limit" } else { "" };
            eprintln!("{dim}{tokens} tokens{end}, {rate:.1} a second, the first after {wait:.0?}{dim:#}");
        }
        self.messages.extend([asked, json!({"role": "assistant", "content": answer})]);
        Ok(())
    }
}

fn show(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context("cannot print the reply")
}

/// Drops the control characters by which a model's output could drive the terminal.
fn printable(text: &str) -> String {
    text.chars().filter(|&letter| !letter.is_control() || matches!(letter, '\n' | '\t')).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_do_not_reach_the_terminal() {
        assert_eq!(super::printable("a\x1b[2J\u{9b}\r\n\t한"), "a[2J\n\t한");
    }
}
