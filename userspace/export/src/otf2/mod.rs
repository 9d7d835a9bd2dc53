//! Library calls, messages, OpenMP teams and device commands as an OTF2 archive, for Vampir, ViTE and Scalasca.
//!
//! A first pass surveys what the archive will hold. The events then take one pass for each batch of
//! threads, because the library keeps a file and a few megabytes for every location that is open.

mod catalogue;
mod library;
mod mpi;
mod survey;
mod threads;

use std::path::Path;

use weft_proto::Trace;

use self::catalogue::{Catalogue, Location};
use self::library::{Archive, Library};
use self::survey::Survey;
use crate::{Error, Written};

/// The file that readers open, within the folder.
pub const ANCHOR: &str = "traces.otf2";
const OPEN_LOCATIONS: usize = 128;

/// Writes the selected part of `trace` into the empty folder `folder`.
pub fn write(trace: &Trace, folder: &Path) -> Result<Written, Error> {
    write_surveyed(trace, folder, Survey::of)
}

/// The same with no locations for devices, which Scalasca refuses.
pub fn write_without_devices(trace: &Trace, folder: &Path) -> Result<Written, Error> {
    write_surveyed(trace, folder, |trace| {
        let mut survey = Survey::of(trace);
        (survey.commands, survey.untimed) = Default::default();
        survey
    })
}

fn write_surveyed(trace: &Trace, folder: &Path, survey: fn(&Trace) -> Survey) -> Result<Written, Error> {
    let library = Library::load(library::NAMES)?;
    let mut survey = survey(trace);
    if survey.processes.is_empty() {
        return Err(Error::NoCalls);
    }
    let archive = Archive::create(&library, folder)?;
    let mut catalogue = Catalogue::new(trace, &survey);
    let mut left_out = 0;
    // A request may be completed by any thread of its process, so those share a batch.
    let (mut batch, processes) = (Vec::new(), std::mem::take(&mut survey.processes));
    for (index, (_, members)) in processes.iter().enumerate() {
        batch.extend(members);
        if batch.len() >= OPEN_LOCATIONS || index + 1 == processes.len() {
            left_out +=
                threads::write(trace, &archive, &mut catalogue, &mut survey, &std::mem::take(&mut batch))?;
        }
    }
    write_devices(&archive, &mut catalogue, &mut survey)?;
    catalogue.write(&mut archive.globals()?)?;
    archive.close()?;

    let mut warnings = Vec::new();
    if left_out > 0 {
        warnings.push(format!(
            "{left_out} sends, receives and collectives are left out, because a rank of theirs is not in this \
             part of the trace or is unknown.\nExport every rank of a launched run for a complete archive."
        ));
    }
    if survey.untimed > 0 {
        warnings.push(format!(
            "{} device commands are left out, because only limits of their times are known.\n\
             Launch the program under `weft record`, or attach with --inject.",
            survey.untimed
        ));
    }
    Ok(Written { warnings })
}

/// Gives each queue as many locations as it ever ran commands at once.
fn write_devices(archive: &Archive, catalogue: &mut Catalogue, survey: &mut Survey) -> Result<(), Error> {
    for (&queue, commands) in &mut survey.commands {
        commands.sort_unstable();
        while !commands.is_empty() {
            let id = catalogue.locations.len();
            let (mut events, mut overlapping) = (archive.events(id as u64)?, Vec::new());
            for command in commands.drain(..) {
                if command.start < events.last {
                    overlapping.push(command);
                    continue;
                }
                let api = catalogue.definitions.functions[command.function].api();
                let region = catalogue.region(catalogue::Region::Command(command.kind, command.name, api));
                events.Enter(command.start, region)?;
                events.Leave(command.end, region)?;
                catalogue.span.0 = catalogue.span.0.min(command.start);
                catalogue.span.1 = catalogue.span.1.max(events.last);
            }
            catalogue.locations.push((Location::Queue(queue), events.count));
            archive.finish(events)?;
            *commands = overlapping;
        }
    }
    Ok(())
}
