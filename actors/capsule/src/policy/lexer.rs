//! Splits a line of `sh` into its simple commands. It reads the everyday part of the language, and refuses the rest
//! rather than guess.

use super::pattern::UNKNOWN;

const MAX_DEPTH: usize = 8;

/// Words that only shape the flow of the commands around them.
const FLOW: &[&str] = &["!", "{", "}", "do", "done", "elif", "else", "fi", "if", "then", "until", "while"];
const UNREAD: &[&str] = &["[[", "case", "coproc", "function", "select"];

/// Words have lost their quotes, and hold [`UNKNOWN`] in place of each expansion.
#[derive(Debug, PartialEq)]
pub enum Part {
    Command {
        assignments: Vec<String>,
        words: Vec<String>,
    },
    /// A redirection into a file.
    Write(String),
}

/// What could not be read.
pub type Unreadable = &'static str;

pub fn parts(line: &str) -> Result<Vec<Part>, Unreadable> {
    if line.contains(UNKNOWN) {
        return Err("a NUL character");
    }
    let mut lexer = Lexer { rest: line, parts: Vec::new(), documents: Vec::new() };
    lexer.list(0)?;
    if lexer.documents.is_empty() { Ok(lexer.parts) } else { Err("a here-document with no end") }
}

struct Lexer<'a> {
    rest: &'a str,
    parts: Vec<Part>,
    /// Here-documents whose text starts after the next newline.
    documents: Vec<Document>,
}

struct Document {
    end: String,
    expands: bool,
    strips_tabs: bool,
    depth: usize,
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn is_assignment(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| is_name(name))
}

