//! An actor's state: one JSON value per key, saved atomically with the events that the actor sends.
//!
//! A save names the version that the app read and the fence of the app's turn. The save is refused if either is
//! stale. [`crate::mailbox`] grants the turns.

mod turn;

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};
pub use turn::{CommitTurn, WasCommitted};

use crate::config::Name;
use crate::json::RawJson;
use crate::problem::Code;
use crate::queue::{IncomingEvent, Publish};
use crate::ring::Position;
use crate::roster::{self, KeyFence};
use crate::session;
use crate::store::{
    ApplyContext, ApplyError, Command, CommandResult, Machines, Query, Rows, RowsMut, Table, refusable,
    register_commands, set_timer,
};
use crate::units::Span;

/// The saved states, keyed by actor and key.
const STATES: Table<State> = Table::new("actor/");
/// The highest version of any deleted state, keyed by actor. A new state starts above this version, so a key never
/// has the same version twice.
const DELETED: Table<u64> = Table::new("actor-deleted/");
/// The fence of each recently deleted state, keyed by actor and key. The fence is kept for [`LAST_FENCE_RETENTION`], so
/// that a late save from an earlier turn is still refused.
const LAST_FENCES: Table<u64> = Table::new("actor-fence/");
const LAST_FENCE_RETENTION: Span = Span::seconds(3600);
pub const MAX_STATE_SIZE: usize = 1 << 20;

/// An actor's saved value, with the version and the fence of its latest save. Version 0 means that nothing is saved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub state: RawJson,
    pub version: u64,
    pub fence: u64,
    /// The id of the turn that committed this state, if a turn did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<u64>,
    /// The session that may answer reads of this state from its memory. No write from outside a turn is accepted until
    /// that session has stopped doing so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cached_by: Option<u64>,
}

/// Why a write was put off: a node may have this version of the state in its cache. The writer must ask that node to stop
/// caching the key, and then write again with this version as `uncached`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Cached {
    pub node: String,
    pub session: u64,
    pub version: u64,
}

/// The reply to a write from outside a turn.
pub type WriteResult<T> = CommandResult<Result<T, Cached>>;

/// The name of one actor's key. As a query, an address reads the key's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub actor: Name,
    pub key: String,
}

/// Saves a state and publishes the actor's events. Either both happen or neither does.
#[derive(Debug, Serialize, Deserialize)]
pub struct Save {
    pub address: Address,
    /// The new value, with the version that the app read and the fence of the app's turn.
    pub state: State,
    /// The events to publish, by queue.
    pub send: BTreeMap<Name, Vec<IncomingEvent>>,
    /// The `traceparent` to attach to the events.
    pub trace: Option<String>,
    /// A version that is known to be in no node's cache.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uncached: Option<u64>,
}

/// Saves the states that an app has returned for the keys that it released. Each state has its key's fence, and replaces
/// whatever version is saved. The sender has stopped caching these keys.
#[derive(Debug, Serialize, Deserialize)]
pub struct SaveReleased {
    pub actor: Name,
    pub states: Vec<(String, RawJson, u64)>,
}

/// Deletes a state. The version and the fence are checked as for a save, if they are given.
#[derive(Debug, Serialize, Deserialize)]
pub struct Erase {
    pub address: Address,
    pub version: Option<u64>,
    pub fence: Option<u64>,
    /// A version that is known to be in no node's cache.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uncached: Option<u64>,
}

/// Lists the keys of one actor that have a saved state, starting at `from`.
#[derive(Serialize, Deserialize)]
pub struct Keys {
    pub actor: Name,
    pub from: String,
    pub limit: usize,
}

pub fn register(machines: &mut Machines) {
    register_commands!(machines, Save, SaveReleased, CommitTurn, WasCommitted, Erase, ForgetFence);
    machines
        .query(|address: Address, rows, _| address.load(rows))
        .query(|Keys { actor, from, limit }, rows, _| STATES.below::<State>(actor).keys(rows, from, limit));
}

impl Query for Address {
    const NAME: &'static str = "actor_state";
    type Answer = State;
}

impl Query for Keys {
    const NAME: &'static str = "actor_keys";
    type Answer = Vec<String>;
}

impl Command for Save {
    const NAME: &'static str = "save_actor";
    /// The new version.
    type Reply = WriteResult<u64>;

    fn adds_data(&self) -> bool {
        true
    }

    fn flow(&self) -> &str {
        self.address.actor.as_str()
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let Self { address, state, send, trace, uncached } = self;
        refusable(|| {
            let checked = address.check(rows, context, Some(state.version), Some(state.fence))?;
            if let Some(cached) = checked.cached(rows, uncached)? {
                return Ok(Err(cached));
            }
            let sends =
                send.into_iter().map(|(queue, events)| Publish { queue, events, trace: trace.clone() });
            checked.save(rows, context, state, sends.collect()).map(Ok)
        })
    }
}

impl Command for SaveReleased {
    const NAME: &'static str = "save_released";
    /// How many of the states were refused, because their fences are stale.
    type Reply = u64;

    // `adds_data` stays false. On a low disk, refusing these states would lose what the app has already acknowledged.

