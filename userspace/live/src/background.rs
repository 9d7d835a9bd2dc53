//! Runs a sink on its own thread, so that a burst of its work does not hold up the recorder's draining.

use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use weft_proto::schema::ChunkKind;
use weft_proto::{Chunk, Sink};

/// How many chunks may wait. When they do, the recorder waits too, and counts what it then loses.
const BACKLOG: usize = 256;

/// A sink that has something to say at the end.
pub trait Stage: Sink + Send + 'static {
    fn summary(&self) -> Vec<String>;
}

type Ending = (Vec<String>, io::Result<()>);

pub struct Background {
    running: Option<(SyncSender<Chunk>, JoinHandle<Ending>)>,
    summary: Vec<String>,
}

impl Background {
    pub fn start(mut stage: impl Stage) -> io::Result<Self> {
        let (sender, chunks) = sync_channel(BACKLOG);
        let thread = std::thread::Builder::new().name("weft-output".into()).spawn(move || {
            let outcome = chunks.into_iter().try_for_each(|chunk| stage.accept(chunk));
            (stage.summary(), outcome)
        })?;
        Ok(Self { running: Some((sender, thread)), summary: Vec::new() })
    }

    /// Empty until the recording has ended.
    pub fn summary(&self) -> &[String] {
        &self.summary
    }

    fn finish(&mut self) -> io::Result<()> {
        let Some((sender, thread)) = self.running.take() else { return Ok(()) };
        drop(sender);
        let (summary, outcome) = thread.join().map_err(|_| io::Error::other("the output's thread failed"))?;
        self.summary = summary;
        outcome
    }
}

impl Sink for Background {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        let is_last = chunk.header.kind() == ChunkKind::End;
        let Some((sender, _)) = &self.running else { return Err(io::Error::other("the output has ended")) };
        if sender.send(chunk).is_err() || is_last { self.finish() } else { Ok(()) }
    }
}

impl Drop for Background {
    /// A recorder that gives up still leaves behind all that it had handed over.
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
