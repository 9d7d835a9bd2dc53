//! Decides when recording costs a thread too much, and which source of that cost to take away for how long.
//!
//! Each thread runs up one debt for all that weft costs it, and pays it off at the budget's rate. What is least missed
//! goes at the smallest debt. A source goes from all processes at once, so that a window has both ends of its messages.

use rustc_hash::FxHashMap;
use weft_proto::Nanos;

use crate::probes::{Class, Group};

/// A thread may spend this much time's budget in advance, so that a burst is kept whole.
const ADVANCE: f64 = 3e9;
/// The same, before polls under uprobes are dropped.
const POLL_ADVANCE: f64 = 0.2e9;
/// The same, before short system calls are, unless most of them use files: those give the bytes by file.
const SYSCALL_ADVANCE: f64 = 0.2e9;
/// A source returns once this much time's budget is free again.
const WINDOW: f64 = 0.4e9;
/// What a thread owes beyond this much time's budget is forgiven, or one costly phase would thin the rest of the run.
const MAX_DEBT: f64 = 2.0 * ADVANCE;
/// Taking away a source that costs less than this part of the budget would gain nothing.
const NEGLIGIBLE: f64 = 0.2;
/// System calls that flood again this soon after their return stay away for twice as long as before, up to a limit.
const RELAPSE: Nanos = 1_000_000_000;
const MAX_ABSENCE: Nanos = 16_000_000_000;

/// Something that costs the traced threads time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cost {
    Uprobes(Class),
    Wrappers,
    Syscalls,
    Samples,
}

/// What to do with a source of cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Drop(Cost),
    Suspend(Cost),
    Resume(Cost),
}

#[derive(Default)]
struct Account {
    debt: f64,
    /// What each source has cost lately, beyond a negligible rate.
    recent: FxHashMap<Cost, f64>,
    /// The system calls that have used a file, less those that have not, since the debt began.
    file_lead: i64,
}

pub struct Ledger {
    share: f64,
    may_suspend_wrappers: bool,
    threads: FxHashMap<u32, Account>,
    /// Each with the time before which it does not return.
    suspended: Vec<(Cost, Nanos)>,
    /// When system calls last returned, and how long they had to stay away.
    syscalls: (Nanos, Nanos),
    settled: Nanos,
}

impl Ledger {
    /// A budget of `share` of each thread's time, from `now` on.
    pub fn new(share: f64, may_suspend_wrappers: bool, now: Nanos) -> Self {
        let (threads, suspended, syscalls) = Default::default();
        Self { share, may_suspend_wrappers, threads, suspended, syscalls, settled: now }
    }

    /// Charges the thread `tid`.
    pub fn charge(&mut self, tid: u32, cost: Cost, ns: f64) {
        let account = self.threads.entry(tid).or_default();
        account.debt += ns;
        *account.recent.entry(cost).or_default() += ns;
    }

    /// Notes whether a system call of the thread `tid` has used a file.
    pub fn count_syscall(&mut self, tid: u32, uses_file: bool) {
        self.threads.entry(tid).or_default().file_lead += if uses_file { 1 } else { -1 };
    }

    /// Closes the account `tid`, and lets system calls return as soon as the others allow.
    pub fn forgive_syscalls(&mut self, tid: u32) {
        self.threads.remove(&tid);
        self.syscalls = Default::default();
        self.suspended
            .iter_mut()
            .filter(|(cost, _)| *cost == Cost::Syscalls)
            .for_each(|(_, until)| *until = 0);
    }

    /// The debt at which `cost` is taken away, unless it never is.
    fn advance(&self, cost: Cost) -> Option<f64> {
        let advance = match cost {
            Cost::Uprobes(Class { group: Group::Structure, .. }) => return None,
            Cost::Wrappers if !self.may_suspend_wrappers => return None,
            Cost::Uprobes(Class { group: Group::Poll, .. }) => POLL_ADVANCE,
            Cost::Syscalls => SYSCALL_ADVANCE,
            Cost::Uprobes(_) | Cost::Wrappers | Cost::Samples => ADVANCE,
        };
        Some(advance * self.share)
    }

    /// The source that `account` can least afford, if it has to give one up.
    fn choose(&self, account: &Account) -> Option<Cost> {
        let is_due = |(cost, recent): &(&Cost, &f64)| {
            let is_away = self.suspended.iter().any(|(suspended, _)| suspended == *cost);
            let advance = match cost {
                Cost::Syscalls if account.file_lead > 0 => Some(ADVANCE * self.share),
                _ => self.advance(**cost),
            };
            !is_away && advance.is_some_and(|advance| account.debt > advance && **recent > advance / 4.0)
        };
        account.recent.iter().filter(is_due).max_by(|a, b| a.1.total_cmp(b.1)).map(|(cost, _)| *cost)
    }

    /// Credits the time up to `now`, and says what must change.
    pub fn settle(&mut self, now: Nanos) -> Vec<Order> {
        let credit = now.saturating_sub(std::mem::replace(&mut self.settled, now)) as f64 * self.share;
        self.threads.retain(|_, account| {
            account.debt = (account.debt - credit).min(MAX_DEBT * self.share);
            account.recent.values_mut().for_each(|recent| *recent = (*recent - credit * NEGLIGIBLE).max(0.0));
            account.debt > 0.0
        });
        let deepest = self.threads.values().map(|account| account.debt).fold(0.0, f64::max);
        let mut orders = Vec::new();
        for (cost, until) in std::mem::take(&mut self.suspended) {
            if now >= until
                && self
                    .advance(cost)
                    .is_some_and(|advance| deepest <= (advance - WINDOW * self.share).max(advance / 4.0))
            {
                orders.push(Order::Resume(cost));
                self.syscalls.0 = if cost == Cost::Syscalls { now } else { self.syscalls.0 };
            } else {
                self.suspended.push((cost, until));
            }
        }
        while let Some(cost) = self.threads.values().find_map(|account| self.choose(account)) {
            self.threads.values_mut().for_each(|account| _ = account.recent.remove(&cost));
            orders.push(self.take_away(cost, now));
        }
        orders
    }

