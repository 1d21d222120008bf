//! Which of MPI's datatypes and operations ibcomm has.

use ibcomm::{DataType, Op};

use crate::mpi::{self, HEADER, Handle, Kind};

/// In the order of [`mpi::Header::ops`].
const OPS: [Op; 7] = [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];

/// An MPI datatype and operation, in ibcomm's terms.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub element: DataType,
    /// The elements in one of the datatype: two for a complex number.
    pub width: usize,
    pub op: Op,
}

pub struct Elements(Vec<(Handle, Kind, DataType)>);

impl Elements {
    /// Asks for each type's size, since Fortran's depend on how the MPI was built.
    ///
    /// # Safety
    /// This thread may call MPI.
    pub unsafe fn new() -> Self {
        let present = HEADER.datatypes().iter().filter(|it| it.handle != HEADER.datatype_null);
        let known = present.filter_map(|&mpi::Datatype { handle, kind }| {
            let mut size = 0;
            // SAFETY: the caller's promise, and the datatype is a predefined one.
            mpi::check(unsafe { mpi::PMPI_Type_size(handle, &mut size) }).ok()?;
            let element = match (kind, size) {
                (Kind::Signed, 1) => DataType::I8,
                (Kind::Signed, 2) => DataType::I16,
                (Kind::Signed, 4) => DataType::I32,
                (Kind::Signed, 8) => DataType::I64,
                (Kind::Unsigned | Kind::Bytes, 1) => DataType::U8,
                (Kind::Unsigned, 2) => DataType::U16,
                (Kind::Unsigned, 4) => DataType::U32,
                (Kind::Unsigned, 8) => DataType::U64,
                (Kind::Real, 4) | (Kind::Complex, 8) => DataType::F32,
                (Kind::Real, 8) | (Kind::Complex, 16) => DataType::F64,
                _ => return None,
            };
            Some((handle, kind, element))
        });
        Self(known.collect())
    }

    /// `None` if ibcomm lacks the pair, or if MPI does not allow it.
    #[inline]
    pub fn arithmetic(&self, datatype: Handle, op: Handle) -> Option<Arithmetic> {
        let op = OPS[HEADER.ops.iter().position(|&known| known == op)?];
        let &(_, kind, element) = self.0.iter().find(|known| known.0 == datatype)?;
        let is_bitwise = matches!(op, Op::And | Op::Or | Op::Xor);
        let is_allowed = match kind {
            Kind::Signed | Kind::Unsigned => true,
            Kind::Bytes => is_bitwise,
            Kind::Real => !is_bitwise,
            Kind::Complex => op == Op::Sum,
        };
        let width = if kind == Kind::Complex { 2 } else { 1 };
        is_allowed.then_some(Arithmetic { element, width, op })
    }
}
