//! TCP as a program on Linux sees it.
//!
//! - Bytes arrive in order. A lost segment holds up the later ones until it is retransmitted, with exponential backoff.
//!   So data that was sent into a partition arrives after the partition has healed.
//! - A sender that hears nothing back stalls after one congestion window. A reset is sent only once.
//! - The kernel accepts connections and data for a frozen process, until the window is full.
//! - A socket that is closed with unread data, or that receives data after it was closed, resets its connection.
//! - A machine that loses power sends nothing. It resets a connection when it next receives a segment of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Machine, Process, network, now, random, scheduler, wait};
use crate::trace;

/// The most bytes that may be on their way to a socket or unread in it.
const WINDOW: usize = 128 << 10;
/// The most segments that a socket sends while no acknowledgement can reach it.
const CONGESTION_WINDOW: usize = 10;
/// The share of writes that takes only some of their bytes.
const SHORT_WRITES: f64 = 0.02;
const FIRST_RETRANSMISSION: Duration = Duration::from_millis(200);
const FIRST_CONNECT_RETRY: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(120);

/// The sockets `2n` and `2n + 1` are the ends of one connection.
type SocketId = u64;

enum Segment {
    Data(Bytes),
    Finish,
    Reset,
}

#[derive(Default)]
struct Socket {
    process: Process,
    received: VecDeque<Bytes>,
    has_peer_finished: bool,
    has_finished: bool,
    is_reset: bool,
    is_closed: bool,
    resets_on_close: bool,
    /// The bytes that this socket has sent and its peer has not read.
    unread_by_peer: usize,
    /// A lost segment, and the segments that wait behind it.
    undelivered: VecDeque<Segment>,
    /// The segments that were sent since acknowledgements stopped arriving.
    unacknowledged: usize,
    /// When the last segment that is on its way will arrive.
    last_arrival: Duration,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

struct Backlog {
    process: Process,
    sockets: VecDeque<SocketId>,
    acceptor: Option<Waker>,
}

#[derive(Default)]
struct Tcp {
    /// Both ends of a connection stay here until both are closed.
    sockets: BTreeMap<SocketId, Socket>,
    listeners: BTreeMap<SocketAddr, Backlog>,
    connections_made: u64,
}

thread_local! {
    static TCP: RefCell<Tcp> = RefCell::default();
}

fn wake(waker: &mut Option<Waker>) {
    waker.take().into_iter().for_each(Waker::wake);
}

impl Tcp {
    fn send(&mut self, id: SocketId, segment: Segment) {
        let socket = self.sockets.get_mut(&id).expect("the sender exists");
        socket.undelivered.push_back(segment);
        if socket.undelivered.len() == 1 {
            self.transmit(id, FIRST_RETRANSMISSION);
        }
    }

    /// Puts a socket's undelivered segments on the wire. If they are lost, it tries again after `backoff`.
    fn transmit(&mut self, id: SocketId, backoff: Duration) {
        let Some(receiver) = self.sockets.get(&(id ^ 1)).map(|peer| peer.process.machine) else { return };
        let socket = self.sockets.get_mut(&id).expect("both ends exist");
        if socket.undelivered.is_empty() {
            return;
        }
        let hears_nothing = network::is_cut(receiver, socket.process.machine);
        socket.unacknowledged =
            if hears_nothing { socket.unacknowledged + socket.undelivered.len() } else { 0 };
        let time = network::transit_time(socket.process.machine, receiver);
        let Some(time) = time.filter(|_| socket.unacknowledged <= CONGESTION_WINDOW) else {
            if socket.undelivered.iter().all(|segment| matches!(segment, Segment::Reset)) {
                return socket.undelivered.clear();
            }
            let again = move || TCP.with_borrow_mut(|tcp| tcp.transmit(id, (2 * backoff).min(MAX_BACKOFF)));
            return scheduler::call_at(now() + backoff, again);
        };
        socket.last_arrival = socket.last_arrival.max(now() + time);
        for segment in socket.undelivered.drain(..) {
            scheduler::call_at(socket.last_arrival, move || {
                TCP.with_borrow_mut(|tcp| tcp.receive(id ^ 1, segment))
            });
        }
    }

    fn receive(&mut self, id: SocketId, segment: Segment) {
        let Some(socket) = self.sockets.get_mut(&id).filter(|socket| !socket.is_reset) else { return };
        match segment {
            Segment::Data(_) if socket.is_closed => return self.send(id, Segment::Reset),
            Segment::Data(bytes) if bytes.is_empty() => return,
            Segment::Data(bytes) => socket.received.push_back(bytes),
            Segment::Finish => socket.has_peer_finished = true,
            Segment::Reset => return socket.reset(),
        }
        wake(&mut socket.reader);
    }

