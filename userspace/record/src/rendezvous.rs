//! The socket at which the inline library reports, and the rings that it hands over. Both are untrusted.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::ptr::NonNull;

use memmap2::MmapRaw;
use rustix::fs::{SealFlags, fcntl_get_seals, fstat};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags};
use weft_ebpf_probes::handshake;
use weft_ebpf_probes::ring::{Consumer, HEADER_BYTES, MAX_DATA_BYTES};
use weft_proto::Nanos;

use crate::calls::Repeats;
use crate::{Error, clock, user};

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
}

impl Rendezvous {
    /// Listens at `path`, in a folder that keeps other users out.
    pub fn listen(path: &Path) -> Result<Self, Error> {
        let listen = || -> io::Result<_> {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let listener =
                net::socket_with(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, flags, None)?;
            net::bind(&listener, &net::SocketAddrUnix::new(path)?)?;
            net::listen(&listener, 4096)?;
            Ok(listener)
        };
        let listener =
            user::as_invoker(listen).map_err(|cause| Error::Socket { path: path.into(), cause })?;
        Ok(Self { listener, silent: Vec::new() })
    }

    /// The descriptors that become readable when there is a message.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(self.listener.as_fd())
            .chain(self.silent.iter().map(|(connection, _)| connection.as_fd()))
    }

    /// The messages that have arrived.
    pub fn receive(&mut self) -> Vec<Message> {
        let now = clock::now();
        let accepted = std::iter::from_fn(|| {
            net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).ok()
        });
        self.silent.extend(accepted.take(512).map(|connection| (connection, now)));
        let mut messages = Vec::new();
        for (connection, since) in std::mem::take(&mut self.silent) {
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

/// One thread's ring.
pub struct Ring {
    pub consumer: Consumer,
    /// Records that were copied out, and how far they have been decoded.
    pub words: Vec<u64>,
    pub decoded: usize,
    pub repeats: Repeats,
    /// The thread's id in the recorder's namespace, once it has written something.
    pub tid: Option<u32>,
    _memory: MmapRaw,
}

impl Ring {
    /// Maps `file`, unless its owner could shrink it under the recorder, or its size is wrong.
    pub fn map(file: &OwnedFd) -> Option<Self> {
        fcntl_get_seals(file).ok().filter(|seals| seals.contains(SealFlags::SHRINK))?;
        let size = usize::try_from(fstat(file).ok()?.st_size).ok()?;
        let data_bytes = size
            .checked_sub(HEADER_BYTES)
            .filter(|bytes| bytes.is_power_of_two() && (4096..=MAX_DATA_BYTES).contains(bytes))?;
        let memory = memmap2::MmapOptions::new().len(size).map_raw(file).ok()?;
        // SAFETY: the mapping has this size, is sealed against shrinking, and is dropped with the consumer.
        let consumer = unsafe { Consumer::new(NonNull::new(memory.as_mut_ptr())?, data_bytes) };
        Some(Self {
            consumer,
            words: Vec::new(),
            decoded: 0,
            repeats: Repeats::default(),
            tid: None,
            _memory: memory,
        })
    }
}

// SAFETY: the consumer's pointer is to the mapping that the ring owns.
unsafe impl Send for Ring {}
