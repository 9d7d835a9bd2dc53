//! Installs NVIDIA's wheels, whose licence keeps them out of the checkout.

use std::fs;

use anyhow::Result;
use weft_tests::Cuda;

use crate::shell::{self, command};

pub fn install(releases: &[Cuda]) -> Result<()> {
    for cuda in releases {
        let (folder, list) = (cuda.folder(), cuda.folder().join("installed"));
        if !fs::read_to_string(&list).is_ok_and(|installed| installed == cuda.wheels) {
            let install = [
                "-m",
                "pip",
                "install",
                "--quiet",
                "--root-user-action=ignore",
                "--no-deps",
                "--upgrade",
                "--target",
            ];
            shell::run(command("python3").args(install).arg(folder).args(cuda.wheels.split_whitespace()))?;
            fs::write(list, cuda.wheels)?;
        }
    }
    Ok(())
}
