//! UDP sockets.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::task::{Poll, Waker};

use super::{Machine, Process, network, now, scheduler};

/// The most datagrams that wait in a socket, as in a frozen process. Further datagrams are dropped.
const MAX_WAITING: usize = 200;

struct Inbox {
    process: Process,
    datagrams: VecDeque<Vec<u8>>,
    reader: Option<Waker>,
}

thread_local! {
    static INBOXES: RefCell<BTreeMap<SocketAddr, Inbox>> = RefCell::default();
}

/// A socket, which stays bound until its process ends.
pub struct UdpSocket(SocketAddr);

impl UdpSocket {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let inbox = Inbox { process: Process::current(), datagrams: VecDeque::new(), reader: None };
        if inbox.process.is_alive() {
            INBOXES.with_borrow_mut(|inboxes| inboxes.insert(address, inbox));
        }
        Ok(Self(address))
    }

    pub fn from_std(socket: Self) -> io::Result<Self> {
        Ok(socket)
    }

    pub async fn send_to(&self, datagram: &[u8], to: SocketAddr) -> io::Result<usize> {
        let (sender, receiver) = (Machine::at(self.0.ip()), Machine::at(to.ip()));
        let copies = 1 + usize::from(network::is_duplicated(sender, receiver));
        for _ in (0..copies).filter(|_| Process::current().is_alive()) {
            if let Some(time) = network::transit_time(sender, receiver) {
                let datagram = datagram.to_vec();
                scheduler::call_at(now() + time, move || deliver(to, datagram));
            }
        }
        Ok(datagram.len())
    }

    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let datagram = std::future::poll_fn(|cx| {
            INBOXES.with_borrow_mut(|inboxes| {
                let Some(inbox) = inboxes.get_mut(&self.0) else { return Poll::Pending };
                inbox.reader = Some(cx.waker().clone());
                inbox.datagrams.pop_front().map_or(Poll::Pending, Poll::Ready)
            })
        })
        .await;
        let size = datagram.len().min(buffer.len());
        buffer[..size].copy_from_slice(&datagram[..size]);
        Ok(size)
    }
}

fn deliver(to: SocketAddr, datagram: Vec<u8>) {
    INBOXES.with_borrow_mut(|inboxes| {
        if let Some(inbox) = inboxes.get_mut(&to).filter(|inbox| inbox.datagrams.len() < MAX_WAITING) {
            inbox.datagrams.push_back(datagram);
            inbox.reader.take().into_iter().for_each(Waker::wake);
        }
    });
}

pub(super) fn close_sockets_of(process: Process) {
    INBOXES.with_borrow_mut(|inboxes| inboxes.retain(|_, inbox| inbox.process != process));
}
