//! rkyv, as this project uses it: unaligned, appended to a shared buffer, and checked on every read.

use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{BoxedError, Failure};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::{Archive, Archived, Deserialize, Portable, Serialize};

use crate::Fault;

/// A type that [`append`] can write.
pub trait Encode: for<'a, 'b> Serialize<HighSerializer<&'a mut Vec<u8>, ArenaHandle<'b>, BoxedError>> {}
impl<T: for<'a, 'b> Serialize<HighSerializer<&'a mut Vec<u8>, ArenaHandle<'b>, BoxedError>>> Encode for T {}

/// Appends the archive of `value`. Its pointers are relative, so it reads the same wherever it is copied.
pub fn append(out: &mut Vec<u8>, value: &impl Encode) {
    rkyv::api::high::to_bytes_in(value, out).expect("only an archive past 2 GiB fails, and every input is bounded");
}

/// Checks the structure of an archive that ends where `bytes` ends.
#[inline]
pub fn access<T: Portable + for<'a> CheckBytes<HighValidator<'a, Failure>>>(bytes: &[u8]) -> Result<&T, Fault> {
    rkyv::access(bytes).map_err(malformed)
}

/// Checks an archive and copies it out.
pub fn decode<T: Archive>(bytes: &[u8]) -> Result<T, Fault>
where
    Archived<T>: for<'a> CheckBytes<HighValidator<'a, Failure>> + Deserialize<T, HighDeserializer<Failure>>,
{
    copy(access::<Archived<T>>(bytes)?)
}

/// Copies out a part of a checked archive.
#[inline]
pub fn copy<T>(archived: &impl Deserialize<T, HighDeserializer<Failure>>) -> Result<T, Fault> {
    rkyv::deserialize(archived).map_err(malformed)
}

#[cold]
fn malformed(_: Failure) -> Fault {
    Fault::bad_request("malformed rkyv archive")
}
