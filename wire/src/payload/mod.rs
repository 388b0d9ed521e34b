//! The payload of each entry type.
//!
//! rkyv has no schema evolution, so a stored shape never changes, and neither does the order of an enum's variants. A
//! payload that needs another field gets a new tag in the vocabulary, beside the old one.

/// Declares structs with their rkyv and JSON forms. A field under `optional` is left out of the JSON when absent.
macro_rules! shapes {
    ($(
        $(#[$meta:meta])*
        struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? }
        $(optional { $($(#[$option_meta:meta])* $option:ident: $option_type:ty),* $(,)? })?
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        #[rkyv(derive(Debug))]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
            $($(
                $(#[$option_meta])*
                #[serde(default, skip_serializing_if = "Option::is_none")]
                pub $option: Option<$option_type>,
            )*)?
        }
    )*};
}

/// Declares enums whose JSON form is a string. The first variant is the default.
macro_rules! choices {
    ($(
        $(#[$meta:meta])*
        enum $name:ident { $(#[$first_meta:meta])* $first:ident $(, $(#[$variant_meta:meta])* $variant:ident)* $(,)? }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        #[rkyv(derive(Debug, PartialEq, Eq), compare(PartialEq))]
        #[serde(rename_all = "camelCase")]
        pub enum $name { #[default] $(#[$first_meta])* $first, $($(#[$variant_meta])* $variant,)* }
    )*};
}

mod agent_loop;
mod billing;
mod capsule;
mod conversation;
mod error;
mod team;

pub use agent_loop::*;
pub use billing::*;
pub use capsule::*;
pub use conversation::*;
pub use error::*;
pub use team::*;
