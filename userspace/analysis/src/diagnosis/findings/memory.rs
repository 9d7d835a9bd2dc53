//! What page faults cost, and whether they come from allocation churn or from the first touch of new memory. And
//! threads that are far from their memory.

use std::collections::BTreeMap;

use weft_model::Scope;
use weft_proto::{Nanos, StackId};

use super::Property;
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::naming::{Cost, Namer, Sense};
use crate::summary::Site;
use crate::units;

/// Fewer samples than this may be interrupts.
const LEAST_SAMPLES: u64 = 5;
/// The system calls by which an allocator gives memory back.
const RELEASING_CALLS: [&str; 4] = ["brk", "munmap", "madvise", "mremap"];
/// Freeing a page takes a fair part of the time that faulting it in does. So there is churn if that many calls take
/// that share of the faults' time.
const LEAST_RELEASES: u64 = 20;
const LEAST_RELEASING_SHARE: f64 = 0.05;
/// What a sample's stack has if it is in an allocation.
const ALLOCATORS: [&str; 7] =
    ["malloc", "calloc", "realloc", "posix_memalign", "aligned_alloc", "memalign", "operator new"];
const LEAST_REMOTE_SHARE: f64 = 0.25;

impl Evidence<'_> {
    pub(super) fn page_faults(&self, namer: &mut Namer) -> Property {
        let (mut faults, mut samples) =
            (Property { sense: Sense::Faults, ..Property::new("page_faults") }, 0);
        for (id, thread) in self.working_threads() {
            for (activity, ns) in self.work.of_thread(id) {
                let Activity::Compute { after, within } = activity else { continue };
                let stacks =
                    self.sums.profile.samples.get(&(id, Scope::Code { after, within })).into_iter().flatten();
                let (all, faulting) =
                    stacks.fold((0, 0), |sums, (_, counts)| (sums.0 + counts.0, sums.1 + counts.1));
                if faulting > 0 && self.sums.faults_explain(id, faulting, self.definitions) {
                    let sampled_ns = faulting.saturating_mul(self.host_of(id).sample_period_ns);
                    // A few samples say little of a share, but cannot stand for more time than there was.
                    let ns = if all < LEAST_SAMPLES {
                        ns.min(sampled_ns as f64)
                    } else {
                        ns * ratio(faulting, all)
                    };
                    faults.blame(id, activity, ns as Nanos);
                    samples += faulting;
                }
            }
            let counted = thread.minor_faults.saturating_add(thread.major_faults);
            faults.count =
                faults.count.saturating_add(if faults.victims.contains_key(&id) { counted } else { 0 });
        }
        if samples < LEAST_SAMPLES {
            return Property::new("page_faults");
        }
        let largest = namer.causes(&faults.causes, Sense::Faults).into_iter().next();
        faults.path = largest.map(|cause| cause.path).unwrap_or_default();
        faults.name = match self.churn(faults.cost()) {
            Some(_) => match self.allocating_path(namer).first() {
                Some(site) => format!("memory that is freed and allocated again, as by {}", site.short()),
                None => "memory that is freed and allocated again".into(),
            },
            None => "the first touch of new memory".into(),
        };
        faults
    }

    /// Where the job gets most new memory from the kernel again and again. Without system calls, samples in the allocator tell.
    pub(crate) fn allocating_path(&self, namer: &mut Namer) -> Vec<Site> {
        let mut stacks = Vec::from_iter(self.repeated_allocations());
        if stacks.is_empty() {
            let allocates = |stack: StackId| {
                let mut names = self
                    .definitions
                    .frames_of(stack)
                    .flat_map(|frame| &self.definitions.frames[frame].locations);
                names.any(|at| ALLOCATORS.contains(&at.function.as_str()))
            };
            let sampled = self
                .sums
                .profile
                .samples
                .iter()
                .filter(|((thread, _), _)| self.has(*thread))
                .flat_map(|(_, it)| it);
            stacks.extend(
                sampled.filter(|(stack, _)| allocates(**stack)).map(|(&stack, counts)| (stack, counts.0)),
            );
        }
        stacks.sort_unstable();
        // By line, with the heaviest path to each.
        let mut lines: BTreeMap<Site, (u64, (u64, Vec<Site>))> = BTreeMap::new();
        for (stack, weight) in stacks {
            let path = namer.paths.own_path(stack);
            let Some(line) = path.first().map(|site| lines.entry(site.clone()).or_default()) else {
                continue;
            };
            *line = (line.0.saturating_add(weight), std::mem::take(&mut line.1).max((weight, path)));
        }
        lines.into_values().max().map(|(_, (_, path))| path).unwrap_or_default()
    }

    /// The processes whose threads run on other nodes than hold their memory. What that costs is not known.
    pub(super) fn remote_memory(&self) -> Option<Property> {
        let (mut remote, mut shares) = (Property::new("remote_memory"), Vec::new());
        for worker in self.workers() {
            let pages = &self.definitions.processes[worker.process].pages_by_node;
            let share = self.sums.memory.processes.get(&worker.process).and_then(|it| it.remote_share(pages));
            if let Some(share) = share.filter(|&share| share >= LEAST_REMOTE_SHARE) {
                remote.charge(worker.threads[0], 0);
                shares.push(share);
            }
        }
        remote.count = Some(shares.len() as u64).filter(|&count| count > 0)?;
        Some(Property { name: units::percent(shares.iter().sum::<f64>() / shares.len() as f64), ..remote })
    }

    /// The time in the calls that map and free memory, if they explain page faults that took `faults_ns`.
    pub(crate) fn churn(&self, faults_ns: Nanos) -> Option<Vec<Cost>> {
        let releases = |id| RELEASING_CALLS.contains(&self.name_of(id));
        let in_calls = self.time_in(|activity| {
            matches!(activity, Activity::Kernel(id) | Activity::Blocked(id) if releases(id) || self.name_of(id) == "mmap")
        });
        let count: u64 = self
            .calls()
            .filter(|call| releases(call.1))
            .map(|call| call.3.count)
            .fold(0, u64::saturating_add);
        let ns: f64 = in_calls.iter().map(|cost| cost.2).sum();
        let releases_much = count >= LEAST_RELEASES && ns >= LEAST_RELEASING_SHARE * faults_ns as f64;
        (releases_much && !self.touches_pages_once() || self.allocates_past_peak()).then_some(in_calls)
    }

    fn peak_bytes(&self) -> f64 {
        let footprints =
            self.workers().iter().filter_map(|worker| self.sums.memory.processes.get(&worker.process));
        footprints.map(|it| it.peak as f64).sum()
    }

    /// Each stack at which the job was seen to get new memory more than once, with the bytes.
    fn repeated_allocations(&self) -> impl Iterator<Item = (StackId, u64)> {
        let own = self
            .sums
            .memory
            .allocations
            .iter()
            .filter(|((thread, _), (count, _))| self.has(*thread) && *count > 1);
        own.map(|(&(_, stack), &(_, bytes))| (stack, bytes))
    }

    /// Whether those add up to several times its peak sizes. That shows churn of huge pages too, which are freed in no time.
    fn allocates_past_peak(&self) -> bool {
        let bytes = self.repeated_allocations().fold(0, |sum: u64, (_, bytes)| sum.saturating_add(bytes));
        self.peak_bytes() > 0.0 && bytes as f64 > 3.0 * self.peak_bytes()
    }

    /// Whether the job has had about one fault for each small page of its peak sizes.
    fn touches_pages_once(&self) -> bool {
        const PAGE_BYTES: f64 = 4096.0;
        let faults: f64 = self.working_threads().map(|(_, thread)| thread.minor_faults as f64).sum();
        (0.5..1.5).contains(&(faults * PAGE_BYTES / self.peak_bytes()))
    }
}
