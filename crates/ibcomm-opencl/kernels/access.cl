// Vectors, and their way in and out of memory. This is the first part of every program.
//
// The host defines LANES, the OP_ codes, and two unsigned types: STORED is as wide as an element,
// and PARTIAL as wide as a partial result.

#define PASTE(left, right) left##right
#define JOIN(left, right) PASTE(left, right)
#define VECTOR(type) JOIN(type, LANES)
#define AS(type, vector) JOIN(as_, VECTOR(type))(vector)
#define CONVERT(type, vector) JOIN(convert_, VECTOR(type))(vector)

typedef VECTOR(STORED) Stored;
typedef VECTOR(PARTIAL) Partial;

// These need only the alignment of an element, and touch no more than `lanes` of them.
#define DEFINE_ACCESS(name, type)                                                      \
    VECTOR(type) load_##name(const global uchar *start, ulong index, uint lanes) {     \
        const global type *from = (const global type *)start + index;                  \
        if (lanes == LANES) return VECTOR(vload)(0, from);                             \
        type part[LANES] = {0};                                                        \
        for (uint lane = 0; lane < lanes; ++lane) part[lane] = from[lane];             \
        return VECTOR(vload)(0, part);                                                 \
    }                                                                                  \
                                                                                       \
    void store_##name(VECTOR(type) vector, global uchar *start, ulong index, uint lanes) { \
        global type *to = (global type *)start + index;                                \
        if (lanes == LANES) {                                                          \
            VECTOR(vstore)(vector, 0, to);                                             \
        } else {                                                                       \
            type part[LANES];                                                          \
            VECTOR(vstore)(vector, 0, part);                                           \
            for (uint lane = 0; lane < lanes; ++lane) to[lane] = part[lane];           \
        }                                                                              \
    }

DEFINE_ACCESS(stored, STORED)
DEFINE_ACCESS(partial, PARTIAL)
