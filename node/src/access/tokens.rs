//! The cluster's tokens, kept in the metadata group.
//!
//! A token is `fsc_<the CA's fingerprint>_<secret>`. Only its SHA-256 is stored. The root token is the exception: every
//! node writes it into `client.json`, so the cluster keeps its secret as it keeps the CA's key.

use dashmap::DashMap;
use fascicle_log::{Log, MetaChange};
use fascicle_wire::api::{CreateToken, IssuedToken, Scope, TokenInfo};
use fascicle_wire::journal::RequestId;
use fascicle_wire::{Code, Fault};
use ring::digest::{SHA256, digest};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

use super::Caller;
use crate::{meta, now_ms};

const ROOT_KEY: &str = "root-token";
const ROOT_ID: &str = "root";
const TOKENS: &str = "token/";
const ID_CHARS: usize = 16;
const MAX_NAMES: usize = 1000;
const MAX_NAME_BYTES: usize = 255;

#[derive(Serialize, Deserialize)]
struct Stored {
    hash: String,
    token: TokenInfo,
}

pub struct Tokens {
    log: Log,
    prefix: String,
    /// By hash. All who hold one token share a caller, and with it a rate and a revocation.
    callers: DashMap<String, Caller, foldhash::fast::RandomState>,
}

impl Tokens {
    /// Makes the root token if the cluster has none yet.
    pub async fn open(log: Log) -> Result<Self, Fault> {
        if log.meta_get(ROOT_KEY).is_none() {
            match log.meta_write(vec![meta::swap(ROOT_KEY, None, &random())]).await {
                Err(fault) if fault.code == Code::Conflict => log.meta_sync().await?,
                result => result?,
            }
        }
        let prefix = fascicle_quic::pinned::token_prefix(log.identity().fingerprint());
        Ok(Self { log, prefix, callers: DashMap::default() })
    }

    pub fn root(&self) -> Result<String, Fault> {
        let secret: String = meta::get(&self.log, ROOT_KEY)?.ok_or_else(|| Fault::internal("no root token"))?;
        Ok(format!("{}{secret}", self.prefix))
    }

    pub async fn authenticate(&self, token: &str) -> Result<Caller, Fault> {
        let refusal = |message| Fault::new(Code::Unauthorized, message);
        if !token.starts_with(&self.prefix) {
            return Err(refusal("this is not a token of this cluster; use the one in the node's client.json"));
        }
        // Hashes are compared, never secrets, so timing tells nothing.
        let hash = hash(token);
        let mut caller = self.caller(&hash)?;
        if caller.is_none() {
            // Another node may have issued it a moment ago.
            self.log.meta_sync().await?;
            caller = self.caller(&hash)?;
        }
        let caller = caller.ok_or_else(|| refusal("the token is unknown, expired or revoked; ask for a new one"))?;
        caller.check_live().map(|()| caller)
    }

    /// The token expires by `latest_ms`, so that it cannot outlive the one that asked for it.
    pub async fn create(
        &self,
        wish: CreateToken,
        latest_ms: Option<u64>,
        request: Option<RequestId>,
    ) -> Result<IssuedToken, Fault> {
        check(&wish)?;
        // A repeated request gets the same token, so its receipt keeps a seed that is useless without the root token.
        let root = hmac::Key::new(hmac::HMAC_SHA256, self.root()?.as_bytes());
        let issue = |seed: &str| {
            let token = format!("{}{}", self.prefix, hex(&hmac::sign(&root, seed.as_bytes()).as_ref()[..24]));
            IssuedToken { id: hash(&token)[..ID_CHARS].to_owned(), token }
        };
        let (seed, now) = (random(), now_ms());
        let IssuedToken { id, token } = issue(&seed);
        let info = TokenInfo {
            name: wish.name.unwrap_or_else(|| id.clone()),
            id: id.clone(),
            scopes: wish.scopes,
            threads: wish.threads,
            agents: wish.agents,
            created_ms: now,
            expires_ms: wish.expires_in_s.map(|seconds| now + seconds * 1000).into_iter().chain(latest_ms).min(),
            conversation_only: wish.conversation_only,
            requests_per_minute: wish.requests_per_minute,
            max_spend_usd: wish.max_spend_usd,
        };
        let change = meta::put(format!("{TOKENS}{id}"), &Stored { hash: hash(&token), token: info });
        let (id, seed) = meta::write_once(&self.log, request.as_ref(), vec![change], (id, seed)).await?;
        Some(issue(&seed)).filter(|issued| issued.id == id).ok_or_else(|| {
            Fault::new(Code::Conflict, "the root token was replaced since this idempotency key was used; use a new key")
        })
    }

    /// Revoking the root token replaces it.
    pub async fn revoke(&self, id: &str, request: Option<RequestId>) -> Result<(), Fault> {
        if meta::recall::<()>(&self.log, request.as_ref()).await?.is_some() {
            return Ok(());
        }
        self.log.meta_sync().await?;
        let key = format!("{TOKENS}{id}");
        let change = match id {
            ROOT_ID => meta::put(ROOT_KEY, &random()),
            _ if self.exists(id) => meta::remove(key),
            // The id is not repeated, since people paste the token itself here.
            _ => return Err(Fault::new(Code::NotFound, "no token has this id; see `fascicle token list`")),
        };
        meta::write_once(&self.log, request.as_ref(), vec![change], ()).await?;
        self.end_revoked();
        Ok(())
    }

