//! Building and launching the reduction kernels.
//!
//! Compiling is slow, so there are few kernels, each built when first needed: one for each float
//! type and each integer width. The operation is an argument, and the work-group size is fixed.

use std::ptr;
use std::sync::{Mutex, OnceLock};

use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::{DevicePtr, Fold, FoldSource, MAX_SOURCES, key_flip};
use opencl3::command_queue::CommandQueue;
use opencl3::device::CL_DEVICE_TYPE_CPU;
use opencl3::event::Event;
use opencl3::kernel::Kernel;
use opencl3::program::Program;

use crate::accelerator::Accelerator;
use crate::driver::{Object, failed, lock};

const ACCESS: &str = include_str!("../kernels/access.cl");
const INTEGER: &str = include_str!("../kernels/integer.cl");
const FLOAT: &str = include_str!("../kernels/float.cl");
const FOLD: &str = include_str!("../kernels/fold.cl");

const _: () = assert!(MAX_SOURCES == 8, "fold.cl has a parameter for each source");

/// Elements that a work-item reduces at a time.
const LANES: usize = 8;
/// The size of a work-group on anything but a CPU.
const WIDE_GROUP: usize = 256;
/// Enough work-groups for each compute unit to hide latency, and to even out the load.
const GROUPS_PER_UNIT: usize = 8;
/// Elements below which another work-group costs more than it saves.
const LEAST_SHARE: usize = 4096;

/// The operations of the kernels, which know them by number.
#[derive(Clone, Copy, Debug)]
enum Operation {
    Sum,
    Product,
    Extreme,
    And,
    Or,
    Xor,
}

impl Operation {
    const ALL: [Self; 6] =
        [Self::Sum, Self::Product, Self::Extreme, Self::And, Self::Or, Self::Xor];

    /// What does `op`, and the bits to flip so that the wanted extreme is the unsigned least.
    fn of(data_type: DataType, op: Op) -> Result<(Self, u64), DeviceError> {
        Ok(match op {
            Op::Sum | Op::Avg => (Self::Sum, 0),
            Op::Prod => (Self::Product, 0),
            Op::Min | Op::Max => (Self::Extreme, key_flip(data_type, op)),
            Op::And => (Self::And, 0),
            Op::Or => (Self::Or, 0),
            Op::Xor => (Self::Xor, 0),
            _ => return Err(DeviceError::Unsupported(format!("OpenCL has no kernel for {op}"))),
        })
    }
}

/// The type whose kernel reduces `data_type`.
fn kernel_type(data_type: DataType) -> DataType {
    match data_type {
        DataType::I8 => DataType::U8,
        DataType::I16 => DataType::U16,
        DataType::I32 => DataType::U32,
        DataType::I64 => DataType::U64,
        other => other,
    }
}

/// The kernels of one device in one context.
#[derive(Debug, Default)]
pub(crate) struct Kernels {
    built: [OnceLock<FoldKernel>; DataType::ALL.len()],
    /// Keeps two threads from building the same kernel, without holding up launches.
    building: Mutex<()>,
}

impl Kernels {
    fn slot(&self, data_type: DataType) -> &OnceLock<FoldKernel> {
        &self.built[kernel_type(data_type) as usize]
    }

    /// Builds the kernel for `data_type`, unless that has been done.
    pub(crate) fn build(&self, on: &Accelerator, data_type: DataType) -> Result<(), DeviceError> {
        let slot = self.slot(data_type);
        if slot.get().is_none() {
            let _building = lock(&self.building);
            if slot.get().is_none() {
                let kernel = FoldKernel::build(on, kernel_type(data_type))?;
                slot.get_or_init(|| kernel);
            }
        }
        Ok(())
    }

    /// Queues a fold whose kernel has been built.
    ///
    /// # Safety
    ///
    /// The operands must be valid, and be left alone, until the event is complete.
    pub(crate) unsafe fn launch(
        &self,
        queue: &CommandQueue,
        fold: &Fold<'_>,
    ) -> Result<Event, DeviceError> {
        let kernel = self.slot(fold.data_type).get().ok_or_else(|| {
            DeviceError::InvalidArgument(format!("no kernel was prepared for {}", fold.data_type))
        })?;
        // SAFETY: the contracts are the same.
        unsafe { kernel.launch(queue, fold) }
    }
}

#[derive(Debug)]
struct FoldKernel {
    /// Arguments are part of the kernel object, so it is locked from setting them to launching.
    kernel: Mutex<Kernel>,
    group_size: usize,
    most_groups: usize,
}

