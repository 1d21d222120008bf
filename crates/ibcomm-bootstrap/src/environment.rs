//! Reading environment variables.

use std::ffi::OsString;

use crate::BootstrapError;

/// The value of an environment variable, trimmed. An empty value is an unset one.
pub fn variable(name: &'static str) -> Result<Option<String>, BootstrapError> {
    Environment(&|name| std::env::var_os(name)).text(name)
}

/// A way to look variables up.
#[derive(Clone, Copy)]
pub(crate) struct Environment<'a>(pub &'a dyn Fn(&str) -> Option<OsString>);

impl Environment<'_> {
    pub fn text(self, name: &'static str) -> Result<Option<String>, BootstrapError> {
        let Some(value) = (self.0)(name) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| BootstrapError::setting(name, "is not UTF-8"))?;
        Ok(Some(text.trim()).filter(|text| !text.is_empty()).map(str::to_owned))
    }

    pub fn has(self, name: &'static str) -> bool {
        !matches!(self.text(name), Ok(None))
    }

    pub fn number(self, name: &'static str) -> Result<Option<usize>, BootstrapError> {
        let parse = |text: String| {
            text.parse().map_err(|_| {
                BootstrapError::setting(name, format!("{text:?} is not a whole number from 0 up"))
            })
        };
        self.text(name)?.map(parse).transpose()
    }
}
