//! The `--cuda-…` flags. Each stands for one variable, which the build script reads and checks.

use ibcomm_probe::Environment;

use crate::feature_flags::FeatureFlags;
use crate::machine::Feature;

/// A switch is on when given alone, and takes `=off`.
#[derive(clap::Args)]
#[command(next_help_heading = "CUDA options (each overrides its IBCOMM_CUDA_… variable)")]
pub struct CudaOptions {
    /// GPUs to compile for: native, "80;90" or 8.0,9.0 [default: the common ones, and PTX]
    #[arg(long, value_name = "LIST")]
    cuda_arch: Option<String>,
    /// The most registers per thread
    #[arg(long, value_name = "N")]
    cuda_max_registers: Option<String>,
    /// Line numbers for profilers [default: on]
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_line_info: Option<String>,
    /// Unoptimised kernels for a debugger; overrides line info
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_device_debug: Option<String>,
    /// Source lines in the PTX
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_source_in_ptx: Option<String>,
    /// Report each kernel's registers and spills
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_verbose_ptxas: Option<String>,
    /// Keep nvcc's intermediate files
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_keep: Option<String>,
    /// Record the time of each of nvcc's phases
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_time: Option<String>,
    /// Embed the intermediate form for link-time optimisation
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_lto: Option<String>,
    /// Host symbols and line tables, for backtraces
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_host_backtrace: Option<String>,
    /// Fail on a warning from nvcc
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_warnings_as_errors: Option<String>,
    /// More flags for nvcc, quoted as for a shell
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    cuda_flags: Option<String>,
    /// Faster arithmetic, whose bits differ from the CPU's
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    cuda_fast_math: Option<String>,
}

impl CudaOptions {
    /// Sets the variables for the flags that were given.
    pub fn apply(&self, env: Environment) -> Environment {
        self.variables().iter().fold(env, |env, (name, value)| env.with(name, value))
    }

    /// Whoever says how to compile the kernels wants them compiled.
    pub fn imply_cuda(&self, flags: &FeatureFlags) -> FeatureFlags {
        let mut flags = flags.clone();
        flags.with.extend((!self.variables().is_empty()).then_some(Feature::Cuda));
        flags
    }

    fn variables(&self) -> Vec<(&'static str, &str)> {
        let all = [
            ("IBCOMM_CUDA_ARCH", &self.cuda_arch),
            ("IBCOMM_CUDA_MAX_REGISTERS", &self.cuda_max_registers),
            ("IBCOMM_CUDA_LINE_INFO", &self.cuda_line_info),
            ("IBCOMM_CUDA_DEVICE_DEBUG", &self.cuda_device_debug),
            ("IBCOMM_CUDA_SOURCE_IN_PTX", &self.cuda_source_in_ptx),
            ("IBCOMM_CUDA_VERBOSE_PTXAS", &self.cuda_verbose_ptxas),
            ("IBCOMM_CUDA_KEEP", &self.cuda_keep),
            ("IBCOMM_CUDA_TIME", &self.cuda_time),
            ("IBCOMM_CUDA_LTO", &self.cuda_lto),
            ("IBCOMM_CUDA_HOST_BACKTRACE", &self.cuda_host_backtrace),
            ("IBCOMM_CUDA_WARNINGS_AS_ERRORS", &self.cuda_warnings_as_errors),
            ("IBCOMM_CUDA_FLAGS", &self.cuda_flags),
            ("IBCOMM_CUDA_FAST_MATH", &self.cuda_fast_math),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use ibcomm_probe::internal::nvcc;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        options: super::CudaOptions,
    }

    #[test]
    fn each_variable_has_a_flag_of_the_same_name() {
        for &variable in nvcc::VARIABLES {
            let flag = variable.replace("IBCOMM_", "--").replace('_', "-").to_lowercase();
            let line = Line::parse_from(["build", &flag, "value"]);
            assert_eq!(line.options.variables(), [(variable, "value")]);
        }
    }
}
