//! Reads one rank's profile: hands its events to the sorter, and keeps what it says of the process.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use weft_gpu_bridge::cuda::record::{Awaited, Command, Effect, Work};
use weft_proto::Progress;
use weft_proto::schema::RankRun;

use crate::error::{Error, Fault};
use crate::items::{Item, Layer, What};
use crate::json::{self, Arguments, Event, Header};
use crate::names::{Names, python_function};
use crate::sorter::Sorter;

/// A file that begins with this many events of other kinds is another tool's.
const MAX_FOREIGN_EVENTS: u64 = 100_000;
const MAX_THREADS: usize = 1 << 16;
const MAX_GROUPS: usize = 1 << 12;
/// No time from 1970 on is this large before 2042, and two of them still add up.
const MAX_TIME: i64 = 1 << 61;
const NO_EVENTS: Fault = Fault::Foreign("it has no operators, CUDA or HIP calls, or kernels");

#[derive(Default)]
pub struct ThreadSummary {
    pub name: String,
    /// Its first and last moment, from the profile's base.
    pub span: Option<(i64, i64)>,
    has_backward: bool,
    has_steps: bool,
}

/// A process group, as a kernel's arguments have it.
#[derive(PartialEq)]
pub struct Group {
    pub name: String,
    /// Empty if they are not given, or not all are.
    pub ranks: Vec<u32>,
    /// The kernel is for one peer only, so it matches no other rank's.
    pub is_point_to_point: bool,
}

#[derive(Default)]
pub struct Profile {
    pub path: PathBuf,
    pub rank: Option<u32>,
    pub world_size: u32,
    pub base_ns: i64,
    pub pid: u32,
    pub program: String,
    pub api_is_hip: bool,
    pub devices: Vec<(u32, String)>,
    pub threads: BTreeMap<u32, ThreadSummary>,
    pub groups: Vec<Group>,
    span: Option<(i64, i64)>,
    pub host_events: u64,
    pub commands: u64,
    /// The events whose times cannot be true.
    pub untimed: u64,
    /// Whether it has the records that say what each wait was for.
    pub has_waits: bool,
    foreign_events: u64,
}

/// A number, perhaps in a string, as in `"stream 7"`.
fn number(value: &Value) -> Option<u64> {
    let whole = || value.as_f64().filter(|it| *it >= 0.0 && it.fract() == 0.0).map(|it| it as u64);
    value.as_u64().or_else(whole).or_else(|| value.as_str()?.rsplit(' ').next()?.parse().ok())
}

fn id(value: &Value) -> Option<u32> {
    number(value).map(|number| number as u32)
}

fn ranks_in(list: &Value) -> Vec<u32> {
    let parsed =
        list.as_str().map(serde_json::from_str).unwrap_or_else(|| serde_json::from_value(list.clone()));
    parsed.unwrap_or_default()
}

fn widen(span: &mut Option<(i64, i64)>, (start, end): (i64, i64)) {
    *span = Some(span.map_or((start, end), |(first, last)| (first.min(start), last.max(end))));
}

/// What a copy called such as `Memcpy HtoD (Pageable -> Device)` does.
fn copy_of(name: &str) -> Work {
    let is_pageable =
        [("Pageable", true), ("Pinned", false)].into_iter().find(|it| name.contains(it.0)).map(|it| it.1);
    match () {
        _ if name.contains("HtoD") || name.contains("HtoA") => Work::Write { is_pageable },
        _ if name.contains("DtoH") || name.contains("AtoH") => Work::Read { is_pageable },
        _ => Work::Copy,
    }
}

fn bytes_of(args: &Arguments) -> Option<u64> {
    let size = || match args.dtype.as_str()? {
        "Double" | "Long" => Some(8),
        "Float" | "Int" => Some(4),
        "Half" | "BFloat16" | "Short" => Some(2),
        other => (["Byte", "Char", "Bool"].contains(&other) || other.starts_with("Float8")).then_some(1),
    };
    number(&args.bytes).or_else(|| number(&args.elements)?.checked_mul(size()?))
}

