//! Builds weft against conda-forge's glibc 2.28, with libelf and zlib linked in.

use std::env::consts::ARCH;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, command};

/// The newest glibc that weft may need.
pub const GLIBC: [u32; 2] = [2, 28];
/// The versions of the libraries that are linked in.
pub const ELFUTILS: &str = "0.194";
const ZLIB: &str = "1.3";

pub struct Sysroot {
    prefix: PathBuf,
}

impl Sysroot {
    /// Downloads it into `prefix`, unless it is there.
    pub fn prepare(prefix: &Path) -> Result<Self> {
        let sysroot = Self { prefix: prefix.into() };
        let (platform, [major, minor]) = (if ARCH == "x86_64" { "64" } else { ARCH }, GLIBC);
        let packages = format!(
            "sysroot_linux-{platform}={major}.{minor} kernel-headers_linux-{platform}=4.18 \
             elfutils={ELFUTILS} zlib={ZLIB} libgcc"
        );
        let stamp = prefix.join("packages");
        if !fs::read_to_string(&stamp).is_ok_and(|installed| installed == packages) {
            ensure!(
                shell::is_installed("micromamba"),
                "micromamba is not in PATH\ninstall it from conda-forge"
            );
            let _ = fs::remove_dir_all(prefix);
            let create =
                ["create", "--yes", "--quiet", "--no-deps", "--override-channels", "-c", "conda-forge"];
            shell::run(
                command("micromamba").args(create).arg("--prefix").arg(prefix).args(packages.split(' ')),
            )?;
            sysroot.write_compiler()?;
            fs::write(stamp, packages)?;
        }
        Ok(sysroot)
    }

    /// The folder of its glibc and libgcc_s.
    pub fn libraries(&self) -> PathBuf {
        self.root().join("lib64")
    }

    /// One of its headers.
    pub fn header(&self, name: &str) -> PathBuf {
        self.prefix.join("include").join(name)
    }

    fn root(&self) -> PathBuf {
        self.prefix.join(format!("{ARCH}-conda-linux-gnu/sysroot"))
    }

    /// conda's own compilers would write their folder into the binary's library path, so this wraps clang.
    fn write_compiler(&self) -> Result<()> {
        // Only the archives of libelf and zlib go where the linker looks, so it cannot choose the shared ones.
        for (from, to) in [
            ("libelf.a", None),
            ("libz.a", None),
            ("libgcc_s.so.1", None),
            ("libgcc_s.so.1", Some("libgcc_s.so")),
        ] {
            fs::copy(self.prefix.join("lib").join(from), self.libraries().join(to.unwrap_or(from)))?;
        }
        // It has a `crc32` of its own, which zlib defines too.
        shell::run(command("ar").arg("d").arg(self.libraries().join("libelf.a")).arg("crc32.o"))?;
        let libgcc = shell::read(command("cc").arg("-print-libgcc-file-name"))?;
        let start_files = Path::new(libgcc.trim()).parent().context("cc did not say where its libgcc is")?;
        let script = format!(
            "#!/bin/sh\nhere=$(dirname \"$0\")\nroot=$here/{ARCH}-conda-linux-gnu/sysroot\n\
             exec clang --sysroot=\"$root\" -isystem \"$here/include\" -L\"$root/lib64\" -B'{}' -Qunused-arguments \"$@\"\n",
            start_files.display()
        );
        let compiler = self.prefix.join("cc");
        fs::write(&compiler, script)?;
        Ok(fs::set_permissions(compiler, Permissions::from_mode(0o755))?)
    }

    /// Builds the optimised binary under `folder`. The nested build of its library inherits the linker.
    pub fn build_weft(&self, folder: &Path) -> Result<PathBuf> {
        let compiler = self.prefix.join("cc");
        let mut cargo = shell::cargo();
        cargo
            .args(["build", "--release", "--locked", "--package", "weft-profiler", "--target-dir"])
            .arg(folder);
        cargo
            .env("CC", &compiler)
            .env(format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_LINKER", ARCH.to_uppercase()), &compiler);
        // The builder's own flags, such as -march=native, would tie the binary to this machine.
        cargo
            .env("CARGO_ENCODED_RUSTFLAGS", "")
            .env_remove("CFLAGS")
            .env("CARGO_PROFILE_RELEASE_STRIP", "symbols");
        shell::run(&mut cargo)?;
        Ok(folder.join("release/weft"))
    }
}
