//! Which reductions a device can do to the same bits as the host.

use ibcomm_reduce::{DataType, Op};
use opencl3::device::{
    CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, CL_FP_DENORM, CL_FP_INF_NAN, CL_FP_ROUND_TO_NEAREST,
    Device,
};
use opencl3::types::cl_device_fp_config;

/// What a device says of its arithmetic.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arithmetic {
    is_little_endian: bool,
    single: cl_device_fp_config,
    /// Zero if it has no `f64`.
    double: cl_device_fp_config,
}

impl Arithmetic {
    pub(crate) fn of(device: Device) -> opencl3::Result<Self> {
        Ok(Self {
            is_little_endian: device.endian_little()?,
            single: device.single_fp_config()?,
            double: device.double_fp_config()?,
        })
    }

    /// Whether its compiler can be asked to round `f32` quotients correctly, as `f64` ones are.
    pub(crate) fn can_divide_exactly(self) -> bool {
        self.single & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0
    }

    /// Why the device can't do this reduction, if it can't.
    pub(crate) fn obstacle(self, data_type: DataType, op: Op) -> Option<&'static str> {
        let is_double = data_type == DataType::F64;
        let config = if is_double { self.double } else { self.single };
        Some(match () {
            () if !op.supports(data_type) => "the type has no such operation",
            () if !self.is_little_endian => "it is big-endian",
            () if !data_type.is_float() => return None,
            () if is_double && config == 0 => "it has no double precision",
            () if config & CL_FP_DENORM == 0 => "it flushes denormals to zero",
            () if config & CL_FP_INF_NAN == 0 => "it has no infinities or NaNs",
            () if config & CL_FP_ROUND_TO_NEAREST == 0 => "it does not round to nearest",
            () if op == Op::Avg && !is_double && !self.can_divide_exactly() => {
                "its division is not correctly rounded"
            }
            () => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IEEE: cl_device_fp_config = CL_FP_DENORM | CL_FP_INF_NAN | CL_FP_ROUND_TO_NEAREST;
    const EXACT: Arithmetic = Arithmetic {
        is_little_endian: true,
        single: IEEE | CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT,
        double: IEEE,
    };
    const IN_F32: [DataType; 3] = [DataType::F16, DataType::Bf16, DataType::F32];

    fn refused(arithmetic: Arithmetic, op: Op) -> Vec<DataType> {
        let types = DataType::ALL.into_iter().filter(|&data_type| op.supports(data_type));
        types.filter(|&data_type| arithmetic.obstacle(data_type, op).is_some()).collect()
    }

    #[test]
    fn an_exact_device_refuses_nothing() {
        Op::ALL.into_iter().for_each(|op| assert_eq!(refused(EXACT, op), []));
    }

    #[test]
    fn a_missing_feature_costs_only_the_types_that_need_it() {
        for feature in [CL_FP_DENORM, CL_FP_INF_NAN, CL_FP_ROUND_TO_NEAREST] {
            let lacking = Arithmetic { single: EXACT.single & !feature, ..EXACT };
            assert_eq!(refused(lacking, Op::Sum), IN_F32);
        }
        assert_eq!(refused(Arithmetic { double: 0, ..EXACT }, Op::Min), [DataType::F64]);
        assert_eq!(
            refused(Arithmetic { is_little_endian: false, ..EXACT }, Op::Sum),
            DataType::ALL
        );
    }

    #[test]
    fn inexact_division_costs_only_averages() {
        let inexact = Arithmetic { single: IEEE, ..EXACT };
        assert_eq!(refused(inexact, Op::Avg), IN_F32);
        assert_eq!(refused(inexact, Op::Sum), []);
    }
}
