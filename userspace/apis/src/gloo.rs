//! PyTorch's collectives on CPUs. gloo runs them on threads of its own, so they are traced where PyTorch starts and
//! awaits them: in `c10d::ProcessGroupGloo`, whose methods take the place of their result and the group first.

use self::GlooOp::*;

/// What one of those functions does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GlooOp {
    /// Makes a group, from a store, a rank and a size.
    Init,
    /// Starts a collective in which all wait for all.
    AllToAll,
    /// Starts a barrier.
    Barrier,
    /// Starts one in which all wait for a root, which is the first field of the options at this position.
    FromRoot(u8),
    /// Starts one in which the root waits, likewise.
    ToRoot(Option<u8>),
    /// Waits for one collective.
    Wait,
    /// Waits for all that a backward pass has started.
    WaitForGradients,
}

const GROUP: &str = "_ZN4c10d16ProcessGroupGloo";
pub(crate) const MARKER: &str = "_ZN4c10d16ProcessGroupGloo7barrierERKNS_14BarrierOptionsE";

/// Each with its symbols in the releases of PyTorch, less [`GROUP`].
pub(crate) const ROWS: &[(&str, GlooOp, &[&str])] = &[
    (
        "gloo:init",
        Init,
        &[
            "C1ERKN3c1013intrusive_ptrINS_5StoreENS1_6detail34intrusive_target_default_null_typeIS3_EEEEiiNS2_INS0_7OptionsENS5_ISA_EEEE",
        ],
    ),
    (
        "gloo:all_reduce",
        AllToAll,
        &[
            "9allreduceERSt6vectorIN2at6TensorESaIS3_EERKNS_16AllreduceOptionsE",
            "16allreduce_sparseERSt6vectorIN2at6TensorESaIS3_EERKNS_16AllreduceOptionsE",
            "19allreduce_coalescedERSt6vectorIN2at6TensorESaIS3_EERKNS_25AllreduceCoalescedOptionsE",
        ],
    ),
    (
        "gloo:all_gather",
        AllToAll,
        &[
            "9allgatherERSt6vectorIS1_IN2at6TensorESaIS3_EESaIS5_EERS5_RKNS_16AllgatherOptionsE",
            "19allgather_coalescedERSt6vectorIS1_IN2at6TensorESaIS3_EESaIS5_EERS5_RKNS_16AllgatherOptionsE",
            "15_allgather_baseERN2at6TensorES3_RKNS_16AllgatherOptionsE",
            "17all_gather_singleERN2at6TensorES3_RKNS_16AllgatherOptionsE",
            "31allgather_into_tensor_coalescedERSt6vectorIN2at6TensorESaIS3_EES6_RKNS_16AllgatherOptionsE",
            "27all_gather_single_coalescedERSt6vectorIN2at6TensorESaIS3_EES6_RKNS_16AllgatherOptionsE",
        ],
    ),
    (
        "gloo:all_to_all",
        AllToAll,
        &[
            "8alltoallERSt6vectorIN2at6TensorESaIS3_EES6_RKNS_15AllToAllOptionsE",
            "13alltoall_baseERN2at6TensorES3_RSt6vectorIlSaIlEES7_RKNS_15AllToAllOptionsE",
            "17all_to_all_singleERN2at6TensorES3_RSt6vectorIlSaIlEES7_RKNS_15AllToAllOptionsE",
        ],
    ),
    (
        "gloo:reduce_scatter",
        AllToAll,
        &[
            "14reduce_scatterERSt6vectorIN2at6TensorESaIS3_EERS1_IS5_SaIS5_EERKNS_20ReduceScatterOptionsE",
            "20_reduce_scatter_baseERN2at6TensorES3_RKNS_20ReduceScatterOptionsE",
            "21reduce_scatter_singleERN2at6TensorES3_RKNS_20ReduceScatterOptionsE",
            "31reduce_scatter_tensor_coalescedERSt6vectorIN2at6TensorESaIS3_EES6_RKNS_20ReduceScatterOptionsE",
            "31reduce_scatter_single_coalescedERSt6vectorIN2at6TensorESaIS3_EES6_RKNS_20ReduceScatterOptionsE",
        ],
    ),
    ("gloo:barrier", Barrier, &["7barrierERKNS_14BarrierOptionsE"]),
    ("gloo:broadcast", FromRoot(3), &["9broadcastERSt6vectorIN2at6TensorESaIS3_EERKNS_16BroadcastOptionsE"]),
    (
        "gloo:scatter",
        FromRoot(4),
        &["7scatterERSt6vectorIN2at6TensorESaIS3_EERS1_IS5_SaIS5_EERKNS_14ScatterOptionsE"],
    ),
    (
        "gloo:gather",
        ToRoot(Some(4)),
        &["6gatherERSt6vectorIS1_IN2at6TensorESaIS3_EESaIS5_EERS5_RKNS_13GatherOptionsE"],
    ),
    ("gloo:reduce", ToRoot(None), &["6reduceERSt6vectorIN2at6TensorESaIS3_EERKNS_13ReduceOptionsE"]),
    ("Work::wait", Wait, &["_ZN4c10d4Work4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"]),
    ("DDP:all_reduce", WaitForGradients, &["_ZN4c10d7Reducer17finalize_backwardEv"]),
];

pub(crate) fn symbols(name: &str) -> Vec<String> {
    let own = ROWS.iter().filter(|row| row.0 == name).flat_map(|row| row.2);
    own.map(|symbol| if symbol.starts_with("_Z") { (*symbol).into() } else { [GROUP, symbol].concat() })
        .collect()
}
