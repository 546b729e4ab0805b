//! ZeroMQ's addresses, and what vLLM makes of them.

use std::fmt;
use std::net::Ipv6Addr;
use std::os::unix::net::SocketAddr;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    /// The host as it was written: `*`, a name or an address, with brackets if it is IPv6.
    Tcp {
        host: String,
        port: u16,
    },
    Ipc {
        path: String,
    },
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_host = |host: &str| match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(address) => address.parse::<Ipv6Addr>().is_ok(),
            None => host == "*" || !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || ".-_".contains(c)),
        };
        let endpoint = match text.split_once("://") {
            Some(("tcp", address)) => address
                .rsplit_once(':')
                .filter(|(host, _)| is_host(host))
                .and_then(|(host, port)| Some(Self::Tcp { host: host.into(), port: port.parse().ok()? })),
            // To ZeroMQ, `*` and `@` ask for something other than a file.
            Some(("ipc", path)) if !path.is_empty() && !path.starts_with(['*', '@']) => {
                Some(Self::Ipc { path: path.into() })
            }
            _ => None,
        };
        endpoint.ok_or_else(|| format!("{text:?} is none of tcp://*:PORT, tcp://HOST:PORT and ipc://FILE"))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp { host, port } => write!(f, "tcp://{host}:{port}"),
            Self::Ipc { path } => write!(f, "ipc://{path}"),
        }
    }
}

impl Endpoint {
    /// Whether a publisher listens here. As in vLLM, any other address is that of a subscriber.
    pub(super) fn is_for_listening(&self) -> bool {
        match self {
            Self::Tcp { host, .. } => matches!(host.as_str(), "*" | "0.0.0.0") || host.contains("::"),
            Self::Ipc { .. } => true,
        }
    }

    pub(super) fn port(&self) -> Option<u16> {
        if let Self::Tcp { port, .. } = self { Some(*port) } else { None }
    }

    pub(super) fn collides_with(&self, other: &Self) -> bool {
        self.port().map_or(self == other, |port| port != 0 && other.port() == Some(port))
    }

    /// A data-parallel rank's own endpoint. Port 0 stays, since it stands for any that is free.
    pub(super) fn of_rank(&self, rank: usize) -> Result<Self, String> {
        match self {
            Self::Tcp { port: 0, .. } => Ok(self.clone()),
            Self::Tcp { host, port } => match u16::try_from(usize::from(*port) + rank) {
                Ok(port) => Ok(Self::Tcp { host: host.clone(), port }),
                Err(_) => Err(format!("{self} leaves no port for data-parallel rank {rank}; choose a lower one")),
            },
            Self::Ipc { path } => {
                let path = if rank == 0 { path.clone() } else { format!("{path}_dp{rank}") };
                match SocketAddr::from_pathname(&path) {
                    Ok(_) => Ok(Self::Ipc { path }),
                    Err(error) => Err(format!("{path:?} cannot be a socket ({error}); choose a shorter path")),
                }
            }
        }
    }
}

/// A TCP endpoint's host, as the system's resolver takes it.
pub(super) fn plain_host(host: &str) -> &str {
    if host == "*" { "0.0.0.0" } else { host.trim_matches(['[', ']']) }
}
