//! Numbers the definitions, and holds the chunks until the sink takes them.

use rustc_hash::FxHashMap;
use weft_apis::{CommOp, GlooOp, MpiOp, OmpOp, Op};
use weft_proto::schema;
use weft_proto::{
    Api, Chunk, Definition, FunctionId, Id, Kind, Lane, NameId, Nanos, ProcessId, Role, Stream, StreamKind,
    ThreadId, Writer,
};

/// The recording being written.
pub struct Output {
    /// It keeps its chunks until they are taken.
    pub writer: Writer<Vec<Chunk>>,
    /// Records lost so far, by any source.
    pub lost: u64,
    /// Library calls so far.
    pub calls: u64,
    /// Whether a process or thread is listed as unrecorded.
    pub has_unrecorded: bool,
    /// What the user should be told, each once.
    pub notices: Vec<String>,
    last_ids: FxHashMap<std::any::TypeId, u32>,
    /// By index in the API tables, which the user's own functions follow.
    functions: Vec<FunctionId>,
    user_functions: Vec<String>,
    named_functions: FxHashMap<(Api, String), FunctionId>,
    syscalls: FxHashMap<u16, FunctionId>,
    names: FxHashMap<String, NameId>,
    cpus: Vec<Option<Stream>>,
}

impl Output {
    /// Starts a recording of `host`, which may have `user_functions` besides those of the API tables.
    pub fn new(host: schema::Host, user_functions: &[String]) -> Self {
        Self {
            writer: Writer::new(Vec::new(), host),
            lost: 0,
            calls: 0,
            has_unrecorded: false,
            notices: Vec::new(),
            last_ids: FxHashMap::default(),
            functions: vec![FunctionId::NONE; weft_apis::functions().len() + user_functions.len()],
            user_functions: user_functions.to_vec(),
            named_functions: FxHashMap::default(),
            syscalls: FxHashMap::default(),
            names: FxHashMap::default(),
            cpus: Vec::new(),
        }
    }

    /// The next unused id of its kind.
    pub fn new_id<I: Id + 'static>(&mut self) -> I {
        let last = self.last_ids.entry(std::any::TypeId::of::<I>()).or_default();
        *last += 1;
        I::from(*last)
    }

    /// Writes the definition that `make` builds from a new id.
    pub fn define<I: Id + 'static, D: Definition>(&mut self, make: impl FnOnce(u32) -> D) -> I {
        let id: I = self.new_id();
        self.writer.define(make(id.into()));
        id
    }

    /// The function that raw records call `index`. None if there is no such function.
    #[inline]
    pub fn function(&mut self, index: u16) -> FunctionId {
        match self.functions.get(usize::from(index)) {
            Some(&FunctionId::NONE) => self.define_function(index.into()),
            id => id.copied().unwrap_or_default(),
        }
    }

    #[cold]
    fn define_function(&mut self, index: usize) -> FunctionId {
        let rows = weft_apis::functions();
        let (api, name, role) = match rows.get(index) {
            Some(row) => (api(row.api()), row.name.clone(), role(row)),
            None => (Api::User, self.user_functions[index - rows.len()].clone(), Role::Other),
        };
        self.functions[index] =
            self.define(|id| schema::Function { id, api: api.into(), name, role: role.into() });
        self.functions[index]
    }

    /// The function `name` of `api`, which is in no table.
    pub fn named_function(&mut self, api: Api, name: &str, role: Role) -> FunctionId {
        let key = (api, name.to_owned());
        if let Some(&id) = self.named_functions.get(&key) {
            return id;
        }
        let id =
            self.define(|id| schema::Function { id, api: api.into(), name: name.into(), role: role.into() });
        *self.named_functions.entry(key).or_insert(id)
    }

    /// The system call `number`.
    #[inline]
    pub fn syscall(&mut self, number: u16) -> FunctionId {
        self.syscalls.get(&number).copied().unwrap_or_else(|| self.define_syscall(number))
    }

    #[cold]
    fn define_syscall(&mut self, number: u16) -> FunctionId {
        let name = syscalls::Sysno::new(number.into())
            .map_or_else(|| format!("syscall_{number}"), |call| call.name().into());
        let id = self.define(|id| schema::Function {
            id,
            api: Api::Syscall.into(),
            name,
            role: Role::Other.into(),
        });
        *self.syscalls.entry(number).or_insert(id)
    }

    /// The name `text`, if it has been defined.
    pub fn known_name(&self, text: &str) -> Option<NameId> {
        self.names.get(text).copied()
    }

    /// The name `text`.
    pub fn name(&mut self, text: &str) -> NameId {
        if let Some(&id) = self.names.get(text) {
            return id;
        }
        let id = self.define(|id| schema::Name { id, text: text.into() });
        *self.names.entry(text.into()).or_insert(id)
    }

    /// The name of a kernel as its source has it. SYCL and C++ for OpenCL mangle theirs.
    pub fn kernel_name(&mut self, bytes: &[u8]) -> NameId {
        let text = String::from_utf8_lossy(bytes);
        if !text.starts_with("_Z") {
            return self.name(&text);
        }
        // Demangling is too slow to repeat for each launch.
        if let Some(&id) = self.names.get(&*text) {
            return id;
        }
        let id = self.name(&weft_symbols::demangle(&text));
        *self.names.entry(text.into()).or_insert(id)
    }

    /// Notes something that the recorder could not do, for the file and the user.
    pub fn notice(&mut self, process: ProcessId, text: String) {
        if self.tell(text.clone()) {
            self.writer.define(schema::Notice { process: process.0, text });
        }
    }

    /// Keeps `text` for the user alone, and returns whether it is news.
    pub fn tell(&mut self, text: String) -> bool {
        // A fork storm must not bury the user.
        const MOST: usize = 100;
        let is_news = self.notices.len() < MOST && !self.notices.contains(&text);
        self.notices.extend(is_news.then_some(text));
        is_news
    }

    /// Adds an event of the CPU `cpu`.
    pub fn on_cpu(&mut self, cpu: u32, time: Nanos, kind: Kind) {
        let index = cpu as usize;
        self.cpus.resize(self.cpus.len().max(index + 1), None);
        let stream =
            *self.cpus[index].get_or_insert_with(|| self.writer.open(StreamKind::Cpu, cpu, ProcessId::NONE));
        self.writer.push(stream, time, kind);
    }

    /// Notes that `count` records were dropped from `stream` between `since` and `time`.
    pub fn lose(&mut self, stream: Stream, since: Nanos, time: Nanos, count: u64) {
        self.lost = self.lost.saturating_add(count);
        self.writer.push(stream, time, Kind::Lost { count, span_ns: time.saturating_sub(since) });
    }
}

