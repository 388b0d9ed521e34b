use std::process::{Command, Stdio};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use super::{lexer::Part, *};

fn policy(json: Value) -> Policy {
    serde_json::from_value(json).unwrap()
}

#[track_caller]
fn expect(rule: &Value, wanted: &str, lines: &[&str]) {
    let permissions = Permissions::from(policy(json!({ "proc": rule })));
    for line in lines {
        let verdict = permissions.judge(Action::Proc(line));
        assert!(format!("{verdict:?}").starts_with(wanted), "{line:?} got {verdict:?}");
    }
}

#[test]
fn every_part_of_a_compound_command_is_judged() {
    let rule = json!({ "allow": ["cd *", "ls *", "cat *"] });
    let joined = ["&&", "||", ";", "|", "&", "\n", "\n\\\n"].map(|operator| format!("cd sub {operator} touch m"));
    expect(&rule, "Deny", &joined.each_ref().map(String::as_str));
    let hidden =
        ["cd $(touch m)", "cd \"$(touch m)\"", "cd `touch m`", "(touch m)", "ls # c\ntouch m", "cd $\\\n(touch m)"];
    expect(&rule, "Deny", &hidden);
    expect(
        &rule,
        "Deny",
        &["cat <<E\n$(touch m)\nE", "cat a > b", "PATH=. ls", "./ls", "$X a", "ls() { cd a; }", "lsof"],
    );
}

#[test]
fn everyday_forms_of_allowed_commands_pass() {
    let rule = json!({ "allow": ["git *", "ls *", "cat *", "> out/*"], "deny": ["git push *"] });
    let lines = [
        "git",
        "git log 2>&1 | cat",
        "ls *.rs src/[a-c]?.rs ~/x 2>/dev/null",
        "git commit -m 'a; rm b && $(c)' -m \"d | e\"",
        "(ls \"$HOME\" && ls) ; git \\\n status # touch m",
        "cat > out/a <<'E'\n$(touch m)\nE\nls",
        "for f in *.rs; do cat \"$f\"; done",
        "if ls a; then cat $(ls); fi",
        "git log --grep push",
    ];
    expect(&rule, "Allow", &lines);
}

#[test]
fn a_denied_command_stays_denied_in_disguise() {
    let lines = [
        "/bin/rm x",
        "A=1 rm x",
        "env -i A=1 rm x",
        "sudo -u me nice -n 3 rm x",
        "timeout 5 rm x",
        "ls | xargs rm",
        "find . -exec rm {} +",
        "sh -c 'ls; rm x'",
        "env bash -lc \"rm x\"",
        "eval rm x",
        "\\rm x",
        "'r'm x",
        "! rm x",
        "{ rm x; }",
        "r\\\nm x",
        "2>/dev/null rm x",
        "command rm x",
        "git -C sub push",
        "git  'push'",
        "git $VERB",
        "echo rm x | sh",
        "/bin/r? x",
    ];
    let rule = json!({ "allow": ["*"], "deny": ["rm *", "git push *"] });
    expect(&rule, "Deny", &lines);
    expect(&rule, "Allow", &["echo rm x", "git rm x", "timeout 5 cat *.rs", "sh test.sh", "rmdir x"]);
}

#[test]
fn the_strictest_verdict_wins_and_what_cannot_be_read_is_escalated() {
    let rule = json!({ "allow": ["git *"], "escalate": ["git push *", "make *"], "deny": ["rm *"] });
    expect(
        &rule,
        "Escalate",
        &["git add . && git push", "git -C sub push", "A=1 make", "git log `git x`", "git $VERB"],
    );
    expect(&rule, "Deny", &["git push; rm x", "git push; touch m"]);
    expect(&json!(true), "Allow", &["`(((("]);
    expect(&json!("escalate"), "Escalate", &["ls"]);
}

#[test]
fn a_narrowing_takes_away_and_never_adds() {
    let own = Permissions::from(policy(json!({ "proc": true, "tools": { "git": { "allow": ["log"] } } })));
    let narrowed = own.narrowed([policy(json!({ "proc": { "allow": ["cat *"] }, "network": true }))]);
    let allowed = |action| narrowed.judge(action) == Verdict::Allow;
    assert!(allowed(Action::Proc("cat a")) && allowed(Action::Tool { module: "git", function: "log" }));
    assert!(!allowed(Action::Proc("touch a")) && !allowed(Action::Tool { module: "git", function: "push" }));
    assert!(!allowed(Action::Network("localhost")) && !narrowed.commands_have_network());
    assert!(!allowed(Action::Tool { module: "other", function: "log" }) && !allowed(Action::Subagent("helper")));
}

#[test]
fn a_mistyped_rule_is_named() {
    let error = serde_json::from_value::<Policy>(json!({ "proc": { "alow": [] } })).unwrap_err();
    assert!(error.to_string().contains("unknown field `alow`"), "{error}");
}

#[test]
fn long_and_deep_lines_are_refused_without_a_crash() {
    let lines = ["( ".repeat(100_000), "env ".repeat(100_000) + "rm x", "$(".repeat(100_000)];
    expect(&json!({ "allow": ["*"], "deny": ["rm *"] }), "Deny", &lines.each_ref().map(String::as_str));
}

const PIECES: &[&str] = &[
    "yea ", "yea ", "yea ", "; yea ", "nay", " nay ", " ", "\n", "\\\n", "\\", "'", "\"", ";", "&&", "|", "(", ")",
    "$(", "$", "#", "<<E", "<<'E'", "\nE\n", "{ ", "}", "x=", "2>&1", "<", "`", "! ", "é",
];

proptest! {
    #![proptest_config(Config { cases: 20_000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    /// The real `sh` is the oracle: where the lexer sees nothing but `yea`, the shell must run nothing else.
    #[test]
    fn the_shell_runs_no_command_that_the_lexer_missed(pieces in prop::collection::vec(prop::sample::select(PIECES), 1..9)) {
        let line = format!("yea {}", pieces.concat());
        let is_yea = |part: &Part| matches!(part, Part::Command { words, .. } if words.first().is_some_and(|w| w == "yea"));
        let tricky = line.contains("nay") && line.contains(['\n', ';', '(', '|', '&']);
        if tricky && lexer::parts(&line).is_ok_and(|parts| parts.iter().all(is_yea)) {
            let script = format!("exec 7>&1 >/dev/null; yea() {{ :; }}; nay() {{ echo ran >&7; }}\n{line}");
            let shell = Command::new("/bin/sh").args(["-c", &script]).env("PATH", "/nonexistent").stdin(Stdio::null()).output();
            prop_assert!(shell.unwrap().stdout.is_empty(), "{line:?}");
        }
    }
}
