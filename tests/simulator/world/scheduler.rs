//! Runs every task of every process on one real thread, and advances the true time.
//!
//! Each step polls one task. The scheduler picks a thread at random, and that thread's tasks run in the order in which
//! they were woken. When no task can run, the time jumps to the next event.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

use super::{Machine, random, tcp, udp};
use crate::trace;

/// The true time that one poll takes. A task that spins therefore cannot stop the time.
const POLL_TIME: Duration = Duration::from_micros(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    pub machine: Machine,
    index: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Thread {
    pub process: Process,
    index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId(u64);

/// Identifies a scheduled event. Events happen in the order of their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventId {
    pub at: Duration,
    number: u64,
}

enum Event {
    Wake(Waker),
    Call(Box<dyn FnOnce()>),
}

#[derive(Default)]
struct Scheduler {
    processes: Vec<ProcessState>,
    threads: Vec<ThreadState>,
    tasks: BTreeMap<TaskId, Task>,
    events: BTreeMap<EventId, Event>,
    /// The threads that may have a task to run. [`ThreadState::is_listed`] says whether a thread is here.
    runnable: Vec<Thread>,
    /// The processes that have been killed, and whose tasks have yet to be dropped.
    killed: Vec<Process>,
    last_number: u64,
}

struct ProcessState {
    id: Process,
    name: String,
    threads: Vec<Thread>,
    is_alive: bool,
}

#[derive(Default)]
struct ThreadState {
    name: String,
    woken: VecDeque<TaskId>,
    is_listed: bool,
    /// How many faults are keeping the thread from running.
    suspensions: u32,
    polls: u32,
}

struct Task {
    thread: Thread,
    /// This is `None` while the task is being polled.
    future: Option<LocalBoxFuture<'static, ()>>,
    waker: Waker,
    is_woken: bool,
    is_aborted: bool,
}

thread_local! {
    static SCHEDULER: RefCell<Scheduler> = RefCell::default();
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static CURRENT: Cell<Thread> = Cell::default();
    /// The tasks that were woken since the last step. Waking never borrows the scheduler.
    static WOKEN: RefCell<Vec<TaskId>> = const { RefCell::new(Vec::new()) };
}

impl Wake for TaskId {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // A waker can outlive its world, in the destructor of another thread-local value.
        let _ = WOKEN.try_with(|woken| woken.borrow_mut().push(**self));
    }
}

/// The true time since the run began.
pub fn now() -> Duration {
    NOW.get()
}

/// Runs `main` in a process on [`Machine::OUTSIDE`] until it ends or a promise is broken. Then ends every process.
pub fn run(main: impl Future<Output = ()> + 'static) {
    let main = Process::start(Machine::OUTSIDE, "simulator").start_thread("main").spawn(main);
    while !main.is_finished() && !trace::has_failed() {
        step();
    }
    let processes =
        SCHEDULER.with_borrow(|all| Vec::from_iter(all.processes.iter().map(|process| process.id)));
    processes.into_iter().for_each(Process::kill);
    drop_killed_tasks();
    drop(SCHEDULER.with_borrow_mut(|scheduler| std::mem::take(&mut scheduler.events)));
}

fn step() {
    while let Some(event) = SCHEDULER.with_borrow_mut(Scheduler::next_due_event) {
        match event {
            Event::Wake(waker) => waker.wake(),
            Event::Call(call) => call(),
        }
    }
    match SCHEDULER.with_borrow_mut(Scheduler::next_task) {
        Some(id) => poll(id),
        None => NOW
            .set(SCHEDULER.with_borrow(|all| all.events.keys().next().expect("a task waits for a timer").at)),
    }
    drop_killed_tasks();
}

