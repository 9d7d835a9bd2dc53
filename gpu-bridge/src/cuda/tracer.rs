//! Starts CUPTI, turns its buffers into records, and stops it.

use std::alloc::{Layout, alloc, dealloc};
use std::ffi::{CStr, c_void};
use std::hash::BuildHasher;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::activity::{Activity, kind};
use super::cupti::{Code, Cupti, DOMAINS, MAX_CALLBACK_ID, MULTIPLE_SUBSCRIBERS};
use super::record::{Command, Effect, Record, Work};

/// Small, since a command that is still running holds its whole buffer back.
const BUFFER: Layout = Layout::new::<[u64; 16 << 10]>();
/// Past this many, CUPTI gets none and counts what it drops.
const MAX_BUFFERS: usize = 512;
/// Past this many, the names are told afresh.
const MAX_NAMES: usize = 1 << 16;
const FORCED_FLUSH: u32 = 1;
/// Before this version, of CUDA 12.6, finalising could crash a program that uses graphs.
const SAFE_FINALIZE: u32 = 24;
/// CUDA 12.8 and 12.9 time each recorded event on the device, which holds up its streams.
const TIMED_EVENTS: std::ops::Range<u32> = 26..130000;

/// The buffers that CUPTI has completed, each with its valid bytes. Its callbacks take no pointer to anything else.
static COMPLETED: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());
static BUFFERS: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" fn request_buffer(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    // SAFETY: the layout is not empty, and CUPTI gives three places to write to.
    unsafe {
        let room = if BUFFERS.load(Relaxed) < MAX_BUFFERS { alloc(BUFFER) } else { null_mut() };
        BUFFERS.fetch_add(usize::from(!room.is_null()), Relaxed);
        (*buffer, *size, *most_records) = (room, if room.is_null() { 0 } else { BUFFER.size() }, 0);
    }
}

unsafe extern "C" fn complete_buffer(_: *mut c_void, _: u32, buffer: *mut u8, _: usize, valid: usize) {
    if !buffer.is_null()
        && let Ok(mut completed) = COMPLETED.lock()
    {
        completed.push((buffer as usize, valid.min(BUFFER.size())));
    }
}

/// Why tracing did not start.
#[derive(Clone, Copy, Debug)]
pub struct Failure(Code);

impl std::fmt::Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.0 {
            MULTIPLE_SUBSCRIBERS => out.write_str("another tool is using CUPTI; run without that tool"),
            code => write!(
                out,
                "CUPTI did not start (error {code}); it must be of a release that the driver supports"
            ),
        }
    }
}

fn check(code: Code) -> Result<(), Failure> {
    if code == 0 { Ok(()) } else { Err(Failure(code)) }
}

/// A subscription to CUPTI. A process can have one.
pub struct Tracer {
    cupti: Cupti,
    subscriber: usize,
    kinds: Vec<u32>,
    /// The host's clock, in nanoseconds.
    clock: fn() -> u64,
    device_name: fn(u32) -> String,
    /// The numbers of the names that the recorder has, by their hashes.
    names: FxHashMap<u64, u32>,
    last_name: u32,
    devices: FxHashSet<u32>,
    /// The effects that the recorder has yet to hear are missing, and when it last had all.
    missing: u64,
    whole_at: u64,
}

impl Tracer {
    /// Starts to collect activities, and has `callback` called around each call that is `wanted`, which is asked with
    /// the call's domain, id and name.
    ///
    /// # Safety
    /// `callback` is the address of a `CUpti_CallbackFunc`, and the process has no other tracer.
    pub unsafe fn start(
        cupti: Cupti,
        callback: usize,
        mut wanted: impl FnMut(u32, u32, &str) -> bool,
        clock: fn() -> u64,
        device_name: fn(u32) -> String,
    ) -> Result<Self, Failure> {
        let mut subscriber = 0;
        // SAFETY: the caller's contract.
        check(unsafe { (cupti.subscribe)(&mut subscriber, callback, null_mut()) })?;
        let (kinds, names, last_name, devices, missing) = Default::default();
        let mut tracer = Self {
            cupti,
            subscriber,
            kinds,
            clock,
            device_name,
            names,
            last_name,
            devices,
            missing,
            whole_at: clock(),
        };
        if let Err(failure) = tracer.enable_kinds() {
            tracer.stop(&mut |_| true);
            tracer.unsubscribe();
            return Err(failure);
        }
        for (domain, id) in
            DOMAINS.into_iter().flat_map(|domain| (1..MAX_CALLBACK_ID).map(move |id| (domain, id)))
        {
            if cupti.function_of(domain, id).is_some_and(|name| wanted(domain, id, name)) {
                // SAFETY: the subscriber is ours, and CUPTI has named this id.
                unsafe { (cupti.enable_callback)(1, subscriber, domain, id) };
            }
        }
        Ok(tracer)
    }

