//! Errors, on their way to becoming the package's exceptions.

use std::fmt::Display;

use ibcomm::ErrorKind;
use ibcomm::internal::untyped;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

/// Why a call did not succeed. It can be made without the GIL.
pub enum Failure {
    /// The library's error, or the binding's own verdict on an argument.
    Error(ibcomm::Error),
    /// What a signal handler or the application's own code raised.
    Raised(PyErr),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn invalid(why: impl Display) -> Self {
        Self::Error(untyped::error(ErrorKind::InvalidArgument, why))
    }

    #[cold]
    pub fn unsupported(why: impl Display) -> Self {
        Self::Error(untyped::error(ErrorKind::Unsupported, why))
    }

    /// A refusal, for an argument whose conversion raised `error`. A Ctrl-C stays one.
    #[cold]
    pub fn because(py: Python<'_>, what: impl Display, error: PyErr) -> Self {
        if !error.is_instance_of::<PyException>(py) {
            return Self::Raised(error);
        }
        // PyTorch adds a C++ backtrace.
        let text = error.value(py).to_string();
        Self::invalid(format_args!("{what}: {}", text.lines().next().unwrap_or_default()))
    }
}

impl From<ibcomm::Error> for Failure {
    fn from(error: ibcomm::Error) -> Self {
        Self::Error(error)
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
        let error = match failure {
            Failure::Error(error) => error,
            Failure::Raised(error) => return error,
        };
        Python::attach(|py| {
            let details = (format!("{:?}", error.kind()), error.to_string(), error.rank());
            let made = py.import("ibcomm._errors").and_then(|it| it.call_method1("make", details));
            made.map_or_else(|error| error, PyErr::from_value)
        })
    }
}
