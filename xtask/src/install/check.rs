//! The `c` suite of `cargo xtask test`: installs, moves the result, and uses it as C and C++ do.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::layout::{Built, SONAME, VERSION, exports, sources};
use crate::machine::{Feature, Machine};
use crate::{folders, process};

type Check = fn(&Installation) -> Result<()>;

pub const CHECKS: [(&str, Check); 5] = [
    ("the libraries offer only the header's functions", Installation::symbols),
    ("CMake builds the example on the shared library", Installation::cmake_shared),
    ("CMake builds C++ on the static library", Installation::cmake_static),
    ("pkg-config builds strict C99 on the shared library", Installation::pkg_config_shared),
    ("pkg-config builds every call on the static library", Installation::pkg_config_static),
];

const PI_ON_THE_LAST_RANK: &str = "rank 2 of 3: pi is 3.141592654";

pub struct Installation {
    work: TempDir,
    prefix: PathBuf,
    has_drop_in: bool,
    /// Where the linker and the loader find the SDKs.
    variables: Vec<(&'static str, OsString)>,
}

impl Installation {
    /// Installs what `cargo` builds, which has `features`.
    pub fn new(cargo: Command, machine: &Machine, features: &[Feature]) -> Result<Self> {
        let work = tempfile::tempdir_in(folders::output("c")?)?;
        let (first, prefix) = (work.path().join("first"), work.path().join("moved here"));
        fs::create_dir_all(first.join("lib"))?;
        fs::write(first.join("lib/libibcomm.so"), "from an earlier install")?;
        Built::by(cargo)?.install(&first, features)?;
        fs::rename(first, &prefix)?;

        let verbs = machine.ofed.iter().map(|ofed| ofed.library());
        let sdks: Vec<_> = verbs.chain(machine.cuda.iter().map(|it| it.link_folder())).collect();
        let mut variables = vec![("LIBRARY_PATH", process::prepended("LIBRARY_PATH", &sdks)?)];
        variables.extend(machine.loader_path(features)?.map(|path| ("LD_LIBRARY_PATH", path)));
        variables.push(("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig").into()));
        variables.push(("CMAKE_PREFIX_PATH", prefix.clone().into()));
        Ok(Self { work, prefix, has_drop_in: features.contains(&Feature::Mpi), variables })
    }

    fn symbols(&self) -> Result<()> {
        let of = |name: &str| exports(&self.prefix.join("lib").join(name));
        let header = fs::read_to_string(self.prefix.join("include/ibcomm.h"))?;
        let (shared, archive) = (of("libibcomm.so")?, of("libibcomm.a")?);
        let is_own = |name: &&String| name.starts_with("ibcomm_") && header.contains(*name);
        let strays: Vec<_> = shared.iter().chain(&archive).filter(|it| !is_own(it)).collect();
        ensure!(strays.is_empty(), "they also offer {strays:?}");
        ensure!(shared == archive && !shared.is_empty(), "they offer {shared:?} and {archive:?}");
        let serves_mpi = || anyhow::Ok(of("libibcomm_pmpi.so")?.contains(&"MPI_Allreduce".into()));
        ensure!(!self.has_drop_in || serves_mpi()?, "the drop-in has no MPI_Allreduce");
        Ok(())
    }

    fn cmake_shared(&self) -> Result<()> {
        self.run(&self.cmake("examples/c", "pi")?, &[], true, PI_ON_THE_LAST_RANK)
    }

    fn cmake_static(&self) -> Result<()> {
        let program = self.cmake("xtask/projects/cpp", "ranks")?;
        self.run(&program, &[], false, "the last rank is 2, and `comm` is NULL")
    }

    fn pkg_config_shared(&self) -> Result<()> {
        let mut cc = self.command("cc");
        cc.args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wstrict-prototypes", "-Werror"]);
        cc.arg(folders::workspace().join("examples/c/pi.c")).args(self.pkg_config(&[])?);
        cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(self.prefix.join("lib"));
        process::run(cc.args(["-o", "shared"]))?;
        self.run(&self.work.path().join("shared"), &[], true, PI_ON_THE_LAST_RANK)
    }

    fn pkg_config_static(&self) -> Result<()> {
        let mut cc = self.command("cc");
        for file in fs::read_dir(sources().join("tests/program"))? {
            cc.args(Some(file?.path()).filter(|file| file.extension() == Some("c".as_ref())));
        }
        // As the manual has it.
        cc.args(["-Wl,--as-needed", "-l:libibcomm.a"]).args(self.pkg_config(&["--static"])?);
        process::run(cc.args(["-o", "static"]))?;
        let scenarios = ["calls", "groups", "aborting"];
        let program = self.work.path().join("static");
        scenarios.iter().try_for_each(|scenario| self.run(&program, &[scenario], false, "passed"))
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.work).envs(self.variables.clone());
        command
    }

    fn cmake(&self, project: &str, program: &str) -> Result<PathBuf> {
        let project = folders::workspace().join(project);
        process::run(self.command("cmake").arg("-S").arg(project).args(["-B", program]))?;
        process::run(self.command("cmake").args(["--build", program]))?;
        Ok(self.work.path().join(program).join(program))
    }

    fn pkg_config(&self, flags: &[&str]) -> Result<Vec<String>> {
        let mut pkg_config = self.command("pkg-config");
        pkg_config.args(["--cflags", "--libs"]).args(flags).args(["ibcomm", "=", VERSION]);
        shlex::split(&process::read(&mut pkg_config)?).context("pkg-config's quotes do not pair")
    }

    /// Runs three ranks, with the installed launcher.
    fn run(&self, program: &Path, args: &[&str], is_shared: bool, says: &str) -> Result<()> {
        let needs = process::read(self.command("readelf").arg("--dynamic").arg(program))?;
        ensure!(needs.contains(SONAME) == is_shared, "it has the wrong library:\n{needs}");
        let mut job = self.command(self.prefix.join("bin/ibcomm"));
        let output = process::read(job.args(["run", "-n", "3"]).arg(program).args(args))?;
        ensure!(output.contains(says), "expected {says:?}, and got:\n{output}");
        Ok(())
    }
}
