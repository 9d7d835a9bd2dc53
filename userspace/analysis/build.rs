//! Gives digests a version that changes with the code that writes them, so that no other build's is trusted.

use std::io;
use std::path::Path;

fn add_sources(folder: &Path, checksum: &mut crc32fast::Hasher) -> io::Result<()> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            add_sources(&path, checksum)?;
        } else if path.extension().is_some_and(|ending| ending == "rs") {
            checksum.update(&std::fs::read(path)?);
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut checksum = crc32fast::Hasher::new();
    for folder in ["src", "../model/src", "../../proto/src"] {
        println!("cargo::rerun-if-changed={folder}");
        add_sources(Path::new(folder), &mut checksum)?;
    }
    println!("cargo::rustc-env=WEFT_DIGEST_VERSION={:08x}", checksum.finalize());
    Ok(())
}
