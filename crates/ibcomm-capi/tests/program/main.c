/* Runs the scenario that its argument names. */
#include <unistd.h>

#include "check.h"

ibcomm_communicator_t *join(void) {
    ibcomm_communicator_t *comm;
    OK(ibcomm_from_env(&comm));
    CHECK(ibcomm_size(comm) <= MOST_RANKS);
    return comm;
}

void leave(ibcomm_communicator_t *comm) {
    OK(ibcomm_close(comm));
    OK(ibcomm_destroy(comm));
}

int sum(ibcomm_communicator_t *comm, int value) {
    OK(ibcomm_allreduce(comm, &value, &value, 1, IBCOMM_I32, IBCOMM_SUM));
    return value;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    alarm(LONGEST_SCENARIO);
#define RUN(name)                                                                                  \
    if (strcmp(argv[1], #name) == 0) {                                                             \
        test_##name();                                                                             \
        puts("passed");                                                                            \
        return EXIT_SUCCESS;                                                                       \
    }
    SCENARIOS(RUN)
    CHECK(!"the scenario exists");
}
