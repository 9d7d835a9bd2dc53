//! The progress bar of work that takes over a second.

use std::io::IsTerminal;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use weft_proto::Progress;

const DELAY: Duration = Duration::from_secs(1);
const PERIOD: Duration = Duration::from_millis(200);

/// Where all of this process's work counts its steps.
pub fn shared() -> Arc<Progress> {
    static SHARED: LazyLock<Arc<Progress>> = LazyLock::new(Arc::default);
    SHARED.clone()
}

/// Runs `work`, which prints nothing, with a bar if standard error is a terminal. The bar has gone when this returns.
pub fn shown<T>(work: impl FnOnce() -> T) -> T {
    if !std::io::stderr().is_terminal() {
        return work();
    }
    thread::scope(|scope| {
        let (_running, ended) = channel::<()>();
        // The work matters more than its bar.
        _ = thread::Builder::new().name("weft-progress".into()).spawn_scoped(scope, || draw(ended));
        work()
    })
}

fn draw(ended: Receiver<()>) {
    /// When the first stage was seen. A verb's later parts need not wait for a second of their own.
    static BEGUN: OnceLock<Instant> = OnceLock::new();
    let mut bar = None;
    while ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
        let (stage, done, total) = shared().get();
        if !stage.is_empty() && BEGUN.get_or_init(Instant::now).elapsed() + PERIOD >= DELAY {
            let bar = bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("{msg} [{bar:30}] {percent:>3}%");
                let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
                ProgressBar::new(total).with_style(style).with_message(stage)
            });
            bar.update(|state| {
                state.set_len(total);
                state.set_pos(done);
            });
            bar.set_message(stage);
        }
    }
    bar.iter().for_each(ProgressBar::finish_and_clear);
}
