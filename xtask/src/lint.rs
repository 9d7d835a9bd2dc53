//! Formatters and linters for every language in the checkout.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use weft_tests::{Cuda, Mpi, root, target_dir};

use crate::setup::{self, Need};
use crate::shell::{self, cargo, command};
use crate::wheels;

/// Checks the format of all code, and runs its linters with warnings denied.
#[derive(clap::Args)]
pub struct Args {
    /// Checks only these languages.
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Language>,
    /// Reformats instead of checking the format.
    #[arg(long)]
    fix: bool,
    /// Checks only these files or folders. Rust is always checked whole.
    paths: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Language {
    Rust,
    C,
    Python,
    Js,
}

impl Language {
    fn of(file: &str) -> Option<Self> {
        match Path::new(file).extension().and_then(|extension| extension.to_str()) {
            Some("rs") => Some(Self::Rust),
            Some("c" | "h" | "cc" | "cpp") => Some(Self::C),
            Some("py") => Some(Self::Python),
            Some("js" | "cjs" | "mjs") => Some(Self::Js),
            Some(_) => None,
            None => match fs::read_to_string(root().join(file)).ok()?.lines().next()? {
                "#!/usr/bin/env node" => Some(Self::Js),
                "#!/usr/bin/env python3" => Some(Self::Python),
                _ => None,
            },
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    setup::prepare(Need::Lint)?;
    let list = ["ls-files", "-z", "--cached", "--others", "--exclude-standard", "--"];
    let all = shell::read(command("git").args(list).args(&args.paths))?;
    let mut failed = Vec::new();
    for &language in Language::value_variants() {
        let files = all.split('\0').filter(|file| root().join(file).is_file());
        let files: Vec<_> = files.filter(|file| Language::of(file) == Some(language)).collect();
        if files.is_empty() || !(args.only.is_empty() || args.only.contains(&language)) {
            continue;
        }
        eprintln!("Linting {} {language:?} files", files.len());
        let result = match language {
            Language::Rust => rust(args.fix),
            Language::C => c(&files, args.fix),
            Language::Python => python(&files, args.fix),
            Language::Js => js(&files, args.fix),
        };
        failed.extend(result.err().map(|error| format!("{language:?}: {error:#}")));
    }
    ensure!(failed.is_empty(), "{}\n`cargo xtask lint --fix` mends the format", failed.join("\n"));
    Ok(())
}

fn rust(fix: bool) -> Result<()> {
    let format = shell::run(cargo().args(["fmt", "--all"]).args((!fix).then_some("--check")));
    format.and(shell::run(cargo().args(["clippy", "--locked", "--all-targets", "--", "-D", "warnings"])))
}

fn c(files: &[&str], fix: bool) -> Result<()> {
    let mode: &[&str] = if fix { &["-i"] } else { &["--dry-run", "--Werror"] };
    let mut result = shell::run(command("clang-format").args(mode).args(files));

    // Headers are checked through the files that include them.
    let sources = files.iter().copied().filter(|file| !file.ends_with(".h"));
    let (probes, programs): (Vec<_>, Vec<_>) = sources.partition(|file| file.ends_with(".bpf.c"));
    let mpi = shell::read(command(Mpi::OpenMpi.tool("mpicc")).arg("--showme:incdirs"))?;
    let mut flags: Vec<_> = mpi.split_whitespace().map(|folder| format!("-isystem{folder}")).collect();
    let common = ["-Itests/workloads", "-fopenmp", "-DCL_TARGET_OPENCL_VERSION=300", "-DOMPI_SKIP_MPICXX"];
    wheels::install(&[Cuda::LATEST])?;
    flags.extend(common.map(String::from).into_iter().chain(Cuda::LATEST.include_flags()));
    result = result.and(tidy(&programs, &flags));
    if !probes.is_empty() {
        result = result.and(tidy(&probes, &probe_flags()?));
    }
    result
}

/// Runs one clang-tidy a core.
fn tidy(files: &[&str], flags: &[String]) -> Result<()> {
    let share = files.len().div_ceil(std::thread::available_parallelism()?.get()).max(1);
    let check = |files| {
        let mut tidy = command("clang-tidy");
        tidy.arg("--quiet").args(files).args(["--", "-Wall", "-fno-caret-diagnostics"]).args(flags);
        shell::run(&mut tidy)
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = files.chunks(share).map(|files| scope.spawn(move || check(files))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("clang-tidy's thread"))
    })
}

/// The probes include headers that their own build script and libbpf's write.
fn probe_flags() -> Result<Vec<String>> {
    let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "x86" };
    let mut flags = vec!["--target=bpf".into(), "-O2".into(), format!("-D__TARGET_ARCH_{arch}")];
    let messages = shell::read(cargo().args(["clippy", "--locked", "--message-format=json"]))?;
    for message in messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok()) {
        match (message["package_id"].as_str(), message["out_dir"].as_str()) {
            (Some(id), Some(out)) if id.contains("ebpf-probes") => flags.push(format!("-isystem{out}")),
            (Some(id), Some(out)) if id.contains("libbpf-sys") => {
                flags.push(format!("-isystem{out}/include"))
            }
            _ => {}
        }
    }
    Ok(flags)
}

