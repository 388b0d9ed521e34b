use std::time::Duration;

use futures_util::{StreamExt, stream};

use crate::{Answer, Assistant, Cost, Engine, Event, EventStream, Message, Request, StopReason, Usage};

const QUOTED_CHARS: usize = 200;

/// The built-in engine. It needs no key, and says that it is not a model.
#[derive(Clone, Debug)]
pub struct Demo {
    /// The pause between words.
    pub pace: Duration,
}

impl Default for Demo {
    fn default() -> Self {
        Self { pace: Duration::from_millis(30) }
    }
}

impl Engine for Demo {
    fn provider(&self) -> &str {
        "demo"
    }

    fn model(&self) -> &str {
        "demo"
    }

    fn stream(&self, request: Request) -> EventStream {
        let text = reply(&request);
        let words: Vec<_> = text.split_inclusive(' ').map(|word| Event::Text(word.to_owned())).collect();
        let message = Assistant { text, ..Assistant::default() };
        let usage = Usage::settle(&request, &Answer { message, ..Answer::default() });
        let pace = self.pace;
        let words = stream::iter(words).enumerate().then(move |(index, word)| async move {
            if index > 0 {
                tokio::time::sleep(pace).await;
            }
            word
        });
        let end = [Event::Usage(usage), Event::Finish(StopReason::Stop.into())];
        stream::iter([Event::Connected]).chain(words).chain(stream::iter(end)).map(Ok).boxed()
    }

    fn cost(&self, _model: &str, _usage: &Usage) -> Option<Cost> {
        Some(Cost::default())
    }
}

fn reply(request: &Request) -> String {
    let mut lasting = request.messages.iter().rev().skip(request.volatile_messages);
    let said = lasting.find(|message| matches!(***message, Message::User { .. })).map(|message| message.text());
    let said = said.unwrap_or_default();
    let quoted = match said.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{}…", &said[..end]),
        None => said,
    };
    format!(
        "I am Fascicle's demo engine, not a model. You said: \"{quoted}\". Each piece of this answer was synced to \
         disk before you saw it. To talk to a real model, run `fascicle init my-agent` and name one in its agent.toml."
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_says_that_it_is_not_a_model_and_quotes_a_bounded_part() {
        let request = Request::new([Message::user("é".repeat(5000))]);
        let answer = Answer::collect(Demo { pace: Duration::ZERO }.stream(request)).await.unwrap();
        assert!(answer.message.text.contains("not a model"));
        assert_eq!(answer.message.text.matches('é').count(), QUOTED_CHARS);
    }
}
