//! The signatures and doc comments of a module's exports, as its author wrote them.

use oxc::{
    allocator::Allocator,
    ast::ast::{Declaration, Expression, Function, Program, Statement},
    span::{GetSpan, Span},
};

use super::{
    compile,
    protocol::{Export, Manifest},
};

/// Lists what the module declares at its top level and exports there. Which of it can be called shows when it runs.
pub fn read(name: &str, text: &str) -> Result<Manifest, String> {
    let allocator = Allocator::default();
    let program = compile::parse(&allocator, name, text)?;
    let (mut exports, mut used) = (Vec::new(), Vec::new());
    for statement in &program.body {
        let Statement::ExportDeclaration(export) = statement else { continue };
        let comment = doc_comment(&program, export.span.start);
        used.extend(comment);
        let jsdoc = comment.map(|span| prose(span.source_text(text)));
        for (name, declaration) in signatures(&export.declaration, text) {
            exports.push(Export { name, declaration, jsdoc: jsdoc.clone(), ..Export::default() });
        }
    }
    let start = program.body.first().map_or(u32::MAX, |statement| statement.span().start);
    let opening = program.comments.iter().find(|comment| comment.is_jsdoc() && comment.span.end <= start);
    let description = opening.filter(|comment| !used.contains(&comment.span));
    Ok(Manifest { description: description.map(|comment| prose(comment.span.source_text(text))), exports })
}

/// The doc comment that ends on the line before `start`, or on the same one.
fn doc_comment(program: &Program<'_>, start: u32) -> Option<Span> {
    let before = program.comments.partition_point(|comment| comment.span.end <= start);
    let comment = program.comments[..before].last().filter(|comment| comment.is_jsdoc())?;
    let gap = Span::new(comment.span.end, start).source_text(program.source_text);
    (gap.trim().is_empty() && gap.matches('\n').count() <= 1).then_some(comment.span)
}

fn prose(comment: &str) -> String {
    let lines = comment.trim_start_matches("/**").trim_end_matches("*/").lines();
    lines.map(|line| line.trim().trim_start_matches('*').trim()).collect::<Vec<_>>().join("\n").trim().to_owned()
}

fn signatures(declaration: &Declaration<'_>, text: &str) -> Vec<(String, String)> {
    let part = |span: Option<Span>| span.map_or("", |span| span.source_text(text));
    let signature = |name: &str, parts: [Option<Span>; 3]| {
        (name.to_owned(), format!("function {name}{}", parts.map(part).concat().replace("\r\n", "\n")))
    };
    let parts = |f: &Function<'_>| {
        [f.type_parameters.as_ref().map(|t| t.span), Some(f.params.span), f.return_type.as_ref().map(|t| t.span)]
    };
    let whole = |name: &str| vec![(name.to_owned(), declaration.span().source_text(text).replace("\r\n", "\n"))];
    match declaration {
        Declaration::FunctionDeclaration(f) => f.id.iter().map(|id| signature(&id.name, parts(f))).collect(),
        Declaration::TSInterfaceDeclaration(interface) => whole(&interface.id.name),
        Declaration::TSTypeAliasDeclaration(alias) => whole(&alias.id.name),
        Declaration::VariableDeclaration(variables) => (variables.declarations.iter())
            .filter_map(|variable| {
                let name = variable.id.get_binding_identifier()?.name.as_str();
                Some(match &variable.init {
                    Some(Expression::FunctionExpression(f)) => signature(name, parts(f)),
                    Some(Expression::ArrowFunctionExpression(f)) if part(Some(f.params.span)).starts_with('(') => {
                        let generics = f.type_parameters.as_ref().map(|t| t.span);
                        signature(name, [generics, Some(f.params.span), f.return_type.as_ref().map(|t| t.span)])
                    }
                    _ => (
                        name.to_owned(),
                        format!("const {name}{}", part(variable.type_annotation.as_ref().map(|t| t.span))),
                    ),
                })
            })
            .collect(),
        _ => Vec::new(),
    }
}
