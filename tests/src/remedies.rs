//! Programs that lose time for one reason each, and the same with the remedy that their first action describes.

use crate::{Cmd, Fields, Lab, Mpi, OpenMp, Recording, Running, Workload};

/// A planted cause.
#[derive(Clone, Copy, Debug)]
pub struct Remedy {
    /// What is wrong.
    pub cause: &'static str,
    /// The kind of action that mends it.
    pub kind: &'static str,
    /// Words of that action, which name the change that the mended program has.
    pub words: &'static str,
}

const fn remedy(cause: &'static str, kind: &'static str, words: &'static str) -> Remedy {
    Remedy { cause, kind, words }
}

impl Remedy {
    /// Every one.
    pub const ALL: [Self; 11] = [
        remedy("imbalance", "balance", "evenly between the ranks: rank 0"),
        remedy("triangle", "balance", "evenly between the threads"),
        remedy("binding", "bind", "--bind-to none"),
        remedy("oversubscription", "threads", "Start at most"),
        remedy("churn", "allocation", "MALLOC_TRIM_THRESHOLD_=4000000000 and MALLOC_MMAP_MAX_=0"),
        remedy("late_receive", "overlap", "with MPI_Isend"),
        remedy("small_messages", "batch", "into one for each peer"),
        remedy("serial_code", "parallelise", "rebuild_tables"),
        remedy("lock", "lock", "out of the critical section"),
        remedy("blocking_transfers", "overlap", "CL_FALSE"),
        remedy("neighbour", "neighbour", "Keep hog"),
    ];

    /// The one with this cause.
    #[track_caller]
    pub fn of(cause: &str) -> Self {
        Self::ALL.into_iter().find(|remedy| remedy.cause == cause).expect("a planted cause")
    }

    fn threads() -> Workload {
        Workload::new("advice/threads.c").openmp(OpenMp::Gnu)
    }

    fn job(self, is_mended: bool) -> Cmd {
        let mode = |mode: &'static str| [mode].into_iter().chain(is_mended.then_some("mended"));
        let ranks =
            |mpi, name| Workload::new("advice/ranks.c").mpi(mpi).openmp(OpenMp::Gnu).cmd().args(mode(name));
        let bound = |count, to, name| {
            Mpi::OpenMpi.launcher(count).args(["--bind-to", to]).wrap(ranks(Mpi::OpenMpi, name))
        };
        let cpus = std::thread::available_parallelism().map_or(2, |cpus| cpus.get() as u32);
        match self.cause {
            "imbalance" | "late_receive" | "small_messages" => bound(2, "hwthread", self.cause),
            "neighbour" => bound(2, "hwthread", "steps"),
            "binding" => bound(1, if is_mended { "none" } else { "hwthread" }, "regions"),
            // MPICH's ranks spin while they wait, however many there are.
            "oversubscription" => {
                Mpi::Mpich.run(if is_mended { cpus } else { 2 * cpus }, ranks(Mpi::Mpich, self.cause))
            }
            "blocking_transfers" => Workload::new("advice/transfers.c").opencl().cmd().args(mode(self.cause)),
            "churn" if is_mended => Self::threads()
                .cmd()
                .arg("churn")
                .env("MALLOC_TRIM_THRESHOLD_", "4000000000")
                .env("MALLOC_MMAP_MAX_", "0"),
            _ => Self::threads().cmd().args(mode(self.cause)).env("OMP_PROC_BIND", "true"),
        }
    }

    /// Starts the neighbour, if there is to be one.
    #[track_caller]
    fn disturb(self, lab: &Lab, is_mended: bool) -> Option<Running> {
        (self.cause == "neighbour" && !is_mended).then(|| {
            let hog = lab.start(Self::threads().named("hog").cmd().arg("hog").env("OMP_PROC_BIND", "true"));
            hog.wait_for("ready");
            hog
        })
    }

    /// Records the program with weft's defaults.
    #[track_caller]
    pub fn record(self, lab: &Lab, is_mended: bool) -> Recording<'_> {
        let (job, _neighbour) = (self.job(is_mended), self.disturb(lab, is_mended));
        lab.record_with(&[], job)
    }

    /// How many nanoseconds the program takes without weft, by its own clock.
    #[track_caller]
    pub fn time(self, lab: &Lab, is_mended: bool) -> f64 {
        let (job, _neighbour) = (self.job(is_mended), self.disturb(lab, is_mended));
        lab.run(job).ok().fact("elapsed").float("elapsed")
    }
}
