//! Follows requests from their start to their completion, on whichever thread that is.

use std::sync::Arc;

use weft_wire::mpi::Collective;

use super::objects::Comm;

const NONE: u32 = u32::MAX;
/// With completions going unseen, requests would pile up.
const MAX_ACTIVE: usize = 1 << 22;
/// With more requests than this, the hash table is as fast as a list.
const RECENT: usize = 8;

/// A send's peer, tag and bytes, in stored form.
pub type Send = [u64; 3];

/// A receive as it was posted, in stored form.
#[derive(Clone)]
pub struct Receive {
    pub peer: i32,
    pub tag: i32,
    /// Kept only to look up the source of a wildcard.
    pub comm: Option<Arc<Comm>>,
}

/// What a persistent request starts. With `MPI_PROC_NULL` that is nothing.
#[derive(Clone)]
pub struct Operation {
    pub comm: Arc<Comm>,
    pub send: Option<Send>,
    pub receive: Option<Receive>,
    pub collective: Option<Collective>,
}

/// A request in flight.
#[derive(Default)]
pub struct Active {
    /// The id of its send or collective, and of its receive. 0 for none.
    pub ids: [u32; 2],
    pub receive: Option<Receive>,
    pub is_cancelling: bool,
}

/// A handle's requests, oldest first. Libraries give one handle to all the requests that finish at once.
#[derive(Clone, Copy)]
struct Queue {
    handle: u64,
    first: u32,
    last: u32,
}

/// A request that names its peer, and that nobody has cancelled.
#[derive(Clone, Copy, Default)]
struct Recent {
    /// 0 once it has ended.
    handle: u64,
    ids: [u32; 2],
    /// Its peer and tag, if it is a receive.
    receive: Option<[i32; 2]>,
}

impl Recent {
    #[inline(always)]
    fn active(self) -> Active {
        let receive = self.receive.map(|[peer, tag]| Receive { peer, tag, comm: None });
        Active { ids: self.ids, receive, is_cancelling: false }
    }
}

/// The requests in flight. A few are in a list, which is faster to search than a hash table. More go to the table.
#[derive(Default)]
pub struct Requests {
    /// Oldest first, and in use only while the table is empty. The last that is in use has not ended.
    recent: [Recent; RECENT],
    recent_count: usize,
    table_count: usize,
    /// The most that the table has held since it was last empty. The next batch is likely to be as large.
    table_peak: usize,
    /// Open addressing by handle. Libraries reuse handles, so an empty queue keeps its place until the table fills.
    queues: Vec<Queue>,
    used_queues: usize,
    /// Each with the next in its queue, or in the list of free ones.
    active: Vec<(Active, u32)>,
    first_free: Option<u32>,
    /// No thread can be freeing a handle while another gets it again.
    pub is_serial: bool,
}

