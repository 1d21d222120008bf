/* That each name of a type or an operation means what it says. It needs two ranks. */
#include "check.h"

#define REDUCES(T, type, op, first, second, expected)                                              \
    do {                                                                                           \
        T mine[3] = {0, ibcomm_rank(comm) == 0 ? (T)(first) : (T)(second)}, all[3] = {0, 0, 9};    \
        OK(ibcomm_allreduce(comm, mine, all, 2, type, op));                                        \
        CHECK(all[0] == 0 && all[1] == (T)(expected) && all[2] == 9);                              \
    } while (0)

void test_elements(void) {
    ibcomm_communicator_t *comm = join();
    REDUCES(int8_t, IBCOMM_I8, IBCOMM_MAX, -1, 1, 1);
    REDUCES(int16_t, IBCOMM_I16, IBCOMM_MAX, -1, 1, 1);
    REDUCES(int32_t, IBCOMM_I32, IBCOMM_MAX, -1, 1, 1);
    REDUCES(int64_t, IBCOMM_I64, IBCOMM_MAX, -1, 1, 1);
    REDUCES(uint8_t, IBCOMM_U8, IBCOMM_MIN, -1, 1, 1);
    REDUCES(uint16_t, IBCOMM_U16, IBCOMM_MIN, -1, 1, 1);
    REDUCES(uint32_t, IBCOMM_U32, IBCOMM_MIN, -1, 1, 1);
    REDUCES(uint64_t, IBCOMM_U64, IBCOMM_MIN, -1, 1, 1);
    /* 1 + 2 = 3 */
    REDUCES(uint16_t, IBCOMM_F16, IBCOMM_SUM, 0x3c00, 0x4000, 0x4200);
    REDUCES(uint16_t, IBCOMM_BF16, IBCOMM_SUM, 0x3f80, 0x4000, 0x4040);
    REDUCES(float, IBCOMM_F32, IBCOMM_AVG, 1, 2, 1.5);
    REDUCES(double, IBCOMM_F64, IBCOMM_PROD, 1.5, 3, 4.5);
    REDUCES(int32_t, IBCOMM_I32, IBCOMM_AND, 12, 10, 8);
    REDUCES(int32_t, IBCOMM_I32, IBCOMM_OR, 12, 10, 14);
    REDUCES(int32_t, IBCOMM_I32, IBCOMM_XOR, 12, 10, 6);

    char text[] = "......";
    OK(ibcomm_allgather(comm, ibcomm_rank(comm) == 0 ? "one" : "two", text, 3, IBCOMM_BYTE));
    CHECK(strcmp(text, "onetwo") == 0);
    leave(comm);

    /* Programs that are already compiled hold these numbers. */
    static const int types[] = {IBCOMM_BYTE, IBCOMM_I8,   IBCOMM_I16, IBCOMM_I32, IBCOMM_I64,
                                IBCOMM_U8,   IBCOMM_U16,  IBCOMM_U32, IBCOMM_U64, IBCOMM_F16,
                                IBCOMM_BF16, IBCOMM_F32,  IBCOMM_F64};
    static const int ops[] = {IBCOMM_SUM, IBCOMM_PROD, IBCOMM_MIN, IBCOMM_MAX,
                              IBCOMM_AVG, IBCOMM_AND,  IBCOMM_OR,  IBCOMM_XOR};
    static const int links[] = {IBCOMM_LINK_NONE, IBCOMM_LINK_SHM, IBCOMM_LINK_VERBS,
                                IBCOMM_LINK_TCP};
    for (int i = 0; i < 13; i++) CHECK(types[i] == 1 + i);
    for (int i = 0; i < 8; i++) CHECK(ops[i] == 101 + i);
    for (int i = 0; i < 4; i++) CHECK(links[i] == i);
}
