//! A bootstrap that is written in Python, as the one over PyTorch's store is.

use std::sync::Arc;
use std::sync::OnceLock;
use std::time::Instant;

use ibcomm::{Bootstrap, BootstrapError, Token};
use ibcomm_bootstrap::internal::variable;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{Failure, Result};

pub struct Foreign {
    rank: usize,
    size: usize,
    token: Option<Token>,
    object: Py<PyAny>,
    /// The exception that ended the start.
    pub raised: Arc<OnceLock<PyErr>>,
}

impl Foreign {
    /// `object` has `rank`, `size`, and `allgather(record, seconds)`.
    pub fn new(object: Bound<'_, PyAny>) -> Result<Self> {
        Ok(Self {
            rank: object.getattr("rank")?.extract()?,
            size: object.getattr("size")?.extract()?,
            token: variable("IBCOMM_TOKEN").map_err(Failure::invalid)?.map(Token::new),
            object: object.unbind(),
            raised: Arc::default(),
        })
    }
}

impl Bootstrap for Foreign {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    /// Python heeds signals by itself while it waits, which is all that the hook is for.
    fn allgather(
        &mut self,
        record: &[u8],
        deadline: Option<Instant>,
        _: &mut dyn FnMut(),
    ) -> std::result::Result<Vec<Vec<u8>>, BootstrapError> {
        let left = deadline.map(|it| it.saturating_duration_since(Instant::now()).as_secs_f64());
        let records = Python::attach(|py| {
            self.object.call_method1(py, "allgather", (PyBytes::new(py, record), left))?.extract(py)
        });
        records.map_err(|raised| {
            let _ = self.raised.set(raised);
            BootstrapError::Other("the bootstrap raised an exception".into())
        })
    }

    fn token(&self) -> Option<Token> {
        self.token.clone()
    }
}
