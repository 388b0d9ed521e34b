//! Turns what a model wrote into a global script whose declarations last. Every line keeps its number.

use oxc::{
    ast::ast::{ImportDeclaration, ImportDeclarationSpecifier, Program, Statement},
    span::{GetSpan, Span},
};

/// Also tells whether the last statement has a value to show.
pub fn rewrite(program: &Program<'_>) -> (String, bool) {
    let text = program.source_text;
    let mut edits = Vec::new();
    let mut has_value = !program.directives.is_empty();
    for (index, statement) in program.body.iter().enumerate() {
        let span = statement.span();
        has_value = matches!(statement, Statement::ExpressionStatement(_));
        match statement {
            Statement::ImportDeclaration(import) => edits.push((span, dynamic_import(import, text))),
            Statement::ExportDeclaration(export) => {
                edits.push((Span::new(span.start, export.declaration.span().start), String::new()));
            }
            Statement::ClassDeclaration(class) if !class.declare && !class.r#abstract => {
                let name = class.id.as_ref().map(|id| id.name.as_str()).unwrap_or_default();
                edits
                    .extend([(Span::empty(span.start), format!("var {name} = ")), (Span::empty(span.end), ";".into())]);
            }
            // As a `var`, it would otherwise keep the value that an earlier command gave it.
            Statement::VariableDeclaration(declaration) if !declaration.declare && !declaration.kind.is_var() => {
                let empty = declaration.declarations.iter().filter(|one| one.init.is_none() && !one.definite);
                edits.extend(empty.map(|one| (Span::empty(one.span.end), " = undefined".into())));
            }
            Statement::ReturnStatement(last) if index + 1 == program.body.len() => {
                let value = last.argument.as_ref().map_or("undefined", |value| value.span().source_text(text));
                edits.push((span, format!(";({value})")));
                has_value = true;
            }
            _ => {}
        }
    }
    let (mut rewritten, mut done) = (String::new(), 0);
    for (span, replacement) in edits {
        let lost_lines = span.source_text(text).matches('\n').count().saturating_sub(replacement.matches('\n').count());
        rewritten.extend([&text[done..span.start as usize], &replacement, &"\n".repeat(lost_lines)]);
        done = span.end as usize;
    }
    (rewritten + &text[done..], has_value)
}

fn dynamic_import(import: &ImportDeclaration<'_>, text: &str) -> String {
    if import.import_kind.is_type() {
        return ";".to_owned();
    }
    let module = format!("await import({})", import.source.span.source_text(text));
    let bindings = import.specifiers.iter().flatten().map(|specifier| match specifier {
        ImportDeclarationSpecifier::ImportSpecifier(named) => {
            format!("var {{ {}: {} }} = {module};", named.imported.span().source_text(text), named.local.name)
        }
        ImportDeclarationSpecifier::ImportDefaultSpecifier(default) => {
            format!("var {{ default: {} }} = {module};", default.local.name)
        }
        ImportDeclarationSpecifier::ImportNamespaceSpecifier(all) => format!("var {} = {module};", all.local.name),
    });
    format!(";{module};{}", bindings.collect::<String>())
}
