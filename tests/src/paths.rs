//! Where the checkout, the build and the `weft` under test are.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

static WEFT: OnceLock<PathBuf> = OnceLock::new();

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is inside the workspace")
}

/// A file of `tests/workloads`. An absolute path stays as it is.
pub fn workload_source(name: impl AsRef<Path>) -> PathBuf {
    root().join("tests/workloads").join(name)
}

/// Cargo's output folder.
pub fn target_dir() -> PathBuf {
    let exe = env::current_exe().unwrap_or_default();
    let found = exe.ancestors().find(|folder| folder.join("CACHEDIR.TAG").exists());
    found.map_or_else(|| root().join("target"), Path::to_owned)
}

/// The versions that the optional test tier installs as `python-VERSION`. weft does not know the first.
pub const PYTHONS: [&str; 7] = ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"];

/// The interpreter of one of those.
pub fn python_of(version: &str) -> PathBuf {
    optional_dir(&format!("python-{version}")).join("bin/python")
}

/// Where the optional test tier installs the package `name`.
pub fn optional_dir(name: &str) -> PathBuf {
    target_dir().join("conda").join(name)
}

/// Makes `path` the `weft` under test. Only the first choice counts.
pub fn use_weft(path: PathBuf) {
    WEFT.get_or_init(|| path);
}

/// The `weft` under test: the one that `WEFT` names, or else the one built with this test.
pub fn weft_binary() -> &'static Path {
    WEFT.get_or_init(|| {
        if let Some(path) = env::var_os("WEFT") {
            return std::path::absolute(path).expect("WEFT is empty");
        }
        let exe = env::current_exe().expect("the test's own path");
        let built = exe.ancestors().skip(1).take(2).map(|folder| folder.join("weft")).find(|it| it.is_file());
        // Cargo does not rebuild another package's binary for a test, and a stale one would pass for the new.
        built.filter(|path| is_fresh(path)).expect(
            "weft is not built, or is older than its sources\n\
             run `cargo build -p weft-profiler` or `cargo xtask test`, or name a binary in WEFT",
        )
    })
}

fn is_fresh(binary: &Path) -> bool {
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    let rule = fs::read_to_string(binary.with_extension("d")).unwrap_or_default();
    let mut sources = rule.split_whitespace().skip(1).map(Path::new);
    sources.all(|source| modified(source) <= modified(binary))
}
