// A left fold of up to eight sources, in one pass over memory.
//
// A work-item reads all sources of an element before it writes that element, and no other touches
// it, so the output may be one of the sources.

#define MAX_SOURCES 8

// Bit `n` of `partials` says that source `n` holds partial results, and the last bit, the output.
bool is_partial(uint partials, uint operand) {
    return sizeof(PARTIAL) != sizeof(STORED) && (partials >> operand & 1);
}

// Offsets are in bytes. Each work-group takes `share` elements, a multiple of LANES.
kernel void fold(const global uchar *s0, const global uchar *s1, const global uchar *s2,
                 const global uchar *s3, const global uchar *s4, const global uchar *s5,
                 const global uchar *s6, const global uchar *s7, ulong8 offsets, uint source_count,
                 global uchar *output, ulong output_offset, uint partials, ulong count, ulong share,
                 uint op, ulong flip, ulong divisor) {
    const global uchar *sources[MAX_SOURCES] = {
        s0 + offsets.s0, s1 + offsets.s1, s2 + offsets.s2, s3 + offsets.s3,
        s4 + offsets.s4, s5 + offsets.s5, s6 + offsets.s6, s7 + offsets.s7,
    };
    const ulong first = get_group_id(0) * share, end = min(first + share, count);
    const ulong step = get_local_size(0) * LANES;

    for (ulong index = first + get_local_id(0) * LANES; index < end; index += step) {
        const uint lanes = min(end - index, (ulong)LANES);
        Partial total = 0;
        for (uint source = 0; source < source_count; ++source) {
            const Partial next = is_partial(partials, source)
                               ? load_partial(sources[source], index, lanes)
                               : widen(load_stored(sources[source], index, lanes));
            total = source == 0 ? next : combine(total, next, op, (PARTIAL)flip);
        }
        total = conclude(total, divisor);
        if (is_partial(partials, MAX_SOURCES)) {
            store_partial(total, output + output_offset, index, lanes);
        } else {
            store_stored(narrow(total), output + output_offset, index, lanes);
        }
    }
}
