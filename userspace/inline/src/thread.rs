//! Each thread's ring, and what it remembers between calls.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release};

use weft_ebpf_probes::handshake::RING;
use weft_ebpf_probes::layout::{LAYER, MAX_NUMBERED_WORDS, POLLS, STACK, STACK_BYTES, STACK_OF_CALL};
use weft_ebpf_probes::raw::{Head, Repeat};
use weft_ebpf_probes::ring::{FOLDS, HEADER_BYTES, Producer};

use crate::arch::Caller;
use crate::repeat::{Fingerprint, Numbers};
use crate::sandbox;
use crate::session::{self, KeepErrno, now};

/// The main thread usually makes most of the calls. Pages cost nothing until they are written.
const MAIN_RING_BYTES: usize = 16 << 20;
const RING_BYTES: usize = 4 << 20;
/// A run of polls is cut after this many clock units, which is a few milliseconds.
const MAX_FOLD_SPAN: u64 = 1 << 23;
const SEEN_PLACES: usize = 4096;

pub struct Thread {
    pub ring: Producer,
    /// The Fortran call that is on its way to its C function.
    pub binding: Option<(u16, Caller)>,
    pub spill: Vec<u64>,
    pub injected: bool,
    folds: usize,
    /// A hash set of the call paths and communicators that the recorder has been told of.
    seen: Box<[u64]>,
    seen_count: usize,
    /// Where reading is safe. A fibre's stack lies elsewhere, and has no known end.
    stack: Range<u64>,
    memory: (NonNull<u8>, usize),
    pid: libc::pid_t,
    numbers: Numbers,
}

thread_local! {
    /// The session generation that was last looked at, and the thread's state in it.
    static CURRENT: Cell<(u64, *mut Thread)> = const { Cell::new((0, null_mut())) };
}

/// This thread's state, if it is being recorded. It must not be held across a call into the program.
#[inline(always)]
pub fn current() -> Option<&'static mut Thread> {
    let (generation, thread) = CURRENT.get();
    if generation != session::generation() {
        return renew();
    }
    // SAFETY: only this thread has the pointer, and it is freed only after `CURRENT` is changed.
    let thread = unsafe { thread.as_mut() }?;
    if thread.ring.header().abandoned.load(Relaxed) != 0 {
        return abandon();
    }
    Some(thread)
}

#[cold]
fn abandon() -> Option<&'static mut Thread> {
    let _errno = KeepErrno::new();
    session::end(CURRENT.get().0);
    renew()
}

#[cold]
fn renew() -> Option<&'static mut Thread> {
    static AT_EXIT: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let _errno = KeepErrno::new();
    let generation = session::generation();
    release(generation);
    let settings = session::settings()?;
    let tid = thread_id();
    let mut thread = if sandbox::is_closed() {
        sandbox::take_spare()?
    } else {
        let mut thread =
            Thread::create(if tid == std::process::id() { MAIN_RING_BYTES } else { RING_BYTES })?;
        thread.stack = stack_range().unwrap_or(0..0);
        thread
    };
    thread.injected = settings.injected;
    thread.ring.header().tid.store(tid, Release);
    let thread = Box::into_raw(thread);
    CURRENT.set((generation, thread));
    // SAFETY: the destructor belongs to a library that is never unloaded, and the thread is ours alone.
    unsafe {
        let key = AT_EXIT.get_or_init(|| {
            let mut key = 0;
            (libc::pthread_key_create(&mut key, Some(exiting)) == 0).then_some(key)
        });
        key.map(|key| libc::pthread_setspecific(key, thread.cast()));
        thread.as_mut()
    }
}

fn release(generation: u64) {
    let (_, thread) = CURRENT.replace((generation, null_mut()));
    // Freeing could make a system call.
    if !thread.is_null() && !sandbox::is_closed() {
        // SAFETY: it came from a box, and nothing points to it any more.
        drop(unsafe { Box::from_raw(thread) });
    }
}

unsafe extern "C" fn exiting(_: *mut c_void) {
    let _errno = KeepErrno::new();
    release(0);
}

