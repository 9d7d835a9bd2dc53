//! A user who may use the real sudo.

use crate::{Cmd, Lab, NOBODY};

/// Runs `command` as a user with an extra group and a limit of their own, who may use sudo. The permission exists
/// only in a mount namespace that ends with the command.
pub fn as_sudoer(lab: &Lab, command: Cmd) -> Cmd {
    let script = format!(
        "mount -t tmpfs -o mode=755 none /etc/sudoers.d
         echo '#{NOBODY} ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/test; chmod 440 /etc/sudoers.d/test
         exec prlimit --nofile=777:888 setpriv --reuid {NOBODY} --regid {NOBODY} --groups 4242 \"$@\""
    );
    let namespace = Cmd::new("unshare").args(["--mount", "sh", "-ec", &script, "sh"]);
    let modules = namespace.env("PATH", "/opt/mpi/bin:/usr/bin:/bin").env("LD_LIBRARY_PATH", "/opt/mpi/lib");
    modules.env("MPI_HOME", "/opt/mpi").env("HOME", lab.path("")).wrap(command)
}
