//! Reads from a stack which library call a thread is in, for calls whose entry nobody saw.

use weft_analysis::names::{plain_name, short_place};
use weft_proto::{Api, Definitions, FrameId, StackId};

/// A stack, cut where the program calls a runtime.
pub(super) struct Cut {
    /// The runtime's outermost frame.
    pub call: Option<(Api, FrameId)>,
    /// The frames above it, innermost first.
    pub callers: Vec<FrameId>,
}

pub(super) fn cut(stack: StackId, definitions: &Definitions) -> Cut {
    let mut frames: Vec<_> = definitions.frames_of(stack).filter(|frame| frame.is_some()).collect();
    let module = |frame: &FrameId| &definitions.modules[definitions.frames[*frame].module_id()];
    let outermost = |api: Api| Some((api, frames.iter().rposition(|frame| module(frame).runtime() == api)?));
    // OpenMP's runtime is also below all the work of a region, so it counts only at the top of the stack.
    let in_openmp = || {
        let top = frames.iter().position(|frame| !module(frame).file_name().starts_with("libc.so"))?;
        let depth = frames[top..].iter().take_while(|frame| module(frame).runtime() == Api::Openmp).count();
        Some((Api::Openmp, top + depth.checked_sub(1)?))
    };
    let in_device_api = || Api::all().filter(|api| api.drives_devices()).find_map(outermost);
    match outermost(Api::Mpi).or_else(in_device_api).or_else(in_openmp) {
        Some((api, at)) => Cut { call: Some((api, frames[at])), callers: frames.split_off(at + 1) },
        None => Cut { call: None, callers: frames },
    }
}

/// The function that holds `frame`, by the name that programs call it.
pub(super) fn call_name(frame: FrameId, definitions: &Definitions) -> String {
    let name = match definitions.frames[frame].locations.last() {
        Some(location) if !location.function.is_empty() => location.function.clone(),
        _ => return definitions.frame_name(frame),
    };
    let lower = name.to_ascii_lowercase();
    let Some(rest) = lower.strip_prefix("pmpi_").or_else(|| lower.strip_prefix("mpi_")) else { return name };
    let mut letters = rest.trim_end_matches('_').trim_end_matches("_f08").chars();
    format!("MPI_{}{}", letters.next().unwrap_or('?').to_ascii_uppercase(), letters.as_str())
}

pub(super) fn site(frame: FrameId, definitions: &Definitions) -> String {
    match definitions.frames[frame].locations.first() {
        Some(at) if !at.function.is_empty() => short_place(&at.function, &at.file, at.line),
        _ if frame.is_some() => definitions.frame_name(frame),
        _ => String::new(),
    }
}

/// The functions of `callers`, outermost first, without the C library's start-up code.
pub(super) fn functions(callers: &[FrameId], definitions: &Definitions) -> Vec<String> {
    let mut names = Vec::new();
    for &id in callers.iter().rev() {
        let frame = &definitions.frames[id];
        let module = definitions.modules[frame.module_id()].file_name();
        let known = frame.locations.iter().rev().filter(|at| !at.function.is_empty());
        let before = names.len();
        names.extend(known.map(|at| plain_name(&at.function)));
        if names.len() == before {
            names.push(module.into());
        }
        if before <= 1 && module.starts_with("libc.so") && callers.first() != Some(&id) {
            names.clear();
        }
    }
    names.dedup();
    names
}
