//! The user on whose behalf weft runs. Under plain `sudo` that is not root, and files are theirs.

use std::ffi::CString;
use std::io;

/// The user who ran `sudo weft`.
#[derive(Clone, Debug)]
pub struct Invoker {
    /// Their name.
    pub name: String,
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

impl Invoker {
    /// `None` unless weft is root by way of sudo, for another user.
    pub fn find() -> Option<Self> {
        let id = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let (uid, gid) = (id("SUDO_UID").filter(|uid| *uid != 0)?, id("SUDO_GID")?);
        (rustix::process::getuid().is_root() && rustix::process::geteuid().is_root()).then_some(())?;
        let name = std::env::var("SUDO_USER").unwrap_or_default();
        let mut groups = vec![0; 1 << 16];
        let mut count = groups.len() as i32;
        // SAFETY: `groups` has room for `count` entries, and the name is a C string.
        let listed = unsafe {
            libc::getgrouplist(CString::new(&*name).ok()?.as_ptr(), gid, groups.as_mut_ptr(), &mut count)
        };
        groups.truncate(listed.max(0) as usize);
        Some(Self { name, uid, gid, groups })
    }

    /// Their home folder.
    pub fn home(&self) -> Option<String> {
        // SAFETY: the entry is read before any other look-up, while weft has one thread.
        unsafe {
            Some(std::ffi::CStr::from_ptr(libc::getpwuid(self.uid).as_ref()?.pw_dir).to_str().ok()?.into())
        }
    }

    /// Gives up root for good.
    pub fn become_them(&self) -> io::Result<()> {
        // SAFETY: the list's length is its own.
        let failed = unsafe {
            libc::setgroups(self.groups.len(), self.groups.as_ptr()) != 0
                || libc::setgid(self.gid) != 0
                || libc::setuid(self.uid) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

/// Runs `work` with only the invoking user's rights to files, so that their links cannot steer a write of root's.
pub fn as_invoker<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    use rustix::process::{Gid, Uid};
    use rustix::thread::{
        CapabilitySet, capabilities, set_capabilities, set_thread_gid, set_thread_groups, set_thread_uid,
    };
    let invoker = Invoker::find();
    // The kernel keeps ids and capabilities for each thread, so this one's end with it.
    let as_user = || {
        if let Some(invoker) = invoker {
            set_thread_groups(&invoker.groups.iter().map(|&gid| Gid::from_raw(gid)).collect::<Vec<_>>())?;
            set_thread_gid(Gid::from_raw(invoker.gid))?;
            set_thread_uid(Uid::from_raw(invoker.uid))?;
        } else if !rustix::process::getuid().is_root() {
            let mut sets = capabilities(None)?;
            sets.effective = CapabilitySet::empty();
            set_capabilities(None, sets)?;
        }
        work()
    };
    std::thread::scope(|scope| {
        scope.spawn(as_user).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
