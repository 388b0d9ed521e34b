//! The global `native`: what the prelude cannot do in JavaScript. `prelude/host.ts` declares its type.

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
    rc::Rc,
    time::Instant,
};

use rquickjs::{
    Ctx, Error, Exception, Function, Object, Promise, Result, TypedArray, context::EvalOptions, function::Constructor,
    object::Property, prelude::Func,
};
use serde_json::json;
use url::{Url, quirks};

use super::{
    connection::Connection,
    imports::{self, Imports},
    protocol::{MAX_LINE_BYTES, Role, ToNode},
};
use crate::Config;

/// Errors in functions from older commands than these are shown without their source.
const REMEMBERED_COMMANDS: u32 = 64;

const MAX_FILE_BYTES: u64 = 16 << 20;

pub fn out_of_memory(config: &Config) -> String {
    format!("out of memory: the code passed its limit of {} MiB", config.limits.heap_mib)
}

/// `Exception::throw_syntax` would cut the message at 256 bytes.
pub fn syntax_error(ctx: &Ctx<'_>, message: &str) -> Error {
    let error = ctx.globals().get::<_, Constructor>("SyntaxError").and_then(|class| class.construct((message,)));
    error.map_or_else(|error| error, |error| ctx.throw(error))
}

pub fn object<'js>(ctx: &Ctx<'js>) -> Result<Object<'js>> {
    ctx.globals().get("native")
}

/// What is the same in every worker.
pub fn install_common<'js>(ctx: &Ctx<'js>) -> Result<()> {
    let native = Object::new(ctx.clone())?;
    native.set("arch", if cfg!(target_arch = "x86_64") { "x64" } else { "arm64" })?;
    native.set("prelude", Func::from(|ctx: Ctx<'js>, name: String| imports::prelude(&ctx, &name)))?;
    native.set("random", Func::from(random))?;
    native.set("url", Func::from(url))?;
    native.set("encode", Func::from(|ctx: Ctx<'js>, text: String| TypedArray::<u8>::new_copy(ctx, text)))?;
    native.set("decodeHex", Func::from(decode_hex))?;
    ctx.globals().prop("native", Property::from(native))
}

/// What is a worker's own.
pub fn install<'js>(
    ctx: &Ctx<'js>,
    config: &Config,
    role: Role,
    link: &Rc<Connection>,
    imports: &Imports,
) -> Result<()> {
    let native = object(ctx)?;
    let setup =
        json!({ "role": role, "root": config.workspace, "env": config.environment(), "pid": std::process::id() });
    native.set("setup", ctx.json_parse(setup.to_string())?)?;
    install_connection(&native, link, out_of_memory(config))?;
    install_compiler(&native, imports)?;
    if role == Role::Author {
        install_files(&native, &config.workspace)?;
    }
    renew_builtins(ctx)
}

/// The engine's own generator and clock began before the fork, and would be the same in every worker.
fn renew_builtins(ctx: &Ctx<'_>) -> Result<()> {
    let (mut seed, started, performance) = ([0; 8], Instant::now(), Object::new(ctx.clone())?);
    crate::supervisor::fill_random(&mut seed)?;
    fastrand::seed(u64::from_ne_bytes(seed));
    ctx.globals().get::<_, Object>("Math")?.set("random", Func::from(fastrand::f64))?;
    performance.set("now", Func::from(move || started.elapsed().as_secs_f64() * 1000.0))?;
    ctx.globals().set("performance", performance)
}

fn install_connection<'js>(native: &Object<'js>, connection: &Rc<Connection>, out_of_memory: String) -> Result<()> {
    let [sender, marker, mourner] = [(); 3].map(|()| connection.clone());
    let send = move |ctx: Ctx<'js>, line: String| {
        if line.len() >= MAX_LINE_BYTES {
            return Err(Exception::throw_range(
                &ctx,
                &format!("the value is larger than {} MiB", MAX_LINE_BYTES >> 20),
            ));
        }
        if !is_readable(&line) {
            return Err(Exception::throw_range(&ctx, "the value is nested too deeply"));
        }
        sender.write_line(well_formed(line));
        Ok(())
    };
    native.set("send", Func::from(send))?;
    native.set("enter", Func::from(move |run: u32| marker.current_run.set(run)))?;
    let die = move |place: String| -> () {
        mourner.say(&ToNode::Fatal(format!("{out_of_memory}{place}")));
        std::process::exit(0)
    };
    native.set("outOfMemory", Func::from(die))
}

/// Whether the node's JSON parser will follow a line to its full depth.
fn is_readable(line: &str) -> bool {
    line.bytes().filter(|byte| matches!(byte, b'[' | b'{')).count() < 128
        || !serde_json::from_str::<serde_json::Value>(line).is_err_and(|error| error.to_string().contains("recursion"))
}

/// `JSON.stringify` escapes only those surrogates that stand alone, and no Rust string can hold one.
fn well_formed(line: String) -> String {
    if !line.contains("\\ud") {
        return line;
    }
    let (mut clean, mut rest) = (String::new(), line.as_str());
    while let Some(at) = rest.find('\\') {
        let lone = rest[at..].starts_with("\\ud");
        let end = rest.ceil_char_boundary(at + if lone { 6 } else { 2 });
        clean.extend(if lone { [&rest[..at], "\u{fffd}"] } else { [&rest[..end], ""] });
        rest = &rest[end..];
    }
    clean + rest
}

fn install_compiler<'js>(native: &Object<'js>, imports: &Imports) -> Result<()> {
    let [compiler, locator, reader] = [(); 3].map(|()| imports.clone());
    let evaluate = move |ctx: Ctx<'js>, run: u32, code: String| -> Result<Object<'js>> {
        let name = |run: u32| format!("command-{run}");
        compiler.sources().forget(&name(run.saturating_sub(REMEMBERED_COMMANDS)));
        let (script, has_value) =
            compiler.sources().command(&name(run), &code).map_err(|why| syntax_error(&ctx, &why))?;
        let mut options = EvalOptions::default();
        (options.strict, options.promise, options.filename) = (false, true, Some(name(run)));
        let started = Object::new(ctx.clone())?;
        started.set("completion", ctx.eval_with_options::<Promise, _>(script, options)?)?;
        started.set("hasValue", has_value).map(|()| started)
    };
    native.set("evaluate", Function::new(native.ctx().clone(), evaluate)?)?;
    native.set("locate", Func::from(move |stack: String| locator.sources().locate(&stack)))?;
    let declarations = move |ctx: Ctx<'js>, source: String| {
        let manifest = reader.declarations(&source).map_err(|why| syntax_error(&ctx, &why))?;
        ctx.json_parse(json!(manifest).to_string())
    };
    native.set("declarations", Func::from(declarations))
}

