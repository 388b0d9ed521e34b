//! The text that lets one machine join: where the cluster is, how to recognise it, and a secret.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use fascicle_wire::Fault;
use ring::digest::{SHA256, digest};

const PREFIX: &str = "fsi";
const FORMAT: &str = "1";
const CHECKSUM_BYTES: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Invitation {
    pub fingerprint: [u8; 16],
    pub secret: [u8; 16],
    /// The members' peer addresses.
    pub addresses: Vec<String>,
}

pub(super) fn random_secret() -> Result<[u8; 16], Fault> {
    let secret = ring::rand::generate(&ring::rand::SystemRandom::new());
    secret.map(|secret| secret.expose()).map_err(|_| Fault::internal("the system gave no random bytes"))
}

/// What the cluster stores in place of a secret.
pub(super) fn secret_digest(secret: &[u8; 16]) -> String {
    BASE64.encode(digest(&SHA256, secret))
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (xxhash_rust::xxh3::xxh3_64(bytes) as u32).to_le_bytes()
}

impl fmt::Display for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = [&self.fingerprint, &self.secret, self.addresses.join(",").as_bytes()].concat();
        bytes.extend(checksum(&bytes));
        write!(f, "{PREFIX}{FORMAT}_{}", BASE64.encode(bytes))
    }
}

impl FromStr for Invitation {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        // Terminals and mail wrap a long line, and some editors start a file with a byte-order mark.
        let text: String = text.chars().filter(|c| !c.is_whitespace() && *c != '\u{feff}').collect();
        let Some((format, encoded)) = text.strip_prefix(PREFIX).and_then(|rest| rest.split_once('_')) else {
            return Err(Fault::bad_request(
                "that is not an invitation: `fascicle cluster invite` prints one, which starts with fsi1_",
            ));
        };
        if format != FORMAT {
            return Err(Fault::bad_request(
                "the invitation comes from an incompatible version of Fascicle: run the same version on every node",
            ));
        }
        let read = || {
            let bytes = BASE64.decode(encoded).ok()?;
            let (content, _) = bytes.split_last_chunk().filter(|(content, sum)| checksum(content) == **sum)?;
            let (fingerprint, rest) = content.split_first_chunk()?;
            let (secret, addresses) = rest.split_first_chunk()?;
            let addresses = str::from_utf8(addresses).ok()?.split(',').map(String::from).collect();
            Some(Self { fingerprint: *fingerprint, secret: *secret, addresses })
        };
        read().ok_or_else(|| Fault::bad_request("the invitation is cut short or mistyped: copy all of it again"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fuzz::mutate;

    fn sample() -> Invitation {
        Invitation { fingerprint: [7; 16], secret: [9; 16], addresses: vec!["10.0.0.1:7421".into(), "[::1]:9".into()] }
    }

    #[test]
    fn a_wrapped_and_padded_copy_reads_the_same() {
        let invitation = sample();
        let text = invitation.to_string();
        assert_eq!(format!("\u{feff} {}\r\n  {}\n", &text[..40], &text[40..]).parse(), Ok(invitation));
    }

    #[test]
    fn every_cut_is_refused() {
        let text = sample().to_string();
        for end in 5..text.len() {
            assert!(text[..end].parse::<Invitation>().unwrap_err().message.contains("cut short"), "{end}");
        }
    }

    #[test]
    fn a_changed_invitation_is_refused_or_reads_the_same() {
        let (text, mut random) = (sample().to_string(), fastrand::Rng::with_seed(5));
        for _ in 0..5000 {
            let changed = String::from_utf8_lossy(&mutate(&mut random, text.as_bytes())).into_owned();
            assert!(changed.parse::<Invitation>().ok().is_none_or(|read| read == sample()), "{changed}");
        }
    }

    /// Behind the checksum. Whoever joins takes the first address for granted.
    #[test]
    fn any_content_is_refused_or_has_an_address_and_is_written_back_the_same() {
        let (mut random, mut read) = (fastrand::Rng::with_seed(6), 0);
        for _ in 0..5000 {
            let mut bytes = mutate(&mut random, &[&[7; 32], &b"host:1,[::1]:2"[..]].concat()).to_vec();
            bytes.extend(checksum(&bytes));
            let text = format!("fsi1_{}", BASE64.encode(bytes));
            if let Ok(invitation) = text.parse::<Invitation>() {
                assert!(!invitation.addresses.is_empty() && invitation.to_string() == text, "{text}");
                read += 1;
            }
        }
        assert!((500..4500).contains(&read), "{read}");
    }

    #[test]
    fn another_format_and_other_text_are_named() {
        let refusal = |text: &str| text.parse::<Invitation>().unwrap_err().message;
        assert!(refusal(&sample().to_string().replacen("fsi1", "fsi2", 1)).contains("incompatible version"));
        assert!(refusal("10.0.0.1:7420").contains("not an invitation"));
    }
}
