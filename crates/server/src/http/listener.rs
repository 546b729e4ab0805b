//! Accepts connections, and keeps a few descriptors in reserve so that probes are answered when the rest are taken.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use axum::http::{Extensions, StatusCode};
use axum::{Extension, Router};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout_at};

use super::connection;
use crate::Limits;
use crate::error::{ApiError, Result};

const SPARE_DESCRIPTORS: usize = 32;
/// A connection has a spare descriptor for at least this long, and then until a newer one needs it.
const LOAN_TIME: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Marks a request whose connection is on a spare descriptor.
#[derive(Clone)]
pub(crate) struct Crowded;

impl Crowded {
    /// For a request that would keep its connection for long.
    pub(crate) fn refuse(extensions: &Extensions) -> Result<()> {
        let message = "the server has as many connections as its `ulimit -n` allows; try again soon";
        extensions.get::<Self>().map_or(Ok(()), |_| Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)))
    }
}

pub(crate) async fn listen(listener: TcpListener, router: Router, limits: Limits, mut closing: watch::Receiver<bool>) {
    let crowded_router = router.clone().layer(Extension(Crowded));
    let mut reserve = Reserve::default();
    let mut warned: Option<Instant> = None;
    reserve.refill(&listener);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = closing.changed() => return,
        };
        match accepted {
            Ok((stream, _)) if reserve.refill(&listener) => {
                tokio::spawn(connection::serve(stream, router.clone(), limits, true, closing.clone()));
            }
            Ok((stream, _)) => {
                let task = connection::serve(stream, crowded_router.clone(), limits, false, closing.clone());
                reserve.loans.retain(|(_, task)| !task.is_finished());
                reserve.loans.push_back((Instant::now() + LOAN_TIME, tokio::spawn(task)));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if warned.is_none_or(|warned| warned.elapsed() > WARNING_INTERVAL) {
                    tracing::warn!("cannot accept a connection (is `ulimit -n` too low?): {error}");
                    warned = Some(Instant::now());
                }
                reserve.free_one().await;
            }
        }
    }
}

#[derive(Default)]
struct Reserve {
    spares: Vec<OwnedFd>,
    /// The connections on spare descriptors, oldest first, and when each may be closed.
    loans: VecDeque<(Instant, JoinHandle<()>)>,
}

impl Reserve {
    /// Whether the reserve is whole again.
    fn refill(&mut self, listener: &TcpListener) -> bool {
        let missing = self.spares.len()..SPARE_DESCRIPTORS;
        self.spares.extend(missing.map_while(|_| listener.as_fd().try_clone_to_owned().ok()));
        self.spares.len() == SPARE_DESCRIPTORS
    }

    async fn free_one(&mut self) {
        if self.spares.pop().is_some() {
            return;
        }
        let Some((due, mut task)) = self.loans.pop_front() else { return sleep(LOAN_TIME).await };
        if timeout_at(due, &mut task).await.is_err() {
            task.abort();
            drop(task.await);
        }
    }
}
