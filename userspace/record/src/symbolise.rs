//! Finds functions and source lines on a thread of its own, because one large debug file takes longer to
//! read than a ring takes to fill.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use weft_proto::Progress;
use weft_proto::schema::{Frame, Location};
use weft_symbols::{Elf, Symbolizer};

pub struct Worker {
    requests: Sender<Vec<(Frame, Arc<Elf>)>>,
    answers: Receiver<Frame>,
    unanswered: u64,
    progress: Arc<Progress>,
}

/// Every stack passes through glibc, whose debug files take longer to unpack than all else that weft does for a
/// short job. Nobody mends their program by a line in there.
fn is_glibc(elf: &Elf) -> bool {
    let name = elf.path().rsplit('/').next().unwrap_or_default();
    ["libc.so", "libc-2.", "libm.so", "libm-2.", "libpthread", "ld-"]
        .iter()
        .any(|start| name.starts_with(start))
}

fn is_named(frame: &Frame) -> bool {
    !frame.locations.is_empty()
}

impl Worker {
    pub fn start(progress: Arc<Progress>) -> std::io::Result<Self> {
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
                if outbox.send(frame).is_err() {
                    return;
                }
            }
        })?;
        Ok(Self { requests, answers, unanswered: 0, progress })
    }

    /// Asks for `frames`, and returns those that have been done since the last time.
    pub fn exchange(&mut self, mut frames: Vec<(Frame, Arc<Elf>)>) -> impl Iterator<Item = Frame> {
        frames.sort_by_key(|(frame, _)| (frame.module, frame.address));
        self.unanswered += frames.len() as u64;
        if !frames.is_empty() {
            // If the worker has died, frames keep their addresses.
            let _ = self.requests.send(frames);
        }
        self.answers.try_iter().inspect(|_| self.unanswered -= 1).filter(is_named)
    }

    /// Waits for the rest.
    pub fn finish(self) -> impl Iterator<Item = Frame> {
        drop(self.requests);
        self.progress.begin("Finding source lines", self.unanswered);
        self.answers.into_iter().inspect(move |_| self.progress.advance(1)).filter(is_named)
    }
}
