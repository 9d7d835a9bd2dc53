//! `weft completions` and `weft man`, which are made from the same definitions as `--help`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

use crate::Cli;
use crate::export::destination::private_folder;
use crate::pinned_path::PinnedPath;

/// Print a shell's completions for weft
///
/// Examples:
///   weft completions bash > ~/.local/share/bash-completion/completions/weft
///   weft completions fish > ~/.config/fish/completions/weft.fish
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Completions {
    /// The shell
    shell: clap_complete::Shell,
}

/// Write weft's man pages into a folder
///
/// Example:
///   weft man ~/.local/share/man/man1
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Man {
    /// The folder, which is made if need be
    folder: PathBuf,
}

pub fn completions(args: Completions) -> anyhow::Result<ExitCode> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "weft", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn man(args: Man) -> anyhow::Result<ExitCode> {
    let write = || {
        let folder = PinnedPath::folder(&args.folder)?;
        // The generator would write through a link that has a page's name.
        let (_staging, staged) = private_folder(folder.path())?;
        clap_mangen::generate_to(Cli::command(), staged.path())?;
        staged.path().read_dir()?.try_for_each(|page| {
            page.and_then(|page| std::fs::rename(page.path(), folder.path().join(page.file_name())))
        })
    };
    write().with_context(|| format!("cannot write the man pages into {}", args.folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
