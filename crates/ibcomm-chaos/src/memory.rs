//! The kinds of memory, and every form of every call on each.

use std::ops::{Deref, DerefMut};

use ibcomm::{Buffer, Communicator, OwnedBuffer, RequestError, Result};

use crate::model::{Side, Value, difference, poison};
use crate::script::Kind::*;

/// Elements of poison on either side of a host array.
const GUARD: usize = 5;

#[derive(Clone, Copy, Debug)]
pub enum Form {
    Blocking,
    Scoped,
    Owning,
}

pub trait Place: Clone + 'static {
    type Array<T: Value>: 'static;

    fn make<T: Value>(&self, comm: &Communicator, values: &[T]) -> Result<Self::Array<T>>;
    fn write<T: Value>(&self, array: &mut Self::Array<T>, values: &[T]) -> Result<()>;
    /// Its elements, or what is wrong around them.
    fn read<T: Value>(&self, array: &Self::Array<T>) -> Result<Vec<T>, String>;

    /// Makes the calls, with an input and an output for each. `meanwhile` runs while non-blocking
    /// ones are outstanding.
    fn call<T: Value>(
        &self,
        comm: &mut Communicator,
        form: Form,
        sides: &[Side<T>],
        arrays: &mut Vec<[Self::Array<T>; 2]>,
        meanwhile: &dyn Fn(),
    ) -> Result<()>;
}

/// Gives `$form` the names and arguments of the call that `$side` describes.
#[rustfmt::skip]
macro_rules! dispatch {
    ($form:ident $on:tt $side:ident) => {{
        let crate::script::Call { kind, is_uneven, op, root, tag, .. } = $side.call;
        let (rank, size, counts) = ($side.rank, $side.size, &$side.counts);
        match (kind, is_uneven, $side.in_place) {
            (Allreduce, _, false) => $form!($on two allreduce start_allreduce(op)),
            (Allreduce, _, true) => $form!($on one allreduce_in_place start_allreduce_in_place(op)),
            (Reduce, _, false) => $form!($on two reduce start_reduce(op, root)),
            (Reduce, _, true) => $form!($on one reduce_in_place start_reduce_in_place(op, root)),
            (ReduceScatter, false, false) => $form!($on two reduce_scatter start_reduce_scatter(op)),
            (ReduceScatter, false, true) =>
                $form!($on one reduce_scatter_in_place start_reduce_scatter_in_place(op)),
            (ReduceScatter, true, false) =>
                $form!($on two reduce_scatter_uneven start_reduce_scatter_uneven(counts, op)),
            (ReduceScatter, true, true) => $form!($on one
                reduce_scatter_uneven_in_place start_reduce_scatter_uneven_in_place(counts, op)),
            (Allgather, false, false) => $form!($on two allgather start_allgather()),
            (Allgather, false, true) => $form!($on one allgather_in_place start_allgather_in_place()),
            (Allgather, true, false) => $form!($on two allgather_uneven start_allgather_uneven(counts)),
            (Allgather, true, true) =>
                $form!($on one allgather_uneven_in_place start_allgather_uneven_in_place(counts)),
            (Alltoall, false, false) => $form!($on two alltoall start_alltoall()),
            (Alltoall, false, true) => $form!($on one alltoall_in_place start_alltoall_in_place()),
            (Alltoall, true, _) =>
                $form!($on two alltoall_uneven start_alltoall_uneven(counts, &$side.recv_counts)),
            (Gather, false, false) => $form!($on two gather start_gather(root)),
            (Gather, false, true) => $form!($on one gather_in_place start_gather_in_place(root)),
            (Gather, true, false) => $form!($on two gather_uneven start_gather_uneven(counts, root)),
            (Gather, true, true) =>
                $form!($on one gather_uneven_in_place start_gather_uneven_in_place(counts, root)),
            (Scatter, false, false) => $form!($on two scatter start_scatter(root)),
            (Scatter, false, true) => $form!($on one scatter_in_place start_scatter_in_place(root)),
            (Scatter, true, false) => $form!($on two scatter_uneven start_scatter_uneven(counts, root)),
            (Scatter, true, true) =>
                $form!($on one scatter_uneven_in_place start_scatter_uneven_in_place(counts, root)),
            (Broadcast, ..) => $form!($on one broadcast start_broadcast(root)),
            (Shift, ..) => $form!($on two sendrecv_tagged
                start_sendrecv_tagged((rank + root) % size, (rank + size - root) % size, tag)),
            (Message(distance), ..) if rank == root =>
                $form!($on one send_tagged start_send_tagged((root + distance) % size, tag)),
            (Message(_), ..) => $form!($on one recv_tagged start_recv_tagged(root, tag)),
        }
    }};
}

macro_rules! blocking {
    ([$on:expr, $input:ident, $output:ident] two $name:ident $start:ident($($rest:expr),*)) => {
        $on.$name(&*$input, $output, $($rest),*)
    };
    ([$on:expr, $input:ident, $output:ident] one $name:ident $start:ident($($rest:expr),*)) => {
        $on.$name($output, $($rest),*)
    };
}

macro_rules! scoped {
    ($on:tt $arrays:ident $name:ident $start:ident $rest:tt) => {
        blocking!($on $arrays $start $start $rest)
    };
}

/// Waits for a request, and gives its arrays back.
type Wait<'a, A> = Box<dyn FnOnce() -> ([A; 2], Result<()>) + 'a>;

