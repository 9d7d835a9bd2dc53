//! The functions of CUPTI that weft calls, and what its callbacks are given.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};

use super::activity::{self, Activity};

/// A `CUptiResult`. 0 is success.
pub type Code = u32;
/// The result of subscribing while another tool has.
pub const MULTIPLE_SUBSCRIBERS: Code = 39;
/// The `CUpti_CallbackDomain`s of the driver's calls and of the runtime's.
pub const DOMAINS: [u32; 2] = [1, 2];
/// No release has this many callback ids in a domain.
pub const MAX_CALLBACK_ID: u32 = 2048;
/// The functions by which a program starts to use CUPTI itself.
pub const CLAIMS: [&str; 3] = ["cuptiSubscribe", "cuptiSubscribe_v2", "cuptiActivityRegisterCallbacks"];

type RequestBuffer = unsafe extern "C" fn(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize);
type CompleteBuffer =
    unsafe extern "C" fn(context: *mut c_void, stream: u32, buffer: *mut u8, size: usize, valid: usize);

macro_rules! functions {
    ($($field:ident = $symbol:literal ($($parameter:ty),*);)*) => {
        /// One copy of the library.
        #[derive(Clone, Copy)]
        pub struct Cupti {
            $(pub(super) $field: unsafe extern "C" fn($($parameter),*) -> Code,)*
        }

        impl Cupti {
            /// `None` if `address_of` lacks one of its functions.
            ///
            /// # Safety
            /// Each address is that of CUPTI's function of that name, in a library that stays loaded.
            pub unsafe fn new(address_of: impl Fn(&str) -> Option<usize>) -> Option<Self> {
                // SAFETY: the caller's contract.
                Some(unsafe { Self {
                    $($field: std::mem::transmute::<usize, unsafe extern "C" fn($($parameter),*) -> Code>(address_of($symbol)?),)*
                } })
            }
        }
    };
}

functions! {
    get_version = "cuptiGetVersion" (*mut u32);
    get_timestamp = "cuptiGetTimestamp" (*mut u64);
    get_callback_name = "cuptiGetCallbackName" (u32, u32, *mut *const c_char);
    subscribe = "cuptiSubscribe" (*mut usize, usize, *mut c_void);
    unsubscribe = "cuptiUnsubscribe" (usize);
    enable_callback = "cuptiEnableCallback" (u32, usize, u32, u32);
    register_callbacks = "cuptiActivityRegisterCallbacks" (RequestBuffer, CompleteBuffer);
    enable = "cuptiActivityEnable" (u32);
    disable = "cuptiActivityDisable" (u32);
    flush_all = "cuptiActivityFlushAll" (u32);
    get_next_record = "cuptiActivityGetNextRecord" (*mut u8, usize, *mut *mut u8);
    get_dropped = "cuptiActivityGetNumDroppedRecords" (*mut c_void, u32, *mut usize);
    finalize = "cuptiFinalize" ();
}

impl Cupti {
    /// Its `CUPTI_API_VERSION`, or 0.
    pub fn version(&self) -> u32 {
        let mut version = 0;
        // SAFETY: it is writable.
        unsafe { (self.get_version)(&mut version) };
        version
    }

    /// The function of a callback id, without the suffixes of its versions.
    pub fn function_of(&self, domain: u32, id: u32) -> Option<&'static str> {
        let mut name = null();
        // SAFETY: it is writable, and then null or a constant C string.
        let name = unsafe {
            ((self.get_callback_name)(domain, id, &mut name) == 0 && !name.is_null())
                .then(|| CStr::from_ptr(name))?
        };
        name.to_str().ok()?.trim_start_matches('_').split('_').next()
    }

    /// The records in `buffer`.
    ///
    /// # Safety
    /// It is the valid part of a buffer that CUPTI has completed.
    pub unsafe fn activities<'a>(&self, buffer: &'a mut [u8]) -> impl Iterator<Item = Activity<'a>> {
        let (next, mut record) = (self.get_next_record, null_mut());
        // SAFETY: the caller's contract. The record is the last one that was given, or null at first.
        let step =
            move || unsafe { (next(buffer.as_mut_ptr(), buffer.len(), &mut record) == 0).then_some(record) };
        // SAFETY: CUPTI has found a record there.
        std::iter::from_fn(step).filter_map(|record| unsafe { activity::read(record) })
    }
}

/// A `CUpti_CallbackData`, which describes a call as it begins and again as it returns.
#[repr(C)]
pub struct CallbackData {
    /// 0 at the call's entry, and 1 at its exit.
    pub site: u32,
    _function_name: usize,
    _parameters: usize,
    /// At the exit, the call's error code.
    pub result: *const i32,
    _symbol_name: usize,
    _context: usize,
    _context_id: u32,
    _correlation_data: usize,
    /// The id that the call's activity records have. A runtime's call shares it with the driver's calls inside it.
    pub correlation: u32,
}
