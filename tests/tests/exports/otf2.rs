//! OTF2 archives, as `otf2-print` reads them.

use std::path::Path;

use weft_proto::*;
use weft_tests::{Cmd, Lab};

use crate::export;
use crate::scene::scene;

/// An event: its record's name, its location, and the rest of its line without the ids in angle brackets.
pub struct Record {
    pub name: String,
    pub location: u64,
    pub time: u64,
    pub attributes: String,
}

impl Record {
    /// The first word of the attribute `key`.
    pub fn get(&self, key: &str) -> &str {
        let (_, rest) = self.attributes.split_once(&format!("{key}: ")).unwrap();
        rest.split([' ', ',']).next().unwrap()
    }
}

pub fn records(lab: &Lab, anchor: &Path) -> Vec<Record> {
    let record = |line: &str| {
        let mut words = line.split_whitespace().filter(|word| !word.starts_with('<'));
        let (name, location, time) =
            (words.next()?.into(), words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        Some(Record {
            name,
            location,
            time,
            attributes: words.collect::<Vec<_>>().join(" ").replace('"', ""),
        })
    };
    lab.run(Cmd::new("otf2-print").arg(anchor)).ok().stdout.lines().filter_map(record).collect()
}

/// The events of weft's archive in `folder`, which must be valid.
pub fn validated(lab: &Lab, folder: &Path) -> Vec<Record> {
    let anchor = folder.join("traces.otf2");
    let check = lab.run(Cmd::new("otf2-print").args(["--silent", "--warnings-as-errors"]).arg(&anchor)).ok();
    assert_eq!(check.stderr, "");
    let records = records(lab, &anchor);
    assert!(records.iter().all(|record| !record.attributes.contains("INVALID")));
    records
}

fn lines(records: &[Record], keep: impl Fn(&Record) -> bool) -> Vec<String> {
    let line =
        |it: &Record| format!("{} {} {} {}", it.location, it.time, it.name, it.attributes).trim_end().into();
    records.iter().filter(|record| keep(record)).map(line).collect()
}

#[test]
fn messages_teams_and_commands_have_their_records() {
    let lab = Lab::new();
    let records = validated(&lab, &export(&lab, &[scene()], "otf2", &[]));
    let mpi =
        lines(&records, |record| record.name.starts_with("MPI_") && (3050..4400).contains(&record.time));
    // On the second communicator the ranks are the other way round.
    assert_eq!(
        mpi,
        [
            "2 3100 MPI_RECV Sender: 0 (thread 100 Communicator: MPI_COMM_WORLD Tag: 7, Length: 800",
            "2 3200 MPI_IRECV_REQUEST Request: 1",
            "2 3220 MPI_IRECV_REQUEST Request: 2",
            "0 4000 MPI_ISEND Receiver: 0 (thread 200 Communicator: communicator 2 Tag: 8, Length: 64, Request: 1",
            "0 4030 MPI_ISEND_COMPLETE Request: 1",
            "2 4200 MPI_IRECV Sender: 1 (thread 100 Communicator: communicator 2 Tag: 8, Length: 64, Request: 1",
            "2 4200 MPI_REQUEST_CANCELLED Request: 2",
            "0 4250 MPI_SEND Receiver: 1 (thread 200 Communicator: MPI_COMM_WORLD Tag: 7, Length: 16",
            "2 4330 MPI_RECV Sender: 0 (thread 100 Communicator: MPI_COMM_WORLD Tag: 7, Length: 16",
        ]
    );
    let ends = records.iter().filter(|record| record.name == "MPI_COLLECTIVE_END" && record.location == 2);
    assert_eq!(
        ends.map(|end| ["Operation", "Root", "Sent", "Received"].map(|key| end.get(key))).collect::<Vec<_>>(),
        [["ALLREDUCE", "NONE", "8", "8"], ["BCAST", "0", "32", "0"]]
    );
    assert_eq!(
        lines(&records, |record| record.location == 1),
        [
            "1 6200 THREAD_TEAM_BEGIN Thread Team: OpenMP team",
            "1 6200 ENTER Region: main._omp_fn.0",
            "1 6300 ENTER Region: leaf",
            "1 6500 LEAVE Region: leaf",
            "1 7900 LEAVE Region: main._omp_fn.0",
            "1 7900 THREAD_TEAM_END Thread Team: OpenMP team",
        ]
    );
    assert_eq!(
        lines(&records, |record| record.location > 2),
        [
            "3 9080 ENTER Region: write",
            "4 9300 ENTER Region: saxpy",
            "3 9400 LEAVE Region: write",
            "4 9800 LEAVE Region: saxpy",
            "3 9850 ENTER Region: read",
            "3 9900 LEAVE Region: read",
        ]
    );
    for location in 0..5 {
        let count =
            |name| records.iter().filter(|record| record.location == location && record.name == name).count();
        assert_eq!(count("ENTER"), count("LEAVE"));
    }
}

/// More ranks than are written in one pass, and one with more events than fit a chunk.
#[test]
fn a_large_job_keeps_every_message_and_a_cut_keeps_its_own() {
    let mut b = Builder::default();
    let (ranks, comm) = b.world(300);
    let [send, receive] = ["MPI_Send", "MPI_Recv"].map(|name| b.function(Api::Mpi, name, Role::PointToPoint));
    let (request, site, tag) = (RequestId::NONE, FrameId::NONE, 1);
    for (step, from) in (0..).zip((0..299).chain([0; 15_000])) {
        let (time, peer) = (100 * step, WorldRank(from as i32));
        let sent = Kind::Send { comm, peer: WorldRank(peer.0 + 1), tag, bytes: Bytes(step), request };
        // The status is not seen, so the size must come from the send.
        let received = [
            Kind::Post { comm, peer, tag, request },
            Kind::Received { request, peer, tag, bytes: Bytes::UNKNOWN },
        ];
        b.call(ranks[from], send, site, time + 10..time + 20, &[sent]);
        b.call(ranks[from + 1], receive, site, time..time + 30, &received);
    }
    let (lab, hosts) = (Lab::new(), [b]);
    for (flags, steps) in [(&[][..], 0..15_299), (&["--ranks", "200-210"], 200..210)] {
        let records = validated(&lab, &export(&lab, &hosts, "otf2", flags));
        for name in ["MPI_SEND", "MPI_RECV"] {
            let sizes = records
                .iter()
                .filter(|record| record.name == name)
                .map(|record| record.get("Length").parse::<u64>().unwrap());
            assert!(sizes.eq(steps.clone()), "{name} {flags:?}");
        }
    }
}

/// The lines of the archive's definitions of one kind.
fn definitions(lab: &Lab, folder: &Path, kind: &str) -> Vec<String> {
    let all = lab.run(Cmd::new("otf2-print").arg("-G").arg(folder.join("traces.otf2"))).ok().stdout;
    all.lines().filter(|line| line.split(' ').next() == Some(kind)).map(String::from).collect()
}

#[test]
fn scalasca_gets_its_source_file_and_no_devices() {
    let lab = Lab::new();
    for (flags, devices) in [(&[][..], 2), (&["--no-devices"], 0)] {
        let archive = export(&lab, &[scene()], "otf2", flags);
        validated(&lab, &archive);
        let locations = definitions(&lab, &archive, "LOCATION");
        assert_eq!(locations.iter().filter(|it| !it.contains("CPU_THREAD")).count(), devices);
        let regions = definitions(&lab, &archive, "REGION");
        assert!(regions.iter().any(|it| it.contains("Paradigm: MPI")));
        assert!(
            regions.iter().all(|it| it.contains("Paradigm: MPI") == it.contains("File: \"MPI\"")),
            "{regions:#?}"
        );
    }
}

#[test]
fn a_launcher_has_no_location_and_another_program_keeps_its_own() {
    let (lab, mut b) = (Lab::new(), Builder::default());
    let [launcher, other] = ["mpirun", "mesher"].map(|name| b.process(name, None));
    let parent = b.process_of(launcher).0;
    let process: ProcessId =
        b.define(|id| schema::Process { id, host: 1, pid: 7, parent, rank: Some(0), ..Default::default() });
    let rank = b.define(|id| schema::Thread { id, process: process.0, tid: 7, ..Default::default() });
    let function = b.function(Api::Opencl, "clGetPlatformIDs", Role::Other);
    [launcher, other, rank]
        .into_iter()
        .for_each(|thread| b.call(thread, function, FrameId::NONE, 10..20, &[]));
    let groups = definitions(&lab, &export(&lab, &[b], "otf2", &[]), "LOCATION_GROUP");
    assert!(groups.len() == 2 && groups[0].contains("rank 0") && groups[1].contains("mesher"), "{groups:#?}");
}
