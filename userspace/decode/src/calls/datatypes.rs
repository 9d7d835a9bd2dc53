//! The sizes of a process's MPI datatypes.

use rustc_hash::FxHashMap;
use weft_apis::{Abi, Arg, Item, TypeOp};
use weft_proto::Bytes;

use super::mpi::{after, before, handles, new_handle, old_handle};
use super::{Call, Returned};

#[derive(Default)]
pub struct Datatypes {
    sizes: FxHashMap<u64, u64>,
}

impl Datatypes {
    pub fn set(&mut self, handle: u64, size: Option<u64>) {
        match size {
            Some(size) => self.sizes.insert(handle, size),
            None => self.sizes.remove(&handle),
        };
    }

    #[inline]
    fn size(&self, abi: Abi, handle: u64) -> Option<u64> {
        let handle = abi.handle(handle);
        abi.predefined_size(handle).or_else(|| self.sizes.get(&handle).copied())
    }

    /// The bytes in the call's `count` elements of `datatype`. With no count there is one element.
    #[inline]
    pub fn bytes(&self, abi: Abi, call: &Call, count: Arg, datatype: Arg) -> Bytes {
        let Some(datatype) = call.get(datatype) else { return Bytes::UNKNOWN };
        match call.get(count).map_or(Some(1), |count| elements(call, count)) {
            Some(0) => Bytes(0),
            count => count.and_then(|count| count.checked_mul(self.size(abi, datatype)?)).into(),
        }
    }

    /// The bytes that the array `counts` has for `rank`.
    pub fn bytes_for(&self, abi: Abi, call: &Call, counts: Arg, rank: usize) -> Option<u64> {
        let [one, each] = counts.datatypes();
        let listed = || handles(abi, before(call, each).get(rank * abi.size_of(Item::Handle)..)?).next();
        match count_at(call, before(call, counts), rank)? {
            0 => Some(0),
            count => count.checked_mul(self.size(abi, call.get(one).or_else(listed)?)?),
        }
    }

    /// Follows a call that succeeded.
    pub fn follow(&mut self, abi: Abi, op: TypeOp, call: &Call, returned: &Returned) {
        let old = call.get(Arg::Type).and_then(|handle| self.size(abi, handle));
        // An array that was cut short gives no size at all.
        let array = |position| {
            let values =
                (0..call.at(0) as u32).map(|index| count_at(call, call.memory(position), index as usize));
            values.collect::<Option<Vec<_>>>().map(Vec::into_iter)
        };
        let size = || match op {
            TypeOp::Product(factors) => {
                (0..factors).try_fold(old?, |size, i| size.checked_mul(elements(call, call.at(i.into()))?))
            }
            TypeOp::Indexed => old?.checked_mul(array(1)?.sum()),
            TypeOp::Subarray => array(2)?.try_fold(old?, u64::checked_mul),
            TypeOp::Struct => {
                let mut types = handles(abi, call.memory(3));
                array(1)?.try_fold(0u64, |sum, length| {
                    sum.checked_add(length.checked_mul(self.size(abi, types.next()?)?)?)
                })
            }
            _ => None,
        };
        let (handle, size) = match op {
            TypeOp::Commit => return,
            TypeOp::Free => (old_handle(abi, call), None),
            TypeOp::Size => match count_at(call, after(call, returned, Arg::Answer), 0) {
                Some(size) => (call.get(Arg::Type).map(|handle| abi.handle(handle)), Some(size)),
                None => return,
            },
            _ => (new_handle(abi, call, returned, Arg::NewHandle), size()),
        };
        if let Some(handle) = handle {
            self.set(handle, size);
        }
    }
}

/// The count at `index` of an array that `call` takes or fills.
fn count_at(call: &Call, array: &[u8], index: usize) -> Option<u64> {
    match call.row.large {
        true => i64::from_ne_bytes(*array.as_chunks().0.get(index)?).try_into().ok(),
        false => i32::from_ne_bytes(*array.as_chunks().0.get(index)?).try_into().ok(),
    }
}

#[inline]
fn elements(call: &Call, register: u64) -> Option<u64> {
    u64::try_from(if call.row.large { register as i64 } else { (register as i32).into() }).ok()
}