impl Requests {
    /// The place that `handle` has, or would get. No handle is 0.
    #[inline(always)]
    fn place(&self, handle: u64) -> Option<usize> {
        let mask = self.queues.len().wrapping_sub(1);
        let mut place = (handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & mask;
        while self.queues.get(place).map(|queue| queue.handle != handle && queue.handle != 0)? {
            place = (place + 1) & mask;
        }
        Some(place)
    }

    /// Makes room for one more request.
    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> Option<()> {
        if self.first_free.is_none() {
            (self.active.len() < MAX_ACTIVE && self.active.try_reserve(1).is_ok()).then_some(())?;
            self.first_free = Some(self.active.len() as u32);
            self.active.push((Active::default(), NONE));
        }
        if self.used_queues * 2 < self.queues.len() { Some(()) } else { self.rebuild() }
    }

    fn rebuild(&mut self) -> Option<()> {
        let live = self.queues.iter().filter(|queue| queue.first != NONE).count();
        let (mut queues, size) = (Vec::new(), (live * 4).next_power_of_two().max(self.queues.len()).max(256));
        queues.try_reserve_exact(size).ok()?;
        queues.resize(size, Queue { handle: 0, first: NONE, last: NONE });
        self.used_queues = live;
        for queue in std::mem::replace(&mut self.queues, queues).into_iter().filter(|it| it.first != NONE) {
            let place = self.place(queue.handle)?;
            *self.queues.get_mut(place)? = queue;
        }
        Some(())
    }

    #[inline(always)]
    fn list_has_room(&self) -> bool {
        self.table_count == 0 && self.recent_count < RECENT && self.table_peak <= RECENT
    }

    /// Notes that `handle` now stands for `request`, if that fits the list and ends no other.
    #[inline(always)]
    pub fn try_activate(&mut self, handle: u64, request: &Active) -> Option<()> {
        let receive = match request.receive {
            Some(Receive { comm: Some(_), .. }) => return None,
            Some(Receive { peer, tag, .. }) => Some([peer, tag]),
            None => None,
        };
        (self.list_has_room() && handle != 0).then_some(())?;
        let (older, rest) = self.recent.split_at_mut_checked(self.recent_count)?;
        for old in older {
            (old.handle != handle || old.receive.or(receive).is_none()).then_some(())?;
        }
        *rest.first_mut()? = Recent { handle, ids: request.ids, receive };
        self.recent_count += 1;
        Some(())
    }

    /// Moves the list's requests to the table.
    #[inline(never)]
    fn move_to_table(&mut self, mut unseen: impl FnMut(&Active)) {
        let recent = self.recent.into_iter().take(std::mem::take(&mut self.recent_count));
        for request in recent.filter(|request| request.handle != 0) {
            self.insert(request.handle, &mut request.active(), &mut unseen);
        }
    }

    /// Notes that `handle` now stands for `request`, and takes what that owns. `unseen` gets a request whose end cannot
    /// be seen: an older one that must be over, or this one if there is no room for it.
    #[inline(always)]
    pub fn activate(&mut self, handle: u64, request: &mut Active, mut unseen: impl FnMut(&Active)) {
        if self.try_activate(handle, request).is_none() {
            if self.recent_count > 0 {
                self.move_to_table(&mut unseen);
            }
            self.insert(handle, request, unseen);
        }
    }

    #[inline(always)]
    fn insert(&mut self, handle: u64, request: &mut Active, unseen: impl FnOnce(&Active)) -> Option<()> {
        let has_room =
            self.used_queues * 2 < self.queues.len() && self.first_free.is_some() || self.grow().is_some();
        let Some(place) = self.place(handle).filter(|_| has_room && handle != 0) else {
            unseen(&std::mem::take(request));
            return None;
        };
        // A receive's handle is never shared.
        let oldest = self.active.get(self.queues.get(place)?.first as usize);
        if oldest
            .is_some_and(|(old, _)| self.is_serial && (old.receive.is_some() || request.receive.is_some()))
        {
            self.finish(handle, unseen);
        }
        let index = self.first_free?;
        let (free, next) = self.active.get_mut(index as usize)?;
        (free.ids, free.is_cancelling) = (request.ids, request.is_cancelling);
        // A free entry has no receive, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut free.receive, request.receive.take()));
        self.first_free = Some(std::mem::replace(next, NONE)).filter(|it| *it != NONE);
        let queue = self.queues.get_mut(place)?;
        self.table_peak = if self.table_count == 0 { 1 } else { self.table_peak.max(self.table_count + 1) };
        self.table_count += 1;
        self.used_queues += usize::from(std::mem::replace(&mut queue.handle, handle) == 0);
        match std::mem::replace(&mut queue.last, index) {
            _ if queue.first == NONE => queue.first = index,
            last => self.active.get_mut(last as usize)?.1 = index,
        }
        Some(())
    }

    /// Gives `ended` the oldest request behind `handle`, which is then no longer in flight.
    #[inline(always)]
    pub fn finish(&mut self, handle: u64, ended: impl FnOnce(&Active)) -> Option<()> {
        let request =
            if self.table_count == 0 { self.take_recent(handle) } else { self.take_from_table(handle) }?;
        ended(&request);
        Some(())
    }

    /// Ends the oldest request behind each of `handles`, once `ended` has taken it with its place among them. The error
    /// is how many were dealt with before `ended` gave up, or 0 if the requests are not in the list.
    #[inline(always)]
    pub fn try_finish_all(
        &mut self,
        handles: impl Iterator<Item = u64>,
        mut ended: impl FnMut(&Active, usize) -> Option<()>,
    ) -> Result<(), usize> {
        let mut open =
            self.recent.get_mut(..self.recent_count).filter(|_| self.table_count == 0).ok_or(0usize)?;
        let mut result = Ok(());
        for (place, handle) in handles.enumerate().filter(|(_, handle)| *handle != 0) {
            let Some(index) = open.iter().position(|request| request.handle == handle) else { continue };
            if ended(&open[index].active(), place).is_none() {
                result = Err(place);
                break;
            }
            open[index].handle = 0;
            // Programs mostly wait in the order in which they started.
            if index == 0 {
                open = &mut open[1..];
            }
        }
        if open.is_empty() {
            self.recent_count = 0
        } else {
            self.trim_list()
        }
        result
    }

    #[inline(always)]
    fn trim_list(&mut self) {
        let used = self.recent.iter().take(self.recent_count).rposition(|request| request.handle != 0);
        self.recent_count = used.map_or(0, |last| last + 1);
    }

    #[inline(always)]
    fn take_recent(&mut self, handle: u64) -> Option<Active> {
        let recent = self.recent.get_mut(..self.recent_count).filter(|_| handle != 0)?;
        let index = recent.iter().position(|request| request.handle == handle)?;
        let active = recent[index].active();
        recent[index].handle = 0;
        if index + 1 == recent.len() {
            self.trim_list();
        }
        Some(active)
    }

    #[inline(always)]
    fn take_from_table(&mut self, handle: u64) -> Option<Active> {
        let place = self.place(handle)?;
        let queue = self.queues.get_mut(place)?;
        let (request, next) = self.active.get_mut(queue.first as usize)?;
        let free = self.first_free.replace(queue.first).unwrap_or(NONE);
        queue.first = std::mem::replace(next, free);
        self.table_count -= 1;
        Some(std::mem::take(request))
    }

    /// Notes that the program has asked to cancel the request behind `handle`. `unseen` is as in [`Self::activate`].
    pub fn cancel(&mut self, handle: u64, unseen: impl FnMut(&Active)) -> Option<()> {
        self.move_to_table(unseen);
        let first = self.queues.get(self.place(handle)?)?.first;
        self.active.get_mut(first as usize).map(|(request, _)| request.is_cancelling = true)
    }

    /// Calls went unseen, so any handle may have been freed and used again.
    #[cold]
    pub fn forget_active(&mut self) {
        *self = Self { is_serial: self.is_serial, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(id: u32) -> Active {
        Active { ids: [id, 0], ..Active::default() }
    }

    impl Requests {
        /// The ids of the request that has ended unseen.
        fn start(&mut self, handle: u64, mut request: Active) -> Option<[u32; 2]> {
            let mut ids = None;
            self.activate(handle, &mut request, |unseen| ids = Some(unseen.ids));
            ids
        }

        fn take(&mut self, handle: u64) -> Option<[u32; 2]> {
            let mut ids = None;
            self.finish(handle, |ended| ids = Some(ended.ids));
            ids
        }
    }

    #[test]
    fn requests_that_share_a_handle_complete_in_order_among_many_others() {
        let mut requests = Requests::default();
        let handle = |id: u32| if id.is_multiple_of(3) { 8 } else { u64::from(id) * 64 };
        for round in 0..3 {
            let ids = round * 5000 + 1..(round + 1) * 5000;
            assert!(ids.clone().all(|id| requests.start(handle(id), send(id)).is_none()));
            assert!(ids.clone().all(|id| requests.take(handle(id)).unwrap()[0] == id));
            assert!(requests.take(8).is_none() && requests.active.len() < 5000);
        }
    }

    #[test]
    fn requests_end_in_any_order_in_the_list_and_beyond_it() {
        for count in 1..=2 * RECENT as u32 {
            let mut requests = Requests { is_serial: true, ..Requests::default() };
            assert!(requests.start(8, send(1000)).is_none());
            for stride in [1, 37, 41] {
                assert!((1..=count).all(|id| requests.start(u64::from(id) * 64, send(id)).is_none()));
                for id in (0..count).map(|index| index * stride % count + 1) {
                    let handle = u64::from(id) * 64;
                    assert_eq!((requests.take(handle), requests.take(handle)), (Some([id, 0]), None));
                }
            }
            assert_eq!(requests.table_count, usize::from(count as usize >= RECENT));
            assert_eq!(requests.take(8), Some([1000, 0]));
            assert_eq!((requests.recent_count, requests.table_count), (0, 0));
            assert_eq!(requests.list_has_room(), (count as usize) < RECENT);
            assert!(
                requests.start(8, send(1)).is_none()
                    && requests.take(8).is_some()
                    && requests.list_has_room()
            );
        }
    }

    #[test]
    fn several_requests_end_at_once_until_one_is_refused() {
        let (mut requests, mut ended) = (Requests::default(), Vec::new());
        for (handle, id) in [(8, 1), (64, 2), (8, 3), (128, 4), (8, 5)] {
            assert!(requests.start(handle, send(id)).is_none());
        }
        let mut finish = |handles: &[u64], refused: u32| {
            requests.try_finish_all(handles.iter().copied(), |request, place| {
                (request.ids[0] != refused).then(|| ended.push((request.ids[0], place)))
            })
        };
        assert_eq!(finish(&[64, 0, 8, 999, 8, 128], 3), Err(4));
        assert_eq!(finish(&[128, 8, 8], 0), Ok(()));
        assert_eq!(ended, [(2, 0), (1, 2), (4, 0), (3, 1), (5, 2)]);
        assert_eq!(requests.recent_count, 0);
    }

    #[test]
    fn a_request_in_the_list_can_be_cancelled() {
        let (mut requests, mut cancelling) = (Requests::default(), Vec::new());
        assert!([1, 2].into_iter().all(|id| requests.start(u64::from(id) * 64, send(id)).is_none()));
        requests.cancel(128, |_| panic!("none has ended"));
        for handle in [64, 128] {
            requests.finish(handle, |ended| cancelling.push((ended.ids[0], ended.is_cancelling)));
        }
        assert_eq!(cancelling, [(1, false), (2, true)]);
    }

    #[test]
    fn a_receive_whose_handle_comes_again_has_ended_unseen() {
        let mut requests = Requests { is_serial: true, ..Requests::default() };
        let receive =
            Active { ids: [0, 1], receive: Some(Receive { peer: 0, tag: 0, comm: None }), ..send(0) };
        assert!(requests.start(64, receive).is_none());
        assert_eq!(requests.start(64, send(2)).unwrap(), [0, 1]);
        assert_eq!((requests.take(64).unwrap(), requests.take(64).is_none()), ([2, 0], true));
    }
}
