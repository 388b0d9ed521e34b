//! The payload of each entry type.
//!
//! rkyv has no schema evolution, so a stored shape never changes, and neither does the order of an enum's variants. A
//! payload that needs another field gets a new tag in the vocabulary, beside the old one.

/// Declares structs with their rkyv and JSON forms. A field under `optional` is left out of the JSON when absent.
macro_rules! shapes {
    ($(
        $(#[doc = $doc:literal])*
        struct $name:ident { $($(#[doc = $field_doc:literal])* $(#[serde $field_serde:tt])? $field:ident: $type:ty),* $(,)? }
        $(optional {
            $($(#[doc = $option_doc:literal])* $(#[serde $option_serde:tt])? $option:ident: $option_type:ty),* $(,)?
        })?
    )*) => {$(
        $(#[doc = $doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        #[rkyv(derive(Debug))]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        pub struct $name {
            $($(#[doc = $field_doc])* $(#[serde $field_serde])? pub $field: $type,)*
            $($(
                $(#[doc = $option_doc])*
                $(#[serde $option_serde])?
                #[serde(default, skip_serializing_if = "Option::is_none")]
                pub $option: Option<$option_type>,
            )*)?
        }

        #[cfg(test)]
        impl crate::declarations::Declare for $name {
            fn declare(types: &mut crate::declarations::Types) -> String {
                let full = Self { $($field: Default::default(),)* $($($option: Some(Default::default()),)*)? };
                let fields = vec![
                    $(types.field::<$type>(&[$($field_doc),*], false),)*
                    $($(types.field::<$option_type>(&[$($option_doc),*], true),)*)?
                ];
                types.shape(stringify!($name), &[$($doc),*], full, fields)
            }
        }
    )*};
}

/// Declares enums whose JSON form is a string. The first variant is the default.
macro_rules! choices {
    ($(
        $(#[doc = $doc:literal])*
        enum $name:ident {
            $(#[doc = $first_doc:literal])* $(#[serde $first_serde:tt])? $first:ident
            $(, $(#[doc = $variant_doc:literal])* $(#[serde $variant_serde:tt])? $variant:ident)* $(,)?
        }
    )*) => {$(
        $(#[doc = $doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        #[rkyv(derive(Debug, PartialEq, Eq), compare(PartialEq))]
        #[serde(rename_all = "camelCase")]
        pub enum $name {
            #[default] $(#[doc = $first_doc])* $(#[serde $first_serde])? $first,
            $($(#[doc = $variant_doc])* $(#[serde $variant_serde])? $variant,)*
        }

        #[cfg(test)]
        impl crate::declarations::Declare for $name {
            fn declare(types: &mut crate::declarations::Types) -> String {
                let values: &[(_, &[_])] = &[(Self::$first, &[$($first_doc),*]), $((Self::$variant, &[$($variant_doc),*]),)*];
                types.choice(stringify!($name), &[$($doc),*], values)
            }
        }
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
