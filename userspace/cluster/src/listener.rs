//! The shared recorder's side: it admits a node's ranks, and keeps the last of them until the file is complete.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};
use weft_host::{Error, procfs};

use crate::rendezvous::job_user;
use crate::{Job, protocol};

/// How long after one rank the next may arrive. Only some of a node's ranks may be under weft at all.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Connected,
    Held { pid: u32, rank: u32 },
    Running,
    Done,
    Gone,
}

#[derive(Debug)]
struct Client {
    socket: UnixStream,
    stage: Stage,
}

#[derive(Debug)]
struct State {
    listener: UnixListener,
    /// Signals when the listener or a client's socket has something to read.
    epoll: OwnedFd,
    clients: Vec<Client>,
    /// The processes that have been admitted.
    admitted: BTreeSet<u32>,
    expected: usize,
    last_arrival: Instant,
    is_stopped: bool,
    /// The first status that was not 0, or else 0 once a rank has ended.
    status: Option<i32>,
    warnings: Vec<String>,
    usable_cpus: Vec<u32>,
    ranks_cpus: BTreeSet<u32>,
}

/// Where a node's ranks join their recorder. Its clones share one socket.
#[derive(Clone, Debug)]
pub struct RankListener(Arc<Mutex<State>>);

impl Client {
    fn send_text(&mut self, text: &str) {
        // If it has gone, the next poll says so.
        let _ = self.socket.write_all(format!("{}\0", text.replace('\0', "")).as_bytes());
    }

    /// Whether `pid` is the client's own child, and both are the user's. The recorder may have rights that they lack.
    fn may_register(&self, pid: u32) -> bool {
        rustix::net::sockopt::socket_peercred(&self.socket).is_ok_and(|peer| {
            let is_child = |stat: procfs::Stat| stat.parent == peer.pid.as_raw_nonzero().get() as u32;
            [0, job_user()].contains(&peer.uid.as_raw())
                && procfs::owner(pid) == Some(job_user())
                && procfs::Stat::read(pid, pid).is_some_and(is_child)
        })
    }
}

