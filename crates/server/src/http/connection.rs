//! Serves one connection, and bounds the time that a silent client can hold it.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

use crate::Limits;

#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 128 << 10;

/// When the connection ends, the reply in progress is dropped, which cancels its request.
pub(super) async fn serve(
    stream: TcpStream,
    router: Router,
    limits: Limits,
    keep_alive: bool,
    mut closing: watch::Receiver<bool>,
) {
    // Each token is a small write that must not wait for the last one's acknowledgement.
    if stream.set_nodelay(true).is_err() {
        return;
    }
    // Otherwise megabytes wait unsent in the kernel, and a slow reader seems to have stopped.
    #[cfg(target_os = "linux")]
    if socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES).is_err() {
        tracing::debug!("cannot limit a connection's unsent bytes");
    }
    let socket = TokioIo::new(WriteTimeout { stream, patience: limits.idle_timeout, stalled: None });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).keep_alive(keep_alive).header_read_timeout(limits.header_timeout);
    let mut connection = pin!(http.serve_connection(socket, TowerToHyperService::new(router)));
    let result = tokio::select! {
        result = &mut connection => result,
        _ = closing.changed() => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = result {
        tracing::debug!("a connection ended early: {error}");
    }
}

/// A socket whose writes fail once its client has read nothing for a while.
struct WriteTimeout {
    stream: TcpStream,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeout {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write_vectored(self: Pin<&mut Self>, context: &mut Context, data: &[IoSlice]) -> Poll<io::Result<usize>> {
        let Self { stream, patience, stalled } = self.get_mut();
        if let Poll::Ready(written) = Pin::new(stream).poll_write_vectored(context, data) {
            *stalled = None;
            return Poll::Ready(written);
        }
        ready!(stalled.get_or_insert_with(|| Box::pin(sleep(*patience))).as_mut().poll(context));
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the client stopped reading")))
    }

    fn poll_write(self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