    pub async fn list(&self) -> Result<Vec<TokenInfo>, Fault> {
        self.log.meta_sync().await?;
        let issued = meta::scan::<Stored>(&self.log, TOKENS)?.into_iter().map(|(_, stored)| stored.token);
        let mut tokens: Vec<_> = issued.filter(|token| !is_expired(token)).chain([root_info()]).collect();
        tokens.sort_by_key(|token| token.created_ms);
        Ok(tokens)
    }

    fn exists(&self, id: &str) -> bool {
        self.log.meta_get(&format!("{TOKENS}{id}")).is_some()
    }

    /// Ends the streams of each token that the metadata no longer holds.
    pub fn end_revoked(&self) {
        let root = self.root().map(|root| hash(&root));
        self.callers.retain(|hash, caller| {
            let stands = root.as_ref() == Ok(hash) || self.exists(&caller.token().id);
            if !stands {
                caller.revoke();
            }
            stands
        });
    }

    /// The removal of each expired token.
    pub fn expired(&self) -> Result<Vec<MetaChange>, Fault> {
        let tokens = meta::scan::<Stored>(&self.log, TOKENS)?.into_iter();
        Ok(tokens.filter(|(_, stored)| is_expired(&stored.token)).map(|(key, _)| meta::remove(key)).collect())
    }

    fn caller(&self, hash: &str) -> Result<Option<Caller>, Fault> {
        if let Some(caller) = self.callers.get(hash) {
            return Ok(Some(caller.clone()));
        }
        // The metadata is read under the map's lock, so that a revocation cannot pass between the read and the insert.
        let slot = self.callers.entry(hash.to_owned());
        let token = match meta::get::<Stored>(&self.log, &format!("{TOKENS}{}", &hash[..ID_CHARS]))? {
            Some(stored) if stored.hash == hash => stored.token,
            _ if self::hash(&self.root()?) == hash => root_info(),
            _ => return Ok(None),
        };
        Ok(Some(slot.or_insert_with(|| Caller::new(token)).clone()))
    }
}

/// An issued token, until it is revoked or, some time after it expires, removed.
pub(super) fn find(log: &Log, id: &str) -> Result<Option<TokenInfo>, Fault> {
    Ok(meta::get::<Stored>(log, &format!("{TOKENS}{id}"))?.map(|stored| stored.token))
}

fn check(wish: &CreateToken) -> Result<(), Fault> {
    const MAX_LIFE_S: u64 = 100 * 366 * 24 * 60 * 60;
    let names = || wish.threads.iter().chain(&wish.agents).flatten();
    let is_limited = wish.threads.is_some()
        || wish.agents.is_some()
        || wish.conversation_only
        || wish.requests_per_minute.is_some()
        || wish.max_spend_usd.is_some();
    let problem = if wish.scopes.is_empty() || wish.scopes.len() > Scope::ALL.len() {
        "scopes must list one or more of read, send, approve and admin, each once".into()
    } else if wish.scopes.contains(&Scope::Admin) && is_limited {
        "an admin token can issue itself others, so it takes no limit but expiresInS".into()
    } else if wish.scopes.contains(&Scope::Approve) && wish.conversation_only {
        "an approver must see the command, so approve does not go with conversationOnly".into()
    } else if names().count() > MAX_NAMES {
        format!("a token names at most {MAX_NAMES} threads and agents")
    } else if names().chain(&wish.name).any(|name| name.is_empty() || name.len() > MAX_NAME_BYTES) {
        format!("a name in a token must have 1 to {MAX_NAME_BYTES} bytes")
    } else if wish.expires_in_s.is_some_and(|seconds| !(1..=MAX_LIFE_S).contains(&seconds)) {
        format!("expiresInS must be from 1 to {MAX_LIFE_S}; leave it out for a token that never expires")
    } else if wish.requests_per_minute == Some(0) {
        "requestsPerMinute must be at least 1; leave it out for no limit".into()
    } else if wish.max_spend_usd.is_some_and(|usd| usd <= 0.0) {
        "maxSpendUsd must be above 0; leave it out for no limit".into()
    } else {
        return Ok(());
    };
    Err(Fault::bad_request(problem))
}

fn root_info() -> TokenInfo {
    TokenInfo { id: ROOT_ID.into(), name: ROOT_ID.into(), scopes: vec![Scope::Admin], ..TokenInfo::default() }
}

fn is_expired(token: &TokenInfo) -> bool {
    token.expires_ms.is_some_and(|at| at <= now_ms())
}

fn hash(token: &str) -> String {
    hex(digest(&SHA256, token.as_bytes()).as_ref())
}

fn random() -> String {
    let mut bytes = [0; 24];
    SystemRandom::new().fill(&mut bytes).expect("the system has a random number generator");
    hex(&bytes)
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}