macro_rules! owning {
    ([$on:expr, $input:ident, $output:ident] two $name:ident $start:ident($($rest:expr),*)) => {{
        let started = $on.$start($input, $output, $($rest),*);
        Box::new(move || {
            let (arrays, outcome) = given_back(started.and_then(|request| request.wait()));
            (arrays.into(), outcome)
        }) as Wait<Self::Array<T>>
    }};
    ([$on:expr, $input:ident, $output:ident] one $name:ident $start:ident($($rest:expr),*)) => {{
        let started = $on.$start($output, $($rest),*);
        Box::new(move || {
            let (data, outcome) = given_back(started.and_then(|request| request.wait()));
            ([$input, data], outcome)
        }) as Wait<Self::Array<T>>
    }};
}

fn given_back<B>(outcome: Result<B, RequestError<B>>) -> (B, Result<()>) {
    outcome.map_or_else(|failed| (failed.buffers, Err(failed.error)), |arrays| (arrays, Ok(())))
}

/// [`Place::call`], which differs only in how it gets from a communicator or a scope to the calls.
macro_rules! every_form {
    (|$place:ident, $caller:ident| $on:expr) => {
        fn call<T: Value>(
            &self,
            $caller: &mut Communicator,
            form: Form,
            sides: &[Side<T>],
            arrays: &mut Vec<[Self::Array<T>; 2]>,
            meanwhile: &dyn Fn(),
        ) -> Result<()> {
            let $place = self;
            match form {
                Form::Blocking => sides.iter().zip(arrays).try_for_each(|(side, [input, output])| {
                    dispatch!(blocking [$on, input, output] side)
                }),
                Form::Scoped => {
                    let calls = sides.iter().zip(arrays);
                    $caller.scope(|$caller| {
                        for (side, [input, output]) in calls {
                            drop(dispatch!(scoped [$on, input, output] side)?);
                        }
                        meanwhile();
                        Ok(())
                    })
                }
                Form::Owning => {
                    let mut waits = Vec::new();
                    for (side, [input, output]) in sides.iter().zip(arrays.drain(..)) {
                        waits.push(dispatch!(owning [$on, input, output] side));
                    }
                    meanwhile();
                    let mut first_error = Ok(());
                    for (pair, outcome) in waits.into_iter().map(|wait| wait()) {
                        arrays.push(pair);
                        first_error = first_error.and(outcome);
                    }
                    first_error
                }
            }
        }
    };
}

#[derive(Clone, Copy, Debug)]
pub enum Host {
    Heap,
    Pool,
}

/// It derefs to the elements between its guards.
pub enum Guarded<T: Value> {
    Heap(Vec<T>),
    Pool(Buffer<T>),
}

impl<T: Value> Guarded<T> {
    fn whole(&self) -> &[T] {
        match self {
            Self::Heap(whole) => whole,
            Self::Pool(whole) => whole,
        }
    }
}

impl<T: Value> Deref for Guarded<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.whole()[GUARD..self.whole().len() - GUARD]
    }
}

impl<T: Value> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let inside = GUARD..self.whole().len() - GUARD;
        match self {
            Self::Heap(whole) => &mut whole[inside],
            Self::Pool(whole) => &mut whole[inside],
        }
    }
}

// SAFETY: the elements are part of a `Vec` or a `Buffer`, which are owned buffers themselves.
unsafe impl<T: Value> OwnedBuffer for Guarded<T> {
    type Element = T;

    fn elements(&mut self) -> &mut [T] {
        self
    }
}

impl Place for Host {
    type Array<T: Value> = Guarded<T>;

    fn make<T: Value>(&self, comm: &Communicator, values: &[T]) -> Result<Guarded<T>> {
        let whole = [&poison(GUARD), values, &poison(GUARD)].concat();
        Ok(match self {
            Self::Heap => Guarded::Heap(whole),
            Self::Pool => {
                let mut buffer = comm.alloc(whole.len())?;
                buffer.copy_from_slice(&whole);
                Guarded::Pool(buffer)
            }
        })
    }

    fn write<T: Value>(&self, array: &mut Guarded<T>, values: &[T]) -> Result<()> {
        array.copy_from_slice(values);
        Ok(())
    }

    fn read<T: Value>(&self, array: &Guarded<T>) -> Result<Vec<T>, String> {
        let guards = [&array.whole()[..GUARD], &array.whole()[GUARD + array.len()..]].concat();
        let overrun = difference("the memory around an array", &guards, &poison(2 * GUARD));
        overrun.map_or_else(|| Ok(array.to_vec()), Err)
    }

    every_form!(|_host, caller| caller);
}

/// The sessions of all devices have the same methods, but share no trait.
#[cfg(any(feature = "cuda", feature = "opencl"))]
macro_rules! device {
    ($api:ident) => {
        impl Place for std::rc::Rc<ibcomm::$api::Session> {
            type Array<T: Value> = ibcomm::$api::Memory<T>;

            fn make<T: Value>(&self, _: &Communicator, values: &[T]) -> Result<Self::Array<T>> {
                let mut array = self.alloc(values.len())?;
                self.write(&mut array, values).map(|()| array)
            }

            fn write<T: Value>(&self, array: &mut Self::Array<T>, values: &[T]) -> Result<()> {
                Ok(self.upload(array, values)?)
            }

            fn read<T: Value>(&self, array: &Self::Array<T>) -> Result<Vec<T>, String> {
                let mut values = poison(array.len());
                self.download(array, &mut values).map_err(|error| error.to_string())?;
                Ok(values)
            }

            every_form!(|session, caller| caller.on(session.stream()));
        }
    };
}

#[cfg(feature = "cuda")]
device!(cuda);
#[cfg(feature = "opencl")]
device!(opencl);