    /// Takes `cost` away whatever the debts, unless it is away.
    pub fn shed(&mut self, cost: Cost, now: Nanos) -> Option<Order> {
        self.suspended.iter().all(|(suspended, _)| *suspended != cost).then(|| self.take_away(cost, now))
    }

    fn take_away(&mut self, cost: Cost, now: Nanos) -> Order {
        let (returned, absence) = &mut self.syscalls;
        let until = match cost {
            Cost::Uprobes(Class { group: Group::Poll, .. }) => return Order::Drop(cost),
            Cost::Syscalls => {
                *absence = if now.saturating_sub(*returned) < RELAPSE {
                    MAX_ABSENCE.min(*absence * 2)
                } else {
                    RELAPSE
                };
                now + *absence
            }
            _ => now,
        };
        self.suspended.push((cost, until));
        Order::Suspend(cost)
    }
}

#[cfg(test)]
mod tests {
    use weft_apis::Api;

    use super::*;

    const POLLS: Cost = Cost::Uprobes(Class { api: Some(Api::Mpi), group: Group::Poll });
    const SENDS: Cost = Cost::Uprobes(Class { api: Some(Api::Mpi), group: Group::Main });
    const ROUND: Nanos = 10_000_000;

    #[test]
    fn system_calls_that_are_forgiven_return_in_the_next_round() {
        let mut ledger = Ledger::new(0.05, false, RELAPSE);
        ledger.charge(0, Cost::Syscalls, 1e9);
        assert_eq!(ledger.settle(RELAPSE + ROUND), [Order::Suspend(Cost::Syscalls)]);
        assert_eq!(ledger.settle(RELAPSE + 2 * ROUND), []);
        ledger.forgive_syscalls(0);
        assert_eq!(ledger.settle(RELAPSE + 3 * ROUND), [Order::Resume(Cost::Syscalls)]);
    }

    /// Runs a thread for 100 s, in which each source that is on costs this share of its time.
    fn simulate(load: &[(Cost, f64)], may_suspend_wrappers: bool) -> (Vec<Order>, f64) {
        let (mut ledger, mut off, mut all) =
            (Ledger::new(0.05, may_suspend_wrappers, RELAPSE), Vec::new(), Vec::new());
        let mut spent = 0.0;
        for round in 1..=10_000 {
            for &(cost, share) in load.iter().filter(|(cost, _)| !off.contains(cost)) {
                ledger.charge(1, cost, ROUND as f64 * share);
                spent += share / 10_000.0;
            }
            for order in ledger.settle(RELAPSE + round * ROUND) {
                match order {
                    Order::Drop(cost) | Order::Suspend(cost) => off.push(cost),
                    Order::Resume(cost) => off.retain(|it| *it != cost),
                }
                all.push(order);
            }
        }
        (all, spent)
    }

    #[test]
    fn what_fits_the_budget_is_left_alone() {
        assert_eq!(simulate(&[(POLLS, 0.01), (SENDS, 0.02), (Cost::Syscalls, 0.015)], true).0, []);
    }

    #[test]
    fn polls_go_first_and_spare_the_rest() {
        assert_eq!(simulate(&[(POLLS, 0.8), (SENDS, 0.03)], true).0, [Order::Drop(POLLS)]);
    }

    #[test]
    fn hot_calls_of_either_lane_are_traced_in_windows_that_use_the_budget() {
        for cost in [SENDS, Cost::Wrappers] {
            let (orders, spent) = simulate(&[(cost, 0.9), (Cost::Samples, 0.002)], true);
            assert_eq!(orders[..3], [Order::Suspend(cost), Order::Resume(cost), Order::Suspend(cost)]);
            assert!(
                (0.048..0.052).contains(&spent) && !orders.contains(&Order::Suspend(Cost::Samples)),
                "{spent}"
            );
        }
    }

    #[test]
    fn a_lasting_flood_of_system_calls_comes_back_ever_more_seldom() {
        let (orders, spent) = simulate(&[(Cost::Syscalls, 0.6)], false);
        assert!((12..=24).contains(&orders.len()) && spent < 0.005, "{orders:?}, {spent}");
    }

    #[test]
    fn a_burst_of_calls_on_files_is_kept_where_one_of_other_calls_is_not() {
        for (uses_file, ms, orders) in [(false, 20, 1), (true, 20, 0), (true, 200, 1)] {
            let mut ledger = Ledger::new(0.05, false, 0);
            ledger.charge(1, Cost::Syscalls, f64::from(ms) * 1e6);
            ledger.count_syscall(1, uses_file);
            assert_eq!(ledger.settle(ROUND).len(), orders, "{uses_file}, {ms} ms");
        }
    }

    #[test]
    fn a_source_that_must_stay_takes_only_costly_ones_with_it() {
        assert_eq!(simulate(&[(Cost::Wrappers, 0.3), (Cost::Syscalls, 0.001)], false).0, []);
        assert_eq!(
            simulate(&[(Cost::Wrappers, 0.3), (Cost::Syscalls, 0.04)], false).0,
            [Order::Suspend(Cost::Syscalls)]
        );
    }
}
