//! The embedded kernels, loaded into one context.

use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use cust::device::DeviceAttribute::{ComputeCapabilityMajor, ComputeCapabilityMinor};
use ibcomm_staging::DeviceError;

use crate::context::Context;
use crate::driver::{Failure, Handle, call, sys};
use crate::gpu::lock;
use crate::launch::{Kernel, Launch};

#[repr(C, align(64))]
struct Aligned<Bytes: ?Sized>(Bytes);

static FATBIN: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/fold.fatbin")));

#[derive(Debug)]
pub(crate) struct Kernels {
    module: Mutex<Option<Handle<sys::CUmodule>>>,
    functions: [OnceLock<Handle<sys::CUfunction>>; Kernel::SLOTS],
    context: Arc<Context>,
}

impl Kernels {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self { module: Mutex::new(None), functions: [const { OnceLock::new() }; _], context }
    }

    /// Puts a kernel on the GPU, unless it is there.
    pub(crate) fn load(&self, kernel: Kernel) -> Result<(), DeviceError> {
        let slot = &self.functions[kernel.index()];
        if slot.get().is_none() {
            let function = self.find(kernel).map_err(|failure| self.explain(failure))?;
            slot.get_or_init(|| Handle(function));
        }
        Ok(())
    }

    fn find(&self, kernel: Kernel) -> Result<sys::CUfunction, Failure> {
        let _entered = self.context.enter()?;
        let mut loaded = lock(&self.module);
        let mut module = loaded.as_ref().map_or(ptr::null_mut(), |module| module.0);
        if module.is_null() {
            // SAFETY: the image is nvcc's, and stays where it is for the driver to read later.
            unsafe { call!(cuModuleLoadData(&mut module, FATBIN.0.as_ptr().cast())) }?;
            *loaded = Some(Handle(module));
        }
        let (name, mut function, mut threads) = (kernel.name(), ptr::null_mut(), 0);
        // SAFETY: the module is loaded, and the name is a C string.
        unsafe {
            call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            // Asking about a kernel makes a lazy driver load it now, and not at its first launch.
            let attribute = sys::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
            call!(cuFuncGetAttribute(&mut threads, attribute, function))?;
        }
        Ok(function)
    }

    fn explain(&self, failure: Failure) -> DeviceError {
        let Context { name, device, .. } = &*self.context;
        match failure.code {
            sys::CUDA_ERROR_NO_BINARY_FOR_GPU | sys::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                let [major, minor] = [ComputeCapabilityMajor, ComputeCapabilityMinor]
                    .map(|part| device.get_attribute(part).unwrap_or_default());
                DeviceError::Unsupported(format!(
                    "this build has no kernels that {name} can run: {}; \
                     build with IBCOMM_CUDA_ARCH={major}{minor}",
                    failure.cause()
                ))
            }
            _ => failure.into(),
        }
    }

    /// # Safety
    ///
    /// The context must be current, the stream live in it, and the operands valid until the kernel
    /// has run. The stream must be drained before `self` is dropped.
    pub(crate) unsafe fn launch(
        &self,
        Launch { kernel, blocks, mut arguments }: Launch,
        stream: sys::CUstream,
    ) -> Result<(), DeviceError> {
        let Some(function) = self.functions[kernel.index()].get() else {
            let why = format!("the kernel {:?} was not prepared", kernel.name());
            return Err(DeviceError::InvalidArgument(why));
        };
        let mut parameters = [(&raw mut arguments).cast()];
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        let (function, threads) = (function.0, sys::FOLD_THREADS);
        // SAFETY: each kernel takes one `FoldArguments`, which the driver copies before it returns.
        Ok(unsafe {
            call!(cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, extra
            ))
        }?)
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        if let Some(module) = lock(&self.module).take() {
            // SAFETY: each queue holds the kernels until it has drained.
            self.context.release(|| unsafe { call!(cuModuleUnload(module.0)) });
        }
    }
}
