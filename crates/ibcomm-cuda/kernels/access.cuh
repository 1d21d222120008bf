// Loads and stores of device memory.
#pragma once

#include <string.h>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

template <class To, class From>
__device__ __forceinline__ To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// The type that moves so many bytes in one instruction.
template <int Bytes> struct WordOf;
template <> struct WordOf<1> { using Type = u8; };
template <> struct WordOf<2> { using Type = u16; };
template <> struct WordOf<4> { using Type = u32; };
template <> struct WordOf<8> { using Type = u64; };
template <> struct WordOf<16> { struct Type { u32 x, y, z, w; }; };
template <int Bytes> using Word = typename WordOf<Bytes>::Type;

// Whoever compiles the kernels for a host says what an address means there.
#ifdef __CUDACC__

template <class W>
__device__ __forceinline__ W load(u64 address) {
    return *static_cast<const W*>(__cvta_global_to_generic(address));
}

template <class W>
__device__ __forceinline__ void store(u64 address, W word) {
    *static_cast<W*>(__cvta_global_to_generic(address)) = word;
}

// Spelled out, since the optimiser splits a wide access whose parts are used as narrow lanes.
template <>
__device__ __forceinline__ Word<16> load(u64 address) {
    Word<16> word;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(address)
                 : "memory");
    return word;
}

template <>
__device__ __forceinline__ void store(u64 address, Word<16> word) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(address), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
                 : "memory");
}

#endif
