//! Adds the text of the hot lines to a report, from the source files that are still as they were recorded.

use std::collections::BTreeMap;

use weft_proto::{Definitions, source};

use crate::summary::LineRow;

/// The text of the file at `path`, if it is found and has the checksum that the trace holds.
pub fn text(path: &str, definitions: &Definitions) -> Option<String> {
    let recorded = definitions.sources.get(path)?;
    // Opening anything but a regular file could block.
    std::fs::metadata(path)
        .ok()
        .filter(|about| about.is_file() && about.len() > 0 && about.len() == recorded.size)?;
    let bytes = source::read(std::fs::File::open(path).ok()?)?;
    (source::describe(path, &bytes) == *recorded).then(|| String::from_utf8_lossy(&bytes).into_owned())
}

/// Gives each of `lines` its [`text`].
pub fn add_text(lines: &mut [LineRow], definitions: &Definitions) {
    let mut files = BTreeMap::new();
    for row in lines {
        let text = files.entry(row.file.clone()).or_insert_with(|| text(&row.file, definitions));
        let line = text.as_ref().and_then(|text| text.lines().nth((row.line as usize).checked_sub(1)?));
        row.source = line.map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
    }
}
