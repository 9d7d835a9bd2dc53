//! `weft open`: serves the timeline once, on loopback, to the Perfetto UI in the user's browser.

use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::FileExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::input::Input;
use crate::progress;

/// The only local port that ui.perfetto.dev's content security policy lets it fetch from.
const PERFETTO_PORT: u16 = 9001;
const PERFETTO_UI: &str = "https://ui.perfetto.dev";
const MAX_REQUEST_BYTES: u64 = 16 << 10;

/// Show a trace's timeline in the Perfetto UI
///
/// The UI runs in your browser and fetches the trace over loopback: nothing is uploaded.
/// The command ends once the UI has it.
///
/// Examples:
///   weft open run.weft
///   weft open job/ --from 10s --to 12s --ranks 0-7
///   ssh -L 9001:127.0.0.1:9001 cluster weft open run.weft    then open the link that it prints
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// Listen on this port, or with 0 on any. ui.perfetto.dev needs it forwarded to the browser's port 9001
    #[arg(long, default_value_t = PERFETTO_PORT)]
    port: u16,
    /// The address of the Perfetto UI, for a copy of your own
    #[arg(long, value_name = "URL", default_value = PERFETTO_UI, value_parser = parse_ui)]
    ui: String,
    /// Only print the link
    #[arg(long)]
    no_browser: bool,
}

fn parse_ui(url: &str) -> Result<String, String> {
    let plain = url.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#');
    if plain && ["http://", "https://"].iter().any(|scheme| url.starts_with(scheme)) {
        Ok(url.trim_end_matches('/').into())
    } else {
        Err(format!("this is not a web address; write it like {PERFETTO_UI}"))
    }
}

/// What the UI does once it has loaded, encoded for a URL. It would start with the CPUs open, and the summary shut.
fn startup_commands() -> String {
    let commands = serde_json::json!([
        { "id": "dev.perfetto.CollapseTracksByRegex", "args": ["^CPU"] },
        { "id": "dev.perfetto.ExpandTracksByRegex", "args": [format!("^{}$", weft_export::perfetto::SUMMARY)] },
    ]);
    form_urlencoded::byte_serialize(commands.to_string().as_bytes()).collect()
}

struct Timeline {
    file: File,
    /// Holds a secret, since every user of this machine can reach the port.
    path: String,
    /// The one site whose scripts may read it.
    origin: String,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let trace = args.input.open()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).map_err(|error| {
        anyhow!(
            "cannot listen on port {}: {error}\nStop the program that has it. Or use `--port 0` through ssh, or \
             `weft export -o run.pftrace` and open that file at {PERFETTO_UI}.",
            args.port
        )
    })?;
    let port = listener.local_addr()?.port();
    let unwritable = "cannot write the timeline to the temporary folder; set TMPDIR to one with room";
    let file = tempfile::tempfile().context(unwritable)?;
    let written = progress::shown(|| weft_export::perfetto::write(&trace, BufWriter::new(&file)))
        .context(unwritable)?;
    crate::export::warn(&trace, &written);

    let mut secret = [0; 16];
    File::open("/dev/urandom").and_then(|mut random| random.read_exact(&mut secret))?;
    let path = format!("/{:032x}/weft.pftrace", u128::from_le_bytes(secret));
    let forwarded = args.ui == PERFETTO_UI && port != PERFETTO_PORT;
    let link = format!(
        "{}/#!/?url=http://127.0.0.1:{}{path}&startupCommands={}",
        args.ui,
        if forwarded { PERFETTO_PORT } else { port },
        startup_commands()
    );
    println!("{link}");
    if args.no_browser || forwarded || !start_browser(&link) {
        let near = if forwarded { PERFETTO_PORT } else { port };
        eprintln!(
            "Open that link in a browser. From another machine, first run: ssh -L {near}:127.0.0.1:{port} THIS_HOST"
        );
    }
    eprintln!("Waiting for the Perfetto UI to fetch the trace. Ctrl-C gives up.");

    let origin = args.ui.split('/').take(3).collect::<Vec<_>>().join("/");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(listener, Timeline { file, path, origin }))?;
    eprintln!("The Perfetto UI has the trace.");
    Ok(ExitCode::SUCCESS)
}

/// Answers requests until one has taken the whole timeline.
async fn serve(listener: TcpListener, timeline: Timeline) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, timeline) = (tokio::net::TcpListener::from_std(listener)?, Arc::new(timeline));
    let fetched = Arc::new(Notify::new());
    let tell = fetched.clone();
    tokio::spawn(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else { continue };
            let (timeline, tell) = (timeline.clone(), tell.clone());
            // A browser opens spare connections and leaves them silent, so none may hold up the others.
            tokio::spawn(async move {
                if answer(stream, &timeline).await.unwrap_or(false) {
                    tell.notify_one();
                }
            });
        }
    });
    fetched.notified().await;
    Ok(())
}

fn start_browser(link: &str) -> bool {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    // With no display, xdg-open would start a text browser, which cannot run the UI.
    let desktop = || set("DISPLAY").or_else(|| set("WAYLAND_DISPLAY")).map(|_| "xdg-open".into());
    set("BROWSER").or_else(desktop).is_some_and(|browser| {
        Command::new(browser)
            .arg(link)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .is_ok()
    })
}

/// Reads a request's head, and returns its first line.
async fn request_line(stream: &mut TcpStream) -> io::Result<String> {
    let mut lines = BufReader::new(stream.take(MAX_REQUEST_BYTES)).lines();
    let first = lines.next_line().await?.unwrap_or_default();
    while !first.is_empty() && lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    Ok(first)
}

/// Answers one request, and says whether it took the whole timeline.
async fn answer(mut stream: TcpStream, timeline: &Timeline) -> io::Result<bool> {
    let request = timeout(Duration::from_secs(30), request_line(&mut stream)).await??;
    // A script may ask for all of the link that follows `url=`.
    let words: Vec<_> = request.split([' ', '&']).take(2).collect();
    let (status, length) = match words[..] {
        ["GET", path] if path == timeline.path => ("200 OK", timeline.file.metadata()?.len()),
        ["OPTIONS", path] if path == timeline.path => ("200 OK", 0),
        _ => ("404 Not Found", 0),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: application/octet-stream\r\nContent-Length: {length}\r\n\
         Access-Control-Allow-Origin: {}\r\nAccess-Control-Allow-Private-Network: true\r\n\
         Cache-Control: no-store\r\nConnection: close\r\n\r\n",
        timeline.origin
    );
    stream.write_all(head.as_bytes()).await?;
    let mut block = vec![0; length.min(1 << 20) as usize];
    for offset in (0..length).step_by(1 << 20) {
        block.truncate((length - offset).min(1 << 20) as usize);
        timeline.file.read_exact_at(&mut block, offset)?;
        stream.write_all(&block).await?;
    }
    Ok(length > 0)
}
