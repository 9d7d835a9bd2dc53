//! Shows that an installed weft stands alone.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use weft_tests::{Cmd, Mpi, OpenMp, Workload, root, target_dir};

use super::package::Packages;
use super::sysroot::{GLIBC, Sysroot};
use crate::shell::{self, command};

/// glibc's own libraries, and the unwinder that comes with it on every distribution.
const SYSTEM_LIBRARIES: [&str; 8] =
    ["libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so", "libutil.so", "ld-linux", "libgcc_s.so"];

/// Runs `$@` in a mount namespace without the checkout `$1`, its build folder `$2`, cargo's downloads, clang,
/// or any development file of MPI and OpenCL. Whiteouts in an overlay hide the files, so none is deleted.
const BARE: &str = r#"
mkdir layer; mount -t tmpfs none layer; mkdir layer/upper layer/work
for path in /usr/include /usr/bin/clang* /usr/bin/mpicc* /usr/lib/*/libOpenCL.so /usr/lib/*/libmpi*.so /usr/lib/*/openmpi/include; do
    hidden=layer/upper/${path#/usr/}
    mkdir -p "${hidden%/*}"; mknod "$hidden" c 0 0
done
mount -t overlay -o lowerdir=/usr,upperdir=layer/upper,workdir=layer/work none /usr
for folder in "$2" "$1" "${CARGO_HOME:-$HOME/.cargo}" /var/cache; do
    if [ -d "$folder" ]; then mount -t tmpfs -o mode=755 none "$folder"; fi
done
shift 2
exec "$@"
"#;

/// What in the output of `readelf -dV` an old system would lack.
fn unmet(readelf: &str) -> Vec<&str> {
    let is_unmet = |line: &&str| {
        let version = line.split_once("Name: GLIBC_").and_then(|(_, rest)| rest.split(' ').next());
        let numbers =
            version.map(|version| version.split('.').take(2).map(|part| part.parse().unwrap_or(u32::MAX)));
        let is_foreign = line.contains("(NEEDED)")
            && !SYSTEM_LIBRARIES.iter().any(|name| line.contains(&format!("[{name}")));
        is_foreign || line.contains("PATH)") || numbers.is_some_and(|numbers| numbers.gt(GLIBC))
    };
    readelf.lines().filter(is_unmet).map(str::trim).collect()
}

/// Checks the binary, and the library that it unpacks into programs.
pub fn needs_only_old_glibc(weft: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mut ask = command(weft);
    ask.args(["record", "-o"])
        .arg(scratch.path().join("run.weft"))
        .args(["--", "printenv", "LD_PRELOAD"])
        .env_remove("LD_PRELOAD");
    let libraries = shell::read(&mut ask)?;
    for file in libraries.trim().split(':').map(Path::new).chain([weft]) {
        let readelf = shell::read(command("readelf").arg("-dVW").arg(file).env("LC_ALL", "C"))?;
        let unmet = unmet(&readelf);
        ensure!(
            unmet.is_empty(),
            "{} needs more than the oldest glibc:\n{}",
            file.display(),
            unmet.join("\n")
        );
    }
    Ok(())
}

/// Records the demo with `weft`, on a machine that seems to have nothing to build with. Returns the trace.
fn records(weft: &Path, demo: &Path) -> Result<PathBuf> {
    let folder = tempfile::tempdir_in(demo.with_file_name(""))?.keep();
    let trace = folder.join("run.weft");
    let job =
        Mpi::OpenMpi.run(2, Cmd::new(demo)).env("OMP_NUM_THREADS", "2").env("OMP_WAIT_POLICY", "passive");
    let bare = Cmd::new("unshare").args(["--mount", "--propagation", "private", "sh", "-ec", BARE, "sh"]);
    let record =
        bare.arg(root()).arg(target_dir()).arg(weft).args(["record", "-o"]).arg(&trace).arg("--").wrap(job);
    shell::read(record.to_std().current_dir(&folder))?;

    let report: Value =
        serde_json::from_str(&shell::read(command(weft).args(["report", "--format", "json"]).arg(&trace))?)?;
    let rows = |key: &str| report[key].as_array().into_iter().flatten();
    let is_timed = |row: &Value| {
        row["kind"] == "kernel" && row["timing"] == "device" && row["device_ns"].as_u64() > Some(0)
    };
    ensure!(rows("device_commands").any(is_timed), "{} recorded no device times", weft.display());
    ensure!(
        rows("messages").count() > 0 && rows("regions").count() > 0,
        "{} missed MPI or OpenMP",
        weft.display()
    );
    ensure!(
        rows("processes").any(|row| row["on_cpu_ns"].as_u64() > Some(0)),
        "{} saw no scheduling",
        weft.display()
    );
    Ok(trace)
}

/// Reads `trace` with `weft` in a root folder that holds only the old glibc: no MPI, OpenCL or libelf.
fn starts_on_old_glibc(weft: &Path, trace: &Path, sysroot: &Sysroot, jail: &Path) -> Result<()> {
    fs::create_dir_all(jail.join("tmp"))?;
    shell::run(command("cp").arg("-a").args([weft, trace, &sysroot.libraries()]).arg(jail))?;
    std::os::unix::fs::symlink("lib64", jail.join("lib"))?;
    shell::read(command("chroot").arg(jail).args(["/weft", "report", "/run.weft"]).env_remove("TMPDIR"))
        .map(drop)
}

/// Installs weft in each of the three ways, and records with each.
pub fn installations(packages: &Packages, sysroot: &Sysroot) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let path = |name: &str| scratch.path().join(name);
    let demo = Workload::new("demo.c").mpi(Mpi::OpenMpi).openmp(OpenMp::Gnu).opencl().build();
    shell::run(command("install").arg(demo).arg(path("demo")))?;

    fs::create_dir(path("tar"))?;
    shell::run(
        command("tar")
            .args(["--strip-components=1", "-xf"])
            .arg(&packages.tarball)
            .arg("-C")
            .arg(path("tar")),
    )?;
    shell::run(command("dpkg-deb").arg("-x").arg(&packages.deb).arg(path("deb")))?;
    for (name, prefix) in [("the tarball", path("tar")), ("the .deb", path("deb/usr"))] {
        let weft = prefix.join("bin/weft");
        let trace = records(&weft, &path("demo")).context(name)?;
        starts_on_old_glibc(&weft, &trace, sysroot, &prefix.join("jail")).context(name)?;
        eprintln!(
            "ok: {name} records with device times, and reports on a bare glibc {}.{}",
            GLIBC[0], GLIBC[1]
        );
    }

    let mut install = shell::cargo();
    install.args(["install", "--locked", "weft-profiler", "--git", &format!("file://{}", root().display())]);
    // Cargo would read this checkout's configuration, which a user's installation does not have.
    install
        .arg("--root")
        .arg(path("cargo"))
        .arg("--target-dir")
        .arg(path("target"))
        .current_dir(scratch.path());
    shell::run(&mut install)?;
    fs::remove_dir_all(path("target"))?;
    records(&path("cargo/bin/weft"), &path("demo")).context("cargo install")?;
    eprintln!("ok: cargo install records with device times");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_glibc_another_library_or_a_search_path_is_unmet() {
        let met = [
            " (NEEDED) Shared library: [libc.so.6]",
            " Name: GLIBC_2.28  Flags",
            " Name: GLIBC_2.3.4  Flags",
        ];
        let others = [
            "(NEEDED) Shared library: [libelf.so.1]",
            "(RUNPATH) Library runpath: [/build]",
            "Name: GLIBC_2.34  Flags",
            "Name: GLIBC_ABI_DT_RELR  Flags",
        ];
        assert_eq!(unmet(&[&met[..], &others].concat().join("\n")), others);
    }
}