/// What the record of a wait called `name` says.
fn wait_of(name: &str, args: &Arguments) -> Option<Effect> {
    let recorded = || {
        let (correlation, stream) =
            id(&args.wait_on_cuda_event_record_corr_id).zip(id(&args.wait_on_stream))?;
        Some(Awaited::Recorded { correlation, stream })
    };
    Some(match name {
        "Stream Sync" => Effect::Waited(Awaited::Stream(id(&args.stream)?)),
        "Event Sync" => Effect::Waited(recorded()?),
        "Stream Wait Event" => Effect::HeldStream { stream: id(&args.stream)?, awaited: recorded()? },
        _ => return None,
    })
}

impl Profile {
    pub fn read(
        path: &Path,
        names: &mut Names,
        sorter: &mut Sorter,
        progress: &Progress,
    ) -> Result<Self, Error> {
        let (mut profile, mut failure) = (Self { path: path.into(), ..Self::default() }, None);
        let header = json::read(path, progress, &mut |event| {
            let item = profile.item(event, names).map_err(|fault| fault.at(path));
            failure = item.and_then(|item| item.map_or(Ok(()), |item| sorter.push(item))).err();
            failure.is_none()
        });
        failure.map_or(Ok(()), Err)?;
        header.and_then(|header| profile.complete(&header)).map_err(|fault| fault.at(path))?;
        Ok(profile)
    }

    /// Its first and last moment, from 1970.
    pub fn span(&self) -> (i64, i64) {
        self.span.map_or((0, 0), |(first, last)| (first + self.base_ns, last + self.base_ns))
    }

    /// The thread that runs the main one's backward passes, if just one does.
    pub fn autograd_thread(&self) -> Option<u32> {
        self.threads.get(&self.pid).filter(|main| main.span.is_some())?;
        let mut others = self.threads.iter().filter(|(tid, it)| **tid != self.pid && it.has_backward);
        others.next().filter(|(_, it)| !it.has_steps && others.next().is_none()).map(|(tid, _)| *tid)
    }

    fn complete(&mut self, Header { distributed, devices, base_time }: &Header) -> Result<(), Fault> {
        if self.span.is_none() {
            return Err(NO_EVENTS);
        }
        let base_ns = number(base_time).unwrap_or(0).try_into().ok().filter(|ns| *ns < MAX_TIME);
        self.base_ns = base_ns.ok_or(Fault::Damaged("its baseTimeNanoseconds is no time".into()))?;
        if self.span().1 >= MAX_TIME {
            return Err(Fault::Damaged("its times lie after the year 2042".into()));
        }
        let is_rank = |rank: &u32| *rank as usize <= RankRun::MAX_RANKS;
        self.rank = id(&distributed["rank"]).filter(is_rank);
        self.world_size = id(&distributed["world_size"]).filter(is_rank).unwrap_or(0);
        let named = |device: &Value| Some((id(&device["id"])?, device["name"].as_str()?.into()));
        self.devices = devices.as_array().into_iter().flatten().filter_map(named).collect();
        for group in self.groups.iter_mut().filter(|group| group.ranks.is_empty()) {
            let mut listed = distributed["pg_config"].as_array().into_iter().flatten();
            group.ranks =
                listed.find(|it| it["pg_name"] == group.name).map_or(Vec::new(), |it| ranks_in(&it["ranks"]));
        }
        Ok(())
    }

    fn thread(&mut self, tid: &Value) -> Result<(u32, &mut ThreadSummary), Fault> {
        if self.threads.len() > MAX_THREADS {
            return Err(Fault::Oversized("it has over 65,536 threads"));
        }
        let tid = id(tid).unwrap_or(0);
        Ok((tid, self.threads.entry(tid).or_default()))
    }

    fn group(&mut self, args: &Arguments) -> Option<u32> {
        let is_point_to_point =
            args.collective.as_str().is_some_and(|it| it.contains("send") || it.contains("recv"));
        let group =
            Group { name: args.group.as_str()?.into(), ranks: ranks_in(&args.ranks), is_point_to_point };
        let index = self.groups.iter().position(|known| *known == group).unwrap_or(self.groups.len());
        if index == self.groups.len() {
            (index < MAX_GROUPS).then(|| self.groups.push(group))?;
        }
        Some(index as u32)
    }

