//! Errors, on their way to becoming the package's exceptions.

use std::fmt::Display;

use ibcomm::ErrorKind;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

/// Why a call did not succeed. It can be made without the GIL.
pub enum Failure {
    Library(ibcomm::Error),
    /// The binding's own verdict on an argument.
    Refused(ErrorKind, String),
    /// What a signal handler or the application's own code raised.
    Raised(PyErr),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn invalid(why: impl Display) -> Self {
        Self::Refused(ErrorKind::InvalidArgument, why.to_string())
    }

    #[cold]
    pub fn unsupported(why: impl Display) -> Self {
        Self::Refused(ErrorKind::Unsupported, why.to_string())
    }

    /// A refusal, for an argument whose conversion raised `error`. A Ctrl-C stays one.
    #[cold]
    pub fn because(py: Python<'_>, what: impl Display, error: PyErr) -> Self {
        match error.is_instance_of::<PyException>(py) {
            true => Self::invalid(format_args!("{what}: {}", error.value(py))),
            false => Self::Raised(error),
        }
    }
}

impl From<ibcomm::Error> for Failure {
    fn from(error: ibcomm::Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

impl From<Failure> for PyErr {
    #[cold]
    fn from(failure: Failure) -> Self {
        let (kind, message, rank) = match failure {
            Failure::Library(error) => (error.kind(), error.to_string(), error.rank()),
            Failure::Refused(kind, why) => (kind, why, None),
            Failure::Raised(error) => return error,
        };
        Python::attach(|py| {
            let details = (format!("{kind:?}"), message, rank);
            let made = py.import("ibcomm._errors").and_then(|it| it.call_method1("make", details));
            made.map_or_else(|error| error, PyErr::from_value)
        })
    }
}
