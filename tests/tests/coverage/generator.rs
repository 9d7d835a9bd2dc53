//! Writes a program for two ranks that calls every MPI function that moves data. It takes the functions and their
//! parameters from `mpi.h`, and nothing from weft's tables.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use crate::installed::{Parameter, Prototype};

/// A language binding of MPI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    C,
    MpifH,
    UseMpi,
    UseMpiF08,
}

/// The calls that exercise one function.
#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    pub calls: Vec<String>,
    /// The bytes that they send and receive, or that a one-sided or file call moves and 0. `None` is unknown.
    pub bytes: [Option<u64>; 2],
}

/// What a call sends: this many integers of 4 bytes. It receives pairs of them, so that no two counts are the same.
const COUNT: u64 = 6;
const BYTES: u64 = 4 * COUNT;
const ROOT: u64 = 1;

const SENDS: &str = "send ssend bsend rsend";
const RECEIVES: &str = "recv mrecv";
const EXCHANGES: &str = "sendrecv sendrecv_replace";
const COLLECTIVES: &str = "barrier bcast scatter scatterv gather gatherv reduce allreduce allgather allgatherv alltoall \
    alltoallv alltoallw reduce_scatter reduce_scatter_block scan exscan neighbor_allgather neighbor_allgatherv \
    neighbor_alltoall neighbor_alltoallv neighbor_alltoallw";
const ONE_SIDED: &str =
    "put get accumulate get_accumulate rput rget raccumulate rget_accumulate fetch_and_op compare_and_swap";

/// The function's name in lower case, without the marks of its nonblocking, persistent and large-count forms.
fn family(name: &str) -> Option<String> {
    let name = name.split_once('_')?.1.to_lowercase();
    let name = name.trim_end_matches("_c").trim_end_matches("_init");
    if name.starts_with("file_") {
        return (["read", "write"].iter().any(|it| name.contains(it)) && !name.ends_with("_end"))
            .then(|| name.into());
    }
    let families =
        [SENDS, RECEIVES, EXCHANGES, COLLECTIVES, ONE_SIDED].into_iter().flat_map(str::split_whitespace);
    families.map(String::from).find(|family| name == family || name.strip_prefix('i') == Some(family))
}

fn is_in(families: &str, family: &str) -> bool {
    families.split_whitespace().any(|it| it == family)
}

/// How many integers `from` sends `to` in a collective.
fn share(family: &str, from: u64, to: u64) -> u64 {
    match family {
        "gatherv" | "allgatherv" | "neighbor_allgatherv" => 2 + 2 * from,
        "scatterv" | "reduce_scatter" => 2 + 2 * to,
        "alltoallv" | "alltoallw" | "neighbor_alltoallv" | "neighbor_alltoallw" => 2 + 2 * from + 4 * to,
        _ => COUNT,
    }
}

fn collective_bytes(family: &str, rank: u64) -> [Option<u64>; 2] {
    let (to, from) = (|to| 4 * share(family, rank, to), |from| 4 * share(family, from, rank));
    let at_root = |bytes| if rank == ROOT { bytes } else { 0 };
    let bytes = match family.trim_end_matches(['v', 'w']) {
        "barrier" => [0, 0],
        "bcast" => [at_root(BYTES), BYTES - at_root(BYTES)],
        "scatter" => [at_root(to(0) + to(1)), from(ROOT)],
        "gather" => [to(ROOT), at_root(from(0) + from(1))],
        "reduce" => [BYTES, at_root(BYTES)],
        "allreduce" | "scan" | "exscan" => [BYTES, BYTES],
        "allgather" => [to(rank), from(0) + from(1)],
        "alltoall" => [to(0) + to(1), from(0) + from(1)],
        "reduce_scatter" | "reduce_scatter_block" => [to(0) + to(1), from(rank)],
        "neighbor_allgather" | "neighbor_alltoall" => [to(1 - rank), from(1 - rank)],
        _ => unreachable!("{family}"),
    };
    bytes.map(Some)
}

struct Writer<'a> {
    header: &'a BTreeMap<String, Prototype>,
    binding: Binding,
    rank: u64,
    /// The arrays that calls take, each by its declaration's type and values.
    arrays: Vec<(String, [String; 2])>,
    code: String,
    calls: Vec<String>,
}

