//! TypeScript to JavaScript, and error positions back again.

use std::{cell::RefCell, collections::HashMap, path::Path};

use oxc::{
    allocator::Allocator,
    ast::ast::{Program, Statement, VariableDeclarationKind},
    codegen::{Codegen, CodegenOptions, CommentOptions},
    diagnostics::Diagnostics,
    parser::{ParseOptions, Parser},
    semantic::SemanticBuilder,
    span::SourceType,
    transformer::{TransformOptions, Transformer},
};

use super::command;

const MAX_FRAMES: usize = 8;
const MAX_QUOTED_BYTES: usize = 200;

/// Every file that has been compiled, by the name that stack traces give it.
#[derive(Default)]
pub struct Sources(RefCell<HashMap<String, Source>>);

struct Source {
    text: String,
    /// Line and column in the JavaScript, then the line in the text, all from 0.
    positions: Vec<(u32, u32, u32)>,
}

pub fn parse<'a>(allocator: &'a Allocator, name: &str, text: &'a str) -> Result<Program<'a>, String> {
    let options = ParseOptions { allow_return_outside_function: true, ..ParseOptions::default() };
    let kind = if name.ends_with(".d.ts") { SourceType::d_ts() } else { SourceType::ts() };
    let parsed = Parser::new(allocator, text, kind.with_module(true)).with_options(options).parse();
    check(&parsed.diagnostics, name, text, text).map(|()| parsed.program)
}

/// `text` is what was parsed, and `original` has the same lines as the user wrote them.
fn check(diagnostics: &Diagnostics, name: &str, text: &str, original: &str) -> Result<(), String> {
    let Some(error) = diagnostics.errors().next() else { return Ok(()) };
    let offset = error.labels.iter().map(|label| label.offset() as usize).max().unwrap_or(0);
    let line = text[..text.floor_char_boundary(offset.min(text.trim_end().len()))].matches('\n').count();
    Err(format!("{}\n{}", error.message, frame(name, original, line)))
}

fn frame(name: &str, text: &str, line: usize) -> String {
    let quoted = text.lines().nth(line).unwrap_or_default().trim();
    format!("    at {name}:{}: {}", line + 1, &quoted[..quoted.floor_char_boundary(MAX_QUOTED_BYTES)])
}

impl Sources {
    pub fn module(&self, name: &str, text: &str) -> Result<String, String> {
        self.compile(name, text, text, false)
    }

    /// Also tells whether the command ends in an expression.
    pub fn command(&self, name: &str, text: &str) -> Result<(String, bool), String> {
        let (rewritten, has_value) = command::rewrite(&parse(&Allocator::default(), name, text)?);
        Ok((self.compile(name, &rewritten, text, true)?, has_value))
    }

    fn compile(&self, name: &str, text: &str, original: &str, global: bool) -> Result<String, String> {
        let allocator = Allocator::default();
        let mut program = parse(&allocator, name, text)?;
        let semantic =
            SemanticBuilder::new_compiler().with_enum_eval(true).with_check_syntax_error(true).build(&program);
        check(&semantic.diagnostics, name, text, original)?;
        let scoping = semantic.semantic.into_scoping();
        let transformer = Transformer::new(&allocator, Path::new(name), &TransformOptions::default());
        check(&transformer.build_with_scoping(scoping, &mut program).diagnostics, name, text, original)?;
        for statement in program.body.iter_mut().filter(|_| global) {
            // A later command may declare the same name again.
            if let Statement::VariableDeclaration(declaration) = statement {
                declaration.kind = VariableDeclarationKind::Var;
            }
        }
        let source_map_path = (!name.starts_with(super::imports::PRELUDE)).then(|| name.into());
        let options = CodegenOptions { source_map_path, comments: CommentOptions::disabled(), ..Default::default() };
        let generated = Codegen::new().with_options(options).build(&program);
        if let Some(map) = generated.map {
            let positions =
                map.get_tokens().map(|at| (at.get_dst_line(), at.get_dst_col(), at.get_src_line())).collect();
            self.0.borrow_mut().insert(name.to_owned(), Source { text: original.to_owned(), positions });
        }
        Ok(generated.code)
    }

    pub fn forget(&self, name: &str) {
        self.0.borrow_mut().remove(name);
    }

    /// The frames of a stack trace that lie in compiled files, each with its line of source.
    pub fn locate(&self, stack: &str) -> String {
        let sources = self.0.borrow();
        let locate = |line: &str| {
            let place = line.trim().strip_prefix("at ")?;
            let place = place.split_once(" (").map_or(place, |(_, place)| place.trim_end_matches(')'));
            let mut parts = place.rsplitn(3, ':');
            let [column, line] =
                [parts.next()?, parts.next()?].map(|number| number.parse::<u32>().ok()?.checked_sub(1));
            let (name, at) = (parts.next()?.split('?').next()?, (line?, column.unwrap_or(0)));
            let source = sources.get(name)?;
            let after = source.positions.partition_point(|&(line, column, _)| (line, column) <= at);
            // A position in the indentation belongs to the first token of its line.
            let mut near = source.positions[after.saturating_sub(1)..].iter().take(2);
            let position = near.clone().find(|position| position.0 == at.0).or(near.next())?;
            Some(format!("\n{}", frame(name, &source.text, position.2 as usize)))
        };
        let mut frames: Vec<_> = stack.lines().filter_map(locate).collect();
        frames.dedup();
        frames.into_iter().take(MAX_FRAMES).collect()
    }
}