impl FoldKernel {
    fn build(on: &Accelerator, data_type: DataType) -> Result<Self, DeviceError> {
        let kernel =
            Kernel::create(&compile(on, data_type)?, "fold").map_err(failed("clCreateKernel"))?;
        let query_failed = failed("clGetDeviceInfo");
        let units = on.device.max_compute_units().map_err(&query_failed)? as usize;
        // A CPU does best when each thread walks through memory on its own.
        let group_size = if on.device.dev_type().map_err(query_failed)? & CL_DEVICE_TYPE_CPU != 0 {
            1
        } else {
            let limit = kernel.get_work_group_size(on.device.id());
            WIDE_GROUP.min(limit.map_err(failed("clGetKernelWorkGroupInfo"))?)
        };
        let built =
            Self { kernel: Mutex::new(kernel), group_size, most_groups: units * GROUPS_PER_UNIT };

        // Some drivers generate code only at the first launch.
        let (sources, output) = (&[FoldSource::default()], DevicePtr::default());
        let nothing = Fold { data_type, op: Op::Sum, sources, output, finish: None, count: 0 };
        let queue = on.command_queue()?;
        // SAFETY: a fold of no elements touches no memory.
        unsafe { built.launch(&queue, &nothing) }?.wait().map_err(failed("clWaitForEvents"))?;
        Ok(built)
    }

    /// # Safety
    ///
    /// As for [`Kernels::launch`].
    unsafe fn launch(&self, queue: &CommandQueue, fold: &Fold<'_>) -> Result<Event, DeviceError> {
        let &Fold { data_type, op, sources, output, finish, count } = fold;
        assert!((1..=MAX_SOURCES).contains(&sources.len()), "a fold has one to eight sources");
        let (operation, flip) = Operation::of(data_type, op)?;
        let divisor = finish.filter(|_| op == Op::Avg).unwrap_or(1);
        let mut starts = [DevicePtr::default(); MAX_SOURCES];
        let mut partials = u32::from(finish.is_none()) << MAX_SOURCES;
        for (index, source) in sources.iter().enumerate() {
            starts[index] = source.start;
            partials |= u32::from(source.partial) << index;
        }
        let share = count.div_ceil(self.most_groups).max(LEAST_SHARE);
        let share = share.next_multiple_of(self.group_size * LANES);
        let items = count.div_ceil(share).max(1) * self.group_size;

        let kernel = lock(&self.kernel);
        let mut arguments = Arguments { kernel: &kernel, next: 0 };
        // SAFETY: these are the parameters in `fold.cl`, and the caller vouches for the operands.
        unsafe {
            starts.iter().try_for_each(|&start| arguments.push(Object::of(start).0))?;
            arguments.push(starts.map(|start| start.offset))?;
            arguments.push(sources.len() as u32)?;
            arguments.push(Object::of(output).0)?;
            arguments.push(output.offset)?;
            arguments.push(partials)?;
            arguments.push(count as u64)?;
            arguments.push(share as u64)?;
            arguments.push(operation as u32)?;
            arguments.push(flip)?;
            arguments.push(divisor as u64)?;
            queue.enqueue_nd_range_kernel(
                kernel.get(),
                1,
                ptr::null(),
                &items,
                &self.group_size,
                &[],
            )
        }
        .map_err(failed("clEnqueueNDRangeKernel"))
    }
}

/// Sets a kernel's arguments in order.
struct Arguments<'a> {
    kernel: &'a Kernel,
    next: u32,
}

impl Arguments<'_> {
    /// # Safety
    ///
    /// `value` must suit the next parameter.
    unsafe fn push<T>(&mut self, value: T) -> Result<(), DeviceError> {
        self.next += 1;
        // SAFETY: the caller vouches for the value.
        unsafe { self.kernel.set_arg(self.next - 1, &value) }.map_err(failed("clSetKernelArg"))
    }
}

fn compile(on: &Accelerator, data_type: DataType) -> Result<Program, DeviceError> {
    let unsigned = |size: usize| ["uchar", "ushort", "uint", "ulong"][size.ilog2() as usize];
    let mut options = vec![
        // Some drivers print warnings to the application's standard error.
        "-w".to_owned(),
        format!("-DLANES={LANES}"),
        format!("-DSTORED={}", unsigned(data_type.size())),
        format!("-DPARTIAL={}", unsigned(data_type.partial_size())),
        format!("-D{data_type}").to_uppercase(),
    ];
    options.extend(Operation::ALL.map(|op| format!("-DOP_{op:?}={}", op as u32).to_uppercase()));
    if on.arithmetic.can_divide_exactly() {
        options.push("-cl-fp32-correctly-rounded-divide-sqrt".to_owned());
    }
    // One string, since `cl3` hands the driver bad pointers for any after the first.
    let source = [ACCESS, if data_type.is_float() { FLOAT } else { INTEGER }, FOLD].concat();
    Program::create_and_build_from_source(&on.context, &source, &options.join(" "))
        .map_err(|cause| DeviceError::Driver { call: "clBuildProgram", cause })
}
