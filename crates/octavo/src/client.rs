//! A streaming client for any OpenAI-compatible server, which `chat` and `bench serve` share.

use std::net::Ipv6Addr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::{ClientBuilder, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READY_POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub(crate) struct ClientArgs {
    /// The server's address
    #[arg(long, visible_alias = "base-url", default_value = "http://127.0.0.1:8000", value_parser = http_url)]
    url: Url,
    /// The server's host, in place of --url [default: 127.0.0.1]
    #[arg(long, conflicts_with = "url")]
    host: Option<String>,
    /// The server's port, in place of --url [default: 8000]
    #[arg(long, conflicts_with = "url")]
    port: Option<u16>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// The name to ask for, where it is not --model
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Wait this long for a server that is still starting
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    ready_check_timeout_sec: u32,
    /// The server's key
    #[arg(long, env = "OPENAI_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Give up on a reply that is silent for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    timeout: u32,
}

fn http_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("expected an address such as http://127.0.0.1:8000")
}

pub(crate) fn url_of(host: &str, port: u16) -> Result<Url> {
    let bracketed = host.parse::<Ipv6Addr>().map_or(host.into(), |address| format!("[{address}]"));
    let url = Url::parse(&format!("http://{bracketed}:{port}")).ok().filter(|url| url.path() == "/");
    url.with_context(|| format!("--host {host:?} is not a host's name or address"))
}

pub(crate) fn http_builder() -> ClientBuilder {
    // An error only means that a provider is installed already.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT)
}

pub(crate) struct Client {
    pub(crate) model: String,
    http: reqwest::Client,
    /// The server's URL, with no `/v1` and no final slash.
    base: String,
    api_key: Option<String>,
}

impl Client {
    pub(crate) async fn connect(args: ClientArgs) -> Result<Self> {
        let url = match (args.host.as_deref(), args.port) {
            (None, None) => args.url,
            (host, port) => url_of(host.unwrap_or("127.0.0.1"), port.unwrap_or(8000))?,
        };
        let mut http = http_builder().read_timeout(Duration::from_secs(args.timeout.into()));
        if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]" | "0.0.0.0" | "[::]")) {
            http = http.no_proxy();
        }
        let base = url.as_str().trim_end_matches('/').trim_end_matches("/v1").to_owned();
        let mut client = Self { model: String::new(), http: http.build()?, base, api_key: args.api_key };
        if args.ready_check_timeout_sec > 0 {
            client.wait_until_ready(Duration::from_secs(args.ready_check_timeout_sec.into())).await;
        }
        client.model = match args.served_model_name.or(args.model) {
            Some(model) => model,
            None => client.first_model().await?,
        };
        Ok(client)
    }

    /// Ends quietly when `patience` runs out, since the next request will say what is wrong.
    async fn wait_until_ready(&self, patience: Duration) {
        let ready = async {
            loop {
                match self.http.get(format!("{}/v1/models", self.base)).send().await {
                    Ok(reply) if !reply.status().is_server_error() => break,
                    _ => tokio::time::sleep(READY_POLL).await,
                }
            }
        };
        let _ = tokio::time::timeout(patience, ready).await;
    }

    async fn first_model(&self) -> Result<String> {
        let reply = self.send(self.http.get(format!("{}/v1/models", self.base))).await?;
        let models: Value = reply.json().await.unwrap_or_default();
        Ok(models["data"][0]["id"].as_str().context("the server lists no model; name one with --model")?.to_owned())
    }

    /// Posts `body` for this client's model, and asks for a stream that ends with the usage.
    pub(crate) async fn stream(&self, path: &str, mut body: Value) -> Result<Chunks> {
        body["model"] = self.model.as_str().into();
        body["stream"] = true.into();
        body["stream_options"]["include_usage"] = true.into();
        let response = self.send(self.http.post(format!("{}{path}", self.base)).json(&body)).await?;
        Ok(Chunks { response, events: EventBuffer::default() })
    }

    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        let response = request.send().await.map_err(|error| {
            anyhow!("cannot reach {} ({}); start a server there, or set --url", self.base, root_cause(error))
        })?;
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED => bail!("the server wants a valid key; give it with --api-key"),
            status => {
                let text = response.text().await.unwrap_or_default();
                let message = serde_json::from_str(&text).ok().as_ref().and_then(error_message);
                bail!("the server answered {status}: {:.300}", message.unwrap_or(text).escape_debug().to_string())
            }
        }
    }
}

/// The JSON chunks of one streamed reply.
pub(crate) struct Chunks {
    response: Response,
    events: EventBuffer,
}

impl Chunks {
    pub(crate) async fn next(&mut self) -> Result<Option<Value>> {
        let data = loop {
            if let Some(data) = self.events.next_data() {
                break data;
            }
            let bytes =
                self.response.chunk().await.map_err(|error| anyhow!("the reply broke off: {}", root_cause(error)))?;
            self.events.bytes.extend(bytes.context("the reply ended before `data: [DONE]`")?);
        };
        if data == b"[DONE]" {
            // Reading to the end lets the connection be used again.
            while let Ok(Some(_)) = self.response.chunk().await {}
            return Ok(None);
        }
        let chunk = serde_json::from_slice(&data).context("the reply holds an event that is not JSON")?;
        match error_message(&chunk) {
            Some(message) => bail!("the server failed the request: {}", message.escape_debug()),
            None => Ok(Some(chunk)),
        }
    }
}

/// Server-sent events as OpenAI-compatible servers write them: each has one `data` line.
#[derive(Default)]
struct EventBuffer {
    bytes: Vec<u8>,
    read: usize,
}

impl EventBuffer {
    fn next_data(&mut self) -> Option<Vec<u8>> {
        while let Some(length) = self.bytes[self.read..].iter().position(|&byte| byte == b'\n') {
            let line = &self.bytes[self.read..][..length];
            self.read += length + 1;
            if let Some(data) = line.strip_prefix(b"data:") {
                return Some(data.trim_ascii().to_vec());
            }
        }
        self.bytes.drain(..std::mem::take(&mut self.read));
        None
    }
}

fn error_message(body: &Value) -> Option<String> {
    let error = body.get("error").filter(|error| !error.is_null())?;
    Some(error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned))
}

pub(crate) fn root_cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error).root_cause().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_read_the_same_however_the_bytes_are_split() {
        let stream = ": keep-alive\n\ndata: {\"a\":\"é\"}\r\n\r\nevent: x\ndata:1\n\ndata: [DONE]\n\n".as_bytes();
        for size in 1..=stream.len() {
            let mut buffer = EventBuffer::default();
            let mut events = Vec::new();
            for piece in stream.chunks(size) {
                buffer.bytes.extend(piece);
                events.extend(std::iter::from_fn(|| buffer.next_data()));
            }
            assert_eq!(events, ["{\"a\":\"é\"}", "1", "[DONE]"].map(str::as_bytes));
        }
    }
}