/// A folder with the tools that `manifest` lists, which `install` puts there whenever that list changes.
fn tools(name: &str, manifest: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = target_dir().join("lint").join(name);
    let wanted = fs::read(root().join(".ci/lint").join(manifest))?;
    if !fs::read(folder.join("installed")).is_ok_and(|installed| installed == wanted) {
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(manifest), &wanted)?;
        install(&folder).context("cannot install the linters")?;
        fs::write(folder.join("installed"), wanted)?;
    }
    Ok(folder)
}

fn python(files: &[&str], fix: bool) -> Result<()> {
    let folder = tools("python", "requirements.txt", |folder| {
        shell::run(command("python3").args(["-m", "venv"]).arg(folder))?;
        shell::run(
            command(folder.join("bin/pip")).args(["install", "-qr"]).arg(folder.join("requirements.txt")),
        )
    })?;
    let ruff = |args: &[&str]| {
        let settings = ["--no-cache", "--quiet", "--config", ".ci/lint/ruff.toml"];
        shell::run(command(folder.join("bin/ruff")).args(args).args(settings).args(files))
    };
    let mut mypy = command(folder.join("bin/mypy"));
    mypy.args(["--strict", "--ignore-missing-imports", "--scripts-are-modules", "--no-error-summary"]);
    mypy.arg("--cache-dir").arg(folder.join("cache")).args(files);
    ruff(if fix { &["format"] } else { &["format", "--diff"] })
        .and(ruff(&["check"]))
        .and(shell::run(&mut mypy))
}

fn js(files: &[&str], fix: bool) -> Result<()> {
    let folder = tools("js", "package.json", |folder| {
        let install = ["install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts"];
        shell::run(command("npm").args(install).current_dir(folder))
    })?;
    for settings in ["eslint.config.mjs", "tsconfig.json"] {
        fs::copy(root().join(".ci/lint").join(settings), folder.join(settings))?;
    }
    let mut prettier = command(folder.join("node_modules/.bin/prettier"));
    prettier.args([
        if fix { "--write" } else { "--check" },
        "--log-level=warn",
        "--print-width=120",
        "--single-quote",
    ]);
    let format = shell::run(prettier.args(files.iter().filter(|file| !root().join(file).is_symlink())));
    // tsc reads no file without an extension, so both tools work on copies.
    let copies = folder.join("checkout");
    if copies.exists() {
        fs::remove_dir_all(&copies)?;
    }
    for file in files {
        let copy = copies.join(file);
        fs::create_dir_all(copy.parent().unwrap_or(&copies))?;
        let copy = if copy.extension().is_some() { copy } else { copy.with_extension("cjs") };
        fs::copy(root().join(file), copy)?;
    }
    let tool = |name: &str, args: &[&str]| {
        shell::run(command(folder.join("node_modules/.bin").join(name)).args(args).current_dir(&folder))
    };
    format.and(tool("eslint", &["--max-warnings=0", "checkout"])).and(tool("tsc", &[]))
}