    fn enable_kinds(&mut self) -> Result<(), Failure> {
        // SAFETY: both are functions of a library that is never unloaded.
        check(unsafe { (self.cupti.register_callbacks)(request_buffer, complete_buffer) })?;
        let events = (!TIMED_EVENTS.contains(&self.cupti.version())).then_some(kind::CUDA_EVENT);
        let commands = [kind::CONCURRENT_KERNEL, kind::MEMCPY, kind::MEMCPY2, kind::MEMSET];
        for kind in commands.into_iter().chain([kind::SYNCHRONIZATION]).chain(events) {
            // SAFETY: it takes no pointer.
            match check(unsafe { (self.cupti.enable)(kind) }) {
                Ok(()) => self.kinds.push(kind),
                Err(failure) if commands.contains(&kind) => return Err(failure),
                // What a call waited for is then inferred from the times.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Gives `write` the records of the buffers that hold no running command. It returns whether it could keep one.
    pub fn flush(&mut self, write: &mut dyn FnMut(Record) -> bool) {
        self.drain(0, write);
    }

    /// Stops collecting, and gives `write` all that is left.
    pub fn stop(&mut self, write: &mut dyn FnMut(Record) -> bool) {
        for kind in std::mem::take(&mut self.kinds) {
            // SAFETY: it takes no pointer.
            unsafe { (self.cupti.disable)(kind) };
        }
        self.drain(FORCED_FLUSH, write);
    }

    /// Ends the callbacks, and leaves CUPTI to whoever comes next.
    pub fn unsubscribe(self) {
        // SAFETY: the subscriber is ours.
        unsafe { (self.cupti.unsubscribe)(self.subscriber) };
    }

    /// The same, and takes CUPTI out of the driver where that is safe.
    ///
    /// # Safety
    /// It has been stopped, and the caller is the callback at a call's exit.
    pub unsafe fn detach(self) {
        if self.cupti.version() < SAFE_FINALIZE {
            return self.unsubscribe();
        }
        // SAFETY: the caller's contract.
        unsafe { (self.cupti.finalize)() };
    }

    /// What is added to a time of CUPTI's to give the host's. Of a few readings, the quickest is the best.
    fn clock_offset(&self) -> u64 {
        let read = |_| {
            let (before, mut theirs) = ((self.clock)(), 0);
            // SAFETY: it is writable.
            unsafe { (self.cupti.get_timestamp)(&mut theirs) };
            let taken = (self.clock)() - before;
            (taken, (before + taken / 2).wrapping_sub(theirs))
        };
        (0..3).map(read).min().map_or(0, |(_, offset)| offset)
    }

    fn drain(&mut self, flags: u32, write: &mut dyn FnMut(Record) -> bool) {
        let (cupti, began, mut dropped) = (self.cupti, (self.clock)(), 0);
        // SAFETY: a null context stands for all, and the count is writable.
        unsafe {
            (cupti.flush_all)(flags);
            (cupti.get_dropped)(null_mut(), 0, &mut dropped);
        }
        self.missing += dropped as u64;
        let offset = self.clock_offset();
        for (buffer, valid) in COMPLETED.lock().map(|mut it| std::mem::take(&mut *it)).unwrap_or_default() {
            // SAFETY: `request_buffer` allocated it, and CUPTI has filled this much and given it back.
            unsafe {
                for activity in cupti.activities(std::slice::from_raw_parts_mut(buffer as *mut u8, valid)) {
                    self.pass_on(activity, offset, write);
                }
                dealloc(buffer as *mut u8, BUFFER);
            }
            BUFFERS.fetch_sub(1, Relaxed);
        }
        let span_ns = (self.clock)() - self.whole_at;
        if self.missing == 0 || write(Record::Dropped { count: self.missing, span_ns }) {
            (self.missing, self.whole_at) = (0, began);
        }
    }

    fn pass_on(&mut self, activity: Activity, offset: u64, write: &mut dyn FnMut(Record) -> bool) {
        let Activity { correlation, mut effect, name: text } = activity;
        if let Effect::Ran(Command { device, start, end, work, .. }) = &mut effect {
            // It was still running at a forced flush, or the device had no room for its times.
            if *start == 0 || end < start {
                return;
            }
            (*start, *end) = (start.wrapping_add(offset), end.wrapping_add(offset));
            if !self.devices.contains(device)
                && write(Record::Device { number: *device, name: &(self.device_name)(*device) })
            {
                self.devices.insert(*device);
            }
            if let (Work::Kernel { name, .. }, Some(text)) = (work, text) {
                *name = self.number_of(text, write);
            }
        }
        self.missing += u64::from(!write(Record::Effect { correlation, effect }));
    }

    fn number_of(&mut self, name: &CStr, write: &mut dyn FnMut(Record) -> bool) -> u32 {
        let hash = FxBuildHasher.hash_one(name);
        if let Some(&number) = self.names.get(&hash) {
            return number;
        }
        if self.names.len() >= MAX_NAMES {
            (self.names, self.last_name) = Default::default();
        }
        let (text, number) = (name.to_string_lossy(), self.last_name + 1);
        if !write(Record::Name { number, text: &text[..text.floor_char_boundary(Record::MAX_TEXT_BYTES)] }) {
            return 0;
        }
        self.last_name = number;
        *self.names.entry(hash).or_insert(number)
    }
}
