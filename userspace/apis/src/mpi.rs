//! MPI's functions. A row with an element count also stands for its large-count `_c` form.
//!
//! `tests/tests/coverage/tables.rs` holds the rows to the installed headers and libraries.

use crate::capture::Arg::{self, *};
use crate::capture::{Count, Item};

/// What an MPI function does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MpiOp {
    /// Nothing that weft decodes.
    Plain,
    /// Starts MPI.
    Init,
    /// Ends it.
    Finalize,
    /// `MPI_Pcontrol`.
    Control,
    /// Makes an error handler, which may throw.
    ErrorHandler,
    /// `MPI_Comm_rank`.
    Rank,
    /// `MPI_Comm_size`.
    Size,
    /// Sends, receives or both, according to its parameters. With a new request it does not block.
    Transfer,
    /// Prepares a transfer for `MPI_Start`.
    TransferInit,
    /// Receives the message of a matching probe.
    MatchedRecv,
    /// Waits for a message. With a new handle it also claims it.
    Probe,
    /// The same without waiting.
    Iprobe,
    /// Starts persistent requests.
    Start,
    /// Waits for requests.
    Wait,
    /// The same without waiting. With no pointer to requests, its first parameter is the request.
    Test,
    /// `MPI_Cancel`.
    Cancel,
    /// `MPI_Request_free`.
    RequestFree,
    /// A collective. With a new request it does not block.
    Collective(Shape),
    /// Prepares one for `MPI_Start`.
    CollectiveInit(Shape),
    /// Makes or frees a communicator or a group.
    Communicator(CommOp),
    /// Makes or frees a datatype.
    Datatype(TypeOp),
    /// One-sided communication.
    OneSided,
    /// MPI-IO.
    File,
}

/// How a collective moves its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Shape {
    Barrier,
    Broadcast,
    Scatter,
    Gather,
    Reduce,
    Allreduce,
    Allgather,
    Alltoall,
    ReduceScatter,
    Scan,
    Neighbor,
}

/// How a communicator or a group comes about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum CommOp {
    Dup,
    Split,
    SplitType,
    Cart,
    CartSub,
    /// From the group in the second parameter, by all of the parent.
    Create,
    /// The same, by the group's members alone.
    CreateGroup,
    /// Keeps its parent's order unless the parameter at this position allows otherwise.
    Graph(u8),
    Inter,
    Merge,
    /// Only the library can say who the members are.
    Opaque,
    Free,
    Group,
    Include,
    Exclude,
    /// Makes a group that weft does not work out.
    OpaqueGroup,
}

impl CommOp {
    /// Whether its new handle is a communicator.
    pub fn makes_communicator(self) -> bool {
        !matches!(self, Self::Free | Self::Group | Self::Include | Self::Exclude | Self::OpaqueGroup)
    }
}

/// How a datatype's size follows from its constructor's parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TypeOp {
    /// `Type`'s size times this many leading parameters.
    Product(u8),
    /// `Type`'s size times the sum of the second parameter's integers.
    Indexed,
    /// The sum of block lengths times their types' sizes.
    Struct,
    /// `Type`'s size times the product of the third parameter's integers.
    Subarray,
    /// It does not.
    Opaque,
    /// `MPI_Type_commit`.
    Commit,
    /// `MPI_Type_size`.
    Size,
    /// `MPI_Type_free`.
    Free,
}

const fn ints(length_at: u8) -> Arg {
    In(Item::Int, Count::Arg(length_at))
}

/// `MPI_Cart_sub` does not pass its array's length. Only uprobes read it: they cannot fault on a short one.
const UNSIZED: Arg = In(Item::Int, Count::Fixed(8));

use MpiOp::*;
use Shape::*;

