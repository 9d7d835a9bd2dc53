//! What files cost a job, as properties: stalls on storage, small reads and writes, and storms of metadata calls.

use std::collections::BTreeMap;

use weft_proto::*;

use super::Property;
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::naming::Namer;
use crate::diagnosis::system::files::{FilePlace, FileTally, path_of};
use crate::diagnosis::tallies::add;

type Uses<'a> = BTreeMap<&'a FilePlace, &'a FileTally>;

/// The key whose `weights` have the largest sum.
fn heaviest<K: Ord + Default>(weights: impl Iterator<Item = (K, Nanos)>) -> K {
    let mut sums = BTreeMap::<K, Nanos>::new();
    weights.for_each(|(key, ns)| add(sums.entry(key).or_default(), ns));
    sums.into_iter().max_by_key(|(_, ns)| *ns).map(|(key, _)| key).unwrap_or_default()
}

impl Evidence<'_> {
    /// Gives `property` the call, the file and the path with the most of `weight` among `uses`.
    fn place_in_files(
        &self,
        property: &mut Property,
        uses: &Uses,
        weight: impl Fn(&FilePlace, &FileTally) -> Nanos,
    ) {
        let weights =
            || uses.iter().map(|(place, tally)| (*place, weight(place, tally))).filter(|(_, ns)| *ns > 0);
        let function = heaviest(weights().map(|(place, ns)| (place.function, ns)));
        let of_call = || weights().filter(|(place, _)| place.function == function);
        let file = heaviest(of_call().map(|(place, ns)| (place.file, ns)));
        let [on_file, on_all] = [true, false].map(|is_only| {
            of_call().filter(|(it, _)| !is_only || it.file == file).map(|(_, ns)| ns).sum::<Nanos>()
        });
        property.name = self.name_of(function).into();
        property.call = function.is_some().then(|| property.name.clone());
        property.file =
            (file.is_some() && on_file >= on_all / 4).then(|| self.definitions.names[file].text.clone());
        property.path = path_of(heaviest(of_call().map(|(place, ns)| (place.stack, ns))), self.definitions);
    }

    /// A sync is all a wait for storage. Of any other call, only the sleep is.
    fn stalls(&self, uses: &Uses, namer: &mut Namer) -> Property {
        let mut stalls = Property::new("io_stall");
        let is_sync =
            |tally: &FileTally| matches!(tally.access, Some(Access::Sync | Access::SynchronousWrite));
        let mut syncs = BTreeMap::<_, Nanos>::new();
        for (place, tally) in uses.iter().filter(|(_, tally)| is_sync(tally)) {
            add(
                syncs.entry((place.thread, place.function)).or_default(),
                tally.calls_ns.saturating_sub(tally.slept_ns),
            );
        }
        let mut longest = (0, ThreadId::NONE, FunctionId::NONE);
        for (id, thread) in self.working_threads() {
            for (&syscall, &(count, ..)) in BTreeMap::from_iter(&thread.analysed.blocked) {
                let ns = thread.analysed.storage_ns(syscall);
                if ns > 0 {
                    stalls.count += count;
                    stalls.blame(id, Activity::Blocked(syscall), ns);
                    let (in_kernel, waking) =
                        (Activity::Kernel(syscall), Activity::Preempted(ProcessId::NONE));
                    let awake_ns = syncs.get(&(id, syscall)).copied().unwrap_or(0);
                    stalls.blame(id, in_kernel, awake_ns);
                    // The rest of that went into getting a CPU again after each sleep.
                    stalls.cuts.push((id, waking, (awake_ns as f64 - self.work.on(id, in_kernel)).max(0.0)));
                    longest = longest.max((ns, id, syscall));
                }
            }
        }
        let (_, thread, syscall) = longest;
        self.place_in_files(
            &mut stalls,
            uses,
            |place, tally| if place.function == syscall { tally.slept_ns } else { 0 },
        );
        if stalls.path.is_empty() {
            stalls.path = namer.sleep_path(thread, syscall);
        }
        stalls.name = self.name_of(syscall).into();
        stalls.is_synchronous = uses.iter().any(|(place, tally)| place.function == syscall && is_sync(tally));
        stalls.object = match (syscall.is_some(), stalls.file_name()) {
            (true, Some(file)) => format!("{} of {file}", stalls.name),
            (true, None) => stalls.name.clone(),
            (false, Some(file)) => format!("page faults on {file}"),
            (false, None) if self.host_of(thread).syscalls => "page faults".into(),
            (false, None) => "the kernel".into(),
        };
        stalls
    }

    /// The share of the job's time in which its system calls were recorded.
    fn share_with_syscalls(&self) -> f64 {
        let Some((thread, _)) = self.working_threads().next() else { return 1.0 };
        let (host, start) = (self.host_of(thread).id, self.job().start);
        let (shift, end) = (self.definitions.shift(HostId(host)), start.saturating_add(self.run_ns()));
        let gaps = self.definitions.omissions.iter().filter(|it| it.host == host && it.api() == Api::Syscall);
        // A gap is defined again once it has ended.
        let gaps = BTreeMap::from_iter(
            gaps.map(|it| (it.from_ns, if it.to_ns == 0 { end } else { shift.apply(it.to_ns) })),
        );
        let hidden =
            gaps.into_iter().map(|(from, to)| to.min(end).saturating_sub(shift.apply(from).max(start)));
        1.0 - ratio(hidden.fold(0, u64::saturating_add), self.run_ns())
    }

    /// The property of the calls among `uses`, of which `chosen` gives the count and the time.
    fn flood(
        &self,
        kind: &'static str,
        uses: &Uses,
        chosen: impl Fn(&FileTally) -> (u64, Nanos),
    ) -> Property {
        let (mut flood, seen) = (Property::new(kind), self.share_with_syscalls());
        let mut times = BTreeMap::<_, Nanos>::new();
        for (place, tally) in uses {
            flood.count += chosen(tally).0;
            add(times.entry((place.thread, place.function)).or_default(), chosen(tally).1);
        }
        for ((thread, function), ns) in times {
            let ns = ((ns as f64 / seen) as Nanos).min(self.sums.usage.lifetime(thread));
            flood.blame(thread, Activity::Kernel(function), ns);
        }
        self.place_in_files(&mut flood, uses, |_, tally| chosen(tally).1);
        let on = flood.file_name().map_or(String::new(), |file| format!(" of {file}"));
        flood.object = format!("{}{on}", flood.name);
        if seen < 1.0 {
            // A replay can shorten only the calls that were seen.
            flood.cuts.clear();
            flood.is_estimate = true;
        }
        flood
    }

    pub(super) fn files(&self, namer: &mut Namer) -> [Property; 3] {
        let uses = Uses::from_iter(
            self.sums
                .files
                .tallies
                .iter()
                .filter(|(place, _)| !place.is_outside && self.is_member(place.thread)),
        );
        // The time in which a call sleeps is a stall.
        let awake = |tally: &FileTally, ns: Nanos| ns.min(tally.calls_ns.saturating_sub(tally.slept_ns));
        let small = self.flood("small_io", &uses, |tally| match tally.access {
            Some(Access::Read | Access::Write) => (tally.small, awake(tally, tally.small_ns)),
            _ => (0, 0),
        });
        let metadata = self.flood("metadata_storm", &uses, |tally| match tally.access {
            Some(Access::Open | Access::Metadata) => (tally.calls, awake(tally, tally.calls_ns)),
            _ => (0, 0),
        });
        [self.stalls(&uses, namer), small, metadata]
    }
}
