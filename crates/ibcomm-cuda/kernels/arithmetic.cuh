// Element formats and operations, bit for bit those of the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "access.cuh"

// A format says how an element is `Stored`, and which `Value` it is reduced as.

// Signed integers are reduced as unsigned ones: both wrap to the same bits.
template <class T>
struct Integer {
    using Stored = T;
    using Value = T;
    static __device__ __forceinline__ T widen(T stored) { return stored; }
    static __device__ __forceinline__ T narrow(T value) { return value; }
};
using U8 = Integer<u8>;
using U16 = Integer<u16>;
using U32 = Integer<u32>;
using U64 = Integer<u64>;

struct F16 {
    using Stored = u16;
    using Value = float;
    static __device__ __forceinline__ float widen(u16 stored) {
        return __half2float(__half(__half_raw{stored}));
    }
    static __device__ __forceinline__ u16 narrow(float value) {
        const u16 rounded = __half_raw(__float2half_rn(value)).x;
        return value != value ? u16(0x7E00) : rounded;
    }
};

struct Bf16 {
    using Stored = u16;
    using Value = float;
    static __device__ __forceinline__ float widen(u16 stored) {
        return bit_cast<float>(u32(stored) << 16);
    }
    static __device__ __forceinline__ u16 narrow(float value) {
        const u16 rounded = __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
        return value != value ? u16(0x7FC0) : rounded;
    }
};

struct F32 {
    using Stored = u32;
    using Value = float;
    static __device__ __forceinline__ float widen(u32 stored) { return bit_cast<float>(stored); }
    static __device__ __forceinline__ u32 narrow(float value) {
        return value != value ? 0x7FC00000u : bit_cast<u32>(value);
    }
};

struct F64 {
    using Stored = u64;
    using Value = double;
    static __device__ __forceinline__ double widen(u64 stored) { return bit_cast<double>(stored); }
    static __device__ __forceinline__ u64 narrow(double value) {
        return value != value ? 0x7FF8000000000000ull : bit_cast<u64>(value);
    }
};

#define IBCOMM_OPERATION(Name, divides_result, expression)              \
    struct Name {                                                       \
        static constexpr bool divides = divides_result;                 \
        template <class T>                                              \
        static __device__ __forceinline__ T apply(T a, T b, u64) {      \
            return T(expression);                                       \
        }                                                               \
    };

IBCOMM_OPERATION(Sum, false, a + b)
IBCOMM_OPERATION(DividedSum, true, a + b)
// Without `1u`, narrow integers would multiply as `int`, which may not overflow.
IBCOMM_OPERATION(Product, false, 1u * a * b)
IBCOMM_OPERATION(And, false, a & b)
IBCOMM_OPERATION(Or, false, a | b)
IBCOMM_OPERATION(Xor, false, a ^ b)

// Min and max, signed and unsigned: they differ only in the bits that are flipped in the key.
struct Extreme {
    static constexpr bool divides = false;
    template <class T>
    static __device__ __forceinline__ T apply(T a, T b, u64 flip) {
        return T(b ^ T(flip)) < T(a ^ T(flip)) ? b : a;
    }
};

struct FloatExtreme {
    static constexpr bool divides = false;

    // Grows with the number, and puts -0 below +0.
    template <class Bits>
    static __device__ __forceinline__ Bits key(Bits bits) {
        constexpr Bits sign = Bits(1) << (8 * sizeof(Bits) - 1);
        return bits & sign ? ~bits : bits | sign;
    }

    template <class T>
    static __device__ __forceinline__ T apply(T a, T b, u64 flip) {
        using Bits = Word<sizeof(T)>;
        const Bits key_a = key(bit_cast<Bits>(a)) ^ Bits(flip);
        const Bits key_b = key(bit_cast<Bits>(b)) ^ Bits(flip);
        return ((b != b) | ((a == a) & (key_b < key_a))) ? b : a;
    }
};
