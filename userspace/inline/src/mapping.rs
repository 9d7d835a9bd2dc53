//! Makes a thread's buffer and hands it to the recorder, or says why it could not.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, Release};

use weft_wire::buffer::{self, HEADER_BYTES, Memory, SLOT_BYTES, SLOTS};
use weft_wire::handshake::{self, Unrecorded};

use crate::{glibc, sandbox, session};

/// A live buffer, with its session. A thread that cannot reach the socket leaves word in its header.
static MAILBOX: Mutex<Option<(Memory, u64)>> = Mutex::new(None);

/// A buffer that the recorder has been given.
pub struct Mapping {
    pub memory: Memory,
    start: NonNull<u8>,
    size: usize,
    pid: u32,
}

/// Growing a file past this limit would raise SIGXFSZ.
fn file_size_limit() -> usize {
    usize::try_from(glibc::soft_limit(libc::RLIMIT_FSIZE)).unwrap_or(usize::MAX)
}

impl Mapping {
    /// A buffer of up to `slots` slots.
    pub fn create(slots: usize) -> Result<Self, Unrecorded> {
        let slots = slots.min(file_size_limit().saturating_sub(HEADER_BYTES) / SLOT_BYTES);
        let size = buffer::size(slots);
        SLOTS.contains(&slots).then_some(()).ok_or(Unrecorded::FileSize)?;
        // SAFETY: the calls take no pointer but a C string, and the mapping is new, zeroed and of `size`.
        let (file, mapping) = unsafe {
            let fd = libc::memfd_create(c"weft".as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
            let file = (fd >= 0).then(|| OwnedFd::from_raw_fd(fd)).ok_or(Unrecorded::Descriptors)?;
            let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
            if libc::ftruncate(fd, size as _) != 0 || libc::fcntl(fd, libc::F_ADD_SEALS, seals) != 0 {
                return Err(Unrecorded::Memory);
            }
            let start =
                libc::mmap(null_mut(), size, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, fd, 0);
            let start =
                NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED).ok_or(Unrecorded::Memory)?;
            libc::madvise(start.as_ptr() as *mut _, size, libc::MADV_DONTDUMP);
            (file, Self { memory: Memory::new(start, slots), start, size, pid: std::process::id() })
        };
        if session::send(handshake::RING, Some(file.as_fd())).is_none() {
            let lacks_descriptors = std::io::Error::last_os_error().raw_os_error() == Some(libc::EMFILE);
            return Err(if lacks_descriptors { Unrecorded::Descriptors } else { Unrecorded::Socket });
        }
        if let Ok(mut mailbox) = MAILBOX.try_lock() {
            let generation = session::generation();
            if mailbox.is_none_or(|(_, own)| own != generation) {
                *mailbox = Some((mapping.memory, generation));
            }
        }
        Ok(mapping)
    }
}

/// Runs `work` on the mailbox, unless a fork has left it locked.
fn with_mailbox(work: impl FnOnce(&mut Option<(Memory, u64)>)) -> bool {
    const TRIES: usize = 1 << 20;
    (0..TRIES).find_map(|_| MAILBOX.try_lock().ok()).map(|mut mailbox| work(&mut mailbox)).is_some()
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let own = std::ptr::from_ref(self.memory.header());
        let is_unused = with_mailbox(|mailbox| _ = mailbox.take_if(|(it, _)| std::ptr::eq(it.header(), own)));
        // A forked child shares this buffer with its parent, which is still using it.
        if self.pid == std::process::id() {
            self.memory.header().closed.store(1, Release);
        }
        if is_unused {
            // SAFETY: the mapping is this one's, and its thread's log goes with it.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.size) };
        }
    }
}

/// Tells the recorder that calls of the thread `tid` are missing.
#[cold]
pub fn report(reason: Unrecorded, tid: u32) {
    if session::send(handshake::UNRECORDED | reason.pack(tid) << 8, None).is_some() {
        return;
    }
    with_mailbox(|mailbox| {
        if let Some((memory, own)) = mailbox {
            // A child that is forked under seccomp has only its parent's buffer to leave word in.
            let (reason, tid) = match *own == session::generation() {
                true => (reason, tid),
                false if sandbox::is_closed() => (Unrecorded::SandboxedChild, 0),
                false => return,
            };
            let header = memory.header();
            let count = header.unrecorded_count.load(Relaxed);
            header
                .unrecorded
                .get(count as usize)
                .into_iter()
                .for_each(|it| it.store(reason.pack(tid), Relaxed));
            header.unrecorded_count.store(count.saturating_add(1), Release);
        }
    });
}