/// One thread's streams, each opened on first use.
pub struct ThreadStreams {
    /// The thread.
    pub thread: ThreadId,
    /// Its process.
    pub process: ProcessId,
    /// Whether it was the inline lane that first gave it a call.
    is_inline_first: Option<bool>,
    open: [Option<Stream>; StreamKind::Calls as usize + 1],
}

impl ThreadStreams {
    /// None is open yet.
    pub fn new(thread: ThreadId, process: ProcessId) -> Self {
        Self { thread, process, is_inline_first: None, open: Default::default() }
    }

    #[inline(always)]
    fn get(&mut self, out: &mut Output, kind: StreamKind) -> Stream {
        *self.open[kind as usize].get_or_insert_with(|| out.writer.open(kind, self.thread.0, self.process))
    }

    /// The stream of its calls by `lane`. The lanes' events arrive out of step, so a second one has its own.
    #[inline(always)]
    pub fn calls(&mut self, out: &mut Output, lane: Lane) -> Stream {
        let is_inline = lane == Lane::Inline;
        let is_first = *self.is_inline_first.get_or_insert(is_inline) == is_inline;
        self.get(out, if is_first { StreamKind::Calls } else { StreamKind::Layer })
    }

    /// Adds an event.
    #[inline(always)]
    pub fn push(&mut self, out: &mut Output, stream: StreamKind, time: Nanos, kind: Kind) {
        let stream = self.get(out, stream);
        out.writer.push(stream, time, kind);
    }

    /// Writes what they hold.
    pub fn close(self, out: &mut Output) {
        self.open.into_iter().flatten().for_each(|stream| out.writer.close(stream));
    }
}

/// The file's name for an API.
pub fn api(api: weft_apis::Api) -> Api {
    match api {
        weft_apis::Api::Mpi => Api::Mpi,
        weft_apis::Api::OpenMp => Api::Openmp,
        weft_apis::Api::OpenCl => Api::Opencl,
        weft_apis::Api::Gloo => Api::Gloo,
        weft_apis::Api::Nccl => Api::Nccl,
        weft_apis::Api::Nvtx => Api::Range,
        weft_apis::Api::Cuda => Api::Cuda,
    }
}

fn role(row: &weft_apis::Function) -> Role {
    let starts_request = row.position(weft_apis::Arg::NewRequest).is_some();
    match row.op {
        _ if row.is_poll() => Role::Poll,
        Op::Mpi(MpiOp::TransferInit | MpiOp::CollectiveInit(_)) => Role::Other,
        Op::Mpi(_) if starts_request => Role::Start,
        Op::Mpi(MpiOp::Start) => Role::Start,
        Op::Mpi(MpiOp::Init) => Role::Init,
        Op::Mpi(MpiOp::Finalize) => Role::Finalize,
        Op::Mpi(MpiOp::Transfer | MpiOp::MatchedRecv) => Role::PointToPoint,
        Op::Mpi(MpiOp::Probe) => Role::Probe,
        Op::Mpi(MpiOp::Wait) => Role::Wait,
        Op::Mpi(MpiOp::Collective(_)) => Role::Collective,
        Op::Mpi(MpiOp::Communicator(op)) if CommOp::makes_communicator(op) => Role::Collective,
        Op::Mpi(MpiOp::OneSided) => Role::OneSided,
        Op::Mpi(MpiOp::File) => Role::FileIo,
        Op::OpenMp(OmpOp::Parallel | OmpOp::ForkCall) => Role::Parallel,
        Op::OpenMp(OmpOp::Barrier) => Role::TeamBarrier,
        Op::OpenMp(OmpOp::Acquire(_)) => Role::LockAcquire,
        Op::OpenMp(OmpOp::Release(_)) => Role::LockRelease,
        Op::OpenMp(OmpOp::Task) => Role::TaskCreate,
        Op::OpenMp(OmpOp::TaskWait) => Role::TaskWait,
        Op::OpenMp(OmpOp::Share) => Role::WorkShare,
        Op::OpenCl(op) => crate::opencl::role(op),
        Op::Gloo(GlooOp::Init) => Role::Init,
        Op::Gloo(GlooOp::Wait | GlooOp::WaitForGradients) => Role::Wait,
        Op::Gloo(_) => Role::Start,
        Op::Nccl => Role::Enqueue,
        Op::Cuda(op) => crate::cuda::role(op),
        Op::Mpi(_) | Op::OpenMp(_) | Op::Nvtx => Role::Other,
    }
}
