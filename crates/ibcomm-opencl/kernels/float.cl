// Floating-point arithmetic, bit for bit the host's. The host defines F16, BF16, F32 or F64.

#pragma OPENCL FP_CONTRACT OFF

#ifdef F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define REAL double
#define SIGN 0x8000000000000000ul
#define CANONICAL_NAN 0x7FF8000000000000ul
#else
#define REAL float
#define SIGN 0x80000000u
#define CANONICAL_NAN 0x7FC00000u
#endif

typedef VECTOR(REAL) Real;

// `narrow` rounds to nearest, ties to even. The only NaN that it is given is the canonical one.
#if defined(F16)

// What the exponent biases of f32 and f16 differ by, in an f32's exponent field.
#define REBIAS (112u << 23)

Partial widen(Stored stored) {
    const Partial bits = CONVERT(uint, stored), magnitude = bits & 0x7FFFu;
    const Partial denormal = AS(uint, CONVERT(float, magnitude) * 0x1p-24f);
    const Partial normal = (magnitude << 13) + REBIAS;
    const Partial not_finite = normal + REBIAS;
    return (bits & 0x8000u) << 16
         | (magnitude < 0x0400u ? denormal : magnitude < 0x7C00u ? normal : not_finite);
}

Stored narrow(Partial partial) {
    const Partial magnitude = partial & ~SIGN;
    // The last place of 0.5f is worth as much as an f16 denormal's, so the adder does the rounding.
    const Partial denormal = AS(uint, AS(float, magnitude) + 0.5f) - as_uint(0.5f);
    const Partial normal = min((magnitude - REBIAS + 0x0FFFu + (magnitude >> 13 & 1u)) >> 13, 0x7C00u);
    const Partial number = (partial & SIGN) >> 16 | (magnitude < as_uint(0x1p-14f) ? denormal : normal);
    return CONVERT(ushort, partial == CANONICAL_NAN ? (Partial)0x7E00u : number);
}

#elif defined(BF16)

Partial widen(Stored stored) { return CONVERT(uint, stored) << 16; }

Stored narrow(Partial partial) {
    return CONVERT(ushort, (partial + 0x7FFFu + (partial >> 16 & 1u)) >> 16);
}

#else

Partial widen(Stored stored) { return stored; }

Stored narrow(Partial partial) { return partial; }

#endif

// Grows with the number, and puts -0 below +0.
Partial rank_of(Partial bits) { return bits >= SIGN ? ~bits : bits | SIGN; }

// Max is min with all bits of the ranks flipped.
Partial combine(Partial left, Partial right, uint op, PARTIAL flip) {
    const Real a = AS(REAL, left), b = AS(REAL, right);
    switch (op) {
    case OP_SUM: return AS(PARTIAL, a + b);
    case OP_PRODUCT: return AS(PARTIAL, a * b);
    default:
        return b != b || (a == a && (rank_of(right) ^ flip) < (rank_of(left) ^ flip)) ? right : left;
    }
}

Partial conclude(Partial total, ulong divisor) {
    Real value = AS(REAL, total);
    if (divisor != 1) value /= (REAL)divisor;
    return value != value ? (Partial)CANONICAL_NAN : AS(PARTIAL, value);
}
