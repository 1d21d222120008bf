//! Compiles the kernels, and generates bindings for the driver and for the kernels' arguments.

use std::error::Error;
use std::path::{Path, PathBuf};

use ibcomm_probe::internal::nvcc;
use ibcomm_probe::{Cuda, Environment};

/// What `cust` lacks, or wraps in a way that can't serve: it has no non-blocking streams, changes
/// the current context, and reports newer errors as unknown. All of these are in CUDA 11.4.
const DRIVER_CALLS: &[&str] = &[
    "cuInit",
    "cuGetError(Name|String)",
    "cuDevice(GetUuid_v2|CanAccessPeer|PrimaryCtxRetain|PrimaryCtxRelease_v2)",
    "cuCtx(GetCurrent|PushCurrent_v2|PopCurrent_v2|GetDevice|GetStreamPriorityRange)",
    "cuMem(Alloc_v2|Free_v2|GetAddressRange_v2|HostRegister_v2|HostUnregister|setD8Async)",
    "cuMemcpy(HtoD|DtoH|DtoD)Async_v2",
    "cuPointerGetAttributes",
    "cuIpc(GetMemHandle|OpenMemHandle_v2|CloseMemHandle)",
    "cuStream(CreateWithPriority|Destroy_v2|GetCtx|IsCapturing|Synchronize|WaitEvent)",
    "cuThreadExchangeStreamCaptureMode",
    "cuEvent(Create|Destroy_v2|Query|Record)",
    "cuModule(LoadData|Unload|GetFunction)",
    "cuFuncGetAttribute",
    "cuLaunchKernel",
];

fn main() {
    if let Err(error) = build() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn build() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=kernels");
    for variable in Cuda::VARIABLES.iter().chain(nvcc::VARIABLES) {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let kernels = std::env::current_dir()?.join("kernels");
    let env = Environment::current();
    let cuda = ibcomm_probe::cuda(&env)?;
    println!("cargo::rerun-if-changed={}", cuda.include().join("cuda.h").display());
    println!("cargo::rustc-link-search=native={}", cuda.link_folder().display());

    generate_bindings(&cuda, &kernels, &out)?;
    compile_kernels(&cuda, &nvcc::Options::from_env(&env)?, &kernels, &out)
}

fn generate_bindings(cuda: &Cuda, kernels: &Path, out: &Path) -> Result<(), Box<dyn Error>> {
    bindgen::builder()
        .header(cuda.include().join("cuda.h").to_string_lossy())
        .header(kernels.join("launch.h").to_string_lossy())
        .allowlist_function(DRIVER_CALLS.join("|"))
        .allowlist_type("FoldArguments|CU(stream_flags|event_flags|ipcMem_flags|memorytype)")
        .allowlist_var("FOLD_.*|CU_MEMHOSTREGISTER_PORTABLE")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .generate()?
        .write_to_file(out.join("bindings.rs"))?;
    Ok(())
}

fn compile_kernels(
    cuda: &Cuda,
    options: &nvcc::Options,
    kernels: &Path,
    out: &Path,
) -> Result<(), Box<dyn Error>> {
    let mut command = nvcc::command(cuda, options, out)?;
    let output = command.arg(kernels.join("fold.cu")).args(["-o", "fold.fatbin"]).output()?;
    let report = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(format!("{command:?} failed ({}):\n{report}", output.status).into());
    }
    report.lines().for_each(|line| println!("cargo::warning={line}"));
    if options.keep || options.time {
        println!("cargo::warning=nvcc's files are in {}", out.display());
    }
    Ok(())
}
