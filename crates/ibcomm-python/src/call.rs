//! Reads a call's arguments.

use ibcomm::Op;
use ibcomm::internal::untyped::{Arrays, Counts, Operation, Task};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::array::{Array, Element, Export, Place};
use crate::error::{Failure, Result};

pub type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A call whose arguments the binding has accepted. The library checks their lengths.
pub struct Call {
    task: Task<'static>,
    /// In the library's elements: those of each part, or those sent and those received.
    counts: [Option<Vec<usize>>; 2],
    element: Element,
    /// The input and the output.
    places: [Place; 2],
    /// They keep those places valid, and must be dropped with the GIL.
    pub exports: [Option<Export>; 2],
}

/// A task that counts as the call `name` would, had it not been refused.
pub fn stand_in_for(name: &str) -> Task<'static> {
    match name {
        "send" | "recv" | "sendrecv" => Task::messages(None, None),
        _ => Task::even(Operation::Refused),
    }
}

impl Call {
    /// After the input and the output come the op, the root and the counts, or the peers and the
    /// tag, as far as the call has them. With no output, a call is in place.
    pub fn read(name: &str, arguments: [Argument<'_, '_>; 5], rank: usize) -> Result<Self> {
        use Operation::*;
        let [input, output, first, second, third] = arguments;
        let root = |argument| number("the root", argument);
        let end = |what, peer, tag| {
            Ok::<_, Failure>(Some((number(what, peer)?, number("the tag", tag)?)))
        };
        let (to, from) = ("the destination", "the source");
        let (task, counts) = match name {
            "allreduce" => (Task::even(Allreduce(op(first)?)), [None, None]),
            "reduce" => (Task::even(Reduce(op(first)?, root(second)?)), [None, None]),
            "reduce_scatter" => (Task::even(ReduceScatter(op(first)?)), [second, None]),
            "broadcast" => (Task::even(Broadcast(root(first)?)), [None, None]),
            "allgather" => (Task::even(Allgather), [first, None]),
            "alltoall" if first.is_some() != second.is_some() => {
                return Err(Failure::invalid("send_counts and recv_counts go together"));
            }
            "alltoall" => (Task::even(Alltoall), [first, second]),
            "gather" => (Task::even(Gather(root(first)?)), [second, None]),
            "scatter" => (Task::even(Scatter(root(first)?)), [second, None]),
            "barrier" => (Task::even(Barrier), [None, None]),
            "send" => (Task::messages(end(to, first, second)?, None), [None, None]),
            "recv" => (Task::messages(None, end(from, first, second)?), [None, None]),
            "sendrecv" => {
                (Task::messages(end(to, first, third)?, end(from, second, third)?), [None, None])
            }
            _ => return Err(Failure::invalid(format_args!("there is no call {name:?}"))),
        };
        let (element, places, exports) = operands(task, [input, output], rank)?;
        let counts = [read_counts(counts[0], element)?, read_counts(counts[1], element)?];
        Ok(Self { task: fit_op(task, element)?, counts, element, places, exports })
    }

    #[inline]
    pub fn task(&self) -> Task<'_> {
        match (self.task, &self.counts) {
            (Task::Collective(operation, _), [Some(sent), Some(received)]) => {
                Task::Collective(operation, Counts::Pairs(sent, received))
            }
            (Task::Collective(operation, _), [Some(counts), None]) => {
                Task::Collective(operation, Counts::Uneven(counts))
            }
            (task, _) => task,
        }
    }

    /// # Safety
    ///
    /// The exports must live while the result is in use.
    #[inline]
    pub unsafe fn arrays(&self) -> Arrays {
        // SAFETY: the same contract.
        unsafe { Place::arrays(self.element.data_type(), &self.places) }
    }
}

#[inline]
fn operands(
    task: Task<'_>,
    arguments: [Argument<'_, '_>; 2],
    rank: usize,
) -> Result<(Element, [Place; 2], [Option<Export>; 2])> {
    let is_written = writes_output(task, rank, arguments[1].is_none());
    let alone = |argument| {
        let Array { element, place, export } = Array::read("the data", argument, is_written, None)?;
        Ok((element, [place.clone(), place], [Some(export), None]))
    };
    match (task, arguments) {
        (Task::Collective(Operation::Barrier, _), _) => {
            Ok((Element::BYTE, [Place::NOWHERE; 2], [None, None]))
        }
        (_, [Some(input), Some(output)]) => {
            let input = Array::read("the input", input, false, None)?;
            let output = Array::read("the output", output, is_written, input.place.stream())?;
            let element = input.shared_element(&output)?;
            Ok((element, [input.place, output.place], [Some(input.export), Some(output.export)]))
        }
        (_, [Some(data), None]) => alone(data),
        (Task::Collective(Operation::Scatter(root), _), [None, Some(part)]) if root != rank => {
            alone(part)
        }
        (_, [None, _]) => Err(Failure::invalid("the input is None")),
    }
}

fn writes_output(task: Task<'_>, rank: usize, is_in_place: bool) -> bool {
    use Operation::*;
    match task {
        Task::Collective(Reduce(_, root) | Gather(root), _) => root == rank,
        Task::Collective(Broadcast(root), _) => root != rank,
        Task::Collective(Scatter(root), _) => root != rank || !is_in_place,
        Task::Collective(..) => true,
        Task::Messages { from, .. } => from.is_some(),
    }
}

fn fit_op(task: Task<'static>, element: Element) -> Result<Task<'static>> {
    use Operation::*;
    Ok(Task::even(match task {
        Task::Collective(Allreduce(op), _) => Allreduce(element.op_for(op)?),
        Task::Collective(Reduce(op, root), _) => Reduce(element.op_for(op)?, root),
        Task::Collective(ReduceScatter(op), _) => ReduceScatter(element.op_for(op)?),
        _ => return Ok(task),
    }))
}

#[inline]
fn op(argument: Argument<'_, '_>) -> Result<Op> {
    match argument.and_then(|it| it.cast::<PyString>().ok()?.to_str().ok()) {
        Some("sum") => Ok(Op::Sum),
        Some(name) => name.parse().map_err(Failure::invalid),
        None => Err(Failure::invalid("the op must be a name, such as \"sum\"")),
    }
}

pub fn number<T: TryFrom<u64>>(what: &str, argument: Argument<'_, '_>) -> Result<T> {
    let argument = argument.ok_or_else(|| Failure::invalid(format_args!("{what} is None")))?;
    let number: u64 =
        argument.extract().map_err(|error| Failure::because(argument.py(), what, error))?;
    number.try_into().map_err(|_| Failure::invalid(format_args!("{what}, {number}, is too large")))
}

#[inline]
fn read_counts(argument: Argument<'_, '_>, element: Element) -> Result<Option<Vec<usize>>> {
    let Some(counts) = argument else { return Ok(None) };
    let refused = |error| Failure::because(counts.py(), "the counts", error);
    let scaled = |count: PyResult<Bound<'_, PyAny>>| {
        let count: usize = number("a count", Some(&count.map_err(refused)?))?;
        Ok(count.saturating_mul(element.parts()))
    };
    counts.try_iter().map_err(refused)?.map(scaled).collect::<Result<_>>().map(Some)
}
