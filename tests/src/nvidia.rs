//! NVIDIA's own headers and libraries, which `cargo xtask test` installs from PyPI.

use std::path::PathBuf;

use crate::target_dir;

/// The wheels of one release of CUDA.
#[derive(Clone, Copy, Debug)]
pub struct Cuda {
    /// As in `libcupti.so.12`.
    pub release: &'static str,
    /// Their names and versions, for pip.
    pub wheels: &'static str,
    /// The folders under `nvidia` that they fill. CUPTI's is first.
    parts: &'static [&'static str],
}

impl Cuda {
    /// The one with NVTX, for C and for Python.
    pub const LATEST: Self = Self {
        release: "13",
        wheels: "nvidia-cuda-cupti==13.0.85 nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88 \
                 nvidia-nvtx==13.0.85 nvtx==0.2.17",
        parts: &["cu13"],
    };

    /// Oldest first.
    pub const ALL: [Self; 3] = [
        Self {
            release: "11.8",
            wheels: "nvidia-cuda-cupti-cu11==11.8.87 nvidia-cuda-runtime-cu11==11.8.89 nvidia-cuda-crt==13.0.88",
            parts: &["cuda_cupti", "cuda_runtime", "cu13"],
        },
        Self {
            release: "12",
            wheels: "nvidia-cuda-cupti-cu12==12.9.79 nvidia-cuda-runtime-cu12==12.9.79 nvidia-cuda-crt==13.0.88",
            parts: &["cuda_cupti", "cuda_runtime", "cu13"],
        },
        Self::LATEST,
    ];

    /// Where they are installed.
    pub fn folder(self) -> PathBuf {
        target_dir().join("nvidia").join(self.release)
    }

    /// A compiler's flags for their headers.
    pub fn include_flags(self) -> impl Iterator<Item = String> {
        self.parts
            .iter()
            .map(move |part| format!("-isystem{}/nvidia/{part}/include", self.folder().display()))
    }

    /// The real `libcupti`.
    pub fn cupti(self) -> PathBuf {
        self.folder().join(format!("nvidia/{}/lib/libcupti.so.{}", self.parts[0], self.release))
    }
}