impl Writer<'_> {
    fn array(&mut self, base: &str, values: [impl ToString; 2]) -> String {
        let array = (base.to_owned(), values.map(|value| value.to_string()));
        let index = self.arrays.iter().position(|it| *it == array).unwrap_or(self.arrays.len());
        self.arrays.extend((index == self.arrays.len()).then_some(array));
        format!("array{index}")
    }

    /// `request` names the variable for one.
    fn argument(&mut self, family: &str, parameter: &Parameter, request: &str) -> String {
        let Parameter { name, base, is_pointer } = parameter;
        let (is_c, rank, is_receive) = (self.binding == Binding::C, self.rank, name.contains("recv"));
        let variable = |name: &str| format!("{}{name}", if is_c && *is_pointer { "&" } else { "" });
        let takes_pairs = is_receive && !family.starts_with("reduce");
        let datatype =
            format!("MPI_{}{}", if takes_pairs { "2" } else { "" }, if is_c { "INT" } else { "INTEGER" });
        // The other rank is the only neighbour. In the grid, which is a line, there is an edge beside it.
        let is_neighbor = family.starts_with("neighbor");
        let count = |other| {
            let other = if is_neighbor { 1 - rank } else { other };
            let integers = if takes_pairs { share(family, other, rank) } else { share(family, rank, other) };
            integers / if takes_pairs { 2 } else { 1 }
        };
        let number = match (base.as_str(), is_pointer) {
            ("void", _) if is_receive || name.contains("result") || family.contains("read") => {
                return "inbox".into();
            }
            ("void", _) if is_in(RECEIVES, family) || is_in("get rget", family) => return "inbox".into(),
            ("void", _) => return if name.contains("compare") { "spare" } else { "outbox" }.into(),
            ("MPI_Datatype", false) => return datatype,
            ("MPI_Datatype", true) => return self.array(base, [&datatype; 2]),
            ("MPI_Comm", _) => {
                // MPICH's mpi_f08 takes only a graph for this one.
                let topology = if family.ends_with('w') { "graph" } else { "grid" };
                return if is_neighbor { topology } else { "MPI_COMM_WORLD" }.into();
            }
            ("MPI_Op", _) => return "MPI_SUM".into(),
            ("MPI_Info", _) => return "MPI_INFO_NULL".into(),
            ("MPI_Request", _) => return variable(request),
            ("MPI_Status" | "MPI_Message" | "MPI_Win" | "MPI_File", _) => {
                return variable(&base[4..].to_lowercase());
            }
            (_, true) if name.contains("counts") => return self.array(base, [0, 1].map(count)),
            (_, true) if name.contains("displs") => return self.array(base, [0, 64]),
            // One of Open MPI's is spelt `cout`.
            _ if name.contains("cou") => count(ROOT),
            _ if ["dest", "source", "target_rank"].contains(&name.as_str()) => 1 - rank,
            _ if name == "root" => ROOT,
            _ if name.contains("tag") || name.contains("disp") || name == "offset" => 0,
            _ => panic!("no value for {parameter:?} of {family}"),
        };
        match fortran_kind(base).filter(|_| !is_c) {
            Some(kind) => format!("{number}_{kind}"),
            None => number.to_string(),
        }
    }

    fn call(&mut self, name: &str, request: &str) {
        let (header, family) = (self.header, family(name).unwrap_or_default());
        let mut arguments: Vec<_> =
            header[name].parameters.iter().map(|it| self.argument(&family, it, request)).collect();
        match self.binding {
            Binding::C => writeln!(self.code, "{name}({});", arguments.join(", ")),
            _ => {
                arguments.push("error".into());
                // In Fortran, the kind of the counts selects the large form.
                writeln!(self.code, "call {}({})", name.trim_end_matches("_c"), arguments.join(", "))
            }
        }
        .unwrap();
        self.calls.push(name.replace("MPIX_", "MPI_"));
    }

    fn step(&mut self, name: &str, family: &str) -> Step {
        let (is_send, is_receive) = (is_in(SENDS, family), is_in(RECEIVES, family));
        let is_persistent = name.contains("_init");
        if is_send || is_receive {
            self.call(if is_send { "MPI_Irecv" } else { "MPI_Isend" }, "other");
            // A ready send needs its receive posted.
            self.call(if family == "mrecv" { "MPI_Mprobe" } else { "MPI_Barrier" }, "");
        }
        self.call(name, "request");
        let has_request = self.header[name].parameters.iter().any(|it| it.base == "MPI_Request");
        let sequel =
            [("MPI_Start", is_persistent), ("MPI_Wait", has_request), ("MPI_Request_free", is_persistent)];
        sequel.into_iter().filter(|it| it.1).for_each(|(name, _)| self.call(name, "request"));
        if is_send || is_receive {
            self.call("MPI_Wait", "other");
        }
        if let Some((start, _)) = name.split_once("_begin") {
            self.call(&format!("{start}_end"), "");
        }
        let bytes = match family {
            _ if is_in(COLLECTIVES, family) => collective_bytes(family, self.rank),
            // MPICH leaves the status of these empty.
            _ if is_in(EXCHANGES, family) && has_request => [Some(BYTES), None],
            _ if is_send || is_receive || is_in(EXCHANGES, family) => [Some(BYTES); 2],
            "fetch_and_op" | "compare_and_swap" => [Some(4), Some(0)],
            _ => [Some(BYTES), Some(0)],
        };
        Step { calls: std::mem::take(&mut self.calls), bytes }
    }
}

