//! Creates the store's parts, hands each one the parts that it uses, and starts their tasks.

use std::sync::Arc;

use super::client::Client;
use super::client::writes::Writes;
use super::cluster::founder::{Founder, remember_store};
use super::cluster::founding::Founding;
use super::disk::volume::{DiskCondition, Volume};
use super::peers::Peers;
use super::raft::current::CurrentReplica;
use super::raft::server::Server;
use super::raft::supervisor::Supervisor;
use super::{DataDirectory, Machines, Store};
use crate::config::{Config, Name};
use crate::gossip::Membership;
use crate::peer::Links;
use crate::process::spawn_forever;
use crate::runtime::Handle;

impl Store {
    /// Starts this node's part of the store on `thread`. A node with no `directory` is only a client.
    pub fn start(
        me: &Name,
        config: &Config,
        directory: Option<DataDirectory>,
        machines: Machines,
        membership: Membership,
        links: Arc<Links>,
        thread: Handle,
    ) -> Self {
        let peers = Arc::new(Peers::new(me.clone(), membership, links));
        let volume = Arc::new(Volume::new(directory, config.store.min_free as u64));
        let current = Arc::<CurrentReplica>::default();
        let founding = Arc::new(Founding::new(peers.clone(), !config.join.is_empty()));
        let server = Arc::new(Server {
            peers: peers.clone(),
            volume: volume.clone(),
            current: current.clone(),
            founding: founding.clone(),
        });
        let client = Arc::new(Client::new(peers.clone(), server.clone(), current.clone()));
        let writes = Writes::start(&client, &thread);
        let store = Self { peers, volume, current, server, client, writes, thread };
        if store.volume.directory.is_some() {
            store.start_replica(config, machines, founding);
        }
        spawn_forever(&store.thread, "following this node's retirement", store.clone().follow_retirement());
        store
    }

    /// Starts the tasks that only a node with a data directory runs.
    fn start_replica(&self, config: &Config, machines: Machines, founding: Arc<Founding>) {
        let Self { peers, volume, current, client, thread, .. } = self.clone();
        let membership = peers.membership.clone();
        let publish_condition = move |DiskCondition { is_low, is_slow }| {
            membership
                .update_profile(move |me| (me.store.is_disk_low, me.store.is_disk_slow) = (is_low, is_slow));
        };
        spawn_forever(&thread, "watching the disk", volume.clone().watch(publish_condition));
        thread.spawn(remember_store(peers.clone(), volume.clone()));

        let expect = config.expect.unwrap_or(0);
        let founder = Founder {
            founding,
            peers: peers.clone(),
            volume: volume.clone(),
            client: client.clone(),
            expect,
            voters: config.store.voters as usize,
        };
        let supervisor = Supervisor {
            current,
            founder,
            peers,
            volume,
            client,
            machines: machines.into(),
            settings: config.store,
            is_started_alone: expect == 1,
        };
        spawn_forever(&thread, "keeping the replica", supervisor.run());
    }
}