    fn flow(&self) -> &str {
        self.actor.as_str()
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<u64> {
        let mut refused = 0;
        for (key, state, fence) in self.states {
            let address = Address { actor: self.actor.clone(), key };
            let save = || {
                let checked = address.check(rows, context, None, Some(fence))?;
                checked.save(rows, context, State { state, fence, ..State::default() }, Vec::new())
            };
            refused += u64::from(refusable(save)?.is_err());
        }
        Ok(refused)
    }
}

impl Command for Erase {
    const NAME: &'static str = "erase_actor";
    type Reply = WriteResult<()>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let Self { address, version, fence, uncached } = self;
        refusable(|| {
            let checked = address.check(rows, context, version, fence)?;
            if let Some(cached) = checked.cached(rows, uncached)? {
                return Ok(Err(cached));
            }
            let Checked { saved, key_fence, .. } = checked;
            let fence = saved.fence.max(fence.unwrap_or(0)).min(key_fence.current);
            let highest_deleted = DELETED.get(rows, &address.actor)?.unwrap_or(0);
            if saved.version > highest_deleted {
                DELETED.put(rows, &address.actor, &saved.version);
            }
            STATES.remove(rows, address.row());
            if fence > 0 {
                LAST_FENCES.put(rows, address.row(), &fence);
                set_timer(
                    rows,
                    context.now + LAST_FENCE_RETENTION.0,
                    address.row(),
                    &ForgetFence(address.row(), fence),
                );
            }
            Ok(Ok(()))
        })
    }
}

/// Removes a row from [`LAST_FENCES`], if the row still holds this fence. The fields are the row's key and the fence.
#[derive(Serialize, Deserialize)]
struct ForgetFence(String, u64);

impl Command for ForgetFence {
    const NAME: &'static str = "forget_actor_fence";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, _: ApplyContext) -> io::Result<()> {
        if LAST_FENCES.get(rows, &self.0)? == Some(self.1) {
            LAST_FENCES.remove(rows, self.0);
        }
        Ok(())
    }
}

impl Address {
    fn row(&self) -> String {
        format!("{}/{}", self.actor, self.key)
    }

    pub fn position(&self) -> Position {
        Position::of(self.key.as_bytes())
    }

    fn load(&self, rows: &dyn Rows) -> io::Result<State> {
        Ok(STATES.get(rows, self.row())?.unwrap_or_default())
    }

    /// Refuses a stale version or fence. An argument that is `None` is not checked.
    fn check(
        &self,
        rows: &dyn Rows,
        context: ApplyContext,
        version: Option<u64>,
        fence: Option<u64>,
    ) -> Result<Checked<'_>, ApplyError> {
        let key_fence = KeyFence::load(rows, &self.actor, self.position())?;
        let mut saved = self.load(rows)?;
        if saved.version == 0 {
            saved.fence = LAST_FENCES.get(rows, self.row())?.unwrap_or(0);
        }
        let fault = match (fence, version) {
            // Saving a fence that the store has not reached yet would make every real turn's fence stale.
            (Some(fence), _) if fence > context.fence => {
                format!("the fence {fence} has never been given; send the turn's `Ringway-Fence`")
            }
            (Some(fence), _) if fence < saved.fence => {
                format!("the fence {fence} is stale: the fence {} has been saved", saved.fence)
            }
            (Some(fence), _) if !key_fence.is_held_since(rows, fence)? => {
                format!("the fence {fence} is stale: the key has moved since")
            }
            (_, Some(version)) if version != saved.version => {
                format!("the version {version} is stale: the state is at {}; read it again", saved.version)
            }
            _ => return Ok(Checked { address: self, saved, key_fence }),
        };
        Err(Code::Stale.because(fault).into())
    }
}

/// A key whose version and fence allow a write.
struct Checked<'a> {
    address: &'a Address,
    saved: State,
    key_fence: KeyFence,
}

impl Checked<'_> {
    /// Returns the node that may still answer reads of the saved state from its memory.
    fn cached(&self, rows: &dyn Rows, uncached: Option<u64>) -> io::Result<Option<Cached>> {
        let State { version, fence, cached_by, .. } = self.saved;
        let Some(session) = cached_by.filter(|_| uncached != Some(version)) else { return Ok(None) };
        let Some(node) = session::node_of(rows, session)? else { return Ok(None) };
        Ok(self.key_fence.is_held_since(rows, fence)?.then_some(Cached { node, session, version }))
    }

    /// Saves the state under the next version and publishes the events, or refuses and changes nothing. Returns the
    /// new version.
    fn save(
        self,
        rows: &mut dyn RowsMut,
        context: ApplyContext,
        state: State,
        sends: Vec<Publish>,
    ) -> Result<u64, ApplyError> {
        sends.iter().try_for_each(|send| send.validate(rows, context))?;
        for send in sends {
            send.apply(rows, context)??;
        }
        let version = 1 + match self.saved.version {
            0 => DELETED.get(rows, &self.address.actor)?.unwrap_or(0),
            version => version,
        };
        self.keep_turns_above(rows, context, state.fence)?;
        STATES.put(rows, self.address.row(), &State { version, ..state });
        Ok(version)
    }

    /// Raises the key's fence if a save has used a higher one, so that later turns can still save. An app may send such
    /// a fence by mistake, such as a role's.
    fn keep_turns_above(&self, rows: &mut dyn RowsMut, context: ApplyContext, above: u64) -> io::Result<()> {
        match self.key_fence.is_its_own {
            _ if above <= self.key_fence.current => Ok(()),
            true => roster::Command::RaiseKey {
                actor: self.address.actor.clone(),
                position: self.address.position().0,
                above,
            }
            .apply(rows, context),
            false => roster::Command::Raise { above }.apply(rows, context),
        }
    }
}
