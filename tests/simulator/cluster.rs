//! The hosts of a run, their supervisors, and the checks that look inside the nodes while the run goes on.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use crate::host::{Host, SEEDS};
use crate::plan::Plan;
use crate::store::inspect::Replicas;
use crate::trace::{self, DURABLE, Milestone, NO_BUG, ONE_AT_A_TIME, SAME_ROWS, check};
use crate::workloads::Workloads;
use crate::world::{Machine, network, now, random, wait};

const TICK: Duration = Duration::from_millis(50);
/// Reading every row of every replica is slow, so it happens on only this share of the ticks.
const COMPARISONS: f64 = 0.04;

thread_local! {
    static CLUSTER: Cell<Option<&'static Cluster>> = const { Cell::new(None) };
}

pub struct Cluster {
    pub plan: Plan,
    pub workloads: Workloads,
    all_hosts: RefCell<Vec<Rc<Host>>>,
    /// The first store that any node has known.
    store_id: Cell<u64>,
    /// What a leader last reported while the store was settled.
    last_settled: RefCell<Option<Replicas>>,
    /// The highest committed index that each replica has told a leader that it has synced, by the replica's id.
    synced: RefCell<BTreeMap<u64, u64>>,
    /// A digest of the rows at each log index at which a replica was seen, and the name of that replica's node.
    row_digests: RefCell<BTreeMap<u64, (u64, String)>>,
}

/// The cluster of the current run.
pub fn cluster() -> &'static Cluster {
    CLUSTER.get().expect("the run has begun")
}

impl Cluster {
    /// Makes the cluster of this thread's run, which lasts as long as the program, and starts its nodes.
    pub fn start(plan: Plan) {
        let cluster = Box::leak(Box::new(Self {
            workloads: Workloads::default(),
            all_hosts: RefCell::default(),
            store_id: Cell::new(0),
            last_settled: RefCell::default(),
            synced: RefCell::default(),
            row_digests: RefCell::default(),
            plan,
        }));
        CLUSTER.set(Some(cluster));
        let has_witness = random::chance(0.2);
        for number in 1..=cluster.plan.nodes {
            cluster.add_host(true, !(has_witness && number == 1));
        }
        crate::world::spawn(cluster.supervise());
    }

    pub fn add_host(&self, is_founder: bool, has_app: bool) -> Rc<Host> {
        let host = Host::new(self.all_hosts.borrow().len() as u8 + 1, &self.plan, is_founder, has_app);
        self.all_hosts.borrow_mut().push(host.clone());
        host
    }

    /// The hosts that have not been removed.
    pub fn hosts(&self) -> Vec<Rc<Host>> {
        self.all_hosts.borrow().iter().filter(|host| !host.is_removed.get()).cloned().collect()
    }

    pub fn any_host(&self) -> Rc<Host> {
        random::one_of(self.hosts())
    }

    /// The store's leader, and what it knows of the replicas.
    pub fn leader(&self) -> Option<(Rc<Host>, Replicas)> {
        let leading = |host: Rc<Host>| {
            Some((host.clone(), host.look(|node| node.cluster.store.replicas_if_leading())??))
        };
        self.hosts().into_iter().filter_map(leading).max_by_key(|(_, replicas)| replicas.term)
    }

    /// The ids of the voters, if the store has all its voters and they work.
    pub fn settled_voters(&self) -> Option<BTreeSet<u64>> {
        self.leader().map(|(_, replicas)| replicas).filter(|replicas| replicas.is_settled).map(|it| it.voters)
    }

    /// The hosts whose running replicas are voters.
    pub fn voter_hosts(&self) -> Vec<Rc<Host>> {
        let voters = self.leader().map(|(_, replicas)| replicas.voters).unwrap_or_default();
        self.hosts()
            .into_iter()
            .filter(|host| host.replica_id().is_some_and(|id| voters.contains(&id)))
            .collect()
    }

    /// Whether the store is settled, and every node has a replica and a lease.
    pub fn is_well(&self) -> bool {
        let is_well = |host: &Rc<Host>| host.session().is_some() && host.replica_id().is_some();
        self.settled_voters().is_some() && self.hosts().iter().all(is_well)
    }

    /// Waits until `condition` holds. If that takes longer than `limit`, `promise` is broken.
    pub async fn until(
        &self,
        promise: &'static str,
        what: &str,
        limit: Duration,
        mut condition: impl AsyncFnMut() -> bool,
    ) {
        let deadline = now() + limit;
        while !condition().await {
            check!(promise, now() < deadline, "waited {limit:?} in vain until {what}");
            wait(4 * TICK).await;
        }
    }

