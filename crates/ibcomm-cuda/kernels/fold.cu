// The reduction kernels: a left fold of up to eight sources, in one pass over memory.
//
// A thread reads all sources of an element before it writes that element, and no other thread
// touches it, so the output may be one of the sources.

#include "arithmetic.cuh"
#include "launch.h"

template <class T, int Lanes>
struct Pack {
    T lane[Lanes];
};

// One thread's share of one step: `Unroll` packs of `Lanes` elements, kept in registers.
template <class Value, int Lanes, int Unroll>
struct Share {
    u64 first_element[Unroll];
    bool present[Unroll];

    using Values = Value[Unroll][Lanes];

    template <class Format>
    __device__ __forceinline__ void read(u64 source, Values& values) const {
        using Stored = typename Format::Stored;
        using Access = Word<sizeof(Stored) * Lanes>;
        // All loads are issued before the first is used.
        Access words[Unroll];
#pragma unroll
        for (int u = 0; u < Unroll; ++u) {
            words[u] = load<Access>(source + first_element[u] * sizeof(Stored));
        }
#pragma unroll
        for (int u = 0; u < Unroll; ++u) {
            const auto pack = bit_cast<Pack<Stored, Lanes>>(words[u]);
#pragma unroll
            for (int i = 0; i < Lanes; ++i) values[u][i] = Format::widen(pack.lane[i]);
        }
    }

    template <class Format>
    __device__ __forceinline__ void write(u64 output, const Values& values) const {
        using Stored = typename Format::Stored;
        using Access = Word<sizeof(Stored) * Lanes>;
#pragma unroll
        for (int u = 0; u < Unroll; ++u) {
            Pack<Stored, Lanes> pack;
#pragma unroll
            for (int i = 0; i < Lanes; ++i) pack.lane[i] = Format::narrow(values[u][i]);
            if (present[u]) store(output + first_element[u] * sizeof(Stored), bit_cast<Access>(pack));
        }
    }
};

// Operands are in `Format`, but for those that the arguments mark as `Wide`.
template <class Format, class Wide, class Operation>
struct Fold {
    using Value = typename Format::Value;
    static constexpr bool mixed = sizeof(typename Wide::Stored) != sizeof(typename Format::Stored);
    static constexpr int pack_lanes = FOLD_PACK_BYTES / sizeof(typename Wide::Stored);

    const FoldArguments& arguments;

    __device__ __forceinline__ bool is_wide(unsigned operand) const {
        return mixed && (arguments.wide >> operand & 1);
    }

    template <class S>
    __device__ __forceinline__ void read(const S& share, unsigned source, typename S::Values& to) const {
        if (is_wide(source)) {
            share.template read<Wide>(arguments.sources[source], to);
        } else {
            share.template read<Format>(arguments.sources[source], to);
        }
    }

    template <int Lanes, int Unroll>
    __device__ __forceinline__ void reduce(const Share<Value, Lanes, Unroll>& share) const {
        Value total[Unroll][Lanes];
        read(share, 0, total);
#pragma unroll 1
        for (unsigned source = 1; source < arguments.source_count; ++source) {
            Value next[Unroll][Lanes];
            read(share, source, next);
#pragma unroll
            for (int at = 0; at < Unroll * Lanes; ++at) {
                Value& so_far = total[at / Lanes][at % Lanes];
                so_far = Operation::apply(so_far, next[at / Lanes][at % Lanes], arguments.key_flip);
            }
        }
        if (Operation::divides && arguments.divisor != 1) {
#pragma unroll
            for (int at = 0; at < Unroll * Lanes; ++at) {
                total[at / Lanes][at % Lanes] /= Value(arguments.divisor);
            }
        }
        if (is_wide(FOLD_MAX_SOURCES)) {
            share.template write<Wide>(arguments.output, total);
        } else {
            share.template write<Format>(arguments.output, total);
        }
    }

    // Spreads `items` packs, or single elements, over the grid. A warp's accesses are contiguous.
    template <int Lanes, int Unroll>
    __device__ __forceinline__ void sweep(u64 items) const {
        constexpr u64 tile = FOLD_THREADS * Unroll;
#pragma unroll 1
        for (u64 first = blockIdx.x * tile + threadIdx.x; first < items; first += gridDim.x * tile) {
            Share<Value, Lanes, Unroll> share;
#pragma unroll
            for (int u = 0; u < Unroll; ++u) {
                // Past the end a thread rereads its first item, so that no branch parts the loads.
                share.present[u] = first + u * FOLD_THREADS < items;
                const u64 item = share.present[u] ? first + u * FOLD_THREADS : first;
                share.first_element[u] = Lanes > 1               ? arguments.head + item * Lanes
                                         : item < arguments.head ? item
                                                                 : item + arguments.packs * pack_lanes;
            }
            reduce(share);
        }
    }

    __device__ __forceinline__ void run() const {
        // Each lane takes a register, so bytes go in two shorter steps.
        sweep<pack_lanes, (pack_lanes > 8 ? FOLD_UNROLL / 2 : FOLD_UNROLL)>(arguments.packs);
        sweep<1, FOLD_UNROLL>(arguments.count - arguments.packs * pack_lanes);
    }
};

// Lets the sources be indexed in place, with no copy in local memory. Older GPUs lack it.
#if __CUDA_ARCH__ >= 700
#define IBCOMM_IN_PLACE __grid_constant__
#else
#define IBCOMM_IN_PLACE
#endif

#define IBCOMM_KERNEL(name, Format, Wide, Operation)                    \
    extern "C" __global__ void __launch_bounds__(FOLD_THREADS)          \
        ibcomm_fold_##name(const IBCOMM_IN_PLACE FoldArguments arguments) { \
        Fold<Format, Wide, Operation>{arguments}.run();                 \
    }

#define IBCOMM_INTEGER_KERNELS(name, Format)            \
    IBCOMM_KERNEL(name##_sum, Format, Format, Sum)      \
    IBCOMM_KERNEL(name##_prod, Format, Format, Product) \
    IBCOMM_KERNEL(name##_extreme, Format, Format, Extreme)

#define IBCOMM_BITWISE_KERNELS(name, Format)       \
    IBCOMM_KERNEL(name##_and, Format, Format, And) \
    IBCOMM_KERNEL(name##_or, Format, Format, Or)   \
    IBCOMM_KERNEL(name##_xor, Format, Format, Xor)

#define IBCOMM_FLOAT_KERNELS(name, Format, Wide)        \
    IBCOMM_KERNEL(name##_sum, Format, Wide, DividedSum) \
    IBCOMM_KERNEL(name##_prod, Format, Wide, Product)   \
    IBCOMM_KERNEL(name##_extreme, Format, Wide, FloatExtreme)

IBCOMM_INTEGER_KERNELS(u8, U8)
IBCOMM_INTEGER_KERNELS(u16, U16)
IBCOMM_INTEGER_KERNELS(u32, U32)
IBCOMM_INTEGER_KERNELS(u64, U64)
IBCOMM_BITWISE_KERNELS(u8, U8)
IBCOMM_BITWISE_KERNELS(u32, U32)
IBCOMM_FLOAT_KERNELS(f16, F16, F16)
IBCOMM_FLOAT_KERNELS(f16_mixed, F16, F32)
IBCOMM_FLOAT_KERNELS(bf16, Bf16, Bf16)
IBCOMM_FLOAT_KERNELS(bf16_mixed, Bf16, F32)
IBCOMM_FLOAT_KERNELS(f32, F32, F32)
IBCOMM_FLOAT_KERNELS(f64, F64, F64)
