//! An actor's state: one JSON value per key, saved together with the events that the actor sends.
//!
//! A save names the version that it read and the fence of its turn, and is refused if either is stale.
//! Turns themselves are given by [`crate::mailbox`].

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use crate::config::Name;
use crate::json::Verbatim;
use crate::problem::Code;
use crate::queue::{IncomingEvent, Publish};
use crate::ring::Position;
use crate::roster;
use crate::store::{
    ApplyContext, ApplyError, Command, CommandResult, Machines, Query, Rows, RowsMut, Table, refusable,
    register_commands, set_timer,
};
use crate::units::Span;

/// By actor and key.
const STATES: Table<State> = Table::new("actor/");
/// By actor: the highest version that was deleted. New states begin above it, so no version comes twice.
const DELETED: Table<u64> = Table::new("actor-deleted/");
/// By actor and key: the fence of a state that was deleted, for as long as a straggler might come.
const LAST_FENCES: Table<u64> = Table::new("actor-fence/");
const KEEP_LAST_FENCE: Span = Span::seconds(3600);
pub const MAX_STATE_SIZE: usize = 1 << 20;

/// An actor's saved value, with the version and the fence of its latest save. Version 0 means that nothing is saved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub state: Verbatim,
    pub version: u64,
    pub fence: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub actor: Name,
    pub key: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Save {
    pub address: Address,
    /// With the version that was read.
    pub state: State,
    pub send: BTreeMap<Name, Vec<IncomingEvent>>,
    pub trace: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Erase {
    pub address: Address,
    pub version: Option<u64>,
    pub fence: Option<u64>,
}

/// The keys of one actor that have state.
#[derive(Serialize, Deserialize)]
pub struct Keys {
    pub actor: Name,
    pub from: String,
    pub limit: usize,
}

pub fn register(machines: &mut Machines) {
    register_commands!(machines, Save, Erase, Forget);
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
    type Reply = CommandResult<u64>;

    fn adds_data(&self) -> bool {
        true
    }

    fn flow(&self) -> &str {
        self.address.actor.as_str()
    }

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        let Self { address, state, send, trace } = self;
        refusable(|| {
            address.check(rows, stamp, Some(state.version), Some(state.fence))?;
            let sends =
                send.into_iter().map(|(queue, events)| Publish { queue, events, trace: trace.clone() });
            let sends: Vec<_> = sends.collect();
            sends.iter().try_for_each(|send| send.validate(rows, stamp))?;
            for send in sends {
                send.apply(rows, stamp)??;
            }
            let version = 1 + if state.version == 0 {
                DELETED.get(rows, &address.actor)?.unwrap_or(0)
            } else {
                state.version
            };
            // Such as a role's fence, sent by mistake. It must not shut out the turns that follow.
            if state.fence > roster::current_fence(rows)? {
                roster::Command::Raise { above: state.fence }.apply(rows, stamp)?;
            }
            STATES.put(rows, address.row(), &State { version, ..state });
            Ok(version)
        })
    }
}

impl Command for Erase {
    const NAME: &'static str = "erase_actor";
    type Reply = CommandResult<()>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        let Self { address, version, fence } = self;
        refusable(|| {
            let State { version: last, fence: saved, .. } = address.check(rows, stamp, version, fence)?;
            let fence = saved.max(fence.unwrap_or(0)).min(roster::current_fence(rows)?);
            let highest = DELETED.get(rows, &address.actor)?.unwrap_or(0);
            if last > highest {
                DELETED.put(rows, &address.actor, &last);
            }
            STATES.remove(rows, address.row());
            if fence > 0 {
                LAST_FENCES.put(rows, address.row(), &fence);
                set_timer(rows, stamp.now + KEEP_LAST_FENCE.0, address.row(), &Forget(address.row(), fence));
            }
            Ok(())
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Forget(String, u64);

impl Command for Forget {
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

    fn load(&self, rows: &dyn Rows) -> io::Result<State> {
        Ok(STATES.get(rows, self.row())?.unwrap_or_default())
    }

    /// Returns what is saved.
    fn check(
        &self,
        rows: &dyn Rows,
        stamp: ApplyContext,
        version: Option<u64>,
        fence: Option<u64>,
    ) -> Result<State, ApplyError> {
        let mut saved = self.load(rows)?;
        if saved.version == 0 {
            saved.fence = LAST_FENCES.get(rows, self.row())?.unwrap_or(0);
        }
        let fault = match (fence, version) {
            // It would shut out every real turn.
            (Some(fence), _) if fence > stamp.fence => {
                format!("the fence {fence} has never been given; send the turn's `Ringway-Fence`")
            }
            (Some(fence), _) if fence < saved.fence => {
                format!("the fence {fence} is stale: {} has been saved", saved.fence)
            }
            (Some(fence), _) if !roster::has_stayed(rows, Position::of(self.key.as_bytes()), fence)? => {
                format!("the fence {fence} is stale: the key has moved since")
            }
            (_, Some(version)) if version != saved.version => {
                format!("the version {version} is stale: the state is at {}; read it again", saved.version)
            }
            _ => return Ok(saved),
        };
        Err(Code::Stale.because(fault).into())
    }
}
