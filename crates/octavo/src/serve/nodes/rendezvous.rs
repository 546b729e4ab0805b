//! How nodes find each other: the first listens until all the others have said hello.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::args::NodeArgs;
use super::wire::Message;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// For a connection to open, and for its first words.
const PROMPTLY: Duration = Duration::from_secs(2);
const MAX_HELLO_BYTES: usize = 256;

/// The first node gets a connection to each other node, in order, and those get one to the first.
pub(super) fn meet(args: &NodeArgs) -> Result<Vec<TcpStream>> {
    if args.node_rank > 0 {
        return call(args).map(|first| vec![first]);
    }
    let mut joined: Vec<_> = (1..args.nnodes).map(|_| None).collect();
    let all_came = host(args, &mut joined);
    let news = all_came.as_ref().map_or_else(|error| Message::Failed(format!("{error:#}")), |()| Message::Alive);
    joined.iter().flatten().for_each(|mut node: &TcpStream| _ = node.write_all(&news.encode()));
    all_came.map(|()| joined.into_iter().flatten().collect())
}

fn host(args: &NodeArgs, joined: &mut [Option<TcpStream>]) -> Result<()> {
    let deadline = Instant::now() + args.timeout();
    // A new pod's name takes a while to resolve.
    let address = retry(deadline, || resolve(args))?;
    let listener = TcpListener::bind(address).with_context(|| {
        format!("cannot listen on {address}; on node 0, --master-addr must be its own and --master-port free")
    })?;
    listener.set_nonblocking(true)?;
    tracing::info!("waiting on {} for the other nodes", listener.local_addr()?);
    while let Some(missing) = joined.iter().position(Option::is_none) {
        let fix = "start it with the same --master-addr and --master-port, or raise --distributed-timeout-seconds";
        ensure!(Instant::now() < deadline, "node {} has not joined in {:?}; {fix}", missing + 1, args.timeout());
        let Ok((mut stream, from)) = listener.accept() else {
            std::thread::sleep(RETRY_PAUSE);
            continue;
        };
        let Some(Message::Hello { version, node, nodes }) = first_words(&mut stream) else {
            tracing::warn!("{from} is not an octavo node, and was turned away");
            continue;
        };
        let refusal = match node.checked_sub(1).and_then(|index| joined.get_mut(index)) {
            _ if version != VERSION => format!("node {node} runs octavo {version:?}, and node 0 runs {VERSION:?}"),
            _ if nodes != args.nnodes => format!("node {node} has --nnodes {nodes}, and node 0 has {}", args.nnodes),
            Some(place @ None) => {
                tracing::info!("node {node} has joined from {from}");
                *place = Some(stream);
                continue;
            }
            _ => format!("two nodes have --node-rank {node}"),
        };
        let _ = stream.write_all(&Message::Failed(refusal.clone()).encode());
        bail!(refusal);
    }
    Ok(())
}

/// A hello is one packet, so a single read bounds what a stranger can cost.
fn first_words(stream: &mut TcpStream) -> Option<Message> {
    stream.set_nonblocking(false).and(stream.set_read_timeout(Some(PROMPTLY))).ok()?;
    let mut bytes = [0; MAX_HELLO_BYTES];
    let length = stream.read(&mut bytes).ok()?;
    Message::read(&mut &bytes[..length]).ok()
}

fn call(args: &NodeArgs) -> Result<TcpStream> {
    let (place, timeout) = (format!("{}:{}", args.master_addr, args.master_port), args.timeout());
    tracing::info!("joining node 0 at {place}");
    let connect = || Ok(TcpStream::connect_timeout(&resolve(args)?, PROMPTLY)?);
    let mut stream = retry(Instant::now() + timeout, connect).with_context(|| {
        format!("node 0 has not answered at {place} in {timeout:?}; check --master-addr and --master-port")
    })?;
    stream.write_all(&Message::Hello { version: VERSION.into(), node: args.node_rank, nodes: args.nnodes }.encode())?;
    stream.set_read_timeout(Some(timeout + PROMPTLY))?;
    match Message::read(&mut stream) {
        Ok(Message::Alive) => Ok(stream),
        Ok(Message::Failed(error)) => Err(anyhow!("node 0 has failed: {error}")),
        Err(error) if error.kind() != ErrorKind::InvalidData => bail!("node 0 left before all had joined ({error})"),
        _ => bail!("what listens at {place} is not octavo's node 0; check --master-addr and --master-port"),
    }
}

fn resolve(args: &NodeArgs) -> Result<SocketAddr> {
    let addresses = (args.master_addr.as_str(), args.master_port).to_socket_addrs().into_iter().flatten();
    addresses.min_by_key(SocketAddr::is_ipv6).with_context(|| format!("{:?} is not an address", args.master_addr))
}

fn retry<T>(deadline: Instant, attempt: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(10 * RETRY_PAUSE),
            result => return result,
        }
    }
}
