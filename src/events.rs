//! The control stream: what changed, for whoever listens. A slow reader never holds up a writer.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::broadcast;
use tokio::sync::broadcast::error::RecvError;

/// How far a reader may fall behind before it misses events, and is told so.
const BACKLOG: usize = 1024;

#[derive(Clone, Debug)]
pub struct Event {
    pub kind: Arc<str>,
    /// JSON, on one line.
    pub data: Arc<str>,
}

impl Event {
    pub fn new(kind: &str, data: &impl Serialize) -> Self {
        Self { kind: kind.into(), data: serde_json::to_string(data).expect("an event is plain data").into() }
    }
}

#[derive(Clone, Debug)]
pub struct Events(broadcast::Sender<Event>);

impl Default for Events {
    fn default() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }
}

impl Events {
    pub fn announce(&self, kind: &str, data: &impl Serialize) {
        // It is no error that nobody listens.
        let _ = self.0.send(Event::new(kind, data));
    }

    pub fn follow(&self) -> Follower {
        Follower(self.0.subscribe())
    }
}

pub struct Follower(broadcast::Receiver<Event>);

impl Follower {
    /// The error is how many events were missed. The reader then goes on from the present.
    pub async fn next(&mut self) -> Result<Event, u64> {
        match self.0.recv().await {
            Ok(event) => Ok(event),
            Err(RecvError::Lagged(overwritten)) => {
                let missed = overwritten + self.0.len() as u64;
                self.0 = self.0.resubscribe();
                Err(missed)
            }
            Err(RecvError::Closed) => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reader_that_falls_behind_is_told_and_goes_on_from_the_present() {
        let events = Events::default();
        let mut follower = events.follow();
        (0..2000).for_each(|number| events.announce("old", &number));
        assert_eq!(follower.next().await.unwrap_err(), 2000);
        events.announce("new", &0);
        assert_eq!(&*follower.next().await.unwrap().kind, "new");
    }
}