    /// Starts the nodes and apps that should run, keeps the seeds' name up to date, and checks the nodes.
    async fn supervise(&self) {
        loop {
            let hosts = self.hosts();
            for host in hosts.iter().filter(|host| network::has_power(host.machine)) {
                if host.has_app() {
                    host.app.start_if_due(host);
                }
                if host.should_run.get() && host.process().is_none() && random::chance(0.5) {
                    host.start();
                }
            }
            let is_listed = |host: &&Rc<Host>| !self.plan.lists_only_running_seeds || host.should_run.get();
            network::set_name(SEEDS, hosts.iter().filter(is_listed).map(|host| host.machine).collect());
            self.check_nodes(&hosts);
            self.check_logs(&hosts);
            if random::chance(COMPARISONS) {
                // Reading the rows finds damage before the node itself would, so a damaged replica is seldom read.
                self.compare_rows(hosts.iter().filter(|host| !host.may_be_damaged() || random::chance(0.2)));
            }
            wait(TICK).await;
        }
    }

    fn check_nodes(&self, hosts: &[Rc<Host>]) {
        let leads =
            |host: &&Rc<Host>| host.look(|node| node.cluster.roles.is_leader("primary")) == Some(true);
        let leaders = Vec::from_iter(hosts.iter().filter(leads).map(|host| &host.name));
        check!(ONE_AT_A_TIME, leaders.len() <= 1, "{leaders:?} all claim the role");
        hosts.iter().filter(|host| host.session().is_some()).for_each(|host| host.had_lease_at.set(now()));
        for host in hosts {
            host.damaged_replica.update(|damaged| {
                damaged.filter(|_| host.replica_id().is_none() || host.replica_id() == damaged)
            });
            let Some(id) = host.look(|node| node.cluster.store.id()).filter(|id| *id != 0) else { continue };
            let first = self.store_id.replace(id);
            check!(DURABLE, first == 0 || first == id, "{} belongs to a second store", host.name);
        }
    }

    /// Checks that no replica has forgotten an entry that it acknowledged. The store loses data only if further faults
    /// follow, so this check finds such a bug far sooner than the workloads do.
    fn check_logs(&self, hosts: &[Rc<Host>]) {
        let mut synced = self.synced.borrow_mut();
        for host in hosts.iter().filter(|host| !host.has_old_copy.get()) {
            let last = host.look(|node| node.cluster.store.last_log_index()).flatten();
            let Some((last, acknowledged)) = last.zip(host.replica_id().and_then(|id| synced.get(&id)))
            else {
                continue;
            };
            check!(
                DURABLE,
                last >= *acknowledged,
                "the log of {} ends at {last}, after it acknowledged {acknowledged}",
                host.name
            );
        }
        let Some((_, replicas)) = self.leader() else { return };
        for (id, index) in &replicas.synced {
            synced.entry(*id).and_modify(|highest| *highest = *index.max(highest)).or_insert(*index);
        }
        if replicas.is_settled {
            let mut last = self.last_settled.borrow_mut();
            trace::reach_if(
                last.as_ref().is_some_and(|last| last.term != replicas.term),
                Milestone::StoreLeaderChanged,
            );
            trace::reach_if(
                last.as_ref().is_some_and(|last| last.voters != replicas.voters),
                Milestone::VoterReplaced,
            );
            *last = Some(replicas);
        }
    }

    /// Checks that replicas which have applied the same index hold the same rows.
    pub fn compare_rows<'a>(&self, hosts: impl Iterator<Item = &'a Rc<Host>>) {
        for host in hosts {
            let digest_rows = |index, rows: &dyn crate::store::Rows| {
                let mut hasher = DefaultHasher::new();
                let scanned = rows.scan("", "", &mut |key, row| {
                    (key, row).hash(&mut hasher);
                    Ok(true)
                });
                scanned.ok().map(|()| (index, hasher.finish()))
            };
            let seen = host.look(|node| node.cluster.store.look_at_rows(digest_rows));
            let Some((index, digest)) = seen.flatten().flatten() else { continue };
            trace::record(digest);
            let mut digests = self.row_digests.borrow_mut();
            let (expected, other) = digests.entry(index).or_insert((digest, host.name.clone()));
            trace::reach_if(*other != host.name, Milestone::RowsCompared);
            check!(SAME_ROWS, digest == *expected, "{} and {other} differ at index {index}", host.name);
        }
    }
}

fn current_host() -> Option<Rc<Host>> {
    cluster().all_hosts.borrow().iter().find(|host| host.machine == Machine::current()).cloned()
}

/// Checks a panic in the current process. redb panics on a damaged page, and the node catches that panic.
pub fn check_panic(message: &str) {
    check!(NO_BUG, current_host().is_some_and(|host| host.may_be_damaged()), "{message}");
}

/// Checks a line that the current node has logged.
pub fn check_log_line(line: &str) {
    let Some(host) = current_host() else { return };
    let is_bug = ["bug in Ringway", "the store's leader failed at", "command_failed"]
        .iter()
        .any(|it| line.contains(it));
    check!(NO_BUG, !is_bug || host.may_be_damaged(), "{} logged: {line}", host.name);
    if line.contains("this node's replica is damaged") {
        // If a crash could be mistaken for damage, a loss of power on all machines could destroy the store.
        check!(
            DURABLE,
            host.may_be_damaged(),
            "{} gave up a replica that no fault had damaged: {line}",
            host.name
        );
    }
}
