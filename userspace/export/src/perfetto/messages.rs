//! Which calls the arrows of messages join. A send is written long before its receive is known, so this
//! comes from the analysis that runs before the export's own pass.

use weft_model::{Message, Origin, grown};
use weft_proto::{FunctionId, Nanos, ThreadId};

use super::packets::Arrow;

/// Bounds the memory. No browser could load a timeline with this many.
const MAX_ARROWS: u32 = 4_000_000;

/// One end of an arrow.
#[derive(Clone, Copy)]
struct End {
    /// Its call.
    time: Nanos,
    function: FunctionId,
    arrow: u32,
    /// When the arrow starts.
    start: Nanos,
}

/// One thread's sends, or its receives.
#[derive(Default)]
struct Ends {
    all: Vec<End>,
    /// How many are of calls before the last one that was asked for.
    passed: usize,
}

impl Ends {
    /// Those of one call. Calls are asked for in order.
    fn of_call(&mut self, time: Nanos, function: FunctionId) -> impl Iterator<Item = &End> {
        self.passed += self.all[self.passed..].iter().take_while(|end| end.time < time).count();
        self.all[self.passed..]
            .iter()
            .take_while(move |end| end.time == time)
            .filter(move |end| end.function == function)
    }
}

#[derive(Default)]
pub(super) struct Messages {
    /// By thread.
    threads: Vec<[Ends; 2]>,
    count: u32,
    left_out: u64,
}

impl Messages {
    pub fn add(&mut self, message: &Message) {
        let (Some(send), Some(receive)) = (message.send, message.receive) else { return };
        if self.count == MAX_ARROWS {
            self.left_out += 1;
            return;
        }
        self.count += 1;
        for (side, Origin { thread, time, function, .. }) in [send, receive].into_iter().enumerate() {
            let end = End { time, function, arrow: self.count, start: send.time };
            grown(&mut self.threads, thread.index())[side].all.push(end);
        }
    }

    /// Readies it for [`Self::at`], once it has all messages.
    pub fn sort(&mut self) {
        self.threads.iter_mut().flatten().for_each(|ends| ends.all.sort_by_key(|end| end.time));
    }

    /// The highest id of an arrow.
    pub fn last_id(&self) -> u64 {
        self.count.into()
    }

    /// The arrows that start at a call, and those that end at it with the times at which they start.
    pub fn at(
        &mut self,
        thread: ThreadId,
        time: Nanos,
        function: FunctionId,
    ) -> (Vec<Arrow>, Vec<(Arrow, Nanos)>) {
        let Some([sends, receives]) = self.threads.get_mut(thread.index()) else { return Default::default() };
        let arrow = |end: &End| Arrow(end.arrow.into());
        let ending = receives.of_call(time, function).map(|end| (arrow(end), end.start));
        (sends.of_call(time, function).map(arrow).collect(), ending.collect())
    }

    pub fn warning(&self) -> Option<String> {
        (self.left_out > 0).then(|| {
            format!(
                "only the first {MAX_ARROWS} messages have arrows, and {} more have none.\n\
                 Choose a later part with --from and --to.",
                self.left_out
            )
        })
    }
}
