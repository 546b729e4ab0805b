//! How nodes find each other: node 0 listens until all the others have said hello.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::NodeSettings;
use super::message::{self, GREETING, Handshake};
use crate::GroupError;

/// Builds of one version can differ in their messages, so `build.rs` adds a digest of the sources that define them.
const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+wire.", env!("WIRE_DIGEST"));
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The time for a connection to open, and again for its hello to come.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_HELLO_BYTES: usize = 256;
const CHECK_ADDRESS: &str = "check --master-addr and --master-port";

/// Node 0 gets a connection to each other node, in order, and each other node gets one to node 0.
pub(super) fn connect(settings: &NodeSettings) -> Result<Vec<TcpStream>, GroupError> {
    if settings.node_rank > 0 {
        return join_leader(settings).map(|leader| vec![leader]);
    }
    let mut joined: Vec<_> = (1..settings.nnodes).map(|_| None).collect();
    let outcome = accept_followers(settings, &mut joined);
    let answer = outcome.clone().map_or_else(|error| Handshake::Refused(error.0), |()| Handshake::AllJoined);
    for mut follower in joined.iter().flatten() {
        let _ = follower.write_all(&message::encode(&answer));
    }
    outcome.map(|()| joined.into_iter().flatten().collect())
}

fn accept_followers(settings: &NodeSettings, joined: &mut [Option<TcpStream>]) -> Result<(), GroupError> {
    let deadline = Instant::now() + settings.timeout;
    // A new pod's name takes a while to resolve.
    let address = retry(deadline, || resolve(settings))?;
    if hides_loopback(&settings.master_addr, address) {
        let (name, ip) = (&settings.master_addr, address.ip());
        tracing::warn!(
            "{name:?} is {ip} on this node, which no other host can reach; give --master-addr its IP address"
        );
    }
    let listener = TcpListener::bind(address).map_err(|error| {
        let fix = "on node 0, --master-addr must be its own and --master-port free";
        GroupError(format!("cannot listen on {address}; {fix}: {error}"))
    })?;
    listener.set_nonblocking(true)?;
    tracing::info!("waiting on {} for the other nodes", listener.local_addr()?);
    while let Some(missing) = joined.iter().position(Option::is_none) {
        if Instant::now() >= deadline {
            let fix = "start it with the same --master-addr and --master-port, or raise --distributed-timeout-seconds";
            return Err(GroupError(format!("node {} has not joined in {:?}; {fix}", missing + 1, settings.timeout)));
        }
        let Ok((mut stream, from)) = listener.accept() else {
            std::thread::sleep(ACCEPT_PAUSE);
            continue;
        };
        let Some(Handshake::Hello { greeting: GREETING, build, node_rank, nnodes }) = read_hello(&mut stream) else {
            tracing::warn!("{from} is not an octavo node, and was turned away");
            continue;
        };
        let refusal = match node_rank.checked_sub(1).and_then(|index| joined.get_mut(index)) {
            _ if build != BUILD => {
                format!("node {node_rank} runs octavo {build:?}, and node 0 runs {BUILD:?}; run one build on all nodes")
            }
            _ if nnodes != settings.nnodes => {
                format!("node {node_rank} has --nnodes {nnodes}, and node 0 has {}", settings.nnodes)
            }
            Some(place @ None) => {
                tracing::info!("node {node_rank} has joined from {from}");
                *place = Some(stream);
                continue;
            }
            _ => format!("two nodes have --node-rank {node_rank}"),
        };
        let _ = stream.write_all(&message::encode(&Handshake::Refused(refusal.clone())));
        return Err(GroupError(refusal));
    }
    Ok(())
}

/// A hello is one packet, so a single read bounds what a stranger can cost.
fn read_hello(stream: &mut TcpStream) -> Option<Handshake> {
    stream.set_nonblocking(false).and(stream.set_read_timeout(Some(CONNECT_TIMEOUT))).ok()?;
    let mut bytes = [0; MAX_HELLO_BYTES];
    let length = stream.read(&mut bytes).ok()?;
    message::read(&mut &bytes[..length]).ok()
}

fn join_leader(settings: &NodeSettings) -> Result<TcpStream, GroupError> {
    let &NodeSettings { node_rank, nnodes, timeout, .. } = settings;
    let place = format!("{}:{}", settings.master_addr, settings.master_port);
    tracing::info!("joining node 0 at {place}");
    let connect = || Ok(TcpStream::connect_timeout(&resolve(settings)?, CONNECT_TIMEOUT)?);
    let mut stream = retry(Instant::now() + timeout, connect).map_err(|error| {
        GroupError(format!("node 0 has not answered at {place} in {timeout:?}; {CHECK_ADDRESS}: {error}"))
    })?;
    let hello = Handshake::Hello { greeting: GREETING, build: BUILD.into(), node_rank, nnodes };
    stream.write_all(&message::encode(&hello))?;
    stream.set_read_timeout(Some(timeout + CONNECT_TIMEOUT))?;
    Err(GroupError(match message::read(&mut stream) {
        Ok(Handshake::AllJoined) => return Ok(stream),
        Ok(Handshake::Refused(reason)) => format!("node 0 has failed: {reason}"),
        Err(error) if error.kind() != ErrorKind::InvalidData => format!("node 0 left before all had joined ({error})"),
        _ => format!("what listens at {place} is not octavo's node 0; {CHECK_ADDRESS}"),
    }))
}

fn resolve(settings: &NodeSettings) -> Result<SocketAddr, GroupError> {
    let host = settings.master_addr.as_str();
    let addresses = (host, settings.master_port).to_socket_addrs().into_iter().flatten();
    addresses
        .min_by_key(|address| (address.ip().is_loopback(), address.is_ipv6()))
        .ok_or_else(|| GroupError(format!("{host:?} is not an address")))
}

/// Debian and Ubuntu map a host's own name to 127.0.1.1.
fn hides_loopback(name: &str, address: SocketAddr) -> bool {
    address.ip().is_loopback() && name != "localhost" && name.parse::<IpAddr>().is_err()
}

fn retry<T>(deadline: Instant, attempt: impl Fn() -> Result<T, GroupError>) -> Result<T, GroupError> {
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(RETRY_PAUSE),
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_s_name_can_hide_loopback() {
        let hides = |name, ip: [u8; 4]| hides_loopback(name, (ip, 1).into());
        assert!(hides("node0", [127, 0, 1, 1]));
        assert!(
            !hides("node0", [10, 0, 0, 1])
                && !hides("localhost", [127, 0, 0, 1])
                && !hides("127.0.0.1", [127, 0, 0, 1])
        );
    }
}
