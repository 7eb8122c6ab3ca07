//! The control stream, which broadcasts notices of changes to any number of readers. A slow reader never blocks a
//! writer.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::broadcast;
use tokio::sync::broadcast::error::RecvError;

/// How many events a reader may fall behind. A reader that falls further behind misses events, and is told how
/// many.
const BACKLOG: usize = 1024;

#[derive(Clone, Debug)]
pub struct Event {
    pub kind: Arc<str>,
    /// The payload, as one line of JSON.
    pub data: Arc<str>,
}

impl Event {
    pub fn new(kind: &str, data: &impl Serialize) -> Self {
        Self { kind: kind.into(), data: serde_json::to_string(data).expect("an event is plain data").into() }
    }
}

/// The sending side of the control stream.
#[derive(Clone, Debug)]
pub struct Events(broadcast::Sender<Event>);

impl Default for Events {
    fn default() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }
}

impl Events {
    pub fn announce(&self, kind: &str, data: &impl Serialize) {
        // Sending fails only when there are no readers, which is not an error.
        let _ = self.0.send(Event::new(kind, data));
    }

    /// Subscribes to the events that are announced from now on.
    pub fn follow(&self) -> Subscriber {
        Subscriber(self.0.subscribe())
    }
}

pub struct Subscriber(broadcast::Receiver<Event>);

impl Subscriber {
    /// Waits for the next event. If the reader has fallen behind, it skips to the present, and the error is the
    /// number of events that it missed.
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
