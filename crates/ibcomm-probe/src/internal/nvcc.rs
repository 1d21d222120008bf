//! The CUDA build options, and the one `nvcc -fatbin` run that they describe.
//!
//! ```no_run
//! use ibcomm_probe::internal::nvcc;
//!
//! let env = ibcomm_probe::Environment::current();
//! let cuda = ibcomm_probe::cuda(&env)?;
//! let options = nvcc::Options::from_env(&env)?;
//! let mut command = nvcc::command(&cuda, &options, "/out".as_ref())?;
//! command.args(["/src/kernels.cu", "-o", "kernels.fatbin"]).status()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::fmt;
use std::path::Path;
use std::process::Command;

use super::architectures::Architectures;
use crate::{Cuda, Environment, Version};

const ARCH: &str = "IBCOMM_CUDA_ARCH";

/// The variables that [`Options::from_env`] reads, for `rerun-if-env-changed`.
pub const VARIABLES: &[&str] = &[
    ARCH,
    "IBCOMM_CUDA_MAX_REGISTERS",
    "IBCOMM_CUDA_LINE_INFO",
    "IBCOMM_CUDA_DEVICE_DEBUG",
    "IBCOMM_CUDA_SOURCE_IN_PTX",
    "IBCOMM_CUDA_VERBOSE_PTXAS",
    "IBCOMM_CUDA_KEEP",
    "IBCOMM_CUDA_TIME",
    "IBCOMM_CUDA_LTO",
    "IBCOMM_CUDA_HOST_BACKTRACE",
    "IBCOMM_CUDA_WARNINGS_AS_ERRORS",
    "IBCOMM_CUDA_FLAGS",
    "IBCOMM_CUDA_FAST_MATH",
];

/// The file, in nvcc's working folder, that gets the compile timings.
pub const TIMINGS_FILE: &str = "nvcc-timings.csv";

/// How to compile the kernels.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The GPUs to generate code for.
    pub architectures: Architectures,
    /// The most registers that a thread may use.
    pub max_registers: Option<u8>,
    /// Line numbers for profilers.
    pub line_info: bool,
    /// Unoptimised code for a debugger. Overrides `line_info`.
    pub device_debug: bool,
    /// Source lines as comments in the PTX.
    pub source_in_ptx: bool,
    /// Each kernel's registers and spills, on nvcc's standard error.
    pub verbose_ptxas: bool,
    /// Intermediate files stay in nvcc's working folder.
    pub keep: bool,
    /// Each phase's time goes to [`TIMINGS_FILE`].
    pub time: bool,
    /// The intermediate form for link-time optimisation, beside the machine code.
    pub lto: bool,
    /// Host symbols for backtraces.
    pub host_backtrace: bool,
    /// A warning fails the build.
    pub warnings_as_errors: bool,
    /// Passed last.
    pub extra_flags: Vec<String>,
    /// Faster arithmetic, whose bits differ from the CPU's.
    pub fast_math: bool,
}

/// An option that can't be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OptionError {
    /// The variable that sets it.
    pub variable: &'static str,
    /// What is wrong.
    pub problem: String,
}

impl fmt::Display for OptionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.variable, self.problem)
    }
}

impl std::error::Error for OptionError {}

impl Options {
    /// Reads [`VARIABLES`]. Line info is on, and every other switch off, unless they say otherwise.
    pub fn from_env(env: &Environment) -> Result<Self, OptionError> {
        let on = |variable| read(env, variable, switch).map(Option::unwrap_or_default);
        Ok(Self {
            architectures: read(env, ARCH, str::parse)?.unwrap_or_default(),
            max_registers: read(env, "IBCOMM_CUDA_MAX_REGISTERS", registers)?,
            line_info: read(env, "IBCOMM_CUDA_LINE_INFO", switch)?.unwrap_or(true),
            device_debug: on("IBCOMM_CUDA_DEVICE_DEBUG")?,
            source_in_ptx: on("IBCOMM_CUDA_SOURCE_IN_PTX")?,
            verbose_ptxas: on("IBCOMM_CUDA_VERBOSE_PTXAS")?,
            keep: on("IBCOMM_CUDA_KEEP")?,
            time: on("IBCOMM_CUDA_TIME")?,
            lto: on("IBCOMM_CUDA_LTO")?,
            host_backtrace: on("IBCOMM_CUDA_HOST_BACKTRACE")?,
            warnings_as_errors: on("IBCOMM_CUDA_WARNINGS_AS_ERRORS")?,
            extra_flags: read(env, "IBCOMM_CUDA_FLAGS", words)?.unwrap_or_default(),
            fast_math: on("IBCOMM_CUDA_FAST_MATH")?,
        })
    }
}