    fn close(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(&id).filter(|socket| !socket.is_closed) else { return };
        socket.is_closed = true;
        let should_reset = socket.resets_on_close || !std::mem::take(&mut socket.received).is_empty();
        if !network::has_power(socket.process.machine) {
            socket.undelivered.clear();
        } else if should_reset {
            socket.undelivered.clear();
            self.send(id, Segment::Reset);
        } else {
            self.send(id, Segment::Finish);
        }
        if self.sockets[&(id ^ 1)].is_closed && self.sockets[&(id ^ 1)].undelivered.is_empty() {
            self.sockets.remove(&id);
            self.sockets.remove(&(id ^ 1));
        }
    }

    /// Returns the socket unless it has been closed.
    fn open_socket(&mut self, id: SocketId) -> io::Result<&mut Socket> {
        self.sockets.get_mut(&id).filter(|socket| !socket.is_closed).ok_or(ErrorKind::NotConnected.into())
    }

    /// Makes a connection to the listener at `to`, and returns the connecting end.
    fn connect(&mut self, to: SocketAddr) -> io::Result<SocketId> {
        let process = Process::current();
        let listener = self.listeners.get_mut(&to).filter(|_| process.is_alive());
        let backlog = listener.ok_or(ErrorKind::ConnectionRefused)?;
        let id = 2 * self.connections_made;
        self.connections_made += 1;
        self.sockets.insert(id, Socket { process, ..Socket::default() });
        self.sockets.insert(id ^ 1, Socket { process: backlog.process, ..Socket::default() });
        backlog.sockets.push_back(id ^ 1);
        wake(&mut backlog.acceptor);
        Ok(id)
    }

    fn stop_listening(&mut self, is_closing: impl Fn(&SocketAddr, &Backlog) -> bool) {
        let closed =
            Vec::from_iter(self.listeners.extract_if(.., |address, backlog| is_closing(address, backlog)));
        for id in closed.into_iter().flat_map(|(_, backlog)| backlog.sockets) {
            if let Ok(socket) = self.open_socket(id) {
                socket.resets_on_close = true;
                self.close(id);
            }
        }
    }
}

impl Socket {
    fn reset(&mut self) {
        self.is_reset = true;
        self.undelivered.clear();
        wake(&mut self.reader);
        wake(&mut self.writer);
    }
}

/// Sends an empty segment at intervals, for as long as the socket is open.
fn keep_probing(id: SocketId, interval: Duration) {
    scheduler::call_at(now() + interval, move || {
        if TCP.with_borrow_mut(|tcp| tcp.open_socket(id).is_ok_and(|socket| !socket.is_reset)) {
            TCP.with_borrow_mut(|tcp| tcp.send(id, Segment::Data(Bytes::new())));
            keep_probing(id, interval);
        }
    });
}

pub(super) fn close_sockets_of(process: Process) {
    TCP.with_borrow_mut(|tcp| {
        tcp.stop_listening(|_, backlog| backlog.process == process);
        let owned = tcp.sockets.iter().filter(|(_, socket)| socket.process == process).map(|(id, _)| *id);
        Vec::from_iter(owned).into_iter().for_each(|id| tcp.close(id));
    });
}

/// Resets both ends of each connection between two machines that `is_reset` selects, as a firewall may.
pub fn reset_connections(mut is_reset: impl FnMut(Machine, Machine) -> bool) {
    TCP.with_borrow_mut(|tcp| {
        let mut sockets = Vec::from_iter(tcp.sockets.values_mut());
        for [one, other] in sockets.as_chunks_mut().0 {
            if is_reset(one.process.machine, other.process.machine) {
                one.reset();
                other.reset();
            }
        }
    });
}

pub struct TcpListener {
    address: SocketAddr,
    process: Process,
}

impl TcpListener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let process = Process::current();
        if !process.is_alive() || TCP.with_borrow(|tcp| tcp.listeners.contains_key(&address)) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let backlog = Backlog { process, sockets: VecDeque::new(), acceptor: None };
        TCP.with_borrow_mut(|tcp| tcp.listeners.insert(address, backlog));
        Ok(Self { address, process })
    }

    pub fn from_std(listener: Self) -> io::Result<Self> {
        Ok(listener)
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let poll_accept = |cx: &mut Context<'_>| {
            TCP.with_borrow_mut(|tcp| {
                let backlog = tcp.listeners.get_mut(&self.address)?;
                backlog.acceptor = Some(cx.waker().clone());
                let id = backlog.sockets.pop_front()?;
                let from = tcp.sockets[&(id ^ 1)].process.machine.address();
                Some(TcpStream { id, peer: SocketAddr::new(from, 32768 + (id % 32768) as u16) })
            })
        };
        let stream = std::future::poll_fn(|cx| poll_accept(cx).map_or(Poll::Pending, Poll::Ready)).await;
        let peer = stream.peer;
        Ok((stream, peer))
    }
}

