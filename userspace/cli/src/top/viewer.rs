//! Turns a recording's chunks into a screen, lines or one snapshot.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use weft_live::top::{Snapshot, Watch};
use weft_proto::Chunk;
use weft_report::top::{self, View};

use super::{Args, Format};

/// How long a key may go unnoticed.
const KEY_DELAY: Duration = Duration::from_millis(50);
/// How many rows the page keys scroll by.
const PAGE: usize = 10;

pub fn print(text: &str) -> io::Result<()> {
    io::stdout().lock().write_all(text.as_bytes())
}

/// The terminal while it is taken over.
struct Screen {
    terminal: DefaultTerminal,
    view: View,
    keys_read: Instant,
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has hung up needs no restoring.
        let _ = ratatui::try_restore();
    }
}

pub struct Viewer<'a> {
    args: &'a Args,
    stop: &'a AtomicBool,
    watch: Watch,
    screen: Option<Screen>,
    latest: Option<Snapshot>,
}

impl<'a> Viewer<'a> {
    pub fn new(args: &'a Args, stop: &'a AtomicBool) -> io::Result<Self> {
        let can_draw = io::stdout().is_terminal()
            && io::stdin().is_terminal()
            && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
        let mut screen = None;
        if can_draw && !args.once && args.format == Format::Text {
            let screen = screen.insert(Screen {
                terminal: ratatui::try_init()?,
                view: View::default(),
                keys_read: Instant::now(),
            });
            screen.terminal.draw(|frame| frame.render_widget("weft top   watching...", frame.area()))?;
        }
        Ok(Self { args, stop, watch: Watch::default(), screen, latest: None })
    }

    /// Shows `chunks` until they end. With `--once` it gives the snapshot instead.
    pub fn run(mut self, chunks: Receiver<Chunk>) -> io::Result<Option<Snapshot>> {
        loop {
            match chunks.recv_timeout(KEY_DELAY) {
                Ok(chunk) => self.take(chunk)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            self.read_keys()?;
        }
        if self.args.once {
            // The last symbols come as the recorder leaves.
            return Ok(self.latest.map(|_| self.watch.snapshot()));
        }
        // A job that ends by itself would take the screen with it, so its last state is printed.
        let has_ended = self.screen.take().is_some() && !self.stop.load(Ordering::Relaxed);
        Ok(self.latest.filter(|_| has_ended))
    }

    fn take(&mut self, chunk: Chunk) -> io::Result<()> {
        let has_moved = self.watch.push(chunk);
        // Watermarks do not come on the dot, and waiting for the next would make the interval much longer.
        let is_due =
            Duration::from_nanos(self.watch.unmarked_ns()) + Duration::from_millis(100) >= self.args.interval;
        if !has_moved || !is_due || self.stop.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.watch.mark();
        let snapshot = self.latest.insert(self.watch.snapshot());
        match self.args.format {
            _ if self.args.once => self.stop.store(true, Ordering::Relaxed),
            _ if self.screen.is_some() => self.draw()?,
            Format::Json => print(&(snapshot.to_json() + "\n"))?,
            Format::Text => print(&(top::line(snapshot) + "\n"))?,
        }
        Ok(())
    }

    fn draw(&mut self) -> io::Result<()> {
        if let (Some(Screen { terminal, view, .. }), Some(snapshot)) = (&mut self.screen, &self.latest) {
            terminal.draw(|frame| top::draw(frame, snapshot, view))?;
        }
        Ok(())
    }

    fn read_keys(&mut self) -> io::Result<()> {
        let Some(Screen { view, keys_read, .. }) = &mut self.screen else { return Ok(()) };
        if keys_read.elapsed() < KEY_DELAY || self.stop.load(Ordering::Relaxed) {
            return Ok(());
        }
        *keys_read = Instant::now();
        let mut has_changed = false;
        while event::poll(Duration::ZERO)? {
            has_changed = true;
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => self.stop.store(true, Ordering::Relaxed),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                    self.stop.store(true, Ordering::Relaxed)
                }
                KeyCode::Char('s') => *view = View { scroll: 0, by_stack: !view.by_stack },
                KeyCode::Up | KeyCode::Char('k') => view.scroll = view.scroll.saturating_sub(1),
                KeyCode::Down | KeyCode::Char('j') => view.scroll = view.scroll.saturating_add(1),
                KeyCode::PageUp => view.scroll = view.scroll.saturating_sub(PAGE),
                KeyCode::PageDown | KeyCode::Char(' ') => view.scroll = view.scroll.saturating_add(PAGE),
                KeyCode::Home => view.scroll = 0,
                KeyCode::End => view.scroll = usize::MAX,
                _ => {}
            }
        }
        if has_changed { self.draw() } else { Ok(()) }
    }
}