fn poll(id: TaskId) {
    let (thread, mut future, waker, is_aborted) = SCHEDULER.with_borrow_mut(|scheduler| {
        let task = scheduler.tasks.get_mut(&id).expect("a woken task exists");
        task.is_woken = false;
        (task.thread, task.future.take().expect("polls do not nest"), task.waker.clone(), task.is_aborted)
    });
    NOW.set(now() + POLL_TIME);
    CURRENT.set(thread);
    trace::record((now(), id.0));
    let polled = catch_unwind(AssertUnwindSafe(|| {
        let is_pending = !is_aborted && future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending();
        is_pending.then_some(future)
    }));
    if polled.is_err() && thread.process.is_alive() {
        trace::fail("No task panics", format!("a task of {} panicked", thread.process.name()));
    }
    SCHEDULER.with_borrow_mut(|scheduler| match polled {
        Ok(Some(future)) => scheduler.tasks.get_mut(&id).expect("a polled task exists").future = Some(future),
        _ => drop(scheduler.tasks.remove(&id)),
    });
}

/// Drops the tasks of the processes that were killed. Destructors run as their process, which can no longer act.
fn drop_killed_tasks() {
    while let Some(process) = SCHEDULER.with_borrow_mut(|scheduler| scheduler.killed.pop()) {
        let tasks = SCHEDULER.with_borrow_mut(|scheduler| {
            Vec::from_iter(scheduler.tasks.extract_if(.., |_, task| task.thread.process == process))
        });
        for (_, task) in tasks {
            CURRENT.set(task.thread);
            let _ = catch_unwind(AssertUnwindSafe(|| drop(task)));
        }
    }
}

impl Scheduler {
    fn next_due_event(&mut self) -> Option<Event> {
        self.events.first_entry().filter(|first| first.key().at <= now()).map(|first| first.remove())
    }

    fn next_task(&mut self) -> Option<TaskId> {
        WOKEN.with_borrow_mut(|woken| {
            // tokio's `watch` channel wakes its receivers in an order that no seed controls.
            woken.sort_unstable();
            woken.drain(..).for_each(|id| self.enqueue(id));
        });
        while !self.runnable.is_empty() {
            let choice = random::within(0..=self.runnable.len() - 1);
            let Thread { process, index } = self.runnable[choice];
            let thread = &mut self.threads[index];
            let can_run = thread.suspensions == 0 && self.processes[process.index].is_alive;
            let task = if can_run { thread.woken.pop_front() } else { None };
            if task.is_none() || thread.woken.is_empty() {
                thread.is_listed = false;
                self.runnable.swap_remove(choice);
            }
            if task.is_some() {
                thread.polls += 1;
                return task;
            }
        }
        None
    }

    fn enqueue(&mut self, id: TaskId) {
        if let Some(task) = self.tasks.get_mut(&id).filter(|task| !task.is_woken) {
            task.is_woken = true;
            let thread = task.thread;
            self.threads[thread.index].woken.push_back(id);
            self.list(thread);
        }
    }

    fn list(&mut self, thread: Thread) {
        if !std::mem::replace(&mut self.threads[thread.index].is_listed, true) {
            self.runnable.push(thread);
        }
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

fn schedule(at: Duration, event: Event) -> EventId {
    SCHEDULER.with_borrow_mut(|scheduler| {
        let id = EventId { at, number: scheduler.next_number() };
        scheduler.events.insert(id, event);
        id
    })
}

pub fn wake_at(at: Duration, waker: Waker) -> EventId {
    schedule(at, Event::Wake(waker))
}

pub fn call_at(at: Duration, call: impl FnOnce() + 'static) {
    schedule(at, Event::Call(Box::new(call)));
}

pub fn cancel(event: EventId) {
    drop(SCHEDULER.try_with(|scheduler| scheduler.borrow_mut().events.remove(&event)));
}

/// Waits for an exact span of true time.
pub async fn wait(duration: Duration) {
    let until = now() + duration;
    let mut registered = None::<Waker>;
    std::future::poll_fn(|cx| {
        if now() >= until {
            return Poll::Ready(());
        }
        if !registered.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            wake_at(until, registered.insert(cx.waker().clone()).clone());
        }
        Poll::Pending
    })
    .await
}

/// Starts a task on the current thread.
pub fn spawn(work: impl Future<Output = ()> + 'static) -> TaskId {
    Thread::current().spawn(work)
}

pub fn processes_on(machine: Machine) -> Vec<Process> {
    SCHEDULER.with_borrow(|scheduler| {
        let alive = scheduler.processes.iter().filter(|process| process.is_alive).map(|process| process.id);
        alive.filter(|process| process.machine == machine).collect()
    })
}

impl Process {
    pub fn start(machine: Machine, name: &str) -> Self {
        SCHEDULER.with_borrow_mut(|scheduler| {
            let id = Self { machine, index: scheduler.processes.len() };
            scheduler.processes.push(ProcessState {
                id,
                name: name.into(),
                threads: Vec::new(),
                is_alive: true,
            });
            id
        })
    }

