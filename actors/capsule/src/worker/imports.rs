//! Finds and loads modules: the prelude, the agent's files and its npm packages.

use std::{
    cell::OnceCell,
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

use oxc::{allocator::Allocator, parser::Parser, span::SourceType};
use oxc_resolver::{ResolveError, ResolveOptions};
use rquickjs::{
    Ctx, Exception, Module, Object,
    loader::{ImportAttributes, Loader, Resolver},
};

use super::{
    compile::Sources,
    declarations,
    protocol::{Manifest, Role},
};

pub const PRELUDE: &str = "prelude:";

/// Only `jobs` and `host` load with the engine. Each of the others is compiled when code first touches it.
const PRELUDE_FILES: &[(&str, &str)] = &[
    ("agent", include_str!("../../prelude/agent.ts")),
    ("author", include_str!("../../prelude/author.ts")),
    ("fetch", include_str!("../../prelude/fetch.ts")),
    ("host", include_str!("../../prelude/host.ts")),
    ("inspect", include_str!("../../prelude/inspect.ts")),
    ("jobs", include_str!("../../prelude/jobs.ts")),
    ("process", include_str!("../../prelude/process.ts")),
    ("team", include_str!("../../prelude/team.ts")),
    ("web", include_str!("../../prelude/web.ts")),
];

/// The exports of a prelude file.
pub fn prelude<'js>(ctx: &Ctx<'js>, name: &str) -> rquickjs::Result<Object<'js>> {
    // Unlike `import()`, evaluating a module is synchronous, and this one is compiled only if it is not loaded yet.
    let (module, _) = Module::declare(ctx.clone(), PRELUDE, format!("export * as all from './{name}'"))?.eval()?;
    module.get("all")
}

/// Modules are named by their path in the agent's folder, which is also how errors show them.
#[derive(Clone)]
pub struct Imports(Rc<Inner>);

struct Inner {
    code: Option<PathBuf>,
    role: Role,
    resolver: OnceCell<oxc_resolver::Resolver>,
    sources: Sources,
}

fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}

impl Imports {
    pub fn new(code: Option<PathBuf>, role: Role) -> Self {
        Self(Rc::new(Inner { code, role, resolver: OnceCell::new(), sources: Sources::default() }))
    }

    pub fn sources(&self) -> &Sources {
        &self.0.sources
    }

    fn resolver(&self) -> &oxc_resolver::Resolver {
        self.0.resolver.get_or_init(|| {
            oxc_resolver::Resolver::new(ResolveOptions {
                condition_names: strings(&["browser", "import", "module"]),
                main_fields: strings(&["module", "main"]),
                extensions: strings(&[".ts", ".mts", ".js", ".mjs", ".json"]),
                extension_alias: vec![(".js".to_owned(), strings(&[".js", ".ts"]))],
                builtin_modules: true,
                node_path: false,
                ..ResolveOptions::default()
            })
        })
    }

    fn find(&self, base: &str, specifier: &str) -> Result<String, String> {
        let cannot = |why: &str| format!("cannot import \"{specifier}\": {why}");
        let code = self.0.code.as_deref().unwrap_or(Path::new("/nonexistent"));
        let folder = Path::new(base).parent().filter(|_| !base.starts_with(PRELUDE)).unwrap_or(Path::new(""));
        let found = self.resolver().resolve(code.join(folder), specifier).map_err(|error| match error {
            ResolveError::Builtin { .. } => {
                cannot("Node's modules do not exist here; use `process.run` for files and programs")
            }
            ResolveError::NotFound(_) => cannot("the agent has no such file or npm package"),
            other => cannot(&other.to_string()),
        })?;
        let name = found.path().strip_prefix(code).map_err(|_| cannot("it is outside the agent's folder"))?;
        if self.0.role == Role::Model && !name.starts_with("node_modules") {
            return Err(cannot("commands import only the agent's npm packages; tool modules are globals"));
        }
        Ok(format!("{}{}", name.display(), found.query().unwrap_or_default()))
    }

    fn read(&self, file: &str) -> Result<String, String> {
        let bytes =
            fs::read(self.0.code.clone().unwrap_or_default().join(file)).map_err(|error| format!("{file}: {error}"))?;
        let text = String::from_utf8(bytes).map_err(|_| format!("{file} is not UTF-8 text"))?;
        Ok(text.trim_start_matches('\u{feff}').to_owned())
    }

    fn javascript(&self, name: &str) -> Result<String, String> {
        if let Some(file) = name.strip_prefix(PRELUDE) {
            let (_, text) = PRELUDE_FILES.iter().find(|(name, _)| *name == file).ok_or("no such prelude file")?;
            return self.sources().module(name, text);
        }
        let file = name.split('?').next().unwrap_or(name);
        let text = self.read(file)?;
        match file.rsplit('.').next() {
            Some("ts" | "mts") => self.sources().module(file, &text),
            Some("json") => Ok(format!("export default JSON.parse({})", serde_json::Value::from(text))),
            _ if is_commonjs(&text) => Err(format!("{file} is CommonJS, and only ES modules load here")),
            _ => Ok(text),
        }
    }

    /// From the module's TypeScript or, for JavaScript, from the declarations beside it.
    pub fn declarations(&self, specifier: &str) -> Result<Manifest, String> {
        let file = self.find("", specifier)?;
        if file.ends_with("ts") {
            return declarations::read(&file, &self.read(&file)?);
        }
        let beside = ["d.ts", "d.mts"].map(|ending| Path::new(&file).with_extension(ending).display().to_string());
        let text = beside.iter().chain([&file]).find_map(|file| self.read(file).ok()).unwrap_or_default();
        Ok(declarations::read(&beside[0], &text).or_else(|_| declarations::read(&file, &text)).unwrap_or_default())
    }
}

fn is_commonjs(text: &str) -> bool {
    ["module.exports", "exports.", "require("].iter().any(|sign| text.contains(sign))
        && !Parser::new(&Allocator::default(), text, SourceType::mjs()).parse().module_record.has_module_syntax
}

impl Resolver for Imports {
    fn resolve<'js>(
        &mut self,
        ctx: &Ctx<'js>,
        base: &str,
        specifier: &str,
        _: Option<ImportAttributes<'js>>,
    ) -> rquickjs::Result<String> {
        match specifier.strip_prefix("./").filter(|file| PRELUDE_FILES.iter().any(|(name, _)| name == file)) {
            Some(file) if base.starts_with(PRELUDE) => Ok(format!("{PRELUDE}{file}")),
            _ => self.find(base, specifier).map_err(|message| Exception::throw_message(ctx, &message)),
        }
    }
}

impl Loader for Imports {
    fn load<'js>(
        &mut self,
        ctx: &Ctx<'js>,
        name: &str,
        _: Option<ImportAttributes<'js>>,
    ) -> rquickjs::Result<Module<'js>> {
        let code = self.javascript(name).map_err(|message| super::natives::syntax_error(ctx, &message))?;
        Module::declare(ctx.clone(), name, code)
    }
}
