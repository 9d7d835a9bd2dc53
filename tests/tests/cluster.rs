//! Recording under a launcher: on a real Slurm with two nodes, and with several ranks on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libc::{SIGCONT, SIGRTMIN, SIGTERM, SIGUSR1, SIGUSR2};
use weft_proto::Trace;
use weft_tests::{
    Cluster, Cmd, Fields, Lab, Mpi, NOBODY, OpenMp, Output, Workload, assert_close, wait_until, weft_binary,
};

const NODES: [&str; 2] = ["node1", "node2"];

fn relay(mpi: Mpi, rounds: u32) -> Cmd {
    Workload::new("relay.c").mpi(mpi).cmd().arg(rounds.to_string())
}

fn srun(ranks: u32) -> Cmd {
    Cmd::new("srun").args(["-N2", &format!("--ntasks-per-node={}", ranks / 2)])
}

/// Ranks that share a core yield it so often that the budget would thin their system calls.
fn record(output: &str, program: impl Into<Cmd>) -> Cmd {
    Cmd::weft(["record", "--budget", "off", "-o", output, "--"]).wrap(program)
}

fn files(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

/// Asserts that each node finished one file of one job, with its half of the ranks. Returns the job's name.
#[track_caller]
fn assert_one_file_a_node(folder: &Path, ranks: u32) -> String {
    assert_eq!(files(folder), ["node1.weft", "node2.weft"]);
    let trace = Trace::open(&[folder]).unwrap();
    assert!(trace.files().iter().all(|file| file.is_whole()), "{:#?}", trace.files());
    let hosts = &trace.definitions().hosts;
    for (_, host) in hosts.iter() {
        assert_eq!((host.job_nodes, &host.job_hosts), (2, &NODES.map(String::from).to_vec()), "{host:?}");
    }
    let processes = trace.definitions().processes.iter().map(|(_, process)| process);
    let processes: Vec<_> = processes.filter(|process| process.rank.is_some()).collect();
    let worlds: BTreeSet<_> = processes.iter().map(|process| (&process.job, process.world_size)).collect();
    assert!(worlds.len() == 1 && processes[0].world_size == ranks, "{worlds:?}");
    let placed: BTreeMap<_, _> = processes
        .iter()
        .map(|it| (it.rank.unwrap(), hosts[weft_proto::HostId(it.host)].name.as_str()))
        .collect();
    assert_eq!(placed, (0..ranks).map(|rank| (rank, NODES[(2 * rank / ranks) as usize])).collect());
    hosts.iter().next().unwrap().1.job.clone()
}

/// How long the workload's receives were posted before their sends began.
fn late_sender_ns(run: &Output) -> f64 {
    let rounds = run.facts("round");
    let sends: BTreeMap<_, _> =
        rounds.iter().map(|it| ((it.int("peer"), it.int("round")), it.int("send"))).collect();
    let waits =
        rounds.iter().map(|it| sends[&(it.int("rank"), it.int("round"))].saturating_sub(it.int("receive")));
    waits.sum::<u64>() as f64
}

#[track_caller]
fn assert_report_matches(lab: &Lab, folder: &str, run: &Output) {
    let report = lab.report(lab.path(folder), &[]);
    report.assert_complete();
    assert_eq!(report.messages(), run.messages());
    let late = report.rows("findings").iter().filter(|finding| finding["kind"] == "late_sender");
    let cost = late.map(|finding| finding.float("cost_ns")).sum();
    assert_close(&format!("late senders in {folder}"), cost, late_sender_ns(run), 0.05);
}

/// The node recorders among `pids`, each with the folder in which its ranks meet.
fn recorders(pids: Vec<u32>) -> Vec<(u32, PathBuf)> {
    let recorder = |pid| {
        let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let (_, folder) = command.split('\0').find_map(|arg| arg.strip_prefix("--node="))?.split_once(':')?;
        Some((pid, folder.into()))
    };
    pids.into_iter().filter_map(recorder).collect()
}

#[test]
fn srun_gives_a_report_that_matches_the_program_with_and_without_privileges() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab.path(""), 2);
    let run = lab.run(cluster.on_head(srun(4).wrap(record("root/", relay(Mpi::OpenMpi, 20))))).ok();
    assert_eq!(assert_one_file_a_node(&lab.path("root"), 4), "slurm-1.0");
    assert_report_matches(&lab, "root", &run);
    assert_eq!(run.stderr.matches("Next: weft report root/").count(), 1, "{run}");

    let (weft, program) =
        (lab.share(weft_binary()), lab.share(Workload::new("relay.c").mpi(Mpi::OpenMpi).build()));
    let nobody = Cmd::new("setpriv").args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
    let nobody = nobody.arg("--clear-groups").env("HOME", lab.path("")).env_remove("XDG_CACHE_HOME");
    // With several nodes, any output is a folder.
    let job =
        srun(4).arg(weft).args(["record", "-o", "nobody", "--"]).arg(program).arg("20").env("GATES", "end");
    let mut job = lab.start(cluster.on_head(nobody.wrap(job)));
    job.wait_at_gate("end", 4);
    let recorders = recorders(cluster.processes());
    assert_eq!(recorders.len(), 2);
    for (_, folder) in &recorders {
        let about = folder.metadata().unwrap();
        assert_eq!((about.uid(), about.mode() & 0o777), (NOBODY, 0o700));
    }
    lab.open_gate("end");
    let run = job.wait().ok();
    assert_one_file_a_node(&lab.path("nobody"), 4);
    assert_report_matches(&lab, "nobody", &run);
    assert_eq!(run.stderr.matches("they need BPF").count(), 1, "{run}");
    assert!(recorders.iter().all(|(_, folder)| !folder.exists()));

    let pids = cluster.processes();
    drop(cluster);
    assert!(pids.iter().all(|pid| fs::metadata(format!("/proc/{pid}/ns/net")).is_err()));
}