impl Drop for TcpListener {
    fn drop(&mut self) {
        let is_mine = |address: &SocketAddr, backlog: &Backlog| {
            (*address, backlog.process) == (self.address, self.process)
        };
        TCP.with_borrow_mut(|tcp| tcp.stop_listening(is_mine));
    }
}

pub struct TcpStream {
    id: SocketId,
    peer: SocketAddr,
}

impl TcpStream {
    pub async fn connect(to: SocketAddr) -> io::Result<Self> {
        let (here, there) = (Machine::current(), Machine::at(to.ip()));
        let mut backoff = FIRST_CONNECT_RETRY;
        loop {
            if let Some((out, back)) =
                network::transit_time(here, there).zip(network::transit_time(there, here))
            {
                wait(out + back).await;
                return Ok(Self { id: TCP.with_borrow_mut(|tcp| tcp.connect(to))?, peer: to });
            }
            wait(backoff).await;
            backoff = (2 * backoff).min(MAX_BACKOFF);
        }
    }

    pub fn into_std(self) -> io::Result<Self> {
        Ok(self)
    }

    pub fn from_std(stream: Self) -> io::Result<Self> {
        Ok(stream)
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.peer)
    }

    /// Does nothing, because the simulated TCP never delays a write.
    pub fn set_nodelay(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    pub fn set_keepalive(&self, interval: Duration) {
        keep_probing(self.id, interval);
    }

    pub fn set_reset_on_close(&self, should_reset: bool) -> io::Result<()> {
        TCP.with_borrow_mut(|tcp| {
            tcp.open_socket(self.id).map(|socket| socket.resets_on_close = should_reset)
        })
    }
}

impl Drop for TcpStream {
    fn drop(&mut self) {
        TCP.with_borrow_mut(|tcp| tcp.close(self.id));
    }
}

impl AsyncRead for TcpStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        TCP.with_borrow_mut(|tcp| {
            let socket = tcp.open_socket(self.id)?;
            if socket.received.is_empty() && !socket.has_peer_finished {
                socket.reader = Some(cx.waker().clone());
                return if socket.is_reset {
                    Poll::Ready(Err(ErrorKind::ConnectionReset.into()))
                } else {
                    Poll::Pending
                };
            }
            let mut read = 0;
            while let Some(bytes) = socket.received.front_mut().filter(|_| buffer.remaining() > 0) {
                let size = bytes.len().min(buffer.remaining());
                buffer.put_slice(&bytes[..size]);
                bytes.advance(size);
                read += size;
                socket.received.pop_front_if(|bytes| bytes.is_empty());
            }
            let peer = tcp.sockets.get_mut(&(self.id ^ 1)).expect("both ends exist");
            peer.unread_by_peer -= read;
            wake(&mut peer.writer);
            Poll::Ready(Ok(()))
        })
    }
}

impl AsyncWrite for TcpStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        TCP.with_borrow_mut(|tcp| {
            let socket = tcp.open_socket(self.id)?;
            if socket.is_reset || socket.has_finished {
                return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
            }
            let room = WINDOW - socket.unread_by_peer;
            if room == 0 {
                socket.writer = Some(cx.waker().clone());
                return Poll::Pending;
            }
            let mut bytes = Vec::new();
            for piece in pieces {
                bytes.extend_from_slice(&piece[..piece.len().min(room - bytes.len())]);
            }
            if bytes.len() > 1 && random::chance(SHORT_WRITES) {
                bytes.truncate(random::within(1..=bytes.len() - 1));
            }
            let size = bytes.len();
            socket.unread_by_peer += size;
            trace::record((self.id, size));
            if size > 0 {
                tcp.send(self.id, Segment::Data(bytes.into()));
            }
            Poll::Ready(Ok(size))
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        TCP.with_borrow_mut(|tcp| {
            tcp.open_socket(self.id)?.has_finished = true;
            tcp.send(self.id, Segment::Finish);
            Poll::Ready(Ok(()))
        })
    }
}
