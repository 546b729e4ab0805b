//! Publishes the engine's KV events as vLLM does, for routers that place requests by what is cached.
//!
//! Each batch is numbered and encoded (`wire`), and the `feed` hands it to subscribers and keeps it for replay. Those
//! are the `peers` of two `sockets`, which speak ZeroMQ's protocol (`zmtp`) at an `endpoint` each.

mod endpoint;
mod feed;
mod peers;
mod sockets;
#[cfg(test)]
mod tests;
mod wire;
mod zmtp;

use std::sync::Arc;

use octavo_engine::KvEventQueue;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub use self::endpoint::Endpoint;
use self::feed::Feed;
use self::peers::Role;
use crate::SettingsError;

/// `--kv-events-config`, under its keys' names. The three sizes count batches, of which a step makes at most one.
#[derive(Clone, Debug)]
pub struct KvEventSettings {
    pub endpoint: Endpoint,
    pub replay_endpoint: Option<Endpoint>,
    pub topic: String,
    /// Kept for replay.
    pub buffer_steps: usize,
    /// Waiting for one subscriber; at least one.
    pub hwm: usize,
    /// Waiting to be published.
    pub max_queue_size: usize,
}

impl KvEventSettings {
    /// Finds what would stop this many data-parallel ranks from publishing, on any host.
    pub fn check(&self, ranks: usize) -> Result<(), SettingsError> {
        if self.topic.len() > zmtp::MAX_TOPIC_BYTES {
            return Err(refusal(format!("topic can have at most {} bytes", zmtp::MAX_TOPIC_BYTES)));
        }
        if !self.endpoint.is_for_listening() && self.endpoint.port() == Some(0) {
            return Err(refusal(format!(
                "endpoint {} names a subscriber to call, so it needs its port",
                self.endpoint
            )));
        }
        let mut taken: Vec<Endpoint> = Vec::new();
        for rank in 0..ranks {
            let Self { endpoint, replay_endpoint, .. } = self.of_rank(rank)?;
            for endpoint in Some(endpoint).filter(Endpoint::is_for_listening).into_iter().chain(replay_endpoint) {
                if taken.iter().any(|other| other.collides_with(&endpoint)) {
                    return Err(refusal(format!(
                        "endpoint and replay_endpoint would both take {endpoint}; each data-parallel rank adds its \
                         number to both ports, so move one of them"
                    )));
                }
                taken.push(endpoint);
            }
        }
        Ok(())
    }

    fn of_rank(&self, rank: usize) -> Result<Self, SettingsError> {
        let moved = |endpoint: &Endpoint| endpoint.of_rank(rank).map_err(refusal);
        let replay_endpoint = self.replay_endpoint.as_ref().map(moved).transpose()?;
        Ok(Self { endpoint: moved(&self.endpoint)?, replay_endpoint, ..self.clone() })
    }
}

fn refusal(problem: String) -> SettingsError {
    SettingsError(format!("--kv-events-config: {problem}"))
}

/// Publishes one data-parallel rank's events, for as long as the runtime lasts.
pub struct KvPublisher {
    pub(crate) rank: usize,
    /// With the ports that this rank has taken.
    pub(crate) settings: KvEventSettings,
    /// Otherwise it calls its one subscriber.
    pub(crate) listens: bool,
    queue: KvEventQueue,
    feed: Arc<Feed>,
}

impl KvPublisher {
    pub async fn start(settings: &KvEventSettings, rank: usize) -> Result<Self, SettingsError> {
        let mut settings = settings.of_rank(rank)?;
        let feed = Arc::new(Feed::new(&settings));
        let listen = async |key: &str, endpoint: &Endpoint, role| {
            let bound = sockets::listen(endpoint, role, feed.clone()).await;
            bound.map_err(|error| refusal(format!("cannot listen on {endpoint} ({error}); choose another {key}")))
        };
        let listens = settings.endpoint.is_for_listening();
        if listens {
            settings.endpoint = listen("endpoint", &settings.endpoint, Role::Publish).await?;
            tracing::info!("publishing KV events on {}", settings.endpoint);
        } else {
            tokio::spawn(sockets::call(settings.endpoint.clone(), feed.clone()));
            tracing::info!("sending KV events to the subscriber at {}", settings.endpoint);
        }
        if let Some(endpoint) = &mut settings.replay_endpoint {
            *endpoint = listen("replay_endpoint", endpoint, Role::Replay).await?;
            tracing::info!("replaying KV events on {endpoint}");
        }
        let queue = KvEventQueue::new(settings.max_queue_size);
        tokio::spawn(publish(queue.clone(), feed.clone(), rank));
        Ok(Self { rank, settings, listens, queue, feed })
    }

    /// For this rank's scheduler to fill.
    pub fn queue(&self) -> KvEventQueue {
        self.queue.clone()
    }
}

/// Adds nothing while events are off.
pub(crate) fn register_metrics(publishers: &[KvPublisher], registry: &mut Registry) {
    if publishers.is_empty() {
        return;
    }
    let (published, dropped) = (Family::<_, Counter>::default(), Family::<_, Counter>::default());
    let subscribers = Family::<_, Gauge>::default();
    for KvPublisher { rank, queue, feed, .. } in publishers {
        let engine = [("engine", *rank)];
        published.get_or_create(&engine).inc_by(feed.published_events.get());
        subscribers.get_or_create(&engine).set(feed.subscribers() as i64);
        for (cause, events) in [("queue", queue.dropped_events()), ("subscriber", feed.dropped_events.get())] {
            dropped.get_or_create(&[("engine", rank.to_string()), ("cause", cause.into())]).inc_by(events);
        }
    }
    registry.register("octavo_kv_events_published", "KV events published", published);
    registry.register("octavo_kv_events_dropped", "KV events that found no room", dropped);
    registry.register("octavo_kv_event_subscribers", "Subscribers to the topic of KV events", subscribers);
}

async fn publish(queue: KvEventQueue, feed: Arc<Feed>, rank: usize) {
    for number in 0.. {
        feed.publish(wire::Batch::new(number, &queue.next().await, rank));
        // A backlog must not keep this thread from the subscribers' writes, or from requests.
        tokio::task::yield_now().await;
    }
}
