//! Asks the kernel which NUMA node a CPU belongs to, and which holds a page.

use weft_symbols::maps;

use crate::procfs;

/// `numa_maps` would give exact counts, but it walks all the page tables under the process's memory lock.
const SAMPLED_PAGES: u64 = 1024;
const LEAST_PAGES: u32 = 32;
const MAX_NODES: usize = 1024;

/// The node of each of `cpus`, or nothing if they all have one.
pub fn cpu_nodes(cpus: &[u32]) -> Vec<u32> {
    let lists = procfs::cpus_by_node();
    let nodes = cpus.iter().map(|cpu| lists.iter().find(|(_, list)| list.contains(cpu)).map_or(0, |it| it.0));
    let nodes = Vec::from_iter(nodes);
    if nodes.iter().all(|&node| node == nodes[0]) { Vec::new() } else { nodes }
}

/// How many of some evenly spaced pages of a process's anonymous memory each node has. `None` if too few are resident.
pub fn sample_pages(pid: u32) -> Option<Vec<u32>> {
    let text = procfs::maps(pid);
    let writable = Vec::from_iter(text.lines().filter(|line| line.contains(" rw-p "))).join("\n");
    let anonymous = Vec::from_iter(maps::parse(&writable).into_iter().filter(|it| it.inode == 0));
    let page = rustix::param::page_size() as u64;
    // An odd step does not keep time with memory that is interleaved.
    let step = (anonymous.iter().map(|it| (it.end - it.start) / page).sum::<u64>() / SAMPLED_PAGES) | 1;
    let pages = anonymous.iter().flat_map(|it| it.start / page..it.end / page).step_by(step as usize);
    let addresses = Vec::from_iter(pages.map(|number| number * page));
    let mut nodes = vec![-1i32; addresses.len()];
    // SAFETY: both arrays have that length. With no target nodes, the call moves nothing.
    let result = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            pid,
            addresses.len(),
            addresses.as_ptr(),
            std::ptr::null::<i32>(),
            nodes.as_mut_ptr(),
            0,
        )
    };
    let mut counts = Vec::new();
    for node in
        nodes.into_iter().filter_map(|node| usize::try_from(node).ok()).filter(|&node| node < MAX_NODES)
    {
        counts.resize(counts.len().max(node + 1), 0);
        counts[node] += 1;
    }
    (result == 0 && counts.iter().sum::<u32>() >= LEAST_PAGES).then_some(counts)
}
