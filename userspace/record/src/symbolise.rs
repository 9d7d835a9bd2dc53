//! Finds functions and source lines on a thread of its own, because one large debug file takes longer to
//! read than a ring takes to fill.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use weft_proto::schema::{Frame, Location};
use weft_symbols::{Elf, Symbolizer};

pub struct Worker {
    requests: Sender<Vec<(Frame, Arc<Elf>)>>,
    answers: Receiver<Frame>,
}

/// Every stack passes through glibc, whose debug files take longer to unpack than all else that weft does for a
/// short job. Nobody mends their program by a line in there.
fn is_glibc(elf: &Elf) -> bool {
    let name = elf.path().rsplit('/').next().unwrap_or_default();
    ["libc.so", "libc-2.", "libm.so", "libm-2.", "libpthread", "ld-"]
        .iter()
        .any(|start| name.starts_with(start))
}

impl Worker {
    pub fn start() -> std::io::Result<Self> {
        let (requests, inbox) = channel::<Vec<(Frame, Arc<Elf>)>>();
        let (outbox, answers) = channel();
        std::thread::Builder::new().name("weft-symbols".into()).spawn(move || {
            // Unlike the drain, this can wait for the job.
            crate::privileges::yield_priority();
            let mut symbolizer = Symbolizer::default().without_lines_of(is_glibc);
            for (mut frame, elf) in inbox.into_iter().flatten() {
                let found = symbolizer.locate(&elf, frame.address).into_iter();
                frame.locations = found
                    .map(|it| Location { function: it.function, file: it.file, line: it.line })
                    .collect();
                if !frame.locations.is_empty() && outbox.send(frame).is_err() {
                    return;
                }
            }
        })?;
        Ok(Self { requests, answers })
    }

    /// Asks for `frames`, and returns those that have been done since the last time.
    pub fn exchange(&self, mut frames: Vec<(Frame, Arc<Elf>)>) -> impl Iterator<Item = Frame> {
        frames.sort_by_key(|(frame, _)| (frame.module, frame.address));
        if !frames.is_empty() {
            // If the worker has died, frames keep their addresses.
            let _ = self.requests.send(frames);
        }
        self.answers.try_iter()
    }

    /// Waits for the rest.
    pub fn finish(self) -> impl Iterator<Item = Frame> {
        drop(self.requests);
        self.answers.into_iter()
    }
}
