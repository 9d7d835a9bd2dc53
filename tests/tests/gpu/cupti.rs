//! The reader of CUPTI's records, against NVIDIA's own headers and libraries.

use std::ffi::{CString, c_void};
use std::mem::offset_of;
use std::path::Path;

use weft_apis::Op;
use weft_gpu_bridge::cuda::cupti::{CallbackData, Cupti, DOMAINS, MAX_CALLBACK_ID, MULTIPLE_SUBSCRIBERS};
use weft_gpu_bridge::cuda::record::{Awaited, Command, Effect, Work};
use weft_tests::*;

/// Loads a library, and gives the addresses of its symbols.
fn load(path: &Path) -> impl Fn(&str) -> Option<usize> + use<> {
    let name = CString::new(path.to_str().unwrap()).unwrap();
    // SAFETY: the name is a C string.
    let library: *mut c_void = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "{} does not load; `cargo xtask test` installs it", path.display());
    move |name| {
        // SAFETY: the library stays loaded.
        let address = unsafe { libc::dlsym(library, CString::new(name).unwrap().as_ptr()) };
        (!address.is_null()).then_some(address as usize)
    }
}

fn real(cuda: Cuda) -> (Cupti, impl Fn(&str) -> Option<usize>) {
    let records = Workload::new("gpu/records.c").library("records.so").flags(cuda.include_flags()).build();
    // SAFETY: they are CUPTI's functions.
    (unsafe { Cupti::new(load(&cuda.cupti())) }.expect("every function that weft calls"), load(&records))
}

#[test]
fn each_release_steps_through_records_of_its_own_headers() {
    let ran =
        |work, bytes| Effect::Ran(Command { device: 2, stream: 7, start: 1000, end: 3000, work, bytes });
    let expected = [
        ran(Work::Kernel { name: 0, grid: [11, 12, 13], block: [21, 22, 23] }, None),
        ran(Work::Write { is_pageable: Some(true) }, Some(4096)),
        ran(Work::Read { is_pageable: Some(false) }, Some(4096)),
        ran(Work::Copy, Some(4096)),
        ran(Work::Fill, Some(4096)),
        Effect::RecordedEvent { event: 5, stream: 7 },
        Effect::Waited(Awaited::Event(5)),
        Effect::HeldStream { stream: 7, awaited: Awaited::Event(5) },
        Effect::Waited(Awaited::Stream(7)),
    ];
    for cuda in Cuda::ALL {
        let ((cupti, records), mut words) = (real(cuda), [0u64; 512]);
        // SAFETY: that is the signature of `fill`, and its records fit.
        let read = Vec::from_iter(unsafe {
            let fill =
                std::mem::transmute::<usize, extern "C" fn(*mut u8) -> usize>(records("fill").unwrap());
            let start = words.as_mut_ptr().cast();
            cupti.activities(std::slice::from_raw_parts_mut(start, fill(start)))
        });
        let seen = Vec::from_iter(read.iter().map(|it| (it.correlation, &it.effect)));
        assert_eq!(seen, Vec::from_iter((1..).zip(&expected)), "{}", cuda.release);
        assert_eq!(read[0].name, Some(c"saxpy"));
    }
}

#[test]
fn each_release_has_the_callbacks_that_weft_expects() {
    let mut unknown =
        Vec::from_iter(weft_apis::functions().iter().filter(|row| matches!(row.op, Op::Cuda(_))));
    for cuda in Cuda::ALL {
        let (cupti, records) = real(cuda);
        // SAFETY: that is the array's type.
        let [site, result, correlation, refusal, driver, runtime, ids, copy, launch, version] =
            unsafe { *(records("constants").unwrap() as *const [usize; 10]) }.map(|it| it as u32);
        let offsets = [
            offset_of!(CallbackData, site),
            offset_of!(CallbackData, result),
            offset_of!(CallbackData, correlation),
        ];
        assert_eq!(offsets.map(|it| it as u32), [site, result, correlation]);
        assert_eq!((MULTIPLE_SUBSCRIBERS, DOMAINS, cupti.version()), (refusal, [driver, runtime], version));
        assert!(ids < MAX_CALLBACK_ID);
        assert_eq!(cupti.function_of(driver, copy), Some("cuMemcpyHtoDAsync"));
        assert_eq!(cupti.function_of(runtime, launch), Some("cudaLaunchKernel"));
        for (domain, id) in DOMAINS.into_iter().flat_map(|domain| (1..ids).map(move |id| (domain, id))) {
            let name = cupti.function_of(domain, id);
            unknown.retain(|row| Some(row.name.as_str()) != name);
        }
    }
    assert_eq!(Vec::from_iter(unknown.iter().map(|row| &row.name)), [""; 0]);
}
