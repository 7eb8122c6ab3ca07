//! The control stream: what changed, for whoever listens. A slow reader never holds up a writer.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::broadcast;

/// How far a reader may fall behind before it misses events, and is told so.
const BACKLOG: usize = 1024;

#[derive(Clone, Debug)]
pub struct Event {
    pub kind: &'static str,
    /// JSON, on one line.
    pub data: Arc<str>,
}

impl Event {
    pub fn new(kind: &'static str, data: &impl Serialize) -> Self {
        Self { kind, data: serde_json::to_string(data).expect("an event is plain data").into() }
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
    pub fn announce(&self, kind: &'static str, data: &impl Serialize) {
        // It is no error that nobody listens.
        let _ = self.0.send(Event::new(kind, data));
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.0.subscribe()
    }
}