/// The flags of one nvcc run whose output `cuModuleLoadData` loads: all but `-ccbin`, the source
/// and `-o`.
pub fn flags(options: &Options, toolkit: Version) -> Result<Vec<String>, OptionError> {
    let refuse = |variable, problem: &str| Err(OptionError { variable, problem: problem.into() });
    if options.source_in_ptx && !options.line_info && !options.device_debug {
        return refuse("IBCOMM_CUDA_SOURCE_IN_PTX", "it needs line info or device debug");
    }
    if options.lto && options.device_debug {
        return refuse("IBCOMM_CUDA_LTO", "it can't be combined with device debug");
    }
    let architectures = options.architectures.flags(toolkit, options.lto);
    let architectures = architectures.map_err(|problem| OptionError { variable: ARCH, problem })?;

    // Compression makes the embedded kernels a sixth of the size.
    let always = ["-fatbin", "-Xfatbin=-compress-all", "-std=c++17", "--threads=0"];
    let mut flags = always.map(str::to_owned).to_vec();
    flags.extend(architectures);
    flags.extend(options.max_registers.map(|count| format!("--maxrregcount={count}")));
    let timings = format!("--time={TIMINGS_FILE}");
    let switches: [(bool, &[&str]); 10] = [
        (options.fast_math, &["--use_fast_math"]),
        (!options.fast_math, &["--fmad=false", "--ftz=false", "--prec-div=true"]),
        (options.device_debug, &["--device-debug"]),
        (options.line_info && !options.device_debug, &["--generate-line-info"]),
        (options.source_in_ptx, &["--source-in-ptx"]),
        (options.verbose_ptxas, &["-Xptxas=-v"]),
        (options.keep, &["--keep"]),
        (options.time, &[&timings]),
        (options.host_backtrace, &["-Xcompiler=-rdynamic"]),
        (options.warnings_as_errors, &["--Werror=all-warnings"]),
    ];
    let chosen = switches.into_iter().filter(|(on, _)| *on).flat_map(|(_, flags)| flags);
    flags.extend(chosen.map(|&flag| flag.to_owned()));
    flags.extend_from_slice(&options.extra_flags);
    Ok(flags)
}

/// nvcc with its host compiler and [`flags`], working in `folder`, where kept files and timings
/// land. The caller adds the source, by its absolute path, and `-o`.
pub fn command(cuda: &Cuda, options: &Options, folder: &Path) -> Result<Command, OptionError> {
    // nvcc would only warn, and compile for its own default.
    if options.architectures == Architectures::Native && cuda.driver().is_none() {
        let problem = "`native` needs a GPU and its driver; list the architectures instead".into();
        return Err(OptionError { variable: ARCH, problem });
    }
    let mut command = Command::new(cuda.nvcc());
    command.current_dir(folder).arg("-ccbin").arg(cuda.host_compiler());
    command.args(flags(options, cuda.version())?);
    Ok(command)
}

fn read<T>(
    env: &Environment,
    variable: &'static str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, OptionError> {
    let value = env.variable(variable).map(|value| parse(value.to_str().ok_or("it is not UTF-8")?));
    value.transpose().map_err(|problem| OptionError { variable, problem })
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "yes" | "y" => Ok(true),
        "0" | "off" | "false" | "no" | "n" => Ok(false),
        _ => Err(format!("`{text}` is neither on (1, true, yes) nor off (0, false, no)")),
    }
}

/// ptxas raises a lower count itself, with a warning.
fn registers(text: &str) -> Result<u8, String> {
    let count = text.parse().ok().filter(|count| *count >= 24);
    count.ok_or_else(|| format!("`{text}` is not a number from 24 to 255"))
}

fn words(text: &str) -> Result<Vec<String>, String> {
    shlex::split(text).ok_or_else(|| format!("`{text}` has an unclosed quote"))
}
