//! Patterns in which `*` matches anything, against text of which some parts are not known until it runs.

/// Stands for the result of an expansion. No command can contain it.
pub const UNKNOWN: char = '\0';

/// Whether the text matches whatever its unknown parts turn out to be.
pub fn must_match(pattern: &str, text: &str) -> bool {
    matches(pattern, text, false)
}

/// Whether some value of the unknown parts makes the text match.
pub fn may_match(pattern: &str, text: &str) -> bool {
    matches(pattern, text, true)
}

fn matches(pattern: &str, text: &str, hopeful: bool) -> bool {
    let pattern = pattern.split_whitespace().collect::<Vec<_>>().join(" ");
    // `git *` also matches bare `git`.
    let mut forms = [Some(pattern.as_str()), pattern.strip_suffix(" *")].into_iter().flatten();
    forms.any(|form| overlap(form.as_bytes(), text.as_bytes(), hopeful))
}

fn overlap(pattern: &[u8], text: &[u8], hopeful: bool) -> bool {
    // Whether the text so far can match each length of the pattern.
    let mut reached: Vec<bool> =
        (0..=pattern.len()).map(|end| pattern[..end].iter().all(|byte| *byte == b'*')).collect();
    for &byte in text {
        let wild = hopeful && byte == UNKNOWN as u8;
        let mut diagonal = reached[0];
        reached[0] &= wild;
        for (index, &wanted) in pattern.iter().enumerate() {
            let above = reached[index + 1];
            reached[index + 1] =
                if wanted == b'*' || wild { above || reached[index] } else { diagonal && wanted == byte };
            diagonal = above;
        }
        if !reached.contains(&true) {
            return false;
        }
    }
    reached[pattern.len()]
}
