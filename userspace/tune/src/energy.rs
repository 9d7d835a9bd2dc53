//! Reads the processors' energy counters (RAPL) through the kernel's powercap files.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// The energy of every package and its memory. It covers the whole machine, whatever runs on it.
#[derive(Debug)]
pub struct Rapl {
    zones: Vec<Zone>,
    microjoules: u64,
}

#[derive(Debug)]
struct Zone {
    counter: PathBuf,
    range: u64,
    last: u64,
}

fn number(path: &Path) -> io::Result<u64> {
    fs::read_to_string(path)?
        .trim()
        .parse()
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

impl Rapl {
    /// Where the kernel lists the zones.
    pub const ROOT: &str = "/sys/class/powercap";

    /// Starts to count. The error is `NotFound` where the machine has no counters.
    pub fn open(root: &Path) -> io::Result<Self> {
        let mut zones = Vec::new();
        for entry in fs::read_dir(root)? {
            let entry = entry?;
            // `intel-rapl-mmio` shows the same packages again. AMD's zones are `intel-rapl` too.
            if !entry.file_name().to_string_lossy().starts_with("intel-rapl:") {
                continue;
            }
            // A package includes its `core` and `uncore`, and `psys` includes the packages.
            let name = fs::read_to_string(entry.path().join("name"))?;
            if name.starts_with("package") || name.trim() == "dram" {
                let counter = entry.path().join("energy_uj");
                let range = number(&entry.path().join("max_energy_range_uj"))?;
                zones.push(Zone { last: number(&counter)?, range, counter });
            }
        }
        // Virtual machines list zones whose counters stay at zero.
        if zones.iter().all(|zone| zone.last == 0) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Self { zones, microjoules: 0 })
    }

    /// The joules since [`Self::open`]. A counter can wrap within minutes, so call this every few seconds.
    pub fn joules(&mut self) -> io::Result<f64> {
        for zone in &mut self.zones {
            let now = number(&zone.counter)?;
            let wrapped = || zone.range.saturating_sub(zone.last) + now;
            self.microjoules += now.checked_sub(zone.last).unwrap_or_else(wrapped);
            zone.last = now;
        }
        Ok(self.microjoules as f64 / 1e6)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(root: &Path, zone: &str, name: &str, microjoules: u64) {
        let zone = root.join(zone);
        fs::create_dir_all(&zone).unwrap();
        fs::write(zone.join("name"), format!("{name}\n")).unwrap();
        fs::write(zone.join("max_energy_range_uj"), "100000000\n").unwrap();
        fs::write(zone.join("energy_uj"), format!("{microjoules}\n")).unwrap();
    }

    #[test]
    fn counts_each_joule_once_across_wraps() {
        let root = tempfile::tempdir().unwrap();
        let all = |package: u64, others: u64| {
            set(root.path(), "intel-rapl:0", "package-0", package);
            set(root.path(), "intel-rapl:0:0", "core", others);
            set(root.path(), "intel-rapl:0:1", "dram", others);
            set(root.path(), "intel-rapl:1", "psys", others);
            set(root.path(), "intel-rapl-mmio:0", "package-0", package);
        };
        all(90_000_000, 1_000_000);
        let mut rapl = Rapl::open(root.path()).unwrap();
        all(20_000_000, 3_000_000);
        assert_eq!(rapl.joules().unwrap(), 30.0 + 2.0);
        all(10_000_000, 3_500_000);
        assert_eq!(rapl.joules().unwrap(), 120.0 + 2.5);
    }

    #[test]
    fn absent_or_dead_counters_are_not_found() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(Rapl::open(root.path()).unwrap_err().kind(), io::ErrorKind::NotFound);
        set(root.path(), "intel-rapl:0", "package-0", 0);
        assert_eq!(Rapl::open(root.path()).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
