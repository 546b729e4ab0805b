//! A ticket passes through routers and clients, so a decode server acts only on one that a holder of the secret has signed.

use std::net::SocketAddr;

use ring::hmac;

/// What prefill and decode servers share, and their clients lack.
#[derive(Clone)]
pub struct Secret(pub(crate) hmac::Key);

impl Secret {
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }
}

/// Names a lease, and the side channel of the server that has it.
#[derive(Clone, Debug, Default)]
pub struct Ticket {
    pub host: String,
    pub port: u16,
    pub lease: String,
    pub signature: String,
}

impl Ticket {
    pub(crate) fn sign(secret: &Secret, address: SocketAddr, lease: String) -> Self {
        let signature = hex::encode(hmac::sign(&secret.0, signed_text(address, &lease).as_bytes()));
        Self { host: address.ip().to_string(), port: address.port(), lease, signature }
    }

    /// The side channel, if the signature is right.
    pub(crate) fn verify(&self, secret: &Secret) -> Option<SocketAddr> {
        let address = SocketAddr::new(self.host.parse().ok()?, self.port);
        let signature = hex::decode(&self.signature).ok()?;
        hmac::verify(&secret.0, signed_text(address, &self.lease).as_bytes(), &signature).is_ok().then_some(address)
    }
}

fn signed_text(address: SocketAddr, lease: &str) -> String {
    format!("ticket {address} {lease}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_covers_every_field_and_needs_the_secret() {
        let secret = Secret::new(b"ours");
        for address in ["127.0.0.1:5600", "[::1]:5600"].map(|address| address.parse().unwrap()) {
            let ticket = Ticket::sign(&secret, address, "lease".into());
            assert_eq!((ticket.verify(&secret), ticket.verify(&Secret::new(b"theirs"))), (Some(address), None));
            let changed = [
                Ticket { host: "127.0.0.2".into(), ..ticket.clone() },
                Ticket { port: 5601, ..ticket.clone() },
                Ticket { lease: "other".into(), ..ticket.clone() },
                Ticket { signature: ticket.signature[..62].into(), ..ticket.clone() },
                Ticket { signature: String::new(), ..ticket.clone() },
            ];
            assert_eq!(changed.map(|ticket| ticket.verify(&secret)), [None; 5]);
        }
    }
}
