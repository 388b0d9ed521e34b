//! Tool modules: the agent's own, and those installed on one thread from its npm packages.

use std::collections::BTreeMap;

use fascicle_capsule::Manifest;
use fascicle_capsule::policy::{Action, Permissions, Verdict};
use fascicle_wire::payload::{CapsuleManifest, CapsuleModule, Export};
use fascicle_wire::{Code, Fault, NewEntry, Payload};
use serde_json::Value;

use super::session::{Kit, Record};
use super::{Session, digest, tools};
use crate::{Change, Invocation};

const MAX_INSTALLED: usize = 64;

/// Globals that a module would hide.
const TAKEN: &[&str] = &[
    "axon",
    "console",
    "council",
    "crypto",
    "doc",
    "fetch",
    "native",
    "process",
    "read_session",
    "subagent",
    "workspace",
];

/// By name, each with its source.
pub(super) type Modules = BTreeMap<String, (String, Manifest)>;

/// Whether a module can join `others`.
pub(super) fn check(name: &str, manifest: &Manifest, others: &Modules) -> Result<(), String> {
    let is_identifier = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_identifier || TAKEN.contains(&name) {
        return Err(format!(
            "{name:?} cannot be the name of a global; use letters, digits and `_`, and no built-in name"
        ));
    }
    for export in &manifest.exports {
        let Some(spec) = tools::spec(export) else { continue };
        let mut other_tools =
            others.values().flat_map(|(_, other)| &other.exports).filter(|other| other.tool.is_some());
        if tools::BUILT_IN.contains(&spec.name.as_str()) || other_tools.any(|other| other.name == spec.name) {
            return Err(format!("there is already a tool named {:?}", spec.name));
        }
        jsonschema::validator_for(&spec.parameters).map_err(|error| format!("the schema of {}: {error}", spec.name))?;
    }
    Ok(())
}

fn manifest_entry(module: &str, manifest: &Manifest) -> CapsuleManifest {
    let exports = manifest.exports.iter().cloned();
    let exports =
        exports.map(|export| Export { name: export.name, declaration: export.declaration, jsdoc: export.jsdoc });
    CapsuleManifest { module: module.to_owned(), exports: exports.collect(), description: manifest.description.clone() }
}

impl Record {
    /// The entry that shows a manifest, unless the log's last for that module is the same.
    fn announce(&mut self, module: &str, manifest: &Manifest) -> Option<NewEntry> {
        let entry = manifest_entry(module, manifest);
        let mark = digest([serde_json::json!(entry).to_string().as_bytes()]);
        (self.announced.insert(module.to_owned(), mark.clone()) != Some(mark))
            .then(|| Payload::CapsuleManifest(entry).into())
    }
}

impl Kit {
    /// The agent's own win over a thread's, since a later version may bring one of the same name.
    pub async fn modules(&self) -> Result<Modules, Fault> {
        let mut modules = self.session.record().await?.installed.clone();
        modules.extend(self.code.modules.clone());
        Ok(modules)
    }

    /// Logs the manifests that are new. Returns the modules without the functions that the policy denies.
    pub async fn announce_modules(&self, invocation: &Invocation, permissions: &Permissions) -> Result<Modules, Fault> {
        let mut modules = self.modules().await?;
        let mut record = self.session.record().await?;
        let mut changed = record.clone();
        let entries: Vec<_> =
            modules.iter().filter_map(|(name, (_, manifest))| changed.announce(name, manifest)).collect();
        if !entries.is_empty() {
            invocation.write(Change { entries, notes: vec![changed.note()] }).await?;
            *record = changed;
        }
        modules.retain(|module, (_, manifest)| {
            let is_denied =
                |function| matches!(permissions.judge(Action::Tool { module, function }), Verdict::Deny { .. });
            let denied: Vec<_> =
                manifest.exports.iter().map(|export| export.callable && is_denied(&export.name)).collect();
            let mut denied = denied.into_iter();
            manifest.exports.retain(|_| denied.next() == Some(false));
            manifest.exports.iter().any(|export| export.callable)
        });
        Ok(modules)
    }

