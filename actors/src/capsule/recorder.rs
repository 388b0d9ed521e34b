//! Output on its way into the log: masked, capped and paced.

use std::time::Duration;

use fascicle_capsule::{Cap, Excerpt, Masker, Secrets, Stream};

/// After this many entries, small pieces of output are left to gather in their pipe.
const PROMPT_ENTRIES: usize = 16;
const GATHERING: Duration = Duration::from_millis(10);
const SMALL_BYTES: usize = 4096;

pub(super) struct Recorder {
    maskers: [Masker; 2],
    cap: Cap,
    /// Both streams, masked, past the cap too.
    excerpt: Excerpt,
    entries: usize,
}

impl Recorder {
    pub fn new(secrets: &Secrets, log_bytes: usize, excerpt_bytes: usize) -> Self {
        let maskers = [secrets.masker(), secrets.masker()];
        Self { maskers, cap: Cap::new(log_bytes), excerpt: Excerpt::new(excerpt_bytes), entries: 0 }
    }

    /// What to log now, if anything.
    pub fn push(&mut self, stream: Stream, text: &str) -> Option<String> {
        let masked = self.maskers[stream as usize].push(text);
        self.admit(masked)
    }

    /// What was held back in case it began a secret.
    pub fn finish(&mut self) -> Vec<(Stream, String)> {
        let rest = |stream: Stream| {
            let masked = self.maskers[stream as usize].finish();
            Some((stream, self.admit(masked)?))
        };
        [Stream::Stdout, Stream::Stderr].into_iter().filter_map(rest).collect()
    }

    pub fn excerpt(&self) -> String {
        self.excerpt.clone().finish()
    }

    fn admit(&mut self, masked: String) -> Option<String> {
        self.excerpt.push(&masked);
        self.cap.admit(masked).inspect(|_| self.entries += 1)
    }

    /// Keeps a program that writes a few bytes at a time from making an entry of each.
    pub fn pace(&self, logged_bytes: usize) -> impl Future<Output = ()> + use<> {
        let gathers = self.entries > PROMPT_ENTRIES && (1..SMALL_BYTES).contains(&logged_bytes);
        async move {
            if gathers {
                tokio::time::sleep(GATHERING).await;
            }
        }
    }
}
