//! Finds CUPTI and CUDA's driver in the process, or CUPTI on the disk.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use weft_gpu_bridge::cuda::cupti::Cupti;

use crate::loaded::{self, Object};
use crate::slot;

/// Where CUPTI lies, from the folder of the runtime: in conda's and newer wheels' layout, in older wheels', and in a toolkit.
const BESIDE_RUNTIME: [&str; 4] =
    [".", "../../cuda_cupti/lib", "../extras/CUPTI/lib64", "../../../extras/CUPTI/lib64"];

fn object_with(symbol: &str) -> Option<Object> {
    loaded::all().into_iter().find(|object| object.defines(symbol))
}

/// The address of the driver's function `name`.
pub fn driver_function(name: &str) -> Option<usize> {
    object_with("cuInit")?.address_of(name)
}

/// Loads the library at `path`, for good.
fn open(path: PathBuf) -> bool {
    let flags = libc::RTLD_NOW | libc::RTLD_NODELETE;
    // SAFETY: the path is a C string. A failure's message is cleared, since the program did not cause it.
    CString::new(path.into_os_string().into_vec()).is_ok_and(|path| unsafe {
        !libc::dlopen(path.as_ptr(), flags).is_null() || libc::dlerror().is_null()
    })
}

/// The copy that the process has, or else the one of its runtime's release, or else a toolkit's.
pub fn cupti() -> Option<Cupti> {
    const MARKER: &str = "cuptiActivityGetNextRecord";
    if let Some(object) = object_with(MARKER) {
        open(object.path.into_owned().into());
    } else {
        let runtime =
            object_with("cudaMalloc").and_then(|object| Some(Path::new(&*object.path).parent()?.to_owned()));
        let beside = runtime.iter().flat_map(|folder| BESIDE_RUNTIME.map(|rest| folder.join(rest)));
        let toolkits =
            std::env::var_os("CUDA_HOME").map(PathBuf::from).into_iter().chain(["/usr/local/cuda".into()]);
        let in_toolkits =
            toolkits.flat_map(|home| ["lib64", "lib", "extras/CUPTI/lib64"].map(|rest| home.join(rest)));
        let names = ["libcupti.so", "libcupti.so.13", "libcupti.so.12", "libcupti.so.11.8"];
        // The empty folder leaves the search to the loader.
        let folders = beside.chain(in_toolkits).chain([PathBuf::new()]);
        folders.flat_map(|folder| names.map(|name| folder.join(name))).any(open);
    }
    let object = object_with(MARKER)?;
    // SAFETY: these are CUPTI's own functions, behind any wrappers, and it can no longer be unloaded.
    unsafe {
        Cupti::new(|name| {
            object.address_of(name).map(|address| slot::real_behind(address).unwrap_or(address))
        })
    }
}

/// Empty if the driver does not say.
pub fn device_name(ordinal: u32) -> String {
    type GetName = unsafe extern "C" fn(*mut c_char, i32, i32) -> i32;
    let mut name = [0u8; 256];
    if let Some(address) = driver_function("cuDeviceGetName") {
        // SAFETY: that is its signature, a device's handle is its ordinal, and the name has this room.
        unsafe {
            std::mem::transmute::<usize, GetName>(address)(name.as_mut_ptr().cast(), 255, ordinal as i32)
        };
    }
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into()
}