fn fortran_kind(base: &str) -> Option<&'static str> {
    match base {
        "MPI_Count" => Some("MPI_COUNT_KIND"),
        "MPI_Aint" => Some("MPI_ADDRESS_KIND"),
        "MPI_Offset" => Some("MPI_OFFSET_KIND"),
        _ => None,
    }
}

fn c_program(writer: &Writer, has_extensions: bool, [first, second]: [String; 2]) -> String {
    let declare =
        |(index, (base, [a, b])): (_, &(_, [_; 2]))| format!("{base} array{index}[] = {{{a}, {b}}};\n");
    let arrays: String = writer.arrays.iter().enumerate().map(declare).collect();
    let extensions = if has_extensions { "#include <mpi-ext.h>" } else { "" };
    format!(
        r#"#include <mpi.h>
{extensions}
static int inbox[256], outbox[256], spare[256], window[256], attached[4096];
int main(void) {{
int rank, peer, two = 2, one = 1, periodic = 0;
MPI_Comm grid, graph; MPI_Request request, other; MPI_Status status; MPI_Message message; MPI_Win win; MPI_File file;
{arrays}
MPI_Init(0, 0);
MPI_Comm_rank(MPI_COMM_WORLD, &rank);
MPI_Cart_create(MPI_COMM_WORLD, 1, &two, &periodic, 0, &grid);
peer = 1 - rank;
MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, &peer, &one, 1, &peer, &one, MPI_INFO_NULL, 0, &graph);
MPI_Buffer_attach(attached, 16384);
MPI_Win_create(window, 1024, 4, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
MPI_Win_lock_all(0, win);
MPI_File_open(MPI_COMM_WORLD, "data", MPI_MODE_CREATE + MPI_MODE_RDWR, MPI_INFO_NULL, &file);
MPI_File_set_size(file, 4096);
if (rank == 0) {{
{first}}} else {{
{second}}}
MPI_File_close(&file);
MPI_Win_unlock_all(win);
MPI_Win_free(&win);
MPI_Finalize();
}}
"#
    )
}

