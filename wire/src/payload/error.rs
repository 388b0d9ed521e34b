//! The payload of `axon:agent:error`.

/// Declares the error kinds. Each has a `message`; a field after the semicolon is optional.
macro_rules! kinds {
    ($($variant:ident = $name:literal { $($field:ident: $type:ty),*; $($option:ident: $option_type:ty),* })*) => {
        /// A runtime error. In JSON, `kind` tells the variants apart.
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        #[rkyv(derive(Debug))]
        #[serde(tag = "kind", rename_all_fields = "camelCase", deny_unknown_fields)]
        pub enum AgentError {$(
            #[serde(rename = $name)]
            $variant {
                message: String,
                $($field: $type,)*
                $(#[serde(default, skip_serializing_if = "Option::is_none")] $option: Option<$option_type>,)*
            },
        )*}

        impl AgentError {
            pub const KINDS: &[&str] = &[$($name),*];

            pub fn kind(&self) -> &'static str {
                match self { $(Self::$variant { .. } => $name,)* }
            }

            pub fn message(&self) -> &str {
                match self { $(Self::$variant { message, .. })|* => message }
            }
        }

        #[cfg(test)]
        impl crate::declarations::Declare for AgentError {
            fn declare(types: &mut crate::declarations::Types) -> String {
                let kinds = vec![$((
                    Self::$variant {
                        message: String::new(),
                        $($field: Default::default(),)*
                        $($option: Some(Default::default()),)*
                    },
                    vec![
                        types.field::<String>(&[], false),
                        $(types.field::<$type>(&[], false),)*
                        $(types.field::<$option_type>(&[], true),)*
                    ],
                )),*];
                types.kinds("AgentError", kinds)
            }
        }
    };
}

kinds! {
    Engine = "engine:error" { ; code: String, engine: String }
    EngineNotFound = "engine:not-found" { engine: String, available: Vec<String>; }
    Capsule = "capsule:error" { ; command_id: String }
    MiddlewareRejected = "middleware:rejected" { pathway: String; middleware: String }
    PathwayNotFound = "pathway:not-found" { pathway: String, available: Vec<String>; }
    Pathway = "pathway:error" { pathway: String; }
    Script = "script:error" { ; script: String }
    Auth = "auth:error" { ; }
    Rate = "rate:error" { ; retry_after_ms: u64 }
    Balance = "balance:error" { top_up_url: String; }
    Timeout = "timeout:error" { ; operation: String, limit_ms: u64 }
}
