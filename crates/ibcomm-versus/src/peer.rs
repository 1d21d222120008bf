//! The MPI library, through `shim.c`.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use bytemuck::Pod;
use ibcomm::{Bootstrap, BootstrapError};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::shape::{Collective, Shape};

type Exchange<T> = unsafe extern "C" fn(*const T, *mut T, c_int);

/// A rank's end of `MPI_COMM_WORLD`.
#[derive(Clone, Copy)]
pub struct Peer {
    pub rank: usize,
    pub size: usize,
    /// How the library names itself.
    pub version: &'static str,
    pub barrier: extern "C" fn(),
    pub finish: extern "C" fn(),
    /// How many collectives have reached UCC.
    pub ucc_posts: extern "C" fn() -> c_long,
    allreduce: Exchange<f32>,
    broadcast: unsafe extern "C" fn(*mut f32, c_int, c_int),
    reduce_scatter: Exchange<f32>,
    allgather: Exchange<f32>,
    alltoall: Exchange<f32>,
    gather_bytes: Exchange<u8>,
    drop_in: (extern "C" fn(), Exchange<f32>),
}

impl Peer {
    /// Loads the shim, and initialises MPI.
    pub fn start(shim: &Path) -> Result<Self> {
        type Start = unsafe extern "C" fn(&mut c_int, &mut c_int) -> *const c_char;
        // SAFETY: the types are those of `shim.c`, which stays loaded.
        unsafe {
            // An MPI's plug-ins look for it among the global symbols.
            let shim = Box::leak(Box::new(Library::open(Some(shim), RTLD_NOW | RTLD_GLOBAL)?));
            let (mut rank, mut size) = (0, 0);
            let version = shim.get::<Start>(b"peer_start")?(&mut rank, &mut size);
            Ok(Self {
                rank: rank as usize,
                size: size as usize,
                version: CStr::from_ptr(version).to_str()?.lines().next().unwrap_or_default(),
                barrier: *shim.get(b"peer_barrier")?,
                finish: *shim.get(b"peer_finish")?,
                ucc_posts: *shim.get(b"peer_ucc_posts")?,
                allreduce: *shim.get(b"peer_allreduce")?,
                broadcast: *shim.get(b"peer_broadcast")?,
                reduce_scatter: *shim.get(b"peer_reduce_scatter")?,
                allgather: *shim.get(b"peer_allgather")?,
                alltoall: *shim.get(b"peer_alltoall")?,
                gather_bytes: *shim.get(b"peer_gather_bytes")?,
                drop_in: (*shim.get(b"drop_in_barrier")?, *shim.get(b"drop_in_allreduce")?),
            })
        }
    }

    /// The same, with barriers and allreduces made as a program would make them.
    pub fn through_drop_in(self) -> Self {
        Self { barrier: self.drop_in.0, allreduce: self.drop_in.1, ..self }
    }

    #[inline]
    pub fn call(&self, shape: &Shape, input: &[f32], output: &mut [f32], root: usize) {
        assert!((input.len(), output.len()) == shape.lens && shape.ranks == self.size);
        let (input, output, part) = (input.as_ptr(), output.as_mut_ptr(), shape.part as c_int);
        // SAFETY: the buffers have the lengths that the collective needs.
        unsafe {
            match shape.collective {
                Collective::Allreduce => (self.allreduce)(input, output, part),
                Collective::Broadcast => (self.broadcast)(output, part, root as c_int),
                Collective::ReduceScatter => (self.reduce_scatter)(input, output, part),
                Collective::Allgather => (self.allgather)(input, output, part),
                Collective::Alltoall => (self.alltoall)(input, output, part),
            }
        }
    }

    /// Every rank's `own`, one after another. All have the same length.
    pub fn gather<T: Pod>(&self, own: &[T]) -> Vec<T> {
        let mut all = vec![T::zeroed(); own.len() * self.size];
        let bytes = size_of_val(own) as c_int;
        // SAFETY: there is room for every rank's bytes, and any bytes are a valid `T`.
        unsafe { (self.gather_bytes)(own.as_ptr().cast(), all.as_mut_ptr().cast(), bytes) };
        all
    }
}

impl Bootstrap for Peer {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    /// The launcher's time limit stands in for the deadline.
    fn allgather(
        &mut self,
        record: &[u8],
        _deadline: Option<Instant>,
        _waiting: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<u8>>, BootstrapError> {
        let lens = self.gather(&[record.len()]);
        let mut padded = record.to_vec();
        padded.resize(lens.iter().copied().fold(1, usize::max), 0);
        let all = self.gather(&padded);
        Ok(all.chunks(padded.len()).zip(lens).map(|(record, len)| record[..len].to_vec()).collect())
    }
}
