//! `weft run`.

use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, anyhow, bail};
use weft_report::safe;
use weft_steer::{ModuleOrders, Orders};
use weft_symbols::{Elf, open_regular};
use weft_tune::{Plan, PlanFile, PlanModule};

/// No plan comes near this size.
const MAX_PLAN_BYTES: u64 = 16 << 20;

/// Run a program with the OpenMP thread counts of a plan
///
/// Nothing is recorded, and no privileges are needed. The program takes weft's place, so its input,
/// output, signals and exit status are its own.
///
/// Examples:
///   weft run --plan plan.toml -- ./app large.in
///   weft run --plan plan.toml -- mpirun -n 4 ./app     (one node)
///   srun weft run --plan plan.toml -- ./app            (any number of nodes)
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    /// The plan that `weft tune` wrote
    #[arg(long, value_name = "FILE")]
    plan: PathBuf,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let PlanFile { threads, plan } = read_plan(&args.plan)?;
    check_builds(&plan, &args.command)?;
    let orders = |module: &PlanModule| ModuleOrders {
        build_id: module.build_id.clone(),
        name: file_name(&module.path),
        threads: module.regions.iter().filter_map(|region| Some((region.address, region.threads?))).collect(),
    };
    let (orders, mut command) =
        (Orders(plan.modules.iter().map(orders).collect()), on_threads(&args.command, threads));
    if orders.0.iter().any(|module| !module.threads.is_empty()) {
        steer(&mut command, &orders)?;
    }
    let error = command.exec();
    eprintln!("weft: {}", cannot_start(&args.command[0], &error));
    // As a shell reports them.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

pub fn read_plan(path: &Path) -> anyhow::Result<PlanFile> {
    let mut bytes = Vec::new();
    if let Err(error) =
        std::fs::File::open(path).and_then(|file| file.take(MAX_PLAN_BYTES).read_to_end(&mut bytes))
    {
        bail!("cannot read the plan {}: {error}\n`weft tune -- CMD` writes one.", path.display());
    }
    PlanFile::parse(&bytes).map_err(|error| anyhow!("{}, {error}", path.display()))
}

/// The command of these `words`, on at most `threads` OpenMP threads.
pub fn on_threads(words: &[OsString], threads: Option<u32>) -> Command {
    let given = std::env::var("OMP_NUM_THREADS").ok().and_then(|count| count.trim().parse::<u32>().ok());
    let lower = threads.filter(|&count| given.is_none_or(|given| count < given));
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(lower.map(|count| ("OMP_NUM_THREADS", count.to_string())));
    command
}

/// Has `command` load the inline library, and gives that its `orders`.
pub fn steer(command: &mut Command, orders: &Orders) -> anyhow::Result<()> {
    let preload = weft_record::preload::variables(None)
        .context("cannot set up the library that applies thread counts")?;
    command.envs(preload).env(Orders::VARIABLE, orders.encode());
    Ok(())
}

pub fn cannot_start(program: &OsStr, error: &std::io::Error) -> anyhow::Error {
    anyhow!("cannot start {}: {error}\nCheck its path, and that it is executable.", program.display())
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

pub fn open_elf(path: &Path) -> Option<Elf> {
    Elf::open(open_regular(path).ok()?, &path.to_string_lossy()).ok()
}

/// The build of the executable or library at `path`, as plans name it.
pub fn build_of(path: &Path) -> Option<String> {
    match open_elf(path)?.build_id() {
        [] => weft_steer::content_id(open_regular(path).ok()?).ok(),
        bytes => Some(weft_steer::hex(bytes)),
    }
}

/// The executables among a command's words, which finds the program behind a launcher too.
fn programs(command: &[OsString]) -> Vec<(PathBuf, Elf)> {
    let folders: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let program = |word: &OsString| {
        let searched = folders.iter().filter(|_| !word.as_encoded_bytes().contains(&b'/'));
        let mut places = searched.map(|folder| folder.join(word)).chain([word.into()]);
        let path = places.find(|path| path.is_file())?.canonicalize().ok()?;
        open_elf(&path).map(|elf| (path, elf))
    };
    command.iter().filter_map(program).collect()
}

/// Refuses a plan whose addresses would not mean its regions in what `command` runs.
fn check_builds(plan: &Plan, command: &[OsString]) -> anyhow::Result<()> {
    let programs = programs(command);
    let mut fits = plan.modules.is_empty();
    for module in &plan.modules {
        let name = file_name(&module.path);
        let is_planned = |path: &&PathBuf| build_of(path).as_ref() == Some(&module.build_id);
        let mut given = programs.iter().map(|(path, _)| path);
        let found = given.clone().find(is_planned);
        // A library is loaded by a name that the command does not show, so take it to be where it was.
        fits |= found.is_some() || name.contains(".so");
        let path = found.or_else(|| given.find(|path| file_name(path) == name)).unwrap_or(&module.path);
        match build_of(path) {
            Some(build) if build != module.build_id => bail!(
                "the plan is for another build of {}: it has build {}, but {} is build {build}\n\
                 Run `weft tune` again, or correct `path` in the plan if the tuned file has moved.",
                safe(&name),
                module.build_id,
                safe(&path.to_string_lossy())
            ),
            Some(_) => check_addresses(module, path)?,
            None => {}
        }
    }
    let forks =
        |elf: &Elf| elf.imports().any(|name| name.starts_with("GOMP_parallel") || name == "__kmpc_fork_call");
    if let Some((other, _)) = programs.iter().find(|(_, elf)| !fits && forks(elf)) {
        let names: Vec<_> = plan.modules.iter().map(|module| safe(&file_name(&module.path))).collect();
        let other = safe(&file_name(other));
        bail!(
            "the plan is for {}, and {other} is another build\nRun `weft tune` on {other}.",
            names.join(" and ")
        );
    }
    Ok(())
}

/// A mistyped address would silently match no region.
fn check_addresses(module: &PlanModule, path: &Path) -> anyhow::Result<()> {
    let Some(elf) = open_elf(path) else { return Ok(()) };
    // Code built without unwind tables has no known start.
    let starts_function = |address| {
        weft_symbols::function_start(&elf, address).map_or(elf.is_code(address), |start| start == address)
    };
    let mut steered = module.regions.iter().filter(|region| region.threads.is_some());
    if let Some(region) = steered.find(|region| !starts_function(region.address)) {
        // `nm` prints addresses without 0x, and TOML then reads them as decimal.
        let fix = match u64::from_str_radix(&region.address.to_string(), 16) {
            Ok(meant) if starts_function(meant) => {
                format!("{} is read as a decimal number. Write address = {meant:#x}", region.address)
            }
            _ => "Put back the address that `weft tune` wrote.".into(),
        };
        let (line, name) = (region.line, safe(&file_name(path)));
        bail!("line {line} of the plan: no function of {name} starts at {:#x}\n{fix}", region.address);
    }
    Ok(())
}
