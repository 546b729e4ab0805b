//! The HTTP front end.
//!
//! A request comes in through `http`, is read and checked in `request`, and is turned by its module in `api` into a
//! `job`. The job's `choice`s run on the engine, and `reply` sends what they make, whole or as a stream. A
//! `grammar` runs in a process of its own. Beside all that, `kv_events` tells routers what is cached, and `kv_transfer`
//! hands a request's KV from a prefill server to a decode server.

mod allocator;
mod api;
mod choice;
mod error;
mod grammar;
mod http;
mod job;
mod kv_events;
mod kv_transfer;
mod masks;
mod metrics;
mod plan_metrics;
mod reply;
mod request;
mod request_metrics;
mod settings;
mod state;

use std::sync::Arc;
use std::time::{Duration, Instant};

use octavo_engine::Engine;
use octavo_text::TextModel;
use octavo_transfer::Connector;
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use grammar::{GRAMMAR_COMMAND, fork_grammar_workers};
pub use kv_events::{Endpoint, KvEventSettings, KvPublisher};
pub use plan_metrics::{Fallback, KernelChoice, PlanMetrics, PlanSetting};
pub use settings::{Limits, ServerSettings, SettingsError};
use state::{App, Served};

/// A loaded model.
pub struct LoadedModel {
    pub text: TextModel,
    pub engine: Engine,
    pub plan: PlanMetrics,
    /// One for each data-parallel rank, if KV events are on.
    pub kv_publishers: Vec<KvPublisher>,
    pub connector: Connector,
}

impl LoadedModel {
    pub fn new(text: TextModel, engine: Engine) -> Self {
        Self { text, engine, plan: PlanMetrics::default(), kv_publishers: Vec::new(), connector: Connector::default() }
    }
}

/// How long the last replies have to reach their clients, once the engine has drained.
const FLUSH_TIME: Duration = Duration::from_secs(3);

/// An open port. Dropping it closes the port.
pub struct Server {
    app: Arc<App>,
    /// Set to close. The listener and every connection hold a receiver.
    closing: watch::Sender<bool>,
}

impl Server {
    /// Answers at once, from the current runtime: alive, but not ready until [`Server::serve`].
    pub fn start(listener: TcpListener, settings: ServerSettings) -> Result<Self, SettingsError> {
        settings.check()?;
        let app = Arc::new(App::new(settings));
        let (closing, closed) = watch::channel(false);
        tokio::spawn(http::listen(listener, http::router(app.clone())?, app.settings.limits, closed));
        Ok(Self { app, closing })
    }

    /// Becomes ready. A server serves one model, so a second call is a bug and panics.
    pub fn serve(&self, model: LoadedModel) {
        allocator::trim_heaps_promptly();
        let served = Arc::new(Served::new(&self.app, model));
        if let Some(interval) = self.app.settings.status_interval {
            tokio::spawn(metrics::log_status(Arc::downgrade(&served), interval));
        }
        assert!(self.app.served.set(served).is_ok(), "a model is being served already");
    }

    /// Refuses queued and new requests, gives the running ones up to `grace`, and closes the port.
    pub async fn shut_down(&self, grace: Duration) {
        self.app.draining.send_replace(true);
        if let Some(served) = self.app.served.get() {
            // Requests that have not started leave the queue by themselves. The rest of a started one's choices stay.
            let began = Instant::now();
            while served.engine.stats().waiting > 0 && began.elapsed() < grace {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            served.engine.drain(grace.saturating_sub(began.elapsed())).await;
            // Decode servers have yet to read what was leased last.
            while served.connector.producer.iter().any(|it| it.leases() > 0) && began.elapsed() < grace {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        self.closing.send_replace(true);
        if tokio::time::timeout(FLUSH_TIME, self.closing.closed()).await.is_err() {
            tracing::warn!("leaving {} connections that did not finish", self.closing.receiver_count());
        }
    }
}

/// A ready server's routes with no port, for `fuzz/`.
#[cfg(fuzzing)]
pub fn router(settings: ServerSettings, model: LoadedModel) -> axum::Router {
    let server = Server { app: Arc::new(App::new(settings)), closing: watch::Sender::new(false) };
    server.serve(model);
    http::router(server.app).unwrap()
}
