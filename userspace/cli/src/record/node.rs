//! `weft record` under a launcher. Each rank's weft holds its command, joins the node's recorder and stands in
//! for the command. The first to arrive starts that recorder, as a second weft with the same arguments.

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use weft_cluster::{Job, RankListener, RecorderClient, RendezvousDir};
use weft_host::user::as_invoker;
use weft_record::{Launched, Target};

use super::signals::{self, Relay};
use super::{Args, Session, say, sudo};

/// Makes `output` a folder if the job has other nodes, which would otherwise all write the one file.
pub fn make_room(job: &Job, output: &Path) -> Result<()> {
    let is_device = output.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir());
    if !job.spans_nodes() || is_device {
        return Ok(());
    }
    as_invoker(|| super::destination::create_folder(output)).map_err(|cause| {
        anyhow!(
            "cannot make {} a folder for the nodes' files: {cause}.\nName a new folder with -o DIR/.",
            output.display()
        )
    })
}

/// One rank's side.
pub fn run_rank(args: &Args, job: &Job, elevates: bool) -> Result<ExitCode> {
    let rendezvous = RendezvousDir::find(job, &args.output)?;
    let begin = || {
        let mut held = args.hold(Some(rendezvous.socket()))?;
        let pid = held.launched().pid;
        let relay = Relay::start(held.launched(), args.on_termination(), false)?;
        let mut recorder =
            sudo::again(elevates, Some(format!("--node={pid}:{}", rendezvous.path().display())))?;
        signals::shield(&mut recorder);
        let (member, warnings) = RecorderClient::join(&rendezvous, job, pid, recorder)?;
        signals::tell_of_stops(member.line());
        warnings.iter().for_each(|warning| say(warning));
        held.release()?;
        anyhow::Ok((held, relay, member))
    };
    let (held, relay, mut member) = begin().inspect_err(|_| rendezvous.tidy())?;
    let status = held.wait()?;
    drop(relay);
    let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1);
    member.leave(code).iter().for_each(|text| say(text));
    rendezvous.tidy();
    Ok(signals::exit_like(status))
}

/// The recorder's side. Once it has started it has no stderr, and the ranks speak for it.
pub fn serve(args: &Args, first_rank: &str) -> Result<ExitCode> {
    close_inherited_descriptors();
    let Some((pid, folder)) = super::parse_held(first_rank) else {
        bail!(
            "--node is for weft's own use.\nPut `weft record -o DIR/ --` between the launcher and the program."
        );
    };
    signals::install(args.on_termination());
    let job = Job::of(pid).context("the rank that started it has gone.\nSee the launcher's messages.")?;
    let rendezvous = RendezvousDir::at(folder);
    let listener =
        RankListener::new(UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?), &job)?;
    let command = args.command.iter().map(|arg| arg.to_string_lossy().into_owned()).collect();
    let mut options = args.options(Target::Launch(Launched { pid, command, socket: rendezvous.socket() }))?;
    (options.job, options.door) = (Some(job), Some(listener.clone()));
    let mut warnings = Vec::new();
    let session = Session::begin(args, options, |text| warnings.push(text.to_owned()), || Ok(()))?;
    listener.warn(warnings);
    listener.close(&session.run().unwrap_or_else(|error| vec![format!("{error:#}")]));
    rendezvous.tidy();
    Ok(ExitCode::SUCCESS)
}

/// A launcher learns of a rank's end when the rank's pipes and its PMI socket close, so the recorder keeps none.
fn close_inherited_descriptors() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: nothing in this process owns a descriptor yet, and it has one thread.
        unsafe { libc::close(descriptor) };
    }
}