fn watch(epoll: &OwnedFd, socket: impl AsFd) -> io::Result<()> {
    Ok(epoll::add(epoll, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
}

impl State {
    /// Takes the connections and requests that come within `wait`.
    fn serve(&mut self, wait: Duration) {
        let (mut room, wait) = ([MaybeUninit::uninit()], Timespec::try_from(wait).ok());
        // A signal only ends the wait early.
        if epoll::wait(&self.epoll, &mut room, wait.as_ref()).is_ok_and(|(events, _)| !events.is_empty()) {
            let sockets = self.listener.incoming().map_while(Result::ok);
            let sockets = sockets.filter(|socket| {
                socket.set_nonblocking(true).and_then(|()| watch(&self.epoll, socket)).is_ok()
            });
            self.clients.extend(sockets.map(|socket| Client { socket, stage: Stage::Connected }));
            (0..self.clients.len()).for_each(|index| self.read_request(index));
        }
        let others_run = self.is_busy();
        self.clients.retain(|it| it.stage != Stage::Gone && !(it.stage == Stage::Done && others_run));
    }

    fn read_request(&mut self, index: usize) {
        let (client, mut request) = (&mut self.clients[index], protocol::Request::default());
        let length = match client.socket.read(request.as_flattened_mut()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            length => length.unwrap_or(0),
        };
        client.stage = match (request.map(u32::from_ne_bytes), client.stage) {
            _ if length != size_of::<protocol::Request>() => Stage::Gone,
            ([protocol::JOIN, pid, rank], Stage::Connected) if client.may_register(pid) => {
                Stage::Held { pid, rank }
            }
            ([protocol::JOIN, pid, _], _) => {
                client.send_text(&format!(
                    "it takes only its user's own ranks, and process {pid} is none.\n\
                     Run a node's ranks as one user, in one PID namespace."
                ));
                Stage::Gone
            }
            ([protocol::DONE, status, _], Stage::Running) => {
                self.status = self.status.filter(|status| *status != 0).or(Some(status as i32));
                Stage::Done
            }
            ([protocol::STOP, ..], stage @ (Stage::Running | Stage::Done)) => {
                self.is_stopped = true;
                stage
            }
            _ => Stage::Gone,
        };
    }

    fn is_busy(&self) -> bool {
        self.clients.iter().any(|it| matches!(it.stage, Stage::Held { .. } | Stage::Running))
    }

    /// Whether every rank has come and gone. After a failure, the launcher must not be kept waiting for stragglers.
    fn is_finished(&self) -> bool {
        let has_failed = self.status.is_some_and(|status| status != 0);
        let all_came = self.admitted.len() >= self.expected;
        !self.is_busy() && (all_came || has_failed || self.is_stopped || self.last_arrival.elapsed() > GRACE)
    }

    fn admit(&mut self, mut follow: impl FnMut(u32)) {
        for index in 0..self.clients.len() {
            let Stage::Held { pid, rank } = self.clients[index].stage else { continue };
            follow(pid);
            self.admitted.insert(pid);
            self.last_arrival = Instant::now();
            self.avoid_cpus_of(pid);
            let client = &mut self.clients[index];
            // Every node would say the same, and every file has it.
            self.warnings.iter().filter(|_| rank == 0).for_each(|warning| client.send_text(warning));
            client.send_text("");
            client.stage = Stage::Running;
        }
    }

    /// Moves the recorder, which was born with one rank's binding, to the CPUs that no rank has, or else to all.
    fn avoid_cpus_of(&mut self, pid: u32) {
        self.ranks_cpus.extend(procfs::binding(pid));
        let mut spare: Vec<_> =
            self.usable_cpus.iter().filter(|cpu| !self.ranks_cpus.contains(cpu)).collect();
        if spare.is_empty() {
            spare.extend(&self.ranks_cpus);
        }
        let mut set = CpuSet::new();
        spare.into_iter().for_each(|&cpu| set.set(cpu as usize));
        for tid in procfs::tids(std::process::id()) {
            // It records from anywhere.
            let _ = sched_setaffinity(Pid::from_raw(tid as i32), &set);
        }
    }
}

/// The CPUs that both the launcher and the job's cpuset allow.
fn usable_cpus(job: &Job) -> Vec<u32> {
    let mut set = CpuSet::new();
    let offered = job.launcher.map_or_else(procfs::online_cpus, procfs::binding);
    offered
        .into_iter()
        .map(|cpu| cpu as usize)
        .filter(|cpu| *cpu < CpuSet::MAX_CPU)
        .for_each(|cpu| set.set(cpu));
    // The kernel keeps what the cpuset allows, and if that is nothing, the binding stays.
    let _ = sched_setaffinity(None, &set);
    procfs::binding(0)
}

impl RankListener {
    /// Admits the ranks of `job` that connect to `listener`.
    pub fn new(listener: UnixListener, job: &Job) -> Result<Self, Error> {
        let listen = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            listener.set_nonblocking(true).and_then(|()| watch(&epoll, &listener)).map(|()| epoll)
        };
        let epoll = listen().map_err(Error::system("listen for the node's ranks"))?;
        Ok(Self(Arc::new(Mutex::new(State {
            listener,
            epoll,
            clients: Vec::new(),
            admitted: BTreeSet::new(),
            expected: if job.local_size == 0 { usize::MAX } else { job.local_size as usize },
            last_arrival: Instant::now(),
            is_stopped: false,
            status: None,
            warnings: Vec::new(),
            usable_cpus: usable_cpus(job),
            ranks_cpus: BTreeSet::new(),
        }))))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sets what the job's first rank tells the user before it runs.
    pub fn warn(&self, warnings: Vec<String>) {
        self.state().warnings = warnings;
    }

    /// Lets the ranks that are waiting run, each after `follow` has been given its process. `follow` must not use the listener.
    pub fn admit(&self, follow: impl FnMut(u32)) {
        let mut state = self.state();
        state.serve(Duration::ZERO);
        state.admit(follow);
    }

    /// A descriptor that signals when a rank wants something.
    pub fn alarm(&self) -> io::Result<OwnedFd> {
        self.state().epoll.try_clone()
    }

    /// Whether the recording is to end.
    pub fn is_over(&self) -> bool {
        let state = self.state();
        state.is_stopped || state.is_finished()
    }

    /// Whether a rank has asked for that.
    pub fn is_stopped(&self) -> bool {
        self.state().is_stopped
    }

    /// The status of the first rank to fail, or 0.
    pub fn status(&self) -> Option<i32> {
        self.state().status
    }

    /// After the recording, waits for the last rank and gives it `texts`. Ranks that come now run unrecorded,
    /// or they would start another recorder on the same file.
    pub fn close(self, texts: &[String]) {
        let mut state = self.state();
        while !state.is_finished() {
            state.serve(Duration::from_secs(1));
            state.admit(drop);
        }
        // Closing would not do, since sudo holds the listener too.
        let _ = rustix::net::shutdown(&state.listener, rustix::net::Shutdown::Both);
        if let Some(last) = state.clients.iter_mut().find(|it| it.stage == Stage::Done) {
            texts.iter().for_each(|text| last.send_text(text));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_is_not_the_clients_child_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("listener");
        let listener = RankListener::new(UnixListener::bind(&path).unwrap(), &Job::default()).unwrap();
        let mut socket = UnixStream::connect(&path).unwrap();
        socket.write_all(protocol::request(protocol::JOIN, std::process::id(), 0).as_flattened()).unwrap();
        listener.admit(|pid| panic!("{pid} was followed"));
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("it takes only its user's own ranks"), "{answer}");
    }
}
