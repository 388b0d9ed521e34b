//! Judges a line of `sh` by the lists of `policy.proc`.
//!
//! A part is allowed only as it is written. It is denied or escalated also for what it runs in an ordinary disguise:
//! behind variables, a path, leading options, a wrapper such as `env`, or `sh -c`.

use super::{
    Lists, Verdict,
    lexer::{self, Part, Unreadable},
    pattern::{UNKNOWN, may_match, must_match},
};

/// Programs that run their arguments as a command.
const WRAPPERS: &[&str] = &[
    "builtin", "busybox", "chrt", "command", "doas", "env", "exec", "find", "flock", "ionice", "nice", "nohup",
    "setsid", "stdbuf", "strace", "sudo", "taskset", "time", "timeout", "watch", "xargs",
];
const SHELLS: &[&str] = &["ash", "bash", "dash", "ksh", "sh", "zsh"];

/// These take their arguments as code.
const EVALUATORS: &[&str] = &["alias", "eval", "trap"];

/// The work allowed for finding disguises, which keeps the time linear in the length of the line.
const BUDGET_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 4;

pub fn judge(lists: &Lists, line: &str) -> Verdict {
    let mut judge = Judge { lists, budget_bytes: BUDGET_BYTES + 4 * line.len() };
    match lexer::parts(line) {
        Ok(parts) => parts.iter().map(|part| judge.part(part)).fold(Verdict::Allow, Verdict::and),
        Err(what) => judge.unreadable(what),
    }
}

struct Judge<'a> {
    lists: &'a Lists,
    budget_bytes: usize,
}

fn shown(text: &str) -> String {
    text[..text.floor_char_boundary(200)].replace(UNKNOWN, "…")
}

fn text_of(part: &Part) -> String {
    match part {
        Part::Command { assignments, words } => [&assignments[..], words].concat().join(" "),
        Part::Write(path) => format!("> {path}"),
    }
}

impl Judge<'_> {
    fn unreadable(&self, what: &str) -> Verdict {
        let reason = format!("the line cannot be judged, because it has {what}");
        if self.lists.escalate.is_empty() { Verdict::Deny { reason } } else { Verdict::Escalate { rule: reason } }
    }

    fn part(&mut self, part: &Part) -> Verdict {
        let text = text_of(part);
        let mut forms = vec![text.clone()];
        let restricted = !self.lists.deny.is_empty() || !self.lists.escalate.is_empty();
        let unmasked = if restricted { self.unmask(part, 0, &mut forms) } else { Ok(()) };
        let find = |patterns: &[String], test: fn(&str, &str) -> bool| {
            patterns.iter().find(|pattern| forms.iter().any(|form| test(pattern, form))).cloned()
        };
        let allowed = self.lists.allow.iter().any(|pattern| must_match(pattern, &text));
        let escalated = find(&self.lists.escalate, must_match);
        if let Some(rule) = find(&self.lists.deny, must_match) {
            Verdict::Deny { reason: format!("`{}` matches `{rule}` in policy.proc.deny", shown(&text)) }
        } else if !allowed
            && !self.lists.escalate.iter().any(|pattern| must_match(pattern, &text))
            && !self.is_prefixed(part)
        {
            Verdict::Deny { reason: format!("`{}` matches nothing in policy.proc.allow", shown(&text)) }
        } else if let Some(rule) = escalated {
            Verdict::Escalate { rule }
        } else if let Err(what) = unmasked {
            self.unreadable(what)
        } else if let Some(rule) = find(&self.lists.deny, may_match).or_else(|| find(&self.lists.escalate, may_match)) {
            self.unreadable(&format!("an expansion that could make `{}` match `{rule}`", shown(&text)))
        } else {
            Verdict::Allow
        }
    }

    /// Whether only variables stand before a command that a person may approve.
    fn is_prefixed(&self, part: &Part) -> bool {
        let Part::Command { words, .. } = part else { return false };
        self.lists.escalate.iter().any(|pattern| must_match(pattern, &words.join(" ")))
    }

    fn add(&mut self, program: &str, arguments: &[String], forms: &mut Vec<String>) -> Result<(), Unreadable> {
        let form = arguments.iter().fold(program.to_owned(), |form, argument| form + " " + argument);
        self.budget_bytes = self.budget_bytes.checked_sub(form.len() + 1).ok_or("too many wrapped commands")?;
        forms.push(form);
        Ok(())
    }

    /// Collects the commands that a part may amount to.
    fn unmask(&mut self, part: &Part, depth: usize, forms: &mut Vec<String>) -> Result<(), Unreadable> {
        let Part::Command { words, .. } = part else { return Ok(()) };
        let Some(first) = words.first() else { return Ok(()) };
        let program = |word: &'_ str| word.rsplit('/').next().unwrap_or_default().to_owned();
        self.add(first, &words[1..], forms)?;
        let wrapper = program(first);
        let starts = (0..words.len()).filter(|start| match wrapper.as_str() {
            _ if *start == 0 => true,
            "find" => ["-exec", "-execdir", "-ok", "-okdir"].contains(&words[start - 1].as_str()),
            wrapper => WRAPPERS.contains(&wrapper) && may_start(&words[..*start]),
        });
        for start in starts {
            let (name, arguments) = (program(&words[start]), &words[start + 1..]);
            // `git -C sub push` is `git push`.
            for skipped in (0..=arguments.len()).take_while(|count| are_options(&arguments[..*count])) {
                self.add(&name, &arguments[skipped..], forms)?;
            }
            let code = match name.as_str() {
                name if EVALUATORS.contains(&name) => {
                    arguments.join(" ").replacen('=', " ; ", usize::from(name == "alias"))
                }
                name if SHELLS.contains(&name) => shell_code(arguments)?,
                _ => continue,
            };
            if depth == MAX_DEPTH || code.contains(UNKNOWN) {
                return Err("code that is put together as it runs");
            }
            for inner in lexer::parts(&code)? {
                forms.push(text_of(&inner));
                self.unmask(&inner, depth + 1, forms)?;
            }
        }
        Ok(())
    }
}

/// Whether the last word is an option, or could be the value of one.
fn are_options(words: &[String]) -> bool {
    words.is_empty() || words.iter().rev().take(2).any(|word| word.starts_with('-'))
}

/// Whether a wrapped command could begin after these words: the last is a wrapper, or something that a wrapper takes.
fn may_start(before: &[String]) -> bool {
    let takes_operand = before.iter().rev().take(2).any(|word| word == "flock");
    before.last().is_some_and(|last| {
        WRAPPERS.contains(&last.rsplit('/').next().unwrap_or_default())
            || lexer::is_assignment(last)
            || last.starts_with(|c: char| c.is_ascii_digit() || c == UNKNOWN)
    }) || takes_operand
        || are_options(before)
}

/// The code that a shell is given with `-c`, or the script that it is told to run.
fn shell_code(arguments: &[String]) -> Result<String, Unreadable> {
    let is_code_flag = |word: &String| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    let after_flag = arguments.iter().position(is_code_flag).map_or(arguments, |at| &arguments[at + 1..]);
    after_flag
        .iter()
        .find(|word| !word.starts_with('-'))
        .cloned()
        .ok_or("a shell that reads its commands from its input")
}
