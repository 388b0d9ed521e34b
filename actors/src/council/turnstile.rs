//! Locks by name, so that publications which have nothing in common commit together.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub(super) struct Turnstile(Mutex<HashMap<String, CancellationToken>>);

pub(super) struct Pass<'a>(&'a Turnstile, String);

impl Turnstile {
    pub async fn pass(&self, name: String) -> Pass<'_> {
        loop {
            let left = {
                let mut inside = self.0.lock();
                let Some(left) = inside.get(&name) else {
                    inside.insert(name.clone(), CancellationToken::new());
                    return Pass(self, name);
                };
                left.clone()
            };
            left.cancelled().await;
        }
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1).inspect(|left| left.cancel());
    }
}
