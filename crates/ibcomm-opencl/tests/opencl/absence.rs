//! Machines that lack a part of OpenCL. A process loads it once, so each test starts another.

use std::process::Command;
use std::{env, fs, thread};

use ibcomm_opencl::{DeviceError, Session};
use tempfile::tempdir;

use crate::rig::session;

const IS_CHILD: &str = "IBCOMM_TEST_OPENCL_CHILD";

/// Runs the current test again in the environment that `arrange` makes, where opening a device
/// must fail with these words. `arrange` says whether it could make one.
fn assert_no_device(words: &str, arrange: impl FnOnce(&mut Command) -> bool) {
    if env::var_os(IS_CHILD).is_some() {
        let error = Session::open(0).unwrap_err();
        return assert!(
            matches!(&error, DeviceError::NoDevice(why) if why.contains(words)),
            "{error}"
        );
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap()]).env(IS_CHILD, "1");
    child.env_remove("OPENCL_DYLIB_PATH").env_remove("OCL_ICD_FILENAMES");
    if arrange(&mut child) {
        let report = String::from_utf8(child.output().unwrap().stdout).unwrap();
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
}

#[test]
fn no_loader() {
    let libraries = tempdir().unwrap();
    assert_no_device("libOpenCL.so.1, could not be opened", |child| {
        // The search ends at the first file of that name, even if it is no library.
        fs::write(libraries.path().join("libOpenCL.so.1"), "").unwrap();
        child.env("LD_LIBRARY_PATH", libraries.path());
        true
    });
}

#[test]
fn no_platform() {
    let vendors = tempdir().unwrap();
    assert_no_device("found no platform", |child| {
        child.env("OCL_ICD_VENDORS", vendors.path());
        session().is_some()
    });
}

#[test]
fn no_device() {
    let vendors = tempdir().unwrap();
    assert_no_device("(Portable Computing Language) have no device", |child| {
        child.env("OCL_ICD_VENDORS", vendors.path()).env("POCL_DEVICES", "none");
        let pocl = fs::copy("/etc/OpenCL/vendors/pocl.icd", vendors.path().join("pocl.icd"));
        session().is_some()
            && pocl.inspect_err(|_| println!("skipped: PoCL is not installed")).is_ok()
    });
}
