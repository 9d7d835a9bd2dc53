//! Timelines, written and read back.

use weft_model::{Observer, Sched, Slice};

use super::*;

#[test]
fn slices_of_any_length_and_of_many_strands_come_back() {
    let mut builder = Builder::default();
    let (thread, trace) = (builder.process("app", None), builder.build());
    let (store, mut end, mut written) = (Arc::new(Store::default()), 0, Vec::new());
    let mut writer = TimelineWriter::new(&store);
    for number in 0..6000 {
        let (site, length) =
            (number % 2000, (1 << (number % 40)) - u64::from(number % 40 > 0 && number % 3 == 0));
        let from = end + u64::from(number % 7 == 0);
        let scope = Scope::Code { after: FrameId(site), within: FunctionId::NONE };
        end = from + length;
        let (syscall, sched) = (FunctionId::NONE, Sched::Running);
        writer.slice(
            &Slice { thread, from, to: end, scope, syscall, sched, paused: false },
            trace.definitions(),
        );
        written.push((site as usize, from, end));
    }
    let (finished, mut timelines) = (writer.finish(), Timelines::default());
    let (ids, shift) = (trace.translation(0, &trace.file_ids(0)), ClockShift::default());
    timelines.files.push(FileBlocks { store, ids, shift });
    finished.into_iter().for_each(|timeline| timelines.add(0, timeline));

    let (mut cursors, mut read) = (Cursors::new(&timelines, |_| true), Vec::new());
    for (count, &(_, _, until)) in (1..).zip(&written) {
        cursors.advance(thread, until, |step| {
            let Step::Slice { strand, from, to, .. } = step else { panic!("only slices were written") };
            read.push((strand, from, to));
        });
        assert_eq!(read.len(), count);
    }
    assert_eq!(read, written);
}
