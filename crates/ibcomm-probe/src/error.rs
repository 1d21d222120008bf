use std::fmt;

/// An SDK was not found, or can't be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    /// What was looked for.
    pub wanted: &'static str,
    /// The variable that points at something unusable, if that is the cause.
    pub bad_override: Option<&'static str>,
    /// Every place that was tried, in order.
    pub tried: Vec<Attempt>,
    /// What to install or set.
    pub advice: &'static str,
}

/// One place that a probe tried.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// A path, a variable or a command.
    pub place: String,
    /// Why it would not do.
    pub problem: String,
}

impl Error {
    /// The first line of the message.
    pub fn summary(&self) -> String {
        match self.bad_override {
            Some(variable) => format!("{variable} is set, but leads to no usable {}", self.wanted),
            None => format!("found no {}", self.wanted),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.summary())?;
        for attempt in &self.tried {
            writeln!(f, "  tried {attempt}")?;
        }
        match self.bad_override {
            Some(variable) => write!(f, "  Correct or unset {variable}. {}", self.advice),
            None => write!(f, "  {}", self.advice),
        }
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.problem)
    }
}

impl std::error::Error for Error {}
