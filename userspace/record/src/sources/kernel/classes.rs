//! What each system call does with its descriptors and names, which the BPF programs know by a class.

use std::sync::LazyLock;

use weft_wire::layout::{self, MAX_SYSCALLS};

/// An architecture lacks some of these.
const CLASSES: [(u8, &str); 13] = [
    (layout::CALL_SLEEP, "nanosleep clock_nanosleep"),
    (layout::CALL_RECEIVE, "recvfrom recvmsg recvmmsg"),
    (layout::CALL_SEND, "sendto sendmsg sendmmsg connect"),
    (layout::CALL_READ, "read pread64 readv preadv preadv2"),
    (layout::CALL_WRITE, "write pwrite64 writev pwritev pwritev2"),
    (layout::CALL_COPY, "copy_file_range splice"),
    (layout::CALL_SENDFILE, "sendfile"),
    (layout::CALL_SYNC, "fsync fdatasync syncfs sync_file_range"),
    (layout::CALL_INSPECT, "fstat fstatfs getdents getdents64 ftruncate fallocate fchmod fchown flock"),
    (layout::CALL_OPEN, "open creat"),
    (layout::CALL_OPEN_AT, "openat openat2"),
    (
        layout::CALL_NAMED,
        "stat lstat statfs access readlink unlink mkdir rmdir rename link chmod chown lchown truncate",
    ),
    (
        layout::CALL_NAMED_AT,
        "newfstatat fstatat statx faccessat faccessat2 readlinkat unlinkat mkdirat renameat renameat2 linkat fchmodat \
         fchownat utimensat",
    ),
];

/// By the calls' numbers.
pub static BY_NUMBER: LazyLock<[u8; MAX_SYSCALLS]> = LazyLock::new(|| {
    let mut classes = [layout::CALL_OTHER; MAX_SYSCALLS];
    for (class, names) in CLASSES {
        let calls = names.split(' ').filter_map(|name| name.parse::<syscalls::Sysno>().ok());
        calls.for_each(|call| classes[call.id() as usize] = class);
    }
    classes
});

/// The class of the system call `number`.
pub fn of(number: u16) -> u8 {
    BY_NUMBER.get(usize::from(number)).copied().unwrap_or(layout::CALL_OTHER)
}

/// Whether the system call `number` can wait for its child's `exec`, which it does uninterruptibly.
pub fn starts_process(number: u16) -> bool {
    syscalls::Sysno::new(number.into())
        .is_some_and(|call| ["vfork", "clone", "clone3"].contains(&call.name()))
}