    /// Takes the name of a process or a thread.
    fn describe(&mut self, event: &Event, name: &str) -> Result<(), Fault> {
        match event.name.0.as_str() {
            "process_name" => self.program = name.into(),
            "thread_name" if name.starts_with("thread ") => {
                let own = name.split_once('(').map_or(name, |(_, own)| own.trim_end_matches(')'));
                self.thread(&event.tid)?.1.name = own.into();
            }
            _ => {}
        }
        Ok(())
    }

    fn item(&mut self, mut event: Event, names: &mut Names) -> Result<Option<Item>, Fault> {
        let args = event.args.take().unwrap_or_default();
        if let ("M", Some(name)) = (event.ph.0.as_str(), args.name.as_str()) {
            self.describe(&event, name)?;
        }
        let name = event.name.0.as_str();
        let sizes = |sizes: &Value| [0, 1, 2].map(|side| id(&sizes[side]).unwrap_or(0));
        // The names in capitals are those of PyTorch before 1.13.
        let (layer, work) = match event.cat.0.as_str() {
            _ if event.ph.0 != "X" => return self.skip(),
            "cpu_op" | "Operator" => (Some(Layer::Operator), None),
            "user_annotation" => (Some(Layer::Range), None),
            "python_function" if python_function(name).is_some() => (Some(Layer::Python), None),
            "python_function" => return Ok(None),
            "cuda_runtime" | "cuda_driver" | "Runtime" => (Some(Layer::Call), None),
            "kernel" | "Kernel" => (
                None,
                Some(Work::Kernel {
                    name: names.number(name)?,
                    grid: sizes(&args.grid),
                    block: sizes(&args.block),
                }),
            ),
            "gpu_memcpy" | "Memcpy" => (None, Some(copy_of(name))),
            "gpu_memset" | "Memset" => (None, Some(Work::Fill)),
            "cuda_sync" => (None, None),
            _ => return self.skip(),
        };
        // A command that the device could not time starts at 0.
        let [start, length] = [&event.ts, &event.dur].map(|number| json::nanoseconds(number.as_deref()?));
        let start = start.filter(|start| (i64::from(work.is_some())..MAX_TIME).contains(start));
        let Some((start, length)) = start.zip(length.filter(|length| (0..MAX_TIME).contains(length))) else {
            self.untimed += 1;
            return Ok(None);
        };
        let end = start + length;
        let what = match (layer, work) {
            (Some(layer), _) => {
                self.host_events += 1;
                self.pid = if self.pid == 0 { id(&event.pid).unwrap_or(0) } else { self.pid };
                self.api_is_hip |= layer == Layer::Call && name.starts_with("hip");
                let (tid, thread) = self.thread(&event.tid)?;
                widen(&mut thread.span, (start, end));
                thread.has_backward |= name.starts_with("autograd::engine::");
                thread.has_steps |= name.starts_with("ProfilerStep") || name.starts_with("Optimizer.");
                let name = if layer == Layer::Range { names.range(name) } else { names.number(name) }?;
                What::Slice { tid, layer, name }
            }
            (_, Some(work)) => {
                self.commands += 1;
                let device = id(&args.device).or(id(&event.pid)).unwrap_or(0);
                let stream = id(&args.stream).or(id(&event.tid)).unwrap_or(0);
                let command = Command { device, stream, start: 0, end: 0, work, bytes: bytes_of(&args) };
                What::Effect { effect: Effect::Ran(command), group: self.group(&args) }
            }
            _ => {
                self.has_waits = true;
                let Some(effect) = wait_of(name, &args) else { return Ok(None) };
                What::Effect { effect, group: None }
            }
        };
        widen(&mut self.span, (start, end));
        let no_correlation = if layer.is_some() { u32::MAX } else { 0 };
        Ok(Some(Item { start, end, correlation: id(&args.correlation).unwrap_or(no_correlation), what }))
    }

    fn skip(&mut self) -> Result<Option<Item>, Fault> {
        self.foreign_events += 1;
        if self.span.is_none() && self.foreign_events > MAX_FOREIGN_EVENTS {
            Err(NO_EVENTS)
        } else {
            Ok(None)
        }
    }
}
