//! Follows requests from their start to their completion, on whichever thread that is.

use std::sync::Arc;

use weft_wire::mpi::Collective;

use super::objects::Comm;

const NONE: u32 = u32::MAX;
/// With completions going unseen, requests would pile up.
const MAX_ACTIVE: usize = 1 << 22;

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

#[derive(Default)]
pub struct Requests {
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

    /// Notes that `handle` now stands for `request`, and takes what that owns. `unseen` gets a request whose end cannot
    /// be seen: an older one that must be over, or this one if there is no room for it.
    #[inline(always)]
    pub fn activate(
        &mut self,
        handle: u64,
        request: &mut Active,
        unseen: impl FnOnce(&Active),
    ) -> Option<()> {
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
        let place = self.place(handle)?;
        let queue = self.queues.get_mut(place)?;
        let (request, next) = self.active.get_mut(queue.first as usize)?;
        let free = self.first_free.replace(queue.first).unwrap_or(NONE);
        queue.first = std::mem::replace(next, free);
        ended(request);
        request.receive = None;
        Some(())
    }

    pub fn cancel(&mut self, handle: u64) -> Option<()> {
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
    fn a_receive_whose_handle_comes_again_has_ended_unseen() {
        let mut requests = Requests { is_serial: true, ..Requests::default() };
        let receive =
            Active { ids: [0, 1], receive: Some(Receive { peer: 0, tag: 0, comm: None }), ..send(0) };
        assert!(requests.start(64, receive).is_none());
        assert_eq!(requests.start(64, send(2)).unwrap(), [0, 1]);
        assert_eq!((requests.take(64).unwrap(), requests.take(64).is_none()), ([2, 0], true));
    }
}
