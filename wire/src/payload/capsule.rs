//! Commands, subprocesses, modules and policy.

use crate::Json;

/// Some gateways pack kilobytes into a call's id, and each piece of a command's output repeats its `commandId`.
const MAX_CALL_ID_BYTES: usize = 128;

/// A `commandId`. That of a tool's command ends in the call's id, so that each entry of the command names the call.
pub fn command_id(key: &str, call_id: Option<&str>) -> String {
    match call_id.filter(|call_id| call_id.len() <= MAX_CALL_ID_BYTES) {
        Some(call_id) => format!("cmd_{key}@{call_id}"),
        None => format!("cmd_{key}"),
    }
}

/// The id of the tool call that a command serves.
pub fn call_of_command(command_id: &str) -> Option<&str> {
    Some(command_id.split_once('@')?.1)
}

choices! {
    enum Lang { Shell, Ts }
}

shapes! {
    struct CapsuleStdin { command_id: String, lang: Lang, code: String }
    optional { cwd: String }

    struct CapsuleOutput { command_id: String, data: String }

    struct CapsuleCall { module: String, r#fn: String, args: Vec<Json>, duration_ms: u64 }
    optional { #[serde(deserialize_with = "Json::present")] result: Json, error: String }

    struct CapsuleCalls { command_id: String, calls: Vec<CapsuleCall> }

    struct CapsuleEscalating {
        command_id: String,
        escalation_id: String,
        module: String,
        r#fn: String,
        args: Vec<Json>,
        rule: String,
    }

    struct EscalationResolved { escalation_id: String, allow: bool, by: String }
    optional { reason: String }

    struct CapsuleDenied { command_id: String, module: String, r#fn: String, args: Vec<Json> }

    struct Export { name: String, declaration: String }
    optional { jsdoc: String }

    struct CapsuleManifest { module: String, exports: Vec<Export> }
    optional { description: String }

    struct CapsuleModule { module: String, npm_package: String }

    struct ProcSpawned { proc_id: String, command: String }
    optional { cwd: String, pid: u32 }

    struct ProcOutput { proc_id: String, data: String }

    struct ProcExit { proc_id: String, command: String, exit_code: i32, ok: bool }
    optional { duration_ms: u64 }

    struct ProcDenied { proc_id: String, command: String, error: String }

    struct WorkspaceMoved {
        /// The node that holds the workspace from here on.
        to: u64,
    }
    optional {
        from: u64,
        /// Why the files could not be brought along.
        error: String,
    }
}
