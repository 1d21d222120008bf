//! Printing and parsing.

use ibcomm_reduce::{DataType, InstructionSet, Op};

#[test]
fn what_is_printed_parses_in_any_case() {
    for data_type in DataType::ALL {
        assert_eq!(data_type.to_string(), format!("{data_type:?}").to_lowercase());
        assert_eq!(format!(" {data_type}\r\n").to_uppercase().parse(), Ok(data_type));
    }
    for op in Op::ALL {
        assert_eq!(op.to_string(), format!("{op:?}").to_lowercase());
        assert_eq!(format!("\t{op} ").to_uppercase().parse(), Ok(op));
    }
}

#[test]
fn the_names_of_other_tools_parse() {
    use DataType::*;
    let names =
        "int8 uint8 int32 int uint32 int64 uint64 half float16 bfloat16 float float32 double";
    let parsed: Vec<DataType> = names.split(' ').map(|name| name.parse().unwrap()).collect();
    assert_eq!(parsed, [I8, U8, I32, I32, U32, I64, U64, F16, F16, Bf16, F32, F32, F64]);
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    let message = "f8".parse::<DataType>().unwrap_err().to_string();
    assert!(message.starts_with("unknown data type \"f8\": expected one of i8, i16,"), "{message}");
    let message = "".parse::<Op>().unwrap_err().to_string();
    assert_eq!(
        message,
        "unknown operation \"\": expected one of sum, prod, min, max, avg, and, or, xor"
    );
}

#[test]
fn names_can_be_padded_into_columns() {
    assert_eq!(format!("{:>5}{:>4}", DataType::Bf16, Op::Or), " bf16  or");
    assert_eq!(
        InstructionSet::ALL.map(|set| format!("{set:<6}")),
        ["avx512", "avx2  ", "portable"]
    );
}
