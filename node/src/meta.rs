//! The node's own records in the metadata group. They are JSON, so that a later release can add fields.

use bytes::Bytes;
use fascicle_log::{Log, MetaChange};
use fascicle_wire::journal::RequestId;
use fascicle_wire::{Code, Fault};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::now_ms;

const RECEIPTS: &str = "receipt/";
const RECEIPT_LIFE_MS: u64 = 24 * 60 * 60 * 1000;

pub fn decode<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(value).map_err(|error| Fault::internal(error).within(format_args!("the record {key}")))
}

pub fn get<T: DeserializeOwned>(log: &Log, key: &str) -> Result<Option<T>, Fault> {
    log.meta_get(key).map(|value| decode(key, &value)).transpose()
}

/// The records under `prefix`, each with its whole key.
pub fn scan<T: DeserializeOwned>(log: &Log, prefix: &str) -> Result<Vec<(String, T)>, Fault> {
    log.meta_scan(prefix).into_iter().map(|(key, value)| decode(&key, &value).map(|value| (key, value))).collect()
}

pub fn put(key: impl Into<String>, value: &impl Serialize) -> MetaChange {
    let value = serde_json::to_vec(value).expect("a record has only string keys");
    MetaChange { key: key.into(), value: Some(value.into()), expect: None }
}

/// A [`put`] that is a conflict unless the record is still `before`.
pub fn swap(key: impl Into<String>, before: Option<Bytes>, value: &impl Serialize) -> MetaChange {
    MetaChange { expect: Some(before), ..put(key, value) }
}

pub fn remove(key: impl Into<String>) -> MetaChange {
    MetaChange { key: key.into(), value: None, expect: None }
}

#[derive(Serialize, Deserialize)]
struct Receipt<T> {
    hash: String,
    ms: u64,
    answer: T,
}

/// The answer that [`write_once`] gave to `request` before, if any.
pub async fn recall<T: DeserializeOwned>(log: &Log, request: Option<&RequestId>) -> Result<Option<T>, Fault> {
    let Some(RequestId::Key { key, hash }) = request else { return Ok(None) };
    log.meta_sync().await?;
    match get::<Receipt<serde_json::Value>>(log, &format!("{RECEIPTS}{key}"))? {
        None => Ok(None),
        Some(receipt) if receipt.hash == hash.to_string() => {
            serde_json::from_value(receipt.answer).map(Some).map_err(Fault::internal)
        }
        Some(_) => Err(Fault::new(Code::Conflict, "this idempotency key was already used for a different request")),
    }
}

/// Commits `changes` and gives `answer`, unless `request` was answered before: then it gives that first answer.
pub async fn write_once<T: Serialize + DeserializeOwned>(
    log: &Log,
    request: Option<&RequestId>,
    mut changes: Vec<MetaChange>,
    answer: T,
) -> Result<T, Fault> {
    if let Some(RequestId::Key { key, hash }) = request {
        let receipt = Receipt { hash: hash.to_string(), ms: now_ms(), answer: &answer };
        changes.push(swap(format!("{RECEIPTS}{key}"), None, &receipt));
    }
    match log.meta_write(changes).await {
        Err(fault) if fault.code == Code::Conflict => recall(log, request).await?.ok_or(fault),
        result => result.map(|_| answer),
    }
}

/// The removal of each receipt that has outlived its idempotency key.
pub fn stale_receipts(log: &Log) -> Result<Vec<MetaChange>, Fault> {
    let receipts = scan::<Receipt<serde::de::IgnoredAny>>(log, RECEIPTS)?.into_iter();
    Ok(receipts.filter(|(_, receipt)| receipt.ms + RECEIPT_LIFE_MS < now_ms()).map(|(key, _)| remove(key)).collect())
}
