//! Gathers a run's regions from its processes, and finds their names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use weft_analysis::summary::Site;
use weft_steer::tally::{self, Column, Row};
use weft_symbols::{Elf, Symbolizer};
use weft_tune::{RegionKey, RegionTime};

use crate::run::{file_name, open_elf};

fn key(row: &Row) -> RegionKey {
    RegionKey { build_id: row.build_id.clone(), address: row.address }
}

/// The regions in the tally files under `folder`, in the order in which they first ran.
pub fn read_tallies(folder: &Path) -> std::io::Result<Vec<RegionTime>> {
    let files = std::fs::read_dir(folder)?.map(|entry| Ok(tally::read(&std::fs::read(entry?.path())?)));
    let processes: Vec<Vec<Row>> = files.collect::<std::io::Result<_>>()?;

    // Ranks run side by side, so their times are averaged. The steps of a script follow each other, and add up.
    let span = |rows: &Vec<Row>| {
        let (first, last) =
            (rows.iter().map(|row| row.get(Column::First)), rows.iter().map(|row| row.get(Column::Last)));
        Some(first.min()?..=last.max()?)
    };
    let spans: Vec<_> = processes.iter().filter_map(span).collect();
    let beside = spans.iter().map(|one| spans.iter().filter(|other| other.contains(one.start())).count());
    let concurrent = beside.max().unwrap_or(1).max(1) as u64;

    let mut rows: Vec<_> =
        processes.iter().flat_map(|rows| rows.iter().map(move |row| (row, rows))).collect();
    rows.sort_by_key(|(row, _)| row.get(Column::First));
    let mut regions: Vec<RegionTime> = Vec::new();
    for (row, siblings) in rows {
        let index = regions.iter().position(|region| region.key == key(row)).unwrap_or_else(|| {
            regions.push(RegionTime {
                key: key(row),
                path: row.path.clone(),
                fixed: true,
                ..Default::default()
            });
            regions.len() - 1
        });
        let region = &mut regions[index];
        region.instances += row.get(Column::Instances);
        region.fixed &= row.get(Column::Fixed) >= row.get(Column::Instances);
        region.seconds += row.get(Column::Nanos) as f64 / 1e9 / concurrent as f64;
        region.default_threads =
            region.default_threads.max(row.get(Column::DefaultThreads).min(65_535) as u32);
        let after = siblings.iter().find(|other| other.number == row.get(Column::After));
        region.after = region.after.take().or(after.map(key));
    }
    regions.iter_mut().for_each(|region| region.instances = region.instances.div_ceil(concurrent));
    Ok(regions)
}

/// Reads names from the program's files.
#[derive(Default)]
pub struct Names {
    symbolizer: Symbolizer,
    files: BTreeMap<PathBuf, Option<Elf>>,
}

impl Names {
    /// Where `region` is in the source.
    pub fn site(&mut self, region: &RegionTime) -> Site {
        let elf = self.files.entry(region.path.clone()).or_insert_with(|| open_elf(&region.path));
        let location = elf.as_ref().and_then(|elf| self.symbolizer.locate(elf, region.key.address).pop());
        let location = location.unwrap_or_default();
        let unnamed = || format!("{}+{:#x}", file_name(&region.path), region.key.address);
        Site {
            function: Some(location.function).filter(|name| !name.is_empty()).unwrap_or_else(unnamed),
            file: Some(location.file).filter(|file| !file.is_empty()),
            line: Some(location.line).filter(|&line| line != 0),
        }
    }

    /// Whether the user's `name` means `region`.
    pub fn matches(&mut self, region: &RegionTime, name: &str) -> bool {
        let Site { function, file, line } = self.site(region);
        let place = file.zip(line).map(|(file, line)| format!("/{file}:{line}"));
        function.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            || place.is_some_and(|place| place.ends_with(&format!("/{name}")))
            || name == format!("{:#x}", region.key.address)
    }
}

/// The ways in which the code in `path` may depend on its team size, as far as its symbols show.
pub fn hazards(path: &Path) -> Vec<&'static str> {
    let Some(elf) = open_elf(path) else { return Vec::new() };
    let imports = |prefix: &str| elf.imports().any(|name| name.starts_with(prefix));
    let thread_local =
        elf.has_section(".tbss") || elf.has_section(".tdata") || imports("__kmpc_threadprivate");
    let all = [
        (
            imports("omp_get_max_threads"),
            "calls omp_get_max_threads, so it may share out work among threads that a smaller team lacks",
        ),
        (
            thread_local,
            "has thread-local data, and threadprivate values do not survive a change of team size",
        ),
    ];
    all.into_iter().filter_map(|(applies, hazard)| applies.then_some(hazard)).collect()
}