fn random(length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length.min(65_536)];
    crate::supervisor::fill_random(&mut bytes)?;
    Ok(bytes)
}

/// Bytes come as hex, because borrowing a typed array's memory is unsafe.
fn decode_hex(hex: String) -> String {
    let digit = |byte: u8| (byte as char).to_digit(16).unwrap_or(0) as u8;
    let bytes: Vec<u8> = hex.as_bytes().chunks_exact(2).map(|pair| digit(pair[0]) << 4 | digit(pair[1])).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Parses a URL, sets one part if asked, and returns all its parts in the order of `PARTS` in `prelude/web.ts`.
fn url(input: String, base: Option<String>, part: Option<String>, value: Option<String>) -> Option<Vec<String>> {
    let mut url = match base {
        Some(base) => Url::parse(&base).ok()?.join(&input).ok()?,
        None => Url::parse(&input).ok()?,
    };
    let value = value.unwrap_or_default();
    // As in a browser, a setter ignores a value that does not fit.
    let _ = match part.as_deref() {
        Some("protocol") => quirks::set_protocol(&mut url, &value),
        Some("username") => quirks::set_username(&mut url, &value),
        Some("password") => quirks::set_password(&mut url, &value),
        Some("host") => quirks::set_host(&mut url, &value),
        Some("hostname") => quirks::set_hostname(&mut url, &value),
        Some("port") => quirks::set_port(&mut url, &value),
        Some(part) => {
            match part {
                "href" => url = Url::parse(&value).ok()?,
                "pathname" => quirks::set_pathname(&mut url, &value),
                "search" => quirks::set_search(&mut url, &value),
                "hash" => quirks::set_hash(&mut url, &value),
                _ => {}
            }
            Ok(())
        }
        None => Ok(()),
    };
    let getters = [
        quirks::href,
        quirks::protocol,
        quirks::username,
        quirks::password,
        quirks::host,
        quirks::hostname,
        quirks::port,
        quirks::pathname,
        quirks::search,
        quirks::hash,
    ];
    Some(getters.iter().map(|get| get(&url).to_owned()).chain([quirks::origin(&url)]).collect())
}

fn install_files<'js>(native: &Object<'js>, workspace: &Path) -> Result<()> {
    let workspace = workspace.to_owned();
    let file = move |ctx: Ctx<'js>, operation: String, path: String, text: Option<String>| {
        let result = inside(&workspace, &path).and_then(|path| match operation.as_str() {
            "write" => write(&path, &text.unwrap_or_default()).map(|()| json!(null)),
            "list" => list(&path).map(|names| json!(names)),
            _ => read(&path).map(|text| json!(text)),
        });
        let value = result.map_err(|error| Exception::throw_message(&ctx, &format!("{path}: {error}")))?;
        ctx.json_parse(value.to_string())
    };
    native.set("file", Func::from(file))
}

/// Resolves `path` and its links, and refuses what leads out of the workspace.
fn inside(workspace: &Path, path: &str) -> io::Result<PathBuf> {
    let path = workspace.join(path);
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()).unwrap_or(workspace);
    let new = path.strip_prefix(existing).map_err(io::Error::other)?;
    let mut real = existing.canonicalize()?;
    real.extend(new);
    if !real.starts_with(workspace) || new.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other("it is outside the workspace"));
    }
    // Opening a named pipe would block the worker.
    if real.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        return Err(io::Error::other("it is not an ordinary file"));
    }
    Ok(real)
}

fn read(path: &Path) -> io::Result<String> {
    if path.metadata()?.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    fs::read_to_string(path)
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text)
}

fn list(path: &Path) -> io::Result<Vec<String>> {
    let name = |entry: fs::DirEntry| {
        format!("{}{}", entry.file_name().display(), if entry.path().is_dir() { "/" } else { "" })
    };
    let mut names = fs::read_dir(path)?.map(|entry| entry.map(name)).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}
