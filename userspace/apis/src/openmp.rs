//! The entry points of GCC's libgomp and LLVM's libomp.

use crate::capture::Arg::{self, *};
use crate::capture::MAX_ARGS;

/// What an OpenMP runtime function does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OmpOp {
    /// Not the runtime's: a region's or task's outlined function. Its record holds its own address,
    /// then its data.
    Body,
    /// Runs `Body(Data)` on a team.
    Parallel,
    /// Runs `Body` on a team, with the further arguments that the second parameter counts.
    ForkCall,
    /// Sets `Threads` for the next `ForkCall`.
    PushThreads,
    /// Waits for the team.
    Barrier,
    /// Takes `Lock`, or with none the runtime's own lock of this number.
    Acquire(u8),
    /// Releases it.
    Release(u8),
    /// Takes `Lock` if it is free, and returns whether it was.
    TryLock,
    /// Makes, and perhaps runs, tasks.
    Task,
    /// Waits for tasks.
    TaskWait,
    /// Hands out work.
    Share,
}

use OmpOp::{Acquire, Barrier, ForkCall, Parallel, PushThreads, Release, Share, Task, TaskWait, TryLock};

/// The construct that a program which imports `symbol` uses, if weft does not trace it.
pub fn untraced_construct(symbol: &str) -> Option<&'static str> {
    let starts_with = |starts: &[&str]| starts.iter().any(|start| symbol.starts_with(start));
    if starts_with(&["GOMP_target", "__tgt_target"]) {
        Some("OpenMP `target` regions")
    } else if starts_with(&["GOMP_teams", "__kmpc_fork_teams"]) {
        Some("OpenMP `teams` regions")
    } else if symbol.starts_with("GOMP_parallel") && (symbol.ends_with("_start") || symbol.ends_with("_end"))
    {
        Some("the parallel regions of GCC before 4.9")
    } else {
        None
    }
}

