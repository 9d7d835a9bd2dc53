//! The socket at which the inline library reports. What comes there is untrusted.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags};
use weft_proto::Nanos;
use weft_wire::handshake;
use weft_wire::raw::Head;

use super::queue::{self, Queue};
use super::{Source, Status};
use crate::{Error, Selection, clock, user};

/// How many connections one round takes.
const MAX_ACCEPTED: usize = 4096;
/// A connection that stays silent this long is dropped.
const PATIENCE: Nanos = 10_000_000_000;

/// What a process reported.
pub struct Message {
    pub pid: u32,
    pub kind: u64,
    pub time: Nanos,
    pub attached: Option<OwnedFd>,
    /// A process that waits goes on when this is dropped.
    _connection: OwnedFd,
}

pub struct Rendezvous {
    listener: OwnedFd,
    silent: Vec<(OwnedFd, Nanos)>,
    /// The messages in the queue, by number.
    queued: FxHashMap<u64, Message>,
    count: u64,
    /// Those whose senders wait until the round's probes are in place.
    waiting: Vec<Message>,
}

/// If this weft is itself part of a recorded job, tells that job's recorder that the command will not report to it.
pub fn tell_outer_recorder() -> Option<()> {
    let value = std::env::var(handshake::VARIABLE).ok()?;
    let address = net::SocketAddrUnix::new(handshake::Settings::decode(&value)?.1).ok()?;
    let connection = new_socket().ok()?;
    net::connect(&connection, &address).ok()?;
    let message = [handshake::NESTED, clock::now()].map(u64::to_ne_bytes);
    net::send(&connection, message.as_flattened(), net::SendFlags::NOSIGNAL).ok().map(drop)
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, flags, None)
}

impl Rendezvous {
    /// Listens at `path`, in a folder that keeps other users out, for processes that are to record `calls`.
    pub fn listen(path: &Path, calls: &Selection) -> Result<Self, Error> {
        calls.write_beside(path)?;
        let listen = || -> io::Result<_> {
            let listener = new_socket()?;
            net::bind(&listener, &net::SocketAddrUnix::new(path)?)?;
            net::listen(&listener, 4096)?;
            Ok(listener)
        };
        let listener =
            user::as_invoker(listen).map_err(|cause| Error::Socket { path: path.into(), cause })?;
        Ok(Self { listener, silent: Vec::new(), queued: FxHashMap::default(), count: 0, waiting: Vec::new() })
    }

    /// How soon it must be polled again, if a message is on its way.
    pub fn patience(&self) -> Option<Duration> {
        match (self.queued.is_empty(), self.silent.is_empty()) {
            (false, _) => Some(Duration::ZERO),
            (_, false) => Some(Duration::from_millis(1)),
            _ => None,
        }
    }

    /// The message that a record in the queue stands for.
    pub fn take(&mut self, number: u64) -> Option<Message> {
        self.queued.remove(&number)
    }

    /// Keeps the sender of `message` waiting until [`Self::answer`].
    pub fn keep_waiting(&mut self, message: Message) {
        self.waiting.push(message);
    }

    pub fn answer(&mut self) {
        self.waiting.clear();
    }

    /// The messages that have arrived.
    fn receive(&mut self) -> Vec<Message> {
        let now = clock::now();
        let accepted = std::iter::from_fn(|| {
            net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).ok()
        });
        self.silent.extend(accepted.take(MAX_ACCEPTED).map(|connection| (connection, now)));
        let mut messages = Vec::new();
        for (connection, since) in std::mem::take(&mut self.silent) {
            // The sender is about to write, and this thread may have taken its CPU.
            if since == now {
                let mut connected = [PollFd::new(&connection, PollFlags::IN)];
                let _ = rustix::event::poll(&mut connected, Some(&Timespec { tv_sec: 0, tv_nsec: 200_000 }));
            }
            let mut words = [[0u8; 8]; size_of::<handshake::Message>() / 8];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            match net::recvmsg(
                &connection,
                &mut [IoSliceMut::new(words.as_flattened_mut())],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            ) {
                Err(rustix::io::Errno::AGAIN) if now - since < PATIENCE => {
                    self.silent.push((connection, since))
                }
                Ok(received) if received.bytes == size_of::<handshake::Message>() => {
                    let attached = control.drain().find_map(|message| match message {
                        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
                        _ => None,
                    });
                    let [kind, time] = words.map(u64::from_ne_bytes);
                    // The kernel names the sender, so no process can speak for another.
                    if let Ok(peer) = net::sockopt::socket_peercred(&connection) {
                        let (pid, time) = (peer.pid.as_raw_nonzero().get() as u32, time.min(clock::now()));
                        messages.push(Message { pid, kind, time, attached, _connection: connection });
                    }
                }
                _ => {}
            }
        }
        messages
    }
}

impl Source for Rendezvous {
    fn poll(&mut self, queue: &mut Queue) -> Status {
        for message in self.receive().into_iter().filter(|message| message.kind != handshake::GREETING) {
            self.count += 1;
            queue.push(
                queue::ids(message.pid, 0),
                Head::new(queue::MESSAGE, 0, 0),
                message.time,
                &[self.count],
                &[],
            );
            self.queued.insert(self.count, message);
        }
        Status::default()
    }

    fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.listener.as_fd()]
    }
}