#[test]
fn each_node_digests_its_own_file_and_the_report_stays_the_same() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab.path(""), 2);
    let run = lab.run(cluster.on_head(srun(4).wrap(record("job/", relay(Mpi::OpenMpi, 20))))).ok();
    let report = || lab.run(Cmd::weft(["report", "job", "--format", "json"])).ok();
    let without = report();

    let digest = lab.run(cluster.on_head(srun(4).arg("--label").wrap(Cmd::weft(["digest", "job"])))).ok();
    let said: BTreeSet<_> = digest.stderr.lines().filter_map(|line| line.split(" (").next()).collect();
    let expected = ["0: weft: wrote job/node1.weft.digest", "2: weft: wrote job/node2.weft.digest"];
    assert_eq!(said, expected.into(), "{digest}");
    let with = report();
    assert_eq!((&with.stdout, with.stderr.as_str()), (&without.stdout, ""));
    assert_report_matches(&lab, "job", &run);

    // On nodes that recorded none of the files, the tasks share them out.
    fs::create_dir(lab.path("moved")).unwrap();
    for (node, name) in NODES.into_iter().zip(["a", "b"]) {
        fs::copy(lab.path(format!("job/{node}.weft")), lab.path(format!("moved/{name}.weft"))).unwrap();
    }
    let digest = lab.run(cluster.on_head(srun(2).wrap(Cmd::weft(["digest", "moved"])))).ok();
    assert_eq!(digest.stderr.lines().count(), 2, "{digest}");
    assert_eq!(files(&lab.path("moved")), ["a.weft", "a.weft.digest", "b.weft", "b.weft.digest"]);
}

