//! Carries chunks from the thread that drains to the thread that has the sink, so that a file system that stalls
//! holds up neither the draining nor the job.

use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use weft_proto::{Chunk, Sink};

#[derive(Default)]
struct State {
    waiting: Vec<Chunk>,
    /// The bytes that the sink has yet to take.
    bytes: usize,
    is_closed: bool,
    has_failed: bool,
}

pub struct Outlet {
    state: Mutex<State>,
    changed: Condvar,
    /// With more bytes than this waiting, the drain waits too, and counts what it then loses.
    limit: usize,
}

/// The draining side. The outlet closes when it is dropped, even by a panic.
pub struct Inlet<'a>(&'a Outlet);

fn size(chunks: &[Chunk]) -> usize {
    chunks.iter().map(|chunk| chunk.body.len() + size_of::<Chunk>()).sum()
}

impl Outlet {
    pub fn new(limit: usize) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), limit }
    }

    pub fn inlet(&self) -> Inlet<'_> {
        Inlet(self)
    }

    fn wait_while(&self, condition: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.changed.wait_while(state, condition).unwrap_or_else(PoisonError::into_inner)
    }

    /// Feeds `sink` until the inlet closes, or the sink fails.
    pub fn deliver(&self, sink: &mut dyn Sink) -> io::Result<()> {
        loop {
            let chunks =
                std::mem::take(&mut self.wait_while(|it| it.waiting.is_empty() && !it.is_closed).waiting);
            let bytes = size(&chunks);
            let accepted = chunks.into_iter().try_for_each(|chunk| sink.accept(chunk));
            let mut state = self.wait_while(|_| false);
            (state.bytes, state.has_failed) = (state.bytes - bytes, accepted.is_err());
            self.changed.notify_all();
            if accepted.is_err() || bytes == 0 {
                return accepted;
            }
        }
    }
}

impl Inlet<'_> {
    /// Passes `chunks` on. Returns false once the sink has failed.
    pub fn send(&self, chunks: Vec<Chunk>) -> bool {
        let mut state = self.0.wait_while(|it| it.bytes > self.0.limit && !it.has_failed);
        if !chunks.is_empty() && !state.has_failed {
            state.bytes += size(&chunks);
            state.waiting.extend(chunks);
            self.0.changed.notify_all();
        }
        !state.has_failed
    }
}

impl Drop for Inlet<'_> {
    fn drop(&mut self) {
        self.0.wait_while(|_| false).is_closed = true;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use super::*;

    /// Takes each chunk only when it is told to, and fails once nobody can tell it.
    struct Stalled(Receiver<()>, Vec<u8>);

    impl Sink for Stalled {
        fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
            self.0.recv().map(|()| self.1.extend(chunk.body)).map_err(io::Error::other)
        }
    }

    #[test]
    fn a_stalled_sink_holds_nobody_up_and_then_gets_everything_in_order() {
        let ((permit, permits), outlet) = (channel(), Outlet::new(1 << 20));
        let mut sink = Stalled(permits, Vec::new());
        let inlet = outlet.inlet();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                assert!(
                    (0..200)
                        .all(|byte| inlet.send(vec![Chunk { header: Default::default(), body: vec![byte] }]))
                );
                (0..150).for_each(|_| permit.send(()).unwrap());
            });
            assert!(outlet.deliver(&mut sink).is_err());
        });
        assert!(sink.1.into_iter().eq(0..150) && !outlet.inlet().send(Vec::new()));
    }
}
