//! Which times of the selection have events.

use weft_proto::{HostId, Nanos, ProcessId, Trace};

/// When the selected events of `host` end.
pub(crate) fn end_of_host(trace: &Trace, host: HostId) -> Nanos {
    let end = trace.files().iter().find(|file| file.host == host).map(|file| match file.ending {
        Some(ending) if ending.events_until_ns != 0 => ending.events_until_ns,
        _ => file.end,
    });
    end.map_or(Nanos::MAX, |end| trace.definitions().shift(host).apply(end)).min(trace.span().1)
}

/// Something that went unrecorded by choice.
pub(crate) struct Thinned<'a> {
    pub name: &'a str,
    pub reason: &'a str,
    /// None for all of the host's.
    pub process: ProcessId,
}

/// Each thinning and omission that touches the selection, with its host and its span within the selection.
pub(crate) fn thinned(trace: &Trace) -> impl Iterator<Item = (Thinned<'_>, HostId, (Nanos, Nanos))> {
    let (definitions, (start, end)) = (trace.definitions(), trace.span());
    let thinnings = definitions.thinnings.iter().map(|it| {
        (
            Thinned { name: &it.name, reason: &it.reason, process: it.process_id() },
            it.host,
            it.from_ns,
            it.to_ns,
        )
    });
    let omissions = definitions.omissions.iter().map(|it| {
        (
            Thinned { name: &it.name, reason: &it.reason, process: ProcessId::NONE },
            it.host,
            it.from_ns,
            it.to_ns,
        )
    });
    thinnings.chain(omissions).filter_map(move |(thinned, host, from, to)| {
        let process = thinned.process;
        let host = if process.is_some() { definitions.processes[process].host_id() } else { HostId(host) };
        let shift = definitions.shift(host);
        let to = if to == 0 { end_of_host(trace, host) } else { shift.apply(to).min(end) };
        let from = shift.apply(from).max(start);
        (from <= to && (!process.is_some() || trace.selects(process))).then_some((thinned, host, (from, to)))
    })
}