    pub fn current() -> Self {
        Thread::current().process
    }

    pub fn start_thread(self, name: &str) -> Thread {
        SCHEDULER.with_borrow_mut(|scheduler| {
            let thread = Thread { process: self, index: scheduler.threads.len() };
            scheduler.threads.push(ThreadState { name: name.into(), ..ThreadState::default() });
            scheduler.processes[self.index].threads.push(thread);
            thread
        })
    }

    pub fn name(self) -> String {
        SCHEDULER.with_borrow(|scheduler| scheduler.processes[self.index].name.clone())
    }

    pub fn threads(self) -> Vec<Thread> {
        SCHEDULER.with_borrow(|scheduler| scheduler.processes[self.index].threads.clone())
    }

    pub fn is_alive(self) -> bool {
        SCHEDULER.try_with(|scheduler| scheduler.borrow().processes[self.index].is_alive).unwrap_or(false)
    }

    /// Ends the process at once, as SIGKILL does. The rest of a poll that is under way has no effect on the world.
    pub fn kill(self) {
        SCHEDULER.with_borrow_mut(|scheduler| {
            scheduler.processes[self.index].is_alive = false;
            scheduler.killed.push(self);
        });
        tcp::close_sockets_of(self);
        udp::close_sockets_of(self);
    }

    /// Runs `look` with this process's clocks.
    pub fn enter<T>(self, look: impl FnOnce() -> T) -> T {
        let before = CURRENT.replace(self.threads()[0]);
        let result = look();
        CURRENT.set(before);
        result
    }
}

impl Thread {
    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn spawn(self, work: impl Future<Output = ()> + 'static) -> TaskId {
        SCHEDULER.with_borrow_mut(|scheduler| {
            let id = TaskId(scheduler.next_number());
            let waker = Arc::new(id).into();
            let task = Task {
                thread: self,
                future: Some(Box::pin(work)),
                waker,
                is_woken: false,
                is_aborted: false,
            };
            scheduler.tasks.insert(id, task);
            scheduler.enqueue(id);
            if !scheduler.processes[self.process.index].is_alive {
                scheduler.killed.push(self.process);
            }
            id
        })
    }

    pub fn name(self) -> String {
        SCHEDULER.with_borrow(|scheduler| scheduler.threads[self.index].name.clone())
    }

    /// Stops the thread from running until each call has been matched by [`Self::resume`].
    pub fn suspend(self) {
        SCHEDULER.with_borrow_mut(|scheduler| scheduler.threads[self.index].suspensions += 1);
    }

    pub fn resume(self) {
        SCHEDULER.with_borrow_mut(|scheduler| {
            scheduler.threads[self.index].suspensions -= 1;
            scheduler.list(self);
        });
    }

    pub fn busy_time(self) -> Duration {
        POLL_TIME * SCHEDULER.with_borrow(|scheduler| scheduler.threads[self.index].polls)
    }

    pub fn task_count(self) -> usize {
        SCHEDULER.with_borrow(|scheduler| scheduler.tasks.values().filter(|task| task.thread == self).count())
    }
}

impl TaskId {
    pub fn is_finished(self) -> bool {
        SCHEDULER.with_borrow(|scheduler| !scheduler.tasks.contains_key(&self))
    }

    /// Makes the task's thread drop the task instead of polling it again.
    pub fn abort(self) {
        let _ = SCHEDULER.try_with(|scheduler| {
            if let Some(task) = scheduler.borrow_mut().tasks.get_mut(&self) {
                task.is_aborted = true;
                task.waker.wake_by_ref();
            }
        });
    }
}
