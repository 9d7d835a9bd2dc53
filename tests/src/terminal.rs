//! A real terminal, for what weft draws.

use crate::{Cmd, Lab, Output, wait_until};

/// A tmux server of its own, with one window.
pub struct Terminal<'a> {
    lab: &'a Lab,
}

impl<'a> Terminal<'a> {
    /// Runs the shell's `script`, and keeps the window open afterwards.
    pub fn start(lab: &'a Lab, script: &str) -> Self {
        let (terminal, command) = (Self { lab }, format!("{script}; sleep 60"));
        terminal.tmux(&["new-session", "-d", "-x", "120", "-y", "30", &command]).ok();
        terminal
    }

    fn tmux(&self, args: &[&str]) -> Output {
        self.lab.run(
            Cmd::new("tmux")
                .args(["-u", "-f", "/dev/null", "-S", "tmux.socket"])
                .args(args)
                .env("SHELL", "/bin/sh"),
        )
    }

    /// The screen, once it shows all of `texts`.
    pub fn wait_for(&self, texts: &[&str]) -> String {
        let mut screen = String::new();
        wait_until(&format!("{texts:?} on the screen"), || {
            std::thread::sleep(std::time::Duration::from_millis(100));
            let before = std::mem::replace(&mut screen, self.tmux(&["capture-pane", "-p"]).ok().stdout);
            if screen != before {
                println!("{}", screen.trim_end());
            }
            texts.iter().all(|text| screen.contains(text))
        });
        screen
    }

    /// Sends a key, by tmux's name for it.
    pub fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]).ok();
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}