/// Where names share an address, a uprobe cannot tell them apart and takes the first. So the ones that
/// today's compilers call come first.
#[rustfmt::skip]
pub(crate) const ROWS: &[(&str, OmpOp, &[Arg])] = &[
    ("outlined", OmpOp::Body, &[Body, Data]),

    ("GOMP_parallel GOMP_parallel_reductions GOMP_parallel_sections", Parallel, &[Body, Data, Threads]),
    ("GOMP_parallel_loop_nonmonotonic_dynamic GOMP_parallel_loop_nonmonotonic_guided GOMP_parallel_loop_static \
      GOMP_parallel_loop_dynamic GOMP_parallel_loop_guided", Parallel, &[Body, Data, Threads, X, X, X, X, X]),
    ("GOMP_parallel_loop_maybe_nonmonotonic_runtime GOMP_parallel_loop_nonmonotonic_runtime \
      GOMP_parallel_loop_runtime", Parallel, &[Body, Data, Threads, X, X, X, X]),
    ("GOMP_barrier GOMP_barrier_cancel GOMP_loop_end GOMP_loop_end_cancel GOMP_sections_end \
      GOMP_sections_end_cancel GOMP_workshare_task_reduction_unregister", Barrier, &[]),
    ("GOMP_critical_start", Acquire(1), &[]),
    ("GOMP_critical_end", Release(1), &[]),
    ("GOMP_atomic_start", Acquire(2), &[]),
    ("GOMP_atomic_end", Release(2), &[]),
    ("GOMP_ordered_start __kmpc_ordered", Acquire(3), &[]),
    ("GOMP_ordered_end __kmpc_end_ordered", Release(3), &[]),
    ("GOMP_critical_name_start omp_set_lock omp_set_nest_lock", Acquire(0), &[Lock]),
    ("GOMP_critical_name_end omp_unset_lock omp_unset_nest_lock", Release(0), &[Lock]),
    ("omp_test_lock omp_test_nest_lock", TryLock, &[Lock]),
    ("GOMP_task", Task, &[Body, X, X, X, X, X, X, X, X, X]),
    ("GOMP_taskloop GOMP_taskloop_ull", Task, &[Body, X, X, X, X, X, X, X, X, X, X]),
    ("GOMP_taskwait_depend_nowait", Task, &[]),
    ("GOMP_taskwait GOMP_taskwait_depend GOMP_taskgroup_end GOMP_taskyield", TaskWait, &[]),
    ("GOMP_loop_nonmonotonic_dynamic_start GOMP_loop_nonmonotonic_guided_start \
      GOMP_loop_maybe_nonmonotonic_runtime_start GOMP_loop_nonmonotonic_runtime_start GOMP_loop_dynamic_start \
      GOMP_loop_guided_start GOMP_loop_runtime_start GOMP_loop_nonmonotonic_dynamic_next \
      GOMP_loop_nonmonotonic_guided_next GOMP_loop_maybe_nonmonotonic_runtime_next \
      GOMP_loop_nonmonotonic_runtime_next GOMP_loop_dynamic_next GOMP_loop_guided_next GOMP_loop_runtime_next \
      GOMP_loop_ull_nonmonotonic_dynamic_next GOMP_loop_ull_nonmonotonic_guided_next \
      GOMP_loop_ull_maybe_nonmonotonic_runtime_next GOMP_loop_end_nowait GOMP_sections_start GOMP_sections_next \
      GOMP_sections_end_nowait GOMP_single_start GOMP_single_copy_start GOMP_single_copy_end", Share, &[]),
    ("GOMP_loop_static_start GOMP_loop_static_next GOMP_sections2_start GOMP_scope_start \
      GOMP_loop_ull_maybe_nonmonotonic_runtime_start GOMP_loop_ull_nonmonotonic_runtime_start \
      GOMP_loop_ull_runtime_start GOMP_loop_ull_static_next GOMP_loop_ull_dynamic_next GOMP_loop_ull_guided_next \
      GOMP_loop_ull_nonmonotonic_runtime_next GOMP_loop_ull_runtime_next", Share, &[]),
    ("GOMP_loop_ordered_static_start GOMP_loop_ordered_dynamic_start GOMP_loop_ordered_guided_start \
      GOMP_loop_ordered_runtime_start GOMP_loop_ordered_static_next GOMP_loop_ordered_dynamic_next \
      GOMP_loop_ordered_guided_next GOMP_loop_ordered_runtime_next GOMP_loop_ull_ordered_runtime_start \
      GOMP_loop_ull_ordered_static_next GOMP_loop_ull_ordered_dynamic_next GOMP_loop_ull_ordered_guided_next \
      GOMP_loop_ull_ordered_runtime_next", Share, &[]),
    ("GOMP_loop_doacross_static_start GOMP_loop_doacross_dynamic_start GOMP_loop_doacross_guided_start \
      GOMP_loop_doacross_runtime_start GOMP_loop_ull_doacross_static_start GOMP_loop_ull_doacross_dynamic_start \
      GOMP_loop_ull_doacross_guided_start GOMP_loop_ull_doacross_runtime_start GOMP_doacross_post \
      GOMP_doacross_ull_post", Share, &[]),
    ("GOMP_loop_ull_nonmonotonic_dynamic_start GOMP_loop_ull_nonmonotonic_guided_start GOMP_loop_ull_static_start \
      GOMP_loop_ull_dynamic_start GOMP_loop_ull_guided_start GOMP_loop_ull_ordered_static_start \
      GOMP_loop_ull_ordered_dynamic_start GOMP_loop_ull_ordered_guided_start", Share, &[X; 7]),
    ("GOMP_loop_doacross_start GOMP_loop_ull_doacross_start", Share, &[X; 8]),
    ("GOMP_loop_start GOMP_loop_ordered_start", Share, &[X; 9]),
    ("GOMP_loop_ull_start GOMP_loop_ull_ordered_start", Share, &[X; 10]),
    // These are variadic, with one argument for each loop of the nest. Fortran allows 15 dimensions.
    ("GOMP_doacross_wait GOMP_doacross_ull_wait", Share, &[X; MAX_ARGS]),

    ("__kmpc_fork_call", ForkCall, &[X, X, Body, Data]),
    ("__kmpc_push_num_threads", PushThreads, &[X, X, Threads]),
    ("__kmpc_barrier __kmpc_cancel_barrier __kmpc_copyprivate __kmpc_end_reduce __kmpc_barrier_master \
      __kmpc_barrier_master_nowait", Barrier, &[]),
    ("__kmpc_critical __kmpc_critical_with_hint", Acquire(0), &[X, X, Lock]),
    ("__kmpc_end_critical", Release(0), &[X, X, Lock]),
    ("__kmpc_omp_task_alloc", Task, &[X, X, X, X, X, Body]),
    ("__kmpc_omp_task", Task, &[]),
    ("__kmpc_omp_task_with_deps", Task, &[X; 7]),
    ("__kmpc_taskloop", Task, &[X; 11]),
    ("__kmpc_taskloop_5", Task, &[X; 12]),
    ("__kmpc_omp_taskwait __kmpc_end_taskgroup __kmpc_omp_taskyield __kmpc_omp_wait_deps \
      __kmpc_task_reduction_modifier_fini", TaskWait, &[]),
    ("__kmpc_omp_taskwait_deps_51", TaskWait, &[X; 7]),
    ("__kmpc_doacross_wait __kmpc_doacross_post", Share, &[]),
    ("__kmpc_reduce __kmpc_reduce_nowait", Share, &[X; 7]),
    ("__kmpc_dispatch_next_4 __kmpc_dispatch_next_4u __kmpc_dispatch_next_8 __kmpc_dispatch_next_8u __kmpc_single",
        Share, &[]),
];