#[test]
fn both_mpiruns_give_one_job_across_nodes_and_a_plain_recording_names_what_it_missed() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab.path(""), 2);
    let in_job = |command: Cmd| {
        cluster.on("node1", Cmd::new("salloc").args(["-N2", "--ntasks-per-node=2"]).wrap(command))
    };
    let mpirun = |mpi: Mpi| Cmd::new(mpi.tool("mpirun")).args(["-n", "4"]);
    for (mpi, folder) in [(Mpi::OpenMpi, "mpirun"), (Mpi::Mpich, "hydra")] {
        // Over TCP, Debian's MPICH often hangs in MPI_Finalize, with or without weft.
        let job = mpirun(mpi).wrap(record(folder, relay(mpi, 10))).env("UCX_TLS", "self,sm");
        let run = lab.run(in_job(job)).ok();
        assert!(assert_one_file_a_node(&lab.path(folder), 4).starts_with(folder));
        assert_eq!(lab.report(lab.path(folder), &[]).messages(), run.messages());
    }

    let program = Workload::new("relay.c").mpi(Mpi::OpenMpi).build();
    let run = lab.run(in_job(record("half.weft", mpirun(Mpi::OpenMpi).wrap(relay(Mpi::OpenMpi, 1))))).ok();
    let remedy = format!("mpirun.openmpi -n 4 weft record -o trace/ -- {} 1\n", program.display());
    assert!(run.stderr.contains("missed ranks 2-3 of 4") && run.stderr.contains(&remedy), "{run}");
    let run = lab.run(cluster.on_head(record("none.weft", srun(2).arg("true")))).ok();
    assert!(run.stderr.contains("srun -N2 --ntasks-per-node=1 weft record -o trace/ -- true\n"), "{run}");
}

#[test]
fn a_running_job_is_found_and_a_cancelled_one_finishes_its_files() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab.path(""), 2);
    let mut job = lab.start(cluster.on_head(srun(4).wrap(relay(Mpi::OpenMpi, 5)).env("GATES", "start end")));
    job.wait_at_gate("start", 4);
    let overlap = |id| {
        srun(4)
            .args(["--jobid=1", "--overlap", "--mpi=none"])
            .wrap(Cmd::weft(["record", "--job", id, "-o", "found/"]))
    };
    let wrong = lab.run(cluster.on_head(overlap("77")));
    assert!(wrong.code != 0 && wrong.stderr.contains("no process of job 77"), "{wrong}");
    let mut watcher = lab.start(cluster.on_head(overlap("1").args(["--budget", "off"])));
    wait_until("both nodes record", || watcher.stderr().matches("recording until").count() == 2);
    lab.open_gate("start");
    job.wait_at_gate("end", 4);
    lab.run(cluster.on_head(Cmd::new("scancel").args(["--signal=INT", "1.2"]))).ok();
    watcher.wait().ok();
    lab.open_gate("end");
    let run = job.wait().ok();
    assert_eq!(assert_one_file_a_node(&lab.path("found"), 4), "slurm-1");
    assert_eq!(lab.report(lab.path("found"), &[]).messages(), run.messages());

    // The script outlives its step, since it waits for the recorders.
    lab.close_gate("end");
    let script = r#"GATES=end srun "$1" 1 & srun --overlap --mpi=none "$0" record --job $SLURM_JOB_ID -o script/; wait"#;
    let program = Workload::new("relay.c").mpi(Mpi::OpenMpi).build();
    let salloc = Cmd::new("salloc").args(["-N2", "--ntasks-per-node=1"]);
    let mut job =
        lab.start(cluster.on("node1", salloc.wrap(Cmd::shell(script).arg(weft_binary()).arg(program))));
    job.wait_at_gate("end", 2);
    wait_until("both nodes record", || job.stderr().matches("recording until").count() == 2);
    lab.open_gate("end");
    job.wait().ok();
    assert_eq!(files(&lab.path("script")), ["node1.weft", "node2.weft"]);

    // Slurm ends a cancelled job as it does one at its time limit: SIGTERM, and SIGKILL for whatever stays.
    lab.close_gate("end");
    let mut job =
        lab.start(cluster.on_head(srun(4).wrap(record("cut/", relay(Mpi::OpenMpi, 2))).env("GATES", "end")));
    job.wait_at_gate("end", 4);
    lab.run(cluster.on_head(Cmd::new("scancel").arg("3"))).ok();
    let run = job.wait();
    assert_ne!(run.code, 0);
    assert_one_file_a_node(&lab.path("cut"), 4);
    assert_eq!(lab.report(lab.path("cut"), &[]).messages(), run.messages());
}

