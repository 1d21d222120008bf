// Integer arithmetic. Signed integers are reduced as unsigned ones: both wrap to the same bits.

Partial widen(Stored stored) { return stored; }

Stored narrow(Partial partial) { return partial; }

// Min and max, signed and unsigned, differ only in the bits that are flipped before comparing.
Partial combine(Partial left, Partial right, uint op, PARTIAL flip) {
    switch (op) {
    case OP_SUM: return left + right;
    case OP_PRODUCT: return left * right;
    case OP_EXTREME: return (right ^ flip) < (left ^ flip) ? right : left;
    case OP_AND: return left & right;
    case OP_OR: return left | right;
    default: return left ^ right;
    }
}

Partial conclude(Partial total, ulong divisor) { return total; }
