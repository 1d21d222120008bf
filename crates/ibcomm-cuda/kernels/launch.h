// What the host and the kernels agree on. The Rust side is generated from this file.
#pragma once

enum {
    FOLD_MAX_SOURCES = 8,
    // Threads in a block.
    FOLD_THREADS = 256,
    // Loads that each thread has in flight for one source.
    FOLD_UNROLL = 4,
    // Bytes in one access to the widest operand.
    FOLD_PACK_BYTES = 16,
};

// A fold covers `head` single elements, then `packs` packs, then single elements up to `count`.
struct FoldArguments {
    unsigned long long sources[FOLD_MAX_SOURCES];
    unsigned long long output;
    unsigned long long count;
    unsigned long long head;
    unsigned long long packs;
    // Bits to invert so that the element that min or max wants has the least unsigned key.
    unsigned long long key_flip;
    // What a sum of floats is divided by.
    double divisor;
    unsigned source_count;
    // In a mixed kernel, bit k says that source k is f32; bit FOLD_MAX_SOURCES, the output.
    unsigned wide;
};