#[test]
fn slurms_signals_and_time_limit_reach_each_rank_as_without_weft() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab.path(""), 2);
    let on_head = |command: &str| lab.run(cluster.on_head(Cmd::shell(command))).ok();
    let program = Workload::new("harm/signals.c").openmp(OpenMp::Gnu).cmd();
    // In the second job, weft is the batch script, as after `exec`.
    let steps = srun(2).arg("--mpi=none").wrap(record("ranks/", &program));
    let mut job = lab.start(cluster.on_head(steps));
    let ranks = job.wait_at_gate("ready", 2);
    on_head(&format!("sbatch -n1 -o batch.out --wrap 'exec {}'", record("batch.weft", &program)));
    let batch = || fs::read_to_string(lab.path("batch.out")).unwrap_or_default();
    let count = |text: &str, signal: i32| text.matches(&format!("\"signal\": {signal}}}")).count();
    wait_until("the script runs", || batch().contains("ready"));

    on_head("scancel --signal=USR1 1; scancel --signal=USR1 --batch 2; scancel --signal=USR2 --full 2");
    wait_until("each has its warning", || {
        count(&job.stdout(), SIGUSR1) >= 2 && count(&batch(), SIGUSR1) >= 1
    });
    on_head("scontrol update JobId=1 EndTime=now");
    // Slurm looks at time limits every 30 s.
    job.wait_for("DUE TO TIME LIMIT");
    on_head("scancel 2");
    wait_until("each is told to end", || count(&job.stdout(), SIGTERM) >= 2 && count(&batch(), SIGTERM) >= 1);
    // weft passes signals on in order, so a second copy of any would come before this one.
    let last = SIGRTMIN() + 1;
    let wefts = cluster.processes().into_iter().filter(|pid| {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("comm") == "weft\n" && !read("cmdline").contains("--node=")
    });
    // SAFETY: it takes no pointer.
    wefts.for_each(|pid| _ = unsafe { libc::kill(pid as i32, last) });
    let run = job.wait();
    wait_until("the script's file is written", || batch().contains("wrote"));

    for rank in ranks {
        let signals = |from_weft: bool| {
            let mut facts = run.facts("signal");
            facts.retain(|fact| fact["pid"] == rank && fact["from_parent"] == from_weft);
            Vec::from_iter(facts.iter().map(|fact| fact.int("signal") as i32))
        };
        // At the time limit, Slurm itself sends SIGTERM twice. weft must add no copy of its own.
        assert_eq!(BTreeSet::from_iter(signals(false)), [SIGUSR1, SIGTERM, SIGCONT].into(), "{run}");
        assert_eq!(signals(true), [last], "{run}");
    }
    assert_eq!(
        [SIGUSR1, SIGUSR2, SIGTERM, last].map(|signal| count(&batch(), signal)),
        [1; 4],
        "{}",
        batch()
    );
    assert_eq!(run.code, 7, "{run}");
    let report = lab.report(lab.path("ranks"), &[]);
    report.assert_complete();
    assert_eq!(report.count("GOMP_parallel"), run.facts("signal").len() as u64);
}

