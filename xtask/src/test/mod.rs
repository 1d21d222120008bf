//! `cargo xtask test`.

mod c;
mod pytest;
mod report;
mod require;
mod suites;
mod tally;

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use clap::builder::PossibleValuesParser;
use ibcomm_probe::Environment;

use crate::machine::{self, Feature, Machine};
use crate::python::Python;
use crate::selection::{Executable, Selection};
use crate::softroce::Guests;
use crate::{folders, interrupt, process};
use report::Report;
use require::Required;
use suites::{Kind, Place, SUITES, SdkSuite};
use tally::{Counts, TEST_FLAGS, Tally};

const GUEST_TIMEOUT: Duration = Duration::from_secs(15 * 60);

#[derive(clap::Args)]
pub struct Args {
    /// Fail where these would be skipped: all, or a list of verbs, mpi, opencl, cuda, nvtx,
    /// python and network. `all` excuses a missing GPU; `cuda` does not [default: $IBCOMM_TEST_REQUIRE]
    #[arg(long, value_name = "LIST")]
    require: Option<Required>,
    /// The suites to run [default: all of them]
    #[arg(value_name = "SUITE", ignore_case = true, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(SUITES.iter().map(|suite| suite.name)))]
    suites: Vec<String>,
}

struct Runner {
    machine: Machine,
    required: Required,
    report: Report,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let env = Environment::current();
    let from_env = || env.variable(require::VARIABLE).unwrap_or_default().to_string_lossy().parse();
    let required = args.require.clone().map_or_else(from_env, Ok);
    let required = required.map_err(|problem| anyhow!("{}: {problem}", require::VARIABLE))?;
    let mut runner = Runner { machine: Machine::probe(env), required, report: Report::default() };

    let is_chosen = |name: &str| {
        args.suites.is_empty() || args.suites.iter().any(|chosen| chosen.eq_ignore_ascii_case(name))
    };
    let (mut available, mut c, mut python) = (Vec::new(), None, None);
    for suite in SUITES.iter().filter(|suite| is_chosen(suite.name)) {
        match &suite.kind {
            Kind::Cargo(selection) => runner.run_cargo(suite.name, selection)?,
            Kind::C => c = Some(suite.name),
            Kind::Python => python = Some(suite.name),
            Kind::Sdk(sdk) => match sdk.available(&runner.machine) {
                Ok(()) => available.push((suite.name, sdk)),
                Err(bad) if bad.is_bad_override() => {
                    runner.report.failed(suite.name, &bad.summary())
                }
                Err(obstacle) => runner.skip(suite.name, sdk, &obstacle.summary()),
            },
        }
    }
    runner.run_together(&available)?;
    c.into_iter().try_for_each(|name| runner.run_c(name, &available))?;
    python.into_iter().try_for_each(|name| runner.run_python(name, &available))?;

