//! The Debian packages that each task needs, and their installation.

use std::io::{IsTerminal, stdin};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{self, command};

/// Installs the system packages of a task without running it.
#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, default_value = "test")]
    needs: Vec<Need>,
}

/// What packages are needed for.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Need {
    Build,
    Demo,
    Test,
    Lint,
    Bench,
}

const BUILD: &str = "build-essential clang libelf-dev pkg-config zlib1g-dev";
const DEMO: &str = "libopenmpi-dev openmpi-bin ocl-icd-opencl-dev opencl-headers pocl-opencl-icd";
const COMPILERS: &str = "gfortran libmpich-dev libomp-dev mpich";
const PROGRAMS: &str = "clpeak gromacs hpcc lammps lammps-examples libjemalloc2 python3-mpi4py";
const BROWSER: &str = "chromium fonts-dejavu-core iproute2 nodejs python3-pip";
const TEST_TOOLS: &str = "graphviz libcap2-bin libotf2-trace-dev munge musl-dev otf2-tools python3-venv \
    slurm-client slurmctld slurmd strace sudo tmux xz-utils";
const LINTERS: &str = "clang-format clang-tidy git nodejs npm python3-pip python3-venv";
const PEERS: &str = "eztrace liblttng-ust-dev linux-perf lttng-tools";

/// Packages that are often installed by other means, with the program that shows it.
const BY_PROGRAM: [(&str, &str); 4] =
    [("nodejs", "node"), ("npm", "npm"), ("git", "git"), ("linux-perf", "perf")];

impl Need {
    fn packages(self) -> impl Iterator<Item = &'static str> {
        let groups: &[&str] = match self {
            Self::Build => &[BUILD],
            Self::Demo => &[BUILD, DEMO],
            Self::Test => &[BUILD, DEMO, COMPILERS, PROGRAMS, BROWSER, TEST_TOOLS, "eztrace"],
            Self::Lint => &[BUILD, DEMO, COMPILERS, LINTERS, "liblttng-ust-dev"],
            Self::Bench => &[BUILD, DEMO, COMPILERS, PROGRAMS, PEERS, BROWSER],
        };
        groups.iter().flat_map(|group| group.split_whitespace())
    }
}

/// Debian starts a daemon as it installs it, unless `policy-rc.d` objects. An existing policy stays.
const INSTALL: &str = r#"
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    trap 'exit 1' HUP INT TERM
    printf '#!/bin/sh\nexit 101\n' > $policy
    chmod 755 $policy
fi
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@"
"#;

pub fn run(args: Args) -> Result<()> {
    install(args.needs.into_iter().flat_map(Need::packages))
}

/// Installs what is missing for a task.
pub fn prepare(need: Need) -> Result<()> {
    install(need.packages())
}

/// Installs those of `packages` that are missing. It lists them, and asks if there is a terminal.
pub fn install<'a>(packages: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let mut packages: Vec<_> = packages.into_iter().collect();
    packages.sort_unstable();
    packages.dedup();
    if !shell::is_installed("dpkg-query") {
        eprintln!("This is not Debian, so make sure that you have the likes of: {}", packages.join(" "));
        return Ok(());
    }
    let known = shell::read(command("dpkg-query").args(["-W", "-f", "${db:Status-Status} ${Package}\n"]))?;
    let missing = missing(packages, &known, shell::is_installed);
    if missing.is_empty() {
        return Ok(());
    }
    let by_hand = format!("as root, run: apt-get install --no-install-recommends {}", missing.join(" "));
    eprintln!("These packages are missing: {}", missing.join(" "));
    if stdin().is_terminal() {
        eprint!("Install them with apt-get? [Y/n] ");
        let mut answer = String::new();
        let answered = stdin().read_line(&mut answer)? > 0;
        if !answered || !matches!(answer.trim().to_lowercase().as_str(), "" | "y" | "yes") {
            bail!("nothing was installed\n{by_hand}");
        }
    }
    ensure!(
        shell::is_root() || shell::can_sudo(),
        "installing needs root, and sudo did not give it\n{by_hand}"
    );
    let mut script = command(if shell::is_root() { "env" } else { "sudo" });
    shell::run(script.args(["sh", "-ec", INSTALL, "sh"]).args(&missing))
        .ok()
        .with_context(|| format!("apt-get could not install the packages\n{by_hand}"))
}

fn missing<'a>(mut packages: Vec<&'a str>, known: &str, has_program: impl Fn(&str) -> bool) -> Vec<&'a str> {
    let installed: Vec<_> = known.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    packages.retain(|package| {
        let otherwise = BY_PROGRAM.iter().any(|(name, program)| name == package && has_program(program));
        !installed.contains(package) && !otherwise
    });
    packages
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removed_package_is_missing_and_a_foreign_node_is_not() {
        let known = "installed clang-tidy\nconfig-files tmux\ninstalled sudo\n";
        let found =
            missing(vec!["clang", "nodejs", "npm", "sudo", "tmux"], known, |program| program == "node");
        assert_eq!(found, ["clang", "npm", "tmux"]);
    }
}