#[test]
fn a_rank_keeps_its_input_descriptors_signals_and_status() {
    let lab = Lab::new();
    for mpi in Mpi::DEBIAN {
        // MPICH's launcher fails if its input ends just after its ranks, so rank 0 reads to the end.
        let script = Cmd::shell("if [ ${PMI_RANK:-$PMIX_RANK} = 0 ]; then cat; ls /proc/self/fd; fi");
        let [plain, recorded] = [script.clone(), record("io/", script)].map(|rank| {
            let mut job = lab.start(mpi.run(2, rank));
            job.send("hello\n");
            job.wait_for("hello");
            job.wait().ok().stdout
        });
        assert_eq!(recorded, plain);
        let failing = Cmd::shell("exit $(( ${PMI_RANK:-$PMIX_RANK} * 7 ))");
        assert_eq!(lab.run(mpi.run(2, record("status/", failing))).code, 7);
    }
    let script = "trap 'echo checkpoint' USR1; echo ready; until [ -e end.gate ]; do sleep 0.02 || :; done";
    let mut job = lab.start(Mpi::OpenMpi.run(2, record("signal/", Cmd::shell(script))));
    wait_until("both ranks run", || job.stdout().matches("ready").count() == 2);
    job.signal(SIGUSR1);
    wait_until("both ranks have the signal", || job.stdout().matches("checkpoint").count() >= 2);
    lab.open_gate("end");
    assert_eq!(job.wait().ok().stdout.matches("checkpoint").count(), 2);
}

#[test]
fn the_recorder_outlives_the_rank_that_started_it_and_keeps_off_the_ranks_cpu() {
    let lab = Lab::new();
    let cpus = |pid: u32| {
        // SAFETY: the set is plain data, and the kernel is given its true size.
        unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            assert_eq!(libc::sched_getaffinity(pid as i32, size_of_val(&set), &mut set), 0);
            (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect::<Vec<_>>()
        }
    };
    let all = cpus(0);
    assert!(all.len() >= 2, "this test needs two CPUs");
    // Two ranks' variables, set by hand so that the test decides who comes when. Without BPF, the first rank also owns the buffers.
    let rank = |rank: &str, script: &str| {
        let slurm = [
            ("JOB_ID", "9"),
            ("STEP_ID", "0"),
            ("STEP_NUM_TASKS", "3"),
            ("STEP_TASKS_PER_NODE", "3"),
            ("NODEID", "0"),
            ("PROCID", rank),
            ("LOCALID", rank),
        ];
        let bound = Cmd::new("taskset")
            .args(["-c", &all[0].to_string()])
            .wrap(record("node.weft", Cmd::shell(script)));
        slurm.iter().fold(bound, |it, (name, value)| it.env(format!("SLURM_{name}"), value)).unprivileged()
    };
    let mut first = lab.start(rank("0", "echo running; read line || :"));
    first.wait_for("running");
    let mut second = lab.start(rank("1", "echo running; read line || :; exit 3"));
    second.wait_for("running");
    let [(recorder, _)] = recorders([first.descendants(), second.descendants()].concat())[..] else {
        panic!("not one recorder")
    };
    let own = cpus(recorder);
    assert!(!own.contains(&all[0]) && all[1..].iter().all(|cpu| own.contains(cpu)), "{own:?}");
    assert!(!first.wait().ok().stderr.contains("wrote"));
    lab.run(rank("2", "exec sleep 0.01")).ok();
    let last = second.wait();
    assert!(last.code == 3 && last.stderr.contains("wrote node.weft"), "{last}");
    let trace = Trace::open(&[lab.path("node.weft")]).unwrap();
    assert!(trace.files()[0].is_whole());
    assert_eq!(trace.definitions().hosts.iter().next().unwrap().1.exit_status, Some(3));
    assert!(trace.definitions().processes.iter().any(|(_, process)| process.name == "sleep"));
}

#[test]
fn an_output_that_cannot_be_written_stops_the_ranks_with_its_cause() {
    let lab = Lab::new();
    fs::write(lab.path("notes"), "mine").unwrap();
    let run = lab.run(Mpi::Mpich.run(3, record("notes", Cmd::shell("echo ran"))));
    assert!(
        run.code != 0 && !run.stdout.contains("ran\n") && run.stderr.contains("is not a weft trace"),
        "{run}"
    );
    assert_eq!(fs::read_to_string(lab.path("notes")).unwrap(), "mine");
}