    /// The source of a module that has this function, and whose schema, if it has one, takes these arguments.
    pub async fn find_function(&self, module: &str, function: &str, args: &[Value]) -> Result<String, String> {
        let record = self.session.record().await.map_err(super::text)?;
        let found = self.code.modules.get(module).or(record.installed.get(module));
        let (source, manifest) = found.ok_or_else(|| format!("there is no module {module}"))?;
        let export = manifest.exports.iter().find(|export| export.callable && export.name == function);
        if let Some(spec) = tools::spec(export.ok_or_else(|| format!("{module} has no function {function}"))?) {
            let checked = jsonschema::validate(&spec.parameters, args.first().unwrap_or(&Value::Null));
            checked
                .map_err(|error| format!("the argument of {module}.{function}{}: {error}", error.instance_path()))?;
        }
        Ok(source.clone())
    }
}

impl Session {
    /// Makes one of the agent's npm packages a module of this thread. Running code sees it from its next command on.
    /// Its name is by default the package's last part, with `_` for what an identifier cannot hold.
    pub async fn install_module(&self, package: &str, name: Option<String>) -> Result<CapsuleManifest, Fault> {
        let last_part = package.rsplit('/').next().unwrap_or_default();
        let name = name.unwrap_or_else(|| last_part.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
        let folder = self.thread.agent()?.folder.clone().filter(|_| !package.starts_with(['.', '/', '#']));
        let folder =
            folder.ok_or_else(|| Fault::bad_request(format_args!("the agent has no npm package {package:?}")))?;
        let code = self.capsules.code(&folder).await.map_err(Fault::bad_request)?;
        let inspector = self.capsules.inspector(&folder, &code).await.map_err(Fault::internal)?;
        let manifest = inspector.describe(package).await.map_err(Fault::bad_request)?;

        let mut record = self.record().await?;
        let mut others = record.installed.clone();
        others.extend(code.modules.clone());
        match others.get(&name) {
            Some((source, _)) if source == package => return Ok(manifest_entry(&name, &manifest)),
            Some(_) => return Err(Fault::new(Code::Conflict, format_args!("the thread already has a module {name}"))),
            None if record.installed.len() == MAX_INSTALLED => {
                return Err(Fault::new(
                    Code::TooLarge,
                    format_args!("a thread has at most {MAX_INSTALLED} installed modules"),
                ));
            }
            None => check(&name, &manifest, &others).map_err(Fault::bad_request)?,
        }
        let mut changed = record.clone();
        let mut entries =
            vec![Payload::ModuleInstalled(CapsuleModule { module: name.clone(), npm_package: package.into() }).into()];
        entries.extend(changed.announce(&name, &manifest));
        changed.installed.insert(name.clone(), (package.to_owned(), manifest.clone()));
        self.thread.write(Change { entries, notes: vec![changed.note()] }).await?;
        *record = changed;
        self.thread.committed().await?;
        Ok(manifest_entry(&name, &manifest))
    }

    /// Gives the `seq` of `capsule:module:removed`.
    pub async fn remove_module(&self, module: &str) -> Result<u64, Fault> {
        let mut record = self.record().await?;
        let mut changed = record.clone();
        let unknown = || Fault::new(Code::NotFound, format_args!("no module {module:?} is installed on the thread"));
        let (npm_package, _) = changed.installed.remove(module).ok_or_else(unknown)?;
        changed.announced.remove(module);
        let entries = vec![Payload::ModuleRemoved(CapsuleModule { module: module.to_owned(), npm_package }).into()];
        let seq = self.thread.write(Change { entries, notes: vec![changed.note()] }).await?;
        *record = changed;
        self.thread.committed().await.map(|_| seq)
    }
}
