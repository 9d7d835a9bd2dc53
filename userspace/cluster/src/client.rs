//! A rank's side of the shared recorder.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::net::SendFlags;
use weft_host::Error;

use crate::{Job, RendezvousDir, protocol};

/// How long a rank waits for its recorder to start, and to finish.
const TIMEOUT: Duration = Duration::from_secs(120);

/// A rank's connection to its node's recorder.
pub struct RecorderClient(BufReader<UnixStream>);

impl RecorderClient {
    /// Has the node's recorder take in the held process `pid`, and returns what the user should be told.
    /// If no recorder is running, `recorder` is run, with the listening socket as its standard input.
    pub fn join(
        rendezvous: &RendezvousDir,
        job: &Job,
        pid: u32,
        mut recorder: Command,
    ) -> Result<(Self, Vec<String>), Error> {
        // A recorder that was just ending, or that failed to start, drops the ranks that have connected. Each then tries again.
        loop {
            let (socket, listener) = rendezvous.connect()?;
            socket.set_read_timeout(Some(TIMEOUT)).map_err(Error::system("reach the node's recorder"))?;
            let mut client = Self(BufReader::new(socket));
            Self::send(client.line(), protocol::request(protocol::JOIN, pid, job.rank));
            let Some(listener) = listener else {
                match client.await_admission()? {
                    Some(texts) => return Ok((client, texts)),
                    None => continue,
                }
            };
            recorder.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::piped());
            // SAFETY: `setsid` may be called after a fork. It hides the recorder from signals to one rank's group.
            let child = unsafe { recorder.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) }.spawn();
            drop(recorder);
            let mut child = child.map_err(Error::system("start the node's recorder"))?;
            if let Some(texts) = client.await_admission()? {
                return Ok((client, texts));
            }
            let mut said = Vec::new();
            // Without its words, its status is still a cause.
            let _ = child.stderr.take().map(|mut stderr| stderr.read_to_end(&mut said));
            let status = child.wait().map_err(Error::system("start the node's recorder"))?;
            return Err(Error::NoRecorder(match String::from_utf8_lossy(&said).trim() {
                "" => format!("it ended with {status}.\nRun `weft doctor` on that node."),
                said => said.trim_start_matches("weft: ").into(),
            }));
        }
    }

    /// The texts that come before the rank may run, or `None` if the recorder has gone.
    fn await_admission(&mut self) -> Result<Option<Vec<String>>, Error> {
        let mut texts = Vec::new();
        loop {
            match self.text() {
                Ok(Some(text)) if text.is_empty() => return Ok(Some(texts)),
                Ok(Some(text)) => texts.push(text),
                Ok(None) => return texts.pop().map_or(Ok(None), |refusal| Err(Error::NoRecorder(refusal))),
                Err(_) => {
                    let cause = "it does not answer.\nCheck that the output folder's file system responds.";
                    return Err(Error::NoRecorder(cause.into()));
                }
            }
        }
    }

    fn text(&mut self) -> io::Result<Option<String>> {
        let mut bytes = Vec::new();
        match self.0.read_until(0, &mut bytes) {
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => Err(error),
            _ => Ok(bytes.strip_suffix(&[0]).map(|text| String::from_utf8_lossy(text).into())),
        }
    }

    /// Whether the request went out. If not, the recorder has gone, which the next read shows.
    fn send(socket: BorrowedFd, request: protocol::Request) -> bool {
        rustix::net::send(socket, request.as_flattened(), SendFlags::NOSIGNAL | SendFlags::DONTWAIT).is_ok()
    }

    /// The connection, for [`Self::stop`].
    pub fn line(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }

    /// Asks the recorder to finish its file now. A signal handler may call this.
    pub fn stop(socket: BorrowedFd) {
        Self::send(socket, protocol::request(protocol::STOP, 0, 0));
    }

    /// Reports the rank's end, and returns what the user should be told. A launcher kills what is left of a job
    /// once its ranks have exited, so the node's last rank waits here for the file.
    pub fn leave(&mut self, status: i32) -> Vec<String> {
        if !Self::send(self.line(), protocol::request(protocol::DONE, status as u32, 0)) {
            return vec!["this node's recorder was killed, so its file ends early.".into()];
        }
        std::iter::from_fn(|| self.text().ok()?).collect()
    }
}