fn fortran_program(writer: &Writer, has_extensions: bool, [first, second]: [String; 2]) -> String {
    let is_f08 = writer.binding == Binding::UseMpiF08;
    let spell = |base: &str| match fortran_kind(base) {
        Some(kind) => format!("integer({kind})"),
        None if is_f08 && base != "int" => format!("type({base})"),
        None if base == "MPI_Status" => "integer, dimension(MPI_STATUS_SIZE)".into(),
        None => "integer".into(),
    };
    let handles = [
        "Comm grid,graph",
        "Request request,other",
        "Status status",
        "Message message",
        "Win win",
        "File file",
    ];
    let handles = handles.iter().filter_map(|it| it.split_once(' '));
    let mut variables: String =
        handles.map(|(base, names)| format!("{} :: {names}\n", spell(&format!("MPI_{base}")))).collect();
    for (index, (base, [a, b])) in writer.arrays.iter().enumerate() {
        writeln!(variables, "{} :: array{index}(2) = [{a}, {b}]", spell(base)).unwrap();
    }
    let imports = match writer.binding {
        Binding::MpifH => ["include 'mpif.h'", "include 'mpif-ext.h'"],
        Binding::UseMpi => ["use mpi", "use mpi_ext"],
        _ => ["use mpi_f08", "use mpi_f08_ext"],
    };
    let imports = imports[..1 + usize::from(has_extensions)].join("\n");
    format!(
        "program every_call
{imports}
integer :: inbox(256) = 0, outbox(256) = 0, spare(256) = 0, window(256) = 0, attached(4096) = 0
integer :: rank, error
{variables}
call MPI_Init(error)
call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
call MPI_Cart_create(MPI_COMM_WORLD, 1, [2], [.false.], .false., grid, error)
call MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, [1 - rank], [1], 1, [1 - rank], [1], MPI_INFO_NULL, .false., &
  graph, error)
call MPI_Buffer_attach(attached, 16384, error)
call MPI_Win_create(window, 1024_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win, error)
call MPI_Win_lock_all(0, win, error)
call MPI_File_open(MPI_COMM_WORLD, 'data', MPI_MODE_CREATE + MPI_MODE_RDWR, MPI_INFO_NULL, file, error)
call MPI_File_set_size(file, 4096_MPI_OFFSET_KIND, error)
if (rank == 0) then
{first}else
{second}end if
call MPI_File_close(file, error)
call MPI_Win_unlock_all(win, error)
call MPI_Win_free(win, error)
call MPI_Finalize(error)
end program
"
    )
}

/// The calls that come before the steps.
pub const PROLOGUE: &str = "MPI_Init MPI_Comm_rank MPI_Cart_create MPI_Dist_graph_create_adjacent \
    MPI_Buffer_attach MPI_Win_create MPI_Win_lock_all \
    MPI_File_open MPI_File_set_size";
/// Those that come after them.
pub const EPILOGUE: &str = "MPI_File_close MPI_Win_unlock_all MPI_Win_free MPI_Finalize";

/// The source, and each rank's steps. It calls the functions of `header` that are among the `exported` symbols.
pub fn program(
    header: &BTreeMap<String, Prototype>,
    exported: &BTreeSet<String>,
    binding: Binding,
) -> (String, [Vec<Step>; 2]) {
    let has_binding = |name: &str| {
        let (stem, is_large) = (name.trim_end_matches("_c").to_lowercase(), name.ends_with("_c"));
        let has = |suffixes: &[&str]| suffixes.iter().any(|it| exported.contains(&format!("{stem}{it}")));
        match binding {
            Binding::C => exported.contains(name),
            Binding::UseMpiF08 if is_large => has(&["_f08ts_large_", "_c_f08_", "_c_f08ts_"]),
            Binding::UseMpiF08 => has(&["_f08_", "_f08ts_"]),
            _ => !is_large && has(&["_"]),
        }
    };
    // An extension counts only until the standard's name has replaced it.
    let is_current =
        |name: &str| !name.starts_with("MPIX_") || !header.contains_key(&name.replace("MPIX_", "MPI_"));
    let names = header.keys().filter(|name| has_binding(name) && is_current(name));
    let mut functions: Vec<_> = names.filter_map(|name| Some((name, family(name)?))).collect();
    // Intel MPI crashes if a one-sided call gets the request of a persistent collective that was freed.
    functions.sort_by_key(|(name, _)| name.contains("_init"));
    let mut writer =
        Writer { header, binding, rank: 0, arrays: Vec::new(), code: String::new(), calls: Vec::new() };
    let [(first, first_steps), (second, second_steps)] = [0, 1].map(|rank| {
        writer.rank = rank;
        let steps = functions.iter().map(|(name, family)| writer.step(name, family)).collect();
        (std::mem::take(&mut writer.code), steps)
    });
    let has_extensions = functions.iter().any(|(name, _)| name.starts_with("MPIX_"));
    let write = if binding == Binding::C { c_program } else { fortran_program };
    (write(&writer, has_extensions, [first, second]), [first_steps, second_steps])
}