    runner.report.print();
    Ok(if runner.report.succeeded() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Runner {
    fn skip(&mut self, name: &str, suite: &SdkSuite, reason: &str) {
        if self.required.insists_on(suite) {
            self.report.failed(name, &format!("required, but: {reason}"));
        } else if suite.place == Place::Gpu {
            self.report.skipped(name, format!("{reason} (excused unless `--require cuda`)"));
        } else {
            self.report.skipped(name, reason.to_owned());
        }
    }

    /// Records a suite that broke down, and goes on to the next unless the user interrupted it.
    fn broke(&mut self, name: &str, error: &anyhow::Error) -> Result<()> {
        interrupt::check()?;
        eprintln!("error: {error:#}");
        self.report.failed(name, error.to_string().lines().next().unwrap_or_default());
        Ok(())
    }

    fn run_cargo(&mut self, name: &str, selection: &[&str]) -> Result<()> {
        let mut cargo = process::cargo(&["test"]);
        cargo.args(selection);
        self.run_cargo_command(name, cargo)
    }

    fn run_cargo_command(&mut self, name: &str, mut cargo: Command) -> Result<()> {
        println!("\n== {name}");
        let started = Instant::now();
        // The tally relies on Cargo's own lines, whatever the user has configured.
        cargo.args(["--no-fail-fast", "--color=never", "--config=term.quiet=false", "--"]);
        cargo.args(TEST_FLAGS).env(require::VARIABLE, self.required.for_tests(None, &self.machine));
        println!("$ {}", process::shell_line(&cargo));
        let mut tally = Tally::default();
        let status = process::stream(cargo, |line| tally.show(&line))?;
        self.report.ran(name, tally.finish(status.success()), started.elapsed(), "");
        Ok(())
    }

    /// Builds once for all of `suites`, runs each, and then their documentation's examples.
    fn run_together(&mut self, suites: &[(&str, &SdkSuite)]) -> Result<()> {
        if suites.is_empty() {
            return Ok(());
        }
        let selection = selection_for(suites);
        let features = machine::names(&selection.features);
        println!("\n== building with {features}");
        let programs = match selection.build(&self.machine, &["--tests"]) {
            Ok(programs) => programs,
            Err(error) => return suites.iter().try_for_each(|(name, _)| self.broke(name, &error)),
        };
        let loader_path = self.machine.loader_path(&selection.features)?;
        let mut docs = selection.cargo(&self.machine, &["test", "--doc"])?;
        docs.envs(loader_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
        for &(name, suite) in suites {
            println!("\n== {name}");
            let started = Instant::now();
            // Some of the verbs tests move CUDA memory.
            let uses_stand_in = suite.place == Place::CudaStandIn
                || (suite.place == Place::VerbsDevice && loader_path.is_some());
            let stand_in = uses_stand_in.then(|| stand_in(&self.machine)).transpose();
            let result = stand_in.and_then(|stand_in| {
                docs.envs(stand_in.iter().map(|path| ("LD_LIBRARY_PATH", path)));
                self.run_programs(suite, &programs, stand_in.or(loader_path.clone()))
            });
            let place = if suite.in_guest(&self.machine) { "in a Soft-RoCE guest" } else { "" };
            match result {
                Ok(counts) if counts == Counts::default() => {
                    self.skip(name, suite, "it has no tests")
                }
                Ok(counts) => self.report.ran(name, counts, started.elapsed(), place),
                Err(error) => self.broke(name, &error)?,
            }
        }
        self.run_cargo_command(&format!("docs ({features})"), docs)
    }

    /// Tests the installed C library with the features of `suites`, whose build it shares.
    fn run_c(&mut self, name: &str, suites: &[(&str, &SdkSuite)]) -> Result<()> {
        match machine::need_programs(&self.machine.env, &["c++", "cmake", "make", "pkg-config"]) {
            Err(lack) if self.required.includes(name) => {
                self.report.failed(name, &format!("required, but: {lack}"));
            }
            Err(lack) => self.report.skipped(name, lack.summary()),
            Ok(()) => {
                println!("\n== {name}");
                let started = Instant::now();
                match c::run(&self.machine, &selection_for(suites)) {
                    Ok(counts) => self.report.ran(name, counts, started.elapsed(), ""),
                    Err(error) => self.broke(name, &error)?,
                }
            }
        }
        Ok(())
    }

    /// Tests the Python package with the features of `suites`, whose build it shares.
    fn run_python(&mut self, name: &str, suites: &[(&str, &SdkSuite)]) -> Result<()> {
        let python = match Python::find(&self.machine.env) {
            Ok(python) => python,
            Err(error) if self.required.includes(name) => {
                return self.broke(name, &anyhow!("required, but: {error}"));
            }
            Err(error) => {
                self.report.skipped(name, error.to_string());
                return Ok(());
            }
        };
        println!("\n== {name}");
        let (started, machine) = (Instant::now(), &self.machine);
        let cuda = suites.iter().map(|&(_, suite)| suite).rfind(|it| it.feature == Feature::Cuda);
        let uses_stand_in = cuda.is_some_and(|suite| suite.place == Place::CudaStandIn);
        let required = self.required.for_tests(cuda, machine);
        let result = uses_stand_in.then(|| stand_in(machine)).transpose().and_then(|stand_in| {
            pytest::run(&python, machine, &selection_for(suites), stand_in, &required)
        });
        match result {
            Ok(counts) => self.report.ran(name, counts, started.elapsed(), ""),
            Err(error) => self.broke(name, &error)?,
        }
        Ok(())
    }

    fn run_programs(
        &self,
        suite: &SdkSuite,
        programs: &[Executable],
        library_path: Option<OsString>,
    ) -> Result<Counts> {
        // One script, so that a guest boots only once.
        let mut script = String::from("status=0\n");
        for program in programs {
            let Some(filter) = program.filter_for(suite.feature) else { continue };
            let mut command = Command::new(&program.path);
            command.current_dir(&program.folder).env("CARGO_MANIFEST_DIR", &program.folder);
            command.args(TEST_FLAGS).args(filter);
            command.env(require::VARIABLE, self.required.for_tests(Some(suite), &self.machine));
            command.envs(library_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
            let line = process::subshell(&command)?;
            let announcement = process::quote(format!("     Running {line}"));
            script += &format!("printf '%s\\n' {announcement}\n{line} || status=1\n");
        }
        let mut shell = Command::new("sh");
        shell.args(["-c", &(script + "exit $status")]);

        let mut tally = Tally::default();
        let succeeded = if suite.in_guest(&self.machine) {
            let guests = Guests { hosts: 1, timeout: GUEST_TIMEOUT, shared: None };
            guests.run(&shell, |_, line| tally.show(line))? == 0
        } else {
            process::stream(shell, |line| tally.show(&line))?.success()
        };
        Ok(tally.finish(succeeded))
    }
}

fn selection_for(suites: &[(&str, &SdkSuite)]) -> Selection {
    let wanted = |feature: &Feature| suites.iter().any(|(_, suite)| suite.feature == *feature);
    Selection::new(Feature::ALL.into_iter().filter(wanted).collect())
}

/// Builds the stand-in for the CUDA driver, and returns the `LD_LIBRARY_PATH` that loads it.
fn stand_in(machine: &Machine) -> Result<OsString> {
    let folder = folders::output("cuda-stand-in")?;
    let mut build =
        Command::new(folders::workspace().join("crates/ibcomm-cuda/tests/stand-in/build"));
    build.envs(machine.cuda.iter().map(|cuda| ("CUDA_HOME", cuda.root())));
    process::run(build.arg(&folder)).context("the stand-in for libcuda.so.1 did not build")?;
    process::prepended("LD_LIBRARY_PATH", &[folder])
}