#[rustfmt::skip]
pub(crate) const ROWS: &[(&str, MpiOp, &[Arg])] = &[
    ("Init Init_thread", Init, &[]),
    ("Finalize", Finalize, &[]),
    ("Pcontrol", Control, &[X]),
    ("Comm_create_errhandler File_create_errhandler Win_create_errhandler Session_create_errhandler \
      Errhandler_create", ErrorHandler, &[]),
    ("Comm_rank", Rank, &[Comm, Answer]),
    ("Comm_size", Size, &[Comm, Answer]),

    ("Send Ssend Bsend Rsend", Transfer, &[X, Elements, Type, Dest, Tag, Comm]),
    ("Isend Issend Ibsend Irsend", Transfer, &[X, Elements, Type, Dest, Tag, Comm, NewRequest]),
    ("Send_init Ssend_init Bsend_init Rsend_init", TransferInit, &[X, Elements, Type, Dest, Tag, Comm, NewRequest]),
    ("Recv", Transfer, &[X, RecvElements, X, Source, RecvTag, Comm, OneStatus]),
    ("Irecv", Transfer, &[X, RecvElements, X, Source, RecvTag, Comm, NewRequest]),
    ("Recv_init", TransferInit, &[X, RecvElements, X, Source, RecvTag, Comm, NewRequest]),
    ("Sendrecv", Transfer, &[X, Elements, Type, Dest, Tag, X, X, X, Source, RecvTag, Comm, OneStatus]),
    ("Isendrecv", Transfer, &[X, Elements, Type, Dest, Tag, X, X, X, Source, RecvTag, Comm, NewRequest]),
    ("Sendrecv_replace", Transfer, &[X, Elements, Type, Dest, Tag, Source, RecvTag, Comm, OneStatus]),
    ("Isendrecv_replace", Transfer, &[X, Elements, Type, Dest, Tag, Source, RecvTag, Comm, NewRequest]),
    ("Probe", Probe, &[Source, RecvTag, Comm, OneStatus]),
    ("Iprobe", Iprobe, &[Source, RecvTag, Comm, Flag, OneStatus]),
    ("Mprobe", Probe, &[Source, RecvTag, Comm, NewHandle, OneStatus]),
    ("Improbe", Iprobe, &[Source, RecvTag, Comm, Flag, NewHandle, OneStatus]),
    ("Mrecv", MatchedRecv, &[X, RecvElements, X, OldHandle, OneStatus]),
    ("Imrecv", MatchedRecv, &[X, RecvElements, X, OldHandle, NewRequest]),
    ("Psend_init Precv_init", Plain, &[X; 9]),

    ("Start", Start, &[Requests]),
    ("Startall", Start, &[Length, Requests]),
    ("Wait", Wait, &[Requests, OneStatus]),
    ("Waitall", Wait, &[Length, Requests, Statuses]),
    ("Waitany", Wait, &[Length, Requests, Indices, OneStatus]),
    ("Waitsome", Wait, &[Length, Requests, Done, Indices, Statuses]),
    ("Test", Test, &[Requests, Flag, OneStatus]),
    ("Testall Request_get_status_all", Test, &[Length, Requests, Flag, Statuses]),
    ("Testany Request_get_status_any", Test, &[Length, Requests, Indices, Flag, OneStatus]),
    ("Testsome Request_get_status_some", Test, &[Length, Requests, Done, Indices, Statuses]),
    ("Request_get_status", Test, &[X, Flag, OneStatus]),
    ("Parrived", Plain, &[X, X, Flag]),
    ("Cancel", Cancel, &[Requests]),
    ("Request_free", RequestFree, &[Requests]),

    ("Barrier", Collective(Barrier), &[Comm]),
    ("Ibarrier", Collective(Barrier), &[Comm, NewRequest]),
    ("Barrier_init", CollectiveInit(Barrier), &[Comm, X, NewRequest]),
    ("Bcast", Collective(Broadcast), &[X, Elements, Type, Root, Comm]),
    ("Ibcast", Collective(Broadcast), &[X, Elements, Type, Root, Comm, NewRequest]),
    ("Bcast_init", CollectiveInit(Broadcast), &[X, Elements, Type, Root, Comm, X, NewRequest]),
    ("Scatter", Collective(Scatter), &[X, Elements, Type, RecvBuffer, RecvElements, RecvType, Root, Comm]),
    ("Iscatter", Collective(Scatter), &[X, Elements, Type, RecvBuffer, RecvElements, RecvType, Root, Comm, NewRequest]),
    ("Scatter_init", CollectiveInit(Scatter), &[X, Elements, Type, RecvBuffer, RecvElements, RecvType, Root, Comm, X, NewRequest]),
    ("Scatterv", Collective(Scatter), &[X, Counts, X, Type, RecvBuffer, RecvElements, RecvType, Root, Comm]),
    ("Iscatterv", Collective(Scatter), &[X, Counts, X, Type, RecvBuffer, RecvElements, RecvType, Root, Comm, NewRequest]),
    ("Scatterv_init", CollectiveInit(Scatter), &[X, Counts, X, Type, RecvBuffer, RecvElements, RecvType, Root, Comm, X, NewRequest]),
    ("Gather", Collective(Gather), &[Buffer, Elements, Type, X, RecvElements, RecvType, Root, Comm]),
    ("Igather", Collective(Gather), &[Buffer, Elements, Type, X, RecvElements, RecvType, Root, Comm, NewRequest]),
    ("Gather_init", CollectiveInit(Gather), &[Buffer, Elements, Type, X, RecvElements, RecvType, Root, Comm, X, NewRequest]),
    ("Gatherv", Collective(Gather), &[Buffer, Elements, Type, X, RecvCounts, X, RecvType, Root, Comm]),
    ("Igatherv", Collective(Gather), &[Buffer, Elements, Type, X, RecvCounts, X, RecvType, Root, Comm, NewRequest]),
    ("Gatherv_init", CollectiveInit(Gather), &[Buffer, Elements, Type, X, RecvCounts, X, RecvType, Root, Comm, X, NewRequest]),
    ("Reduce", Collective(Reduce), &[X, X, Elements, Type, X, Root, Comm]),
    ("Ireduce", Collective(Reduce), &[X, X, Elements, Type, X, Root, Comm, NewRequest]),
    ("Reduce_init", CollectiveInit(Reduce), &[X, X, Elements, Type, X, Root, Comm, X, NewRequest]),
    ("Allreduce", Collective(Allreduce), &[X, X, Elements, Type, X, Comm]),
    ("Iallreduce", Collective(Allreduce), &[X, X, Elements, Type, X, Comm, NewRequest]),
    ("Allreduce_init", CollectiveInit(Allreduce), &[X, X, Elements, Type, X, Comm, X, NewRequest]),
    ("Allgather", Collective(Allgather), &[Buffer, Elements, Type, X, RecvElements, RecvType, Comm]),
    ("Iallgather", Collective(Allgather), &[Buffer, Elements, Type, X, RecvElements, RecvType, Comm, NewRequest]),
    ("Allgather_init", CollectiveInit(Allgather), &[Buffer, Elements, Type, X, RecvElements, RecvType, Comm, X, NewRequest]),
    ("Allgatherv", Collective(Allgather), &[Buffer, Elements, Type, X, RecvCounts, X, RecvType, Comm]),
    ("Iallgatherv", Collective(Allgather), &[Buffer, Elements, Type, X, RecvCounts, X, RecvType, Comm, NewRequest]),
    ("Allgatherv_init", CollectiveInit(Allgather), &[Buffer, Elements, Type, X, RecvCounts, X, RecvType, Comm, X, NewRequest]),
    ("Alltoall", Collective(Alltoall), &[Buffer, Elements, Type, X, RecvElements, RecvType, Comm]),
    ("Ialltoall", Collective(Alltoall), &[Buffer, Elements, Type, X, RecvElements, RecvType, Comm, NewRequest]),
    ("Alltoall_init", CollectiveInit(Alltoall), &[Buffer, Elements, Type, X, RecvElements, RecvType, Comm, X, NewRequest]),
    ("Alltoallv", Collective(Alltoall), &[Buffer, Counts, X, Type, X, RecvCounts, X, RecvType, Comm]),
    ("Ialltoallv", Collective(Alltoall), &[Buffer, Counts, X, Type, X, RecvCounts, X, RecvType, Comm, NewRequest]),
    ("Alltoallv_init", CollectiveInit(Alltoall), &[Buffer, Counts, X, Type, X, RecvCounts, X, RecvType, Comm, X, NewRequest]),
    ("Alltoallw", Collective(Alltoall), &[Buffer, Counts, X, Types, X, RecvCounts, X, RecvTypes, Comm]),
    ("Ialltoallw", Collective(Alltoall), &[Buffer, Counts, X, Types, X, RecvCounts, X, RecvTypes, Comm, NewRequest]),
    ("Alltoallw_init", CollectiveInit(Alltoall), &[Buffer, Counts, X, Types, X, RecvCounts, X, RecvTypes, Comm, X, NewRequest]),
    ("Reduce_scatter", Collective(ReduceScatter), &[X, X, RecvCounts, RecvType, X, Comm]),
    ("Ireduce_scatter", Collective(ReduceScatter), &[X, X, RecvCounts, RecvType, X, Comm, NewRequest]),
    ("Reduce_scatter_init", CollectiveInit(ReduceScatter), &[X, X, RecvCounts, RecvType, X, Comm, X, NewRequest]),
    ("Reduce_scatter_block", Collective(ReduceScatter), &[X, X, Elements, Type, X, Comm]),
    ("Ireduce_scatter_block", Collective(ReduceScatter), &[X, X, Elements, Type, X, Comm, NewRequest]),
    ("Reduce_scatter_block_init", CollectiveInit(ReduceScatter), &[X, X, Elements, Type, X, Comm, X, NewRequest]),
    ("Scan Exscan", Collective(Scan), &[X, X, Elements, Type, X, Comm]),
    ("Iscan Iexscan", Collective(Scan), &[X, X, Elements, Type, X, Comm, NewRequest]),
    ("Scan_init Exscan_init", CollectiveInit(Scan), &[X, X, Elements, Type, X, Comm, X, NewRequest]),
    ("Neighbor_allgather Neighbor_alltoall", Collective(Neighbor), &[X, Elements, Type, X, RecvElements, RecvType, Comm]),
    ("Ineighbor_allgather Ineighbor_alltoall", Collective(Neighbor), &[X, Elements, Type, X, RecvElements, RecvType, Comm, NewRequest]),
    ("Neighbor_allgather_init Neighbor_alltoall_init", CollectiveInit(Neighbor), &[X, Elements, Type, X, RecvElements, RecvType, Comm, X, NewRequest]),
    ("Neighbor_allgatherv", Collective(Neighbor), &[X, Elements, Type, X, RecvCounts, X, RecvType, Comm]),
    ("Ineighbor_allgatherv", Collective(Neighbor), &[X, Elements, Type, X, RecvCounts, X, RecvType, Comm, NewRequest]),
    ("Neighbor_allgatherv_init", CollectiveInit(Neighbor), &[X, Elements, Type, X, RecvCounts, X, RecvType, Comm, X, NewRequest]),
    ("Neighbor_alltoallv", Collective(Neighbor), &[X, Counts, X, Type, X, RecvCounts, X, RecvType, Comm]),
    ("Ineighbor_alltoallv", Collective(Neighbor), &[X, Counts, X, Type, X, RecvCounts, X, RecvType, Comm, NewRequest]),
    ("Neighbor_alltoallv_init", CollectiveInit(Neighbor), &[X, Counts, X, Type, X, RecvCounts, X, RecvType, Comm, X, NewRequest]),
    ("Neighbor_alltoallw", Collective(Neighbor), &[X, Counts, X, Types, X, RecvCounts, X, RecvTypes, Comm]),
    ("Ineighbor_alltoallw", Collective(Neighbor), &[X, Counts, X, Types, X, RecvCounts, X, RecvTypes, Comm, NewRequest]),
    ("Neighbor_alltoallw_init", CollectiveInit(Neighbor), &[X, Counts, X, Types, X, RecvCounts, X, RecvTypes, Comm, X, NewRequest]),

    ("Comm_dup", Communicator(CommOp::Dup), &[Comm, NewHandle]),
    ("Comm_dup_with_info", Communicator(CommOp::Dup), &[Comm, X, NewHandle]),
    ("Comm_idup", Communicator(CommOp::Dup), &[Comm, NewHandle, NewRequest]),
    ("Comm_idup_with_info", Communicator(CommOp::Dup), &[Comm, X, NewHandle, NewRequest]),
    ("Comm_split", Communicator(CommOp::Split), &[Comm, X, X, NewHandle]),
    ("Comm_split_type", Communicator(CommOp::SplitType), &[Comm, X, X, X, NewHandle]),
    ("Comm_create", Communicator(CommOp::Create), &[Comm, X, NewHandle]),
    ("Comm_create_group", Communicator(CommOp::CreateGroup), &[Comm, X, X, NewHandle]),
    ("Comm_create_from_group", Communicator(CommOp::Opaque), &[X, X, X, X, NewHandle]),
    ("Cart_create", Communicator(CommOp::Cart), &[Comm, X, ints(1), ints(1), X, NewHandle]),
    ("Cart_sub", Communicator(CommOp::CartSub), &[Comm, UNSIZED, NewHandle]),
    ("Graph_create", Communicator(CommOp::Opaque), &[Comm, X, X, X, X, NewHandle]),
    ("Dist_graph_create", Communicator(CommOp::Graph(7)), &[Comm, X, X, X, X, X, X, X, NewHandle]),
    ("Dist_graph_create_adjacent", Communicator(CommOp::Graph(8)), &[Comm, X, ints(1), X, X, X, X, X, X, NewHandle]),
    ("Intercomm_create", Communicator(CommOp::Inter), &[Comm, X, X, X, X, NewHandle]),
    ("Intercomm_merge", Communicator(CommOp::Merge), &[Comm, X, NewHandle]),
    ("Comm_spawn", Communicator(CommOp::Opaque), &[X, X, X, X, X, Comm, NewHandle, X]),
    ("Comm_spawn_multiple", Communicator(CommOp::Opaque), &[X, X, X, X, X, X, Comm, NewHandle, X]),
    ("Intercomm_create_from_groups", Communicator(CommOp::Opaque), &[X, X, X, X, X, X, X, NewHandle]),
    ("Comm_join", Communicator(CommOp::Opaque), &[X, NewHandle]),
    ("Comm_accept Comm_connect", Communicator(CommOp::Opaque), &[X, X, X, X, NewHandle]),
    ("Comm_free Comm_disconnect", Communicator(CommOp::Free), &[OldHandle]),
    ("Group_free", Communicator(CommOp::Free), &[OldHandle]),
    ("Comm_group", Communicator(CommOp::Group), &[Comm, NewHandle]),
    ("Group_incl", Communicator(CommOp::Include), &[X, X, ints(1), NewHandle]),
    ("Group_excl", Communicator(CommOp::Exclude), &[X, X, ints(1), NewHandle]),
    ("Group_range_incl Group_range_excl", Communicator(CommOp::OpaqueGroup), &[X, X, X, NewHandle]),
    ("Group_union Group_intersection Group_difference Group_from_session_pset", Communicator(CommOp::OpaqueGroup), &[X, X, NewHandle]),
    ("Comm_remote_group Win_get_group File_get_group", Communicator(CommOp::OpaqueGroup), &[X, NewHandle]),

    ("Type_dup", Datatype(TypeOp::Product(0)), &[Type, NewHandle]),
    ("Type_create_resized Type_create_resized_c", Datatype(TypeOp::Product(0)), &[Type, X, X, NewHandle]),
    ("Type_contiguous", Datatype(TypeOp::Product(1)), &[Elements, Type, NewHandle]),
    ("Type_vector Type_create_hvector", Datatype(TypeOp::Product(2)), &[Elements, X, X, Type, NewHandle]),
    ("Type_hvector", Datatype(TypeOp::Product(2)), &[X, X, X, Type, NewHandle]),
    ("Type_create_indexed_block Type_create_hindexed_block", Datatype(TypeOp::Product(2)), &[Elements, X, X, Type, NewHandle]),
    ("Type_indexed Type_indexed_c Type_create_hindexed Type_create_hindexed_c Type_hindexed",
        Datatype(TypeOp::Indexed), &[X, ints(0), X, Type, NewHandle]),
    ("Type_create_struct Type_create_struct_c Type_struct",
        Datatype(TypeOp::Struct), &[X, ints(0), X, In(Item::Handle, Count::Arg(0)), NewHandle]),
    ("Type_create_subarray Type_create_subarray_c", Datatype(TypeOp::Subarray), &[X, X, ints(0), X, X, Type, NewHandle]),
    ("Type_create_darray Type_create_darray_c", Datatype(TypeOp::Opaque), &[X, X, X, X, X, X, X, X, X, NewHandle]),
    ("Type_commit", Datatype(TypeOp::Commit), &[OldHandle]),
    ("Type_size Type_size_c", Datatype(TypeOp::Size), &[Type, Answer]),
    ("Type_free", Datatype(TypeOp::Free), &[OldHandle]),

    ("Put Get", OneSided, &[X, Elements, Type, X, X, X, X, X]),
    ("Rput Rget Accumulate", OneSided, &[X, Elements, Type, X, X, X, X, X, X]),
    ("Raccumulate", OneSided, &[X, Elements, Type, X, X, X, X, X, X, X]),
    ("Get_accumulate", OneSided, &[X, X, X, X, Elements, Type, X, X, X, X, X, X]),
    ("Rget_accumulate", OneSided, &[X, X, X, X, Elements, Type, X, X, X, X, X, X, X]),
    ("Fetch_and_op", OneSided, &[X, X, Type, X, X, X, X]),
    ("Compare_and_swap", OneSided, &[X, X, X, Type, X, X, X]),
    ("Win_create Win_create_c", OneSided, &[X, X, X, X, Comm, NewHandle]),
    ("Win_allocate Win_allocate_shared Win_allocate_c Win_allocate_shared_c", OneSided, &[X, X, X, Comm, X, NewHandle]),
    ("Win_create_dynamic", OneSided, &[X, Comm, NewHandle]),
    ("Win_free", OneSided, &[OldHandle]),
    ("Win_complete Win_wait", OneSided, &[Comm]),
    ("Win_fence Win_unlock", OneSided, &[X, Comm]),
    ("Win_start Win_post", OneSided, &[X, X, Comm]),
    ("Win_lock", OneSided, &[X, X, X, Comm]),
    ("Win_attach Win_detach Win_lock_all Win_unlock_all Win_flush Win_flush_all Win_flush_local Win_flush_local_all \
      Win_sync Win_set_info", OneSided, &[]),
    ("Win_test", OneSided, &[X, Flag]),

    ("File_read File_write File_read_all File_write_all File_read_shared File_write_shared File_read_ordered \
      File_write_ordered File_iread File_iwrite File_iread_all File_iwrite_all File_iread_shared File_iwrite_shared \
      File_read_all_begin File_write_all_begin File_read_ordered_begin File_write_ordered_begin",
        File, &[Comm, X, Elements, Type]),
    ("File_read_at File_write_at File_read_at_all File_write_at_all File_iread_at File_iwrite_at File_iread_at_all \
      File_iwrite_at_all File_read_at_all_begin File_write_at_all_begin", File, &[Comm, X, X, Elements, Type]),
    ("File_open", File, &[Comm, X, X, X, NewHandle]),
    ("File_close", File, &[OldHandle]),
    ("File_sync File_set_view File_set_size File_preallocate", File, &[Comm]),
    ("File_delete File_seek File_seek_shared File_get_size File_read_all_end File_write_all_end File_read_at_all_end File_write_at_all_end \
      File_read_ordered_end File_write_ordered_end File_set_atomicity File_set_info \
      File_get_position_shared", File, &[]),

    ("Pack Pack_c Unpack Unpack_c Pack_external Pack_external_c Unpack_external Unpack_external_c", Plain, &[X; 7]),
    ("Abort Alloc_mem Free_mem Buffer_attach Buffer_detach Cart_coords Cart_get Cart_rank Cart_shift Comm_compare \
      Comm_call_errhandler Comm_set_errhandler Comm_remote_size Comm_test_inter Dims_create \
      Get_count Get_elements Get_processor_name Group_rank Group_size Group_translate_ranks Op_create \
      Op_free Pack_size Pready Reduce_local Session_init Session_finalize \
      Test_cancelled Type_get_extent", Plain, &[]),
    ("Buffer_attach_c Buffer_detach_c Get_count_c Get_elements_c Op_create_c Pack_size_c Reduce_local_c \
      Type_get_extent_c Pready_list Pready_range Grequest_start Grequest_complete Comm_set_info Open_port Close_port \
      Publish_name Unpublish_name Lookup_name", Plain, &[]),
    ("Buffer_flush Buffer_iflush Comm_attach_buffer Comm_attach_buffer_c Comm_detach_buffer Comm_detach_buffer_c \
      Comm_flush_buffer Comm_iflush_buffer Session_attach_buffer Session_attach_buffer_c Session_detach_buffer \
      Session_detach_buffer_c Session_flush_buffer Session_iflush_buffer", Plain, &[]),
];