impl<'a> Lexer<'a> {
    fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    fn take(&mut self) -> Option<char> {
        self.peek().inspect(|c| self.rest = &self.rest[c.len_utf8()..])
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).inspect(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()));
        taken
    }

    fn skip_blanks(&mut self) {
        while self.eat(" ") || self.eat("\t") || self.eat("\\\n") {}
    }

    /// A shell joins continued lines before it looks for operators, so one could hide in the join.
    fn refuse_continuation(&self) -> Result<(), Unreadable> {
        if self.rest.starts_with("\\\n") { Err("a line continued inside an operator") } else { Ok(()) }
    }

    /// Commands up to the end of the line or, inside parentheses, up to the closing one.
    fn list(&mut self, depth: usize) -> Result<(), Unreadable> {
        if depth > MAX_DEPTH {
            return Err("commands nested too deeply");
        }
        loop {
            self.command(depth)?;
            match self.take() {
                None if depth == 0 => return Ok(()),
                Some(')') if depth > 0 && self.documents.iter().all(|document| document.depth < depth) => return Ok(()),
                None | Some(')') => return Err("unbalanced parentheses"),
                Some('\n') => self.skip_documents(depth)?,
                _ => {}
            }
        }
    }

    fn command(&mut self, depth: usize) -> Result<(), Unreadable> {
        let (mut assignments, mut words) = (Vec::new(), Vec::<String>::new());
        let (mut at_start, mut is_loop) = (true, false);
        loop {
            self.skip_blanks();
            let after_number = self.rest.strip_prefix(|c: char| c.is_ascii_digit()).unwrap_or(self.rest);
            match self.peek() {
                None | Some(';' | '&' | '|' | '\n' | ')') => break,
                Some('#') => _ = self.take_while(|c| c != '\n'),
                Some('(') if at_start && !self.rest.starts_with("((") => {
                    self.take();
                    self.refuse_continuation()?;
                    self.list(depth + 1)?;
                }
                Some('(') => return Err("a function definition or a stray parenthesis"),
                _ if after_number.starts_with(['<', '>']) => {
                    self.rest = after_number;
                    self.redirection(depth)?;
                    at_start = false;
                }
                _ => {
                    let (word, written) = self.word(depth)?;
                    let written = written.replace("\\\n", "");
                    match written.as_str() {
                        keyword if at_start && FLOW.contains(&keyword) => continue,
                        keyword if at_start && UNREAD.contains(&keyword) => return Err("`case`, or a keyword of bash"),
                        "for" if at_start => is_loop = true,
                        _ if words.is_empty() && is_assignment(&written) => assignments.push(word),
                        _ => words.push(word),
                    }
                    at_start = false;
                }
            }
        }
        match &words[..] {
            // A name in capitals, such as PATH, could change what later commands mean.
            [name, keyword, ..] if is_loop && keyword == "in" && is_name(name) && *name == name.to_lowercase() => {}
            _ if is_loop => return Err("a `for` that is not `for name in words`"),
            [] if assignments.is_empty() => {}
            _ => self.parts.push(Part::Command { assignments, words }),
        }
        Ok(())
    }

    fn redirection(&mut self, depth: usize) -> Result<(), Unreadable> {
        let operators = ["<<-", "<<", "<&", "<>", "<", ">>", ">&", ">|", ">"];
        let operator = operators.into_iter().find(|operator| self.eat(operator)).unwrap_or_default();
        self.refuse_continuation()?;
        self.skip_blanks();
        let (target, written) = self.word(depth)?;
        match operator {
            _ if written.is_empty() || written.starts_with('#') => return Err("a redirection with no target"),
            "<<" | "<<-" if target.contains([UNKNOWN, '\n']) || written.contains('\n') => {
                return Err("a here-document with an unusual end mark");
            }
            "<<" | "<<-" => {
                let expands = !written.contains(['\'', '"', '\\']);
                self.documents.push(Document { end: target, expands, strips_tabs: operator == "<<-", depth });
            }
            "<&" | ">&" if matches!(target.as_bytes(), [b'-' | b'0'..=b'9']) => {}
            "<&" | ">&" => return Err("a redirection to a descriptor that is not a digit"),
            "<" => {}
            _ if ["/dev/null", "/dev/stdout", "/dev/stderr"].contains(&target.as_str()) => {}
            _ => self.parts.push(Part::Write(target)),
        }
        Ok(())
    }

    fn skip_documents(&mut self, depth: usize) -> Result<(), Unreadable> {
        for document in std::mem::take(&mut self.documents) {
            loop {
                if self.rest.is_empty() || document.depth != depth {
                    return Err("a here-document with no end");
                }
                let line = self.take_while(|c| c != '\n');
                self.take();
                if document.end == if document.strips_tabs { line.trim_start_matches('\t') } else { line } {
                    break;
                }
                if document.expands
                    && (line.ends_with('\\') || ["`", "$(", "${", "$["].iter().any(|s| line.contains(s)))
                {
                    return Err("an expansion in a here-document; quote its end mark to keep the text as it is");
                }
            }
        }
        Ok(())
    }

    /// The word's value, and the word as it was written.
    fn word(&mut self, depth: usize) -> Result<(String, &'a str), Unreadable> {
        let (start, mut word, mut quoted) = (self.rest, String::new(), false);
        // Where a `[` or a `{` opened that may yet become a glob or, in bash, a list.
        let (mut bracket, mut brace) = (None, None);
        while let Some(c) = self.peek().filter(|c| quoted || !" \t\n;&|<>()".contains(*c)) {
            self.take();
            match c {
                '"' => quoted = !quoted,
                '`' => return Err("backticks; write $(...)"),
                '$' => word.push(self.expansion(depth, quoted)?),
                '\\' => match self.take().ok_or("a backslash at the end")? {
                    '\n' => {}
                    next if quoted && !"$`\"\\".contains(next) => word.extend(['\\', next]),
                    next => word.push(next),
                },
                _ if quoted => word.push(c),
                '\'' => {
                    word.push_str(self.take_while(|c| c != '\''));
                    self.take().ok_or("an unclosed quote")?;
                }
                '*' | '?' => word.push(UNKNOWN),
                '~' if word.is_empty() => {
                    self.take_while(|c| c.is_ascii_alphanumeric());
                    word.push(UNKNOWN);
                }
                _ => {
                    bracket = bracket.or((c == '[').then_some(word.len()));
                    brace = brace.or((c == '{').then_some(word.len()));
                    let opened = match c {
                        ']' => bracket,
                        '}' => brace.filter(|at| word.len() > at + 1),
                        _ => None,
                    };
                    if let Some(at) = opened {
                        // Whatever follows may belong to a longer class or list.
                        word.truncate(at);
                        word.push(UNKNOWN);
                        (bracket, brace) = (bracket.filter(|open| *open <= at), brace.filter(|open| *open <= at));
                    } else {
                        word.push(c);
                    }
                }
            }
        }
        if quoted { Err("an unclosed quote") } else { Ok((word, &start[..start.len() - self.rest.len()])) }
    }

    /// What follows a `$`.
    fn expansion(&mut self, depth: usize, quoted: bool) -> Result<char, Unreadable> {
        let name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        self.refuse_continuation()?;
        match self.peek() {
            _ if self.rest.starts_with("((") || self.rest.starts_with('[') => return Err("arithmetic"),
            Some('\'' | '"') if !quoted => return Err("$'...' quoting"),
            Some('(') => {
                self.take();
                self.refuse_continuation()?;
                self.list(depth + 1)?;
            }
            Some('{') => {
                self.take();
                if self.take_while(name).is_empty() || !self.eat("}") {
                    return Err("a ${...} that is more than a name");
                }
            }
            Some(c) if "@*#?$!-".contains(c) || c.is_ascii_digit() => _ = self.take(),
            Some(c) if name(c) => {
                self.take_while(name);
                self.refuse_continuation()?;
            }
            _ => return Ok('$'),
        }
        Ok(UNKNOWN)
    }
}