/// The thread's id, which its CPU clock's id holds, so that it takes no system call.
fn thread_id() -> u32 {
    let mut clock = 0;
    // SAFETY: the thread is alive, and `clock` is writable.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    !(clock >> 3) as u32
}

fn stack_range() -> Option<Range<u64>> {
    let (mut start, mut size) = (null_mut(), 0);
    // SAFETY: the attributes are used only between their successful initialisation and their destruction.
    unsafe {
        let mut attributes = std::mem::zeroed();
        (libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0).then_some(())?;
        libc::pthread_attr_getstack(&attributes, &mut start, &mut size);
        libc::pthread_attr_destroy(&mut attributes);
    }
    Some(start as u64..start as u64 + size as u64)
}

/// Growing a file past this limit would raise SIGXFSZ.
fn file_size_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX)
}

impl Thread {
    /// Makes a ring and hands it to the recorder.
    pub fn create(data_bytes: usize) -> Option<Box<Self>> {
        let data_bytes = 1 << data_bytes.min(file_size_limit().checked_sub(HEADER_BYTES)?).checked_ilog2()?;
        let size = HEADER_BYTES + data_bytes;
        (data_bytes >= 2 * STACK_BYTES).then_some(())?;
        // SAFETY: the calls take no pointer but a C string, and the mapping is new, zeroed and of `size`.
        let (file, memory, ring) = unsafe {
            let fd = libc::memfd_create(c"weft".as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
            let file = (fd >= 0).then(|| OwnedFd::from_raw_fd(fd))?;
            let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
            (libc::ftruncate(fd, size as _) == 0 && libc::fcntl(fd, libc::F_ADD_SEALS, seals) == 0)
                .then_some(())?;
            let memory =
                libc::mmap(null_mut(), size, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, fd, 0);
            let memory = NonNull::new(memory.cast::<u8>()).filter(|_| memory != libc::MAP_FAILED)?;
            libc::madvise(memory.as_ptr().cast(), size, libc::MADV_DONTDUMP);
            (file, memory, Producer::new(memory, data_bytes))
        };
        let thread = Box::new(Self {
            ring,
            binding: None,
            spill: Vec::new(),
            injected: false,
            folds: 0,
            seen: vec![0; SEEN_PLACES].into(),
            seen_count: 0,
            stack: 0..0,
            memory: (memory, size),
            pid: std::process::id() as _,
            numbers: Numbers::new(),
        });
        session::send(RING, Some(file.as_fd())).map(|_| thread)
    }

    /// Room for a record, after the polls that came before it.
    #[inline(always)]
    pub fn reserve(&mut self, words: usize) -> Option<&mut [u64]> {
        self.flush_folds();
        self.ring.reserve(words, now)
    }

    /// Writes a record as its number, if it has one. Returns whether it has.
    #[inline(always)]
    pub fn repeat(&mut self, print: Option<Fingerprint>, time: u64) -> bool {
        let Some(number) = print.and_then(|print| self.numbers.find(print)) else { return false };
        if let Some([word]) = self.reserve(1) {
            *word = Repeat::new(number, time).0;
            self.ring.commit(1);
        }
        true
    }

    /// Writes the record of `words` words that `fill` makes, and numbers it.
    #[inline(always)]
    pub fn write_new(&mut self, print: Option<Fingerprint>, words: usize, fill: impl FnOnce(&mut [u64])) {
        self.flush_folds();
        let Some(room) = self.ring.reserve(words, now) else { return };
        fill(room);
        if let (Some(print), [head, ..], ..=MAX_NUMBERED_WORDS) = (print, room, words) {
            *head = Head { cpu: self.numbers.add(print) + 1, ..Head::unpack(*head) }.pack();
        }
        self.ring.commit(words);
    }

    /// Writes a whole record, and returns whether it was kept.
    pub fn write(&mut self, head: Head, time: u64, body: &[u64]) -> bool {
        self.flush_folds();
        self.ring.write(head, time, body);
        self.ring.header().dropped.load(Relaxed) == 0
    }

    /// Counts a failed poll.
    #[inline(always)]
    pub fn fold(&mut self, function: u16, site: u64, start: u64, end: u64) {
        let mut folds = self.ring.header().folds().iter().take(self.folds);
        match folds
            .find(|fold| fold.site.load(Relaxed) == site && fold.function.load(Relaxed) == function.into())
        {
            Some(fold) if end.wrapping_sub(fold.first.load(Relaxed)) < MAX_FOLD_SPAN => {
                fold.busy.store(fold.busy.load(Relaxed) + end.saturating_sub(start), Relaxed);
                fold.last.store(end, Relaxed);
                fold.count.store(fold.count.load(Relaxed) + 1, Relaxed);
            }
            found => {
                if found.is_some() || self.folds == FOLDS {
                    self.flush_folds();
                }
                let Some(fold) = self.ring.header().folds().get(self.folds) else { return };
                fold.function.store(function.into(), Relaxed);
                fold.site.store(site, Relaxed);
                fold.busy.store(end.saturating_sub(start), Relaxed);
                fold.first.store(start, Relaxed);
                fold.last.store(end, Relaxed);
                fold.count.store(1, Release);
                self.folds += 1;
            }
        }
    }

    #[inline(always)]
    fn flush_folds(&mut self) {
        if self.folds > 0 {
            self.write_folds();
        }
    }

    #[inline(never)]
    fn write_folds(&mut self) {
        self.folds = 0;
        while let Some((function, time, body)) = self.ring.header().take_oldest_fold() {
            self.ring.write(Head::new(POLLS, 0, function), time, &body);
        }
    }

    /// Whether this is the first time that the thread sees `key`. Once its set is full, nothing is new.
    #[inline(always)]
    pub fn is_new(&mut self, key: u64) -> bool {
        let mut place = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
        while let Some(seen) = self.seen.get_mut(place % SEEN_PLACES).filter(|seen| **seen != key) {
            if *seen == 0 {
                let has_room = self.seen_count < SEEN_PLACES * 3 / 4;
                if has_room {
                    *seen = key;
                    self.seen_count += 1;
                }
                return has_room;
            }
            place += 1;
        }
        false
    }

    /// Copies the stack for the recorder to unwind, the first time that a call comes from this site at this depth.
    #[inline(always)]
    pub fn note_path(&mut self, caller: Caller) {
        if self.is_new(caller.site ^ caller.sp.rotate_left(37)) {
            self.copy_stack(caller);
        }
    }

    #[cold]
    fn copy_stack(&mut self, caller: Caller) {
        let sp = caller.own_sp();
        if !self.stack.contains(&sp) {
            return;
        }
        let bytes = ((self.stack.end - sp) as usize).min(STACK_BYTES) & !7;
        let words = 8 + bytes / 8;
        let Some((fixed, rest)) = self.reserve(words).and_then(<[u64]>::split_first_chunk_mut) else {
            return;
        };
        let head = Head { words: words as u16, ..Head::new(STACK, STACK_OF_CALL, 0) };
        *fixed = [head.pack(), now(), caller.site, sp, caller.fp, 0, 0, bytes as u64];
        for (index, word) in rest.iter_mut().enumerate() {
            // SAFETY: the word is on this thread's stack. It is read as a volatile so that the loop does not
            // become a memcpy, which a sanitizer would check against the program's red zones.
            *word = unsafe { (sp as *const u64).add(index).read_volatile() };
        }
        self.ring.commit(words);
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // A forked child shares this ring with its parent, which is still using it.
        if self.pid == std::process::id() as libc::pid_t {
            self.ring.header().closed.store(1, Release);
        }
        // SAFETY: the mapping is this thread's, and the producer goes with it.
        unsafe { libc::munmap(self.memory.0.as_ptr().cast(), self.memory.1) };
    }
}

/// Writes a record of the OpenCL layer on this thread's ring, and returns whether it was kept.
pub fn write_layer(time: u64, body: &[u64]) -> bool {
    current().is_some_and(|thread| thread.write(Head::new(LAYER, 0, 0), time, body))
}
