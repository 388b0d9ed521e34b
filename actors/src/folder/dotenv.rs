//! `.env`, in the usual dotenv syntax. Nothing in it is expanded.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{DOTENV_FILE, FolderError};

/// An agent's secrets. It prints their names alone, but its JSON form holds their values.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Dotenv(BTreeMap<String, String>);

impl fmt::Debug for Dotenv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Dotenv {
    /// Takes text whose line ends are `\n`. Of two lines for one name, the later wins, as in a shell.
    pub fn parse(text: &str) -> Result<Self, FolderError> {
        let (mut variables, mut rest) = (BTreeMap::new(), text.trim_start());
        while !rest.is_empty() {
            let offset = text.len() - rest.len();
            if rest.starts_with('#') {
                take_line(&mut rest);
            } else {
                let at_line = |problem| FolderError::new(DOTENV_FILE, problem).at(text.as_bytes(), offset);
                let (name, value) = assignment(&mut rest).map_err(at_line)?;
                variables.insert(name.to_owned(), value);
            }
            rest = rest.trim_start();
        }
        Ok(Self(variables))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn take_line<'a>(rest: &mut &'a str) -> &'a str {
    let line;
    (line, *rest) = rest.split_once('\n').unwrap_or((rest, ""));
    line
}

fn is_blank(c: char) -> bool {
    c.is_whitespace() && c != '\n'
}

/// Its errors quote nothing: a line that cannot be read may be all secret.
fn assignment<'a>(rest: &mut &'a str) -> Result<(&'a str, String), &'static str> {
    let equals = rest.find(['=', '\n']).filter(|at| rest[*at..].starts_with('=')).ok_or("expected NAME=value")?;
    let name = rest[..equals].trim_end();
    let name = name.strip_prefix("export").filter(|name| name.starts_with(is_blank)).unwrap_or(name).trim_start();
    let is_name = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    if !is_name {
        return Err("a name has only ASCII letters, digits and `_`, and does not start with a digit");
    }
    *rest = &rest[equals + 1..];
    let value = match rest.trim_start_matches(is_blank).chars().next() {
        Some(quote @ ('"' | '\'' | '`')) => {
            *rest = &rest.trim_start_matches(is_blank)[1..];
            let value = quoted(rest, quote)?;
            if !before_comment(take_line(rest)).is_empty() {
                return Err("there is text after the closing quote");
            }
            value
        }
        Some('“' | '”' | '‘' | '’') => return Err("the value starts with a curly quote; use a straight one"),
        _ => before_comment(take_line(rest)).to_owned(),
    };
    Ok((name, value))
}

/// A `#` starts a comment only after a blank, so that `x#y` stays whole.
fn before_comment(line: &str) -> &str {
    let comment = line.match_indices('#').find(|(at, _)| line[..*at].ends_with(is_blank));
    line[..comment.map_or(line.len(), |(at, _)| at)].trim()
}

/// Reads up to the closing quote, across lines. Only double quotes have escapes.
fn quoted(rest: &mut &str, quote: char) -> Result<String, &'static str> {
    let (mut value, mut chars) = (String::new(), rest.chars());
    loop {
        match chars.next().ok_or("a quote is never closed")? {
            c if c == quote => break,
            '\\' if quote == '"' => match chars.next().ok_or("a quote is never closed")? {
                'n' => value.push('\n'),
                'r' => value.push('\r'),
                c @ ('"' | '\\') => value.push(c),
                other => value.extend(['\\', other]),
            },
            c => value.push(c),
        }
    }
    *rest = chars.as_str();
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_is_silently_changed() {
        let cases = [
            ("x#y", "x#y"),
            ("#y", "#y"),
            ("p$q${R}", "p$q${R}"),
            ("a=b==", "a=b=="),
            ("v # note", "v"),
            (" # note", ""),
            ("  two words\t", "two words"),
            (r"C:\new\table", r"C:\new\table"),
            (r"'a\n # b' # note", r"a\n # b"),
            (r#""a\n\"b\" \d""#, "a\n\"b\" \\d"),
            ("\"two\nlines\"", "two\nlines"),
            ("it's", "it's"),
            ("café", "café"),
        ];
        for (written, meant) in cases {
            let dotenv = Dotenv::parse(&format!("# note\n\n  export A = 1\nexported={written}\nZ=2")).unwrap();
            assert_eq!(dotenv.iter().collect::<Vec<_>>(), [("A", "1"), ("Z", "2"), ("exported", meant)]);
        }
    }

    #[test]
    fn an_error_gives_the_line_and_never_the_value() {
        for bad in ["hunter2", "B='hunter2", "B=\"hunter2\" x", "my hunter2=x", "=hunter2", "B=“hunter2”"] {
            let error = Dotenv::parse(&format!("A=\"1\n\"\n{bad}\n")).unwrap_err().to_string();
            assert!(error.starts_with(".env, line 3: ") && !error.contains("hunter2"), "{error}");
        }
    }
}
