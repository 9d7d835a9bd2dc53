//! One value for each API. Its size follows from the schema.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::schema::Api;

include!(concat!(env!("OUT_DIR"), "/api_count.rs"));

/// A value for each [`Api`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerApi<T>([T; API_COUNT]);

impl<T> PerApi<T> {
    /// Each API with its value.
    pub fn iter(&self) -> impl Iterator<Item = (Api, &T)> {
        Api::all().zip(&self.0)
    }

    /// The values of the APIs that [drive devices](Api::drives_devices).
    pub fn of_devices(&self) -> impl Iterator<Item = &T> {
        self.iter().filter(|(api, _)| api.drives_devices()).map(|(_, value)| value)
    }
}

impl<T> Index<Api> for PerApi<T> {
    type Output = T;

    #[inline]
    fn index(&self, api: Api) -> &T {
        &self.0[api as usize]
    }
}

impl<T> IndexMut<Api> for PerApi<T> {
    #[inline]
    fn index_mut(&mut self, api: Api) -> &mut T {
        &mut self.0[api as usize]
    }
}

impl Api {
    /// Every API, in the order of their numbers.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..API_COUNT as i32).map(|number| Self::try_from(number).unwrap_or_default())
    }

    /// Whether it is a runtime that a parallel program calls, such as MPI.
    pub fn is_runtime(self) -> bool {
        !matches!(self, Self::Unknown | Self::Syscall) && !self.is_phase()
    }

    /// Whether its calls only give names to parts of the program's own code.
    #[inline]
    pub fn is_phase(self) -> bool {
        matches!(self, Self::User | Self::Range | Self::Operator)
    }

    /// Whether ranks communicate through it on their CPUs. The analysis treats all such APIs as MPI.
    #[inline]
    pub fn passes_messages(self) -> bool {
        matches!(self, Self::Mpi | Self::Gloo)
    }

    /// The API under which the time in its calls is added up.
    #[inline]
    pub fn account(self) -> Self {
        if self.passes_messages() { Self::Mpi } else { self }
    }

    /// Whether it puts commands on devices' queues. The analysis treats all such APIs as one.
    pub fn drives_devices(self) -> bool {
        match self {
            Self::Opencl | Self::Cuda | Self::Hip | Self::Nccl => true,
            Self::Unknown | Self::Mpi | Self::Gloo | Self::Openmp | Self::Syscall => false,
            Self::User | Self::Range | Self::Operator => false,
        }
    }
}
