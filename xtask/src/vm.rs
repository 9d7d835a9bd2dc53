//! Runs recording tests on Debian's kernels in QEMU. The guest sees this machine's files, read-only, and has
//! no network. Each of its two CPUs is a NUMA node.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use weft_tests::{root, target_dir};

use crate::setup::{self, Need};
use crate::shell::{self, cargo, command};

struct Kernel {
    version: &'static str,
    /// The Debian release that has it.
    suite: &'static str,
    /// Further arguments for the test program.
    filter: &'static str,
}

const KERNELS: [Kernel; 3] = [
    // It has no BPF cookies, and so no uprobe lane.
    Kernel { version: "5.10", suite: "bullseye", filter: "--skip ::uprobe --skip probes_count" },
    Kernel { version: "6.1", suite: "bookworm", filter: "" },
    Kernel { version: "6.12", suite: "trixie", filter: "" },
];
const PASSED: &str = "weft-vm: passed";

/// Unpacks the kernel of the release `$0` into `package`. apt keeps that release's lists here, apart from the system's.
const FETCH: &str = r#"
set -eu
mkdir -p apt/lists/partial
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian $0 main" > apt/sources.list
set -- -o Dir::Etc::SourceList="$PWD/apt/sources.list" -o Dir::Etc::SourceParts=- -o Dir::Cache="$PWD/apt" \
    -o Dir::State::Lists="$PWD/apt/lists" -o Dir::State::status=/dev/null
apt-get "$@" update -qq
apt-get "$@" download "$(apt-cache "$@" depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')"
dpkg-deb -x ./*.deb unpacking && mv unpacking package && rm -r ./*.deb apt
"#;

/// Makes the initial file system in the current folder, from the unpacked kernel package there.
const PACK: &str = r#"
set -eu
version=$(ls package/lib/modules package/usr/lib/modules 2>/dev/null | grep -m 1 amd64)
[ -d package/lib ] || ln -s usr/lib package/lib
depmod -b package "$version"
rm -rf initial && mkdir -p initial/bin initial/host initial/modules
cp /bin/busybox initial/bin/ && cp init initial/init && chmod +x initial/init
modprobe -d "$PWD/package" -S "$version" --show-depends -a virtio_pci 9pnet_virtio 9p |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | nl -n rz -w 2 |
    while read -r number module; do xz -dcf "$module" > "initial/modules/$number.ko"; done
(cd initial && find . | cpio --quiet -o -H newc) > initrd
cp package/boot/vmlinuz-* kernel
"#;

const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*.ko; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc; mount -t sysfs sys /host/sys; mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm /workloads
for folder in dev/shm run var/cache var/tmp; do mount -t tmpfs tmp "/host/$folder"; done
case "$CHECKOUT:$TESTS:$WEFT" in /tmp/* | *:/tmp/*) ;; *) mount -t tmpfs tmp /host/tmp ;; esac
mount -t tmpfs tmp /workloads
cp -a "/host$WORKLOADS/." /workloads && mount --bind /workloads "/host$WORKLOADS"
ip link set lo up; hostname localhost
exec switch_root /host /bin/sh -c 'cd "$CHECKOUT/tests"; export TMPDIR=/var/tmp; uname -r; "$WEFT" doctor
    "$TESTS" --test-threads=1 --show-output $FILTER && echo "$PASSED"; sleep 60 & sleep 1; echo o > /proc/sysrq-trigger; wait'
"#;

/// Runs the recording tests on Debian's 5.10, 6.1 and 6.12 kernels, in QEMU.
#[derive(clap::Args)]
pub struct Args {
    /// The kernels to boot. The default is all.
    #[arg(value_parser = KERNELS.map(|kernel| kernel.version))]
    kernels: Vec<String>,
    /// The file of tests/tests to run. Its workloads are compiled by running it here first.
    #[arg(long, default_value = "kernels")]
    test: String,
}

pub fn run(args: Args) -> Result<()> {
    setup::prepare(Need::Test)?;
    setup::install(["busybox-static", "cpio", "kmod", "qemu-system-x86", "xz-utils"])?;
    ensure!(shell::is_root(), "the tests first run on this machine, and load BPF programs\nrun this as root");
    // Under emulation, an unoptimised weft misses the tests' time limits.
    let weft = shell::build_release()?;
    let tests = build(&args.test)?;
    shell::run(command(&tests).env("WEFT", weft).current_dir(root().join("tests")))?;
    for kernel in KERNELS {
        if args.kernels.is_empty() || args.kernels.iter().any(|wanted| wanted == kernel.version) {
            let folder = target_dir().join("vm").join(kernel.version);
            if !folder.join("package").exists() {
                std::fs::create_dir_all(&folder)?;
                shell::run(command("sh").args(["-c", FETCH, kernel.suite]).current_dir(&folder))?;
            }
            boot(&folder, &tests, kernel.filter).with_context(|| format!("on Linux {}", kernel.version))?;
        }
    }
    Ok(())
}

/// Builds the test program.
fn build(test: &str) -> Result<PathBuf> {
    let targets = ["build", "--workspace", "--locked", "--test", test, "--message-format=json"];
    let messages = shell::read(cargo().args(targets))?;
    let mut messages =
        messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let program = messages
        .find_map(|it| it["executable"].as_str().filter(|_| it["target"]["name"] == test).map(PathBuf::from));
    program.context("cargo built no test program")
}

fn boot(folder: &Path, tests: &Path, filter: &str) -> Result<()> {
    let variables = [
        ("CHECKOUT", root().to_owned()),
        ("TESTS", tests.into()),
        ("WEFT", weft_tests::weft_binary().into()),
        ("WORKLOADS", target_dir().join("workloads")),
        ("FILTER", filter.into()),
        ("PASSED", PASSED.into()),
        ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin".into()),
    ];
    let exports: String =
        variables.iter().map(|(name, value)| format!("\nexport {name}='{}'", value.display())).collect();
    std::fs::write(folder.join("init"), INIT.replacen('\n', &format!("{exports}\n"), 1))?;
    shell::run(command("sh").args(["-c", PACK]).current_dir(folder))?;
    // With a thread for each CPU, the guest can meet a stale breakpoint where it has patched a tracepoint.
    let qemu = "timeout 900 qemu-system-x86_64 -accel tcg,thread=single -cpu Nehalem -smp 2 -m 2G -nographic \
        -object memory-backend-ram,id=a,size=1G -numa node,memdev=a,cpus=0 \
        -object memory-backend-ram,id=b,size=1G -numa node,memdev=b,cpus=1 \
        -no-reboot -nic none -kernel kernel -initrd initrd -append 'console=ttyS0 quiet panic=-1 mitigations=off numa_balancing=disable' \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null | tee console";
    shell::run(command("sh").args(["-c", qemu]).current_dir(folder))?;
    let console = std::fs::read(folder.join("console"))?;
    ensure!(
        String::from_utf8_lossy(&console).contains(PASSED),
        "the tests failed; the console's text is above"
    );
    Ok(())
}
