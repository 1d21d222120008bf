/* Every call's result, against a model that works element by element. */
#include "check.h"

enum call {
    ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, GATHER, SCATTER, SEND_RECV,
    SENDRECV, CALLS
};

struct trial {
    enum call call;
    bool is_uneven, is_in_place, is_started;
    int rank, size, root;
    size_t len;
};

/* The elements of part `part`, of an array that rank `owner` sends. Some uneven parts are empty. */
static size_t part_len(const struct trial *t, int owner, int part) {
    int pattern = t->call == ALLTOALL ? 2 * owner + part + 1 : part + 2;
    return t->is_uneven ? t->len * (size_t)(pattern % 4) : t->len;
}

static size_t part_start(const struct trial *t, int owner, int part) {
    return part == 0 ? 0 : part_start(t, owner, part - 1) + part_len(t, owner, part - 1);
}

static int32_t input_at(int rank, size_t i) { return (int32_t)(7 * i) + 1000003 * (rank + 1); }

static int32_t sum_at(int size, size_t i) {
    return size == 0 ? 0 : sum_at(size - 1, i) + input_at(size - 1, i);
}

static size_t input_len(const struct trial *t) {
    size_t all = part_start(t, t->rank, t->size);
    switch (t->call) {
    case REDUCE_SCATTER: case ALLTOALL: return all;
    case SCATTER: return t->rank == t->root ? all : 0;
    case ALLGATHER: case GATHER: return part_len(t, t->rank, t->rank);
    case SEND_RECV: case SENDRECV: return t->len + (size_t)t->rank;
    default: return t->len;
    }
}

/* Writes this rank's output, and returns its length. */
static size_t model(const struct trial *t, int32_t *out) {
    size_t n = 0, own = part_len(t, t->rank, t->rank), start = part_start(t, t->rank, t->rank);
    int left = (t->rank + t->size - 1) % t->size;
    if ((t->call == REDUCE || t->call == GATHER) && t->rank != t->root) return 0;
    switch (t->call) {
    case ALLREDUCE: case REDUCE:
        for (; n < t->len; n++) out[n] = sum_at(t->size, n);
        break;
    case REDUCE_SCATTER:
        for (; n < own; n++) out[n] = sum_at(t->size, start + n);
        break;
    case BROADCAST:
        for (; n < t->len; n++) out[n] = input_at(t->root, n);
        break;
    case SCATTER:
        for (; n < own; n++) out[n] = input_at(t->root, start + n);
        break;
    case ALLGATHER: case GATHER:
        for (int r = 0; r < t->size; r++)
            for (size_t i = 0; i < part_len(t, r, r); i++) out[n++] = input_at(r, i);
        break;
    case ALLTOALL:
        for (int r = 0; r < t->size; r++)
            for (size_t i = 0; i < part_len(t, r, t->rank); i++)
                out[n++] = input_at(r, part_start(t, r, t->rank) + i);
        break;
    default:
        for (; n < t->len + (size_t)left; n++) out[n] = input_at(left, n);
    }
    return n;
}

#define EITHER_FORM(name, ...)                                                                     \
    (t->is_started ? ibcomm_start_##name(comm, __VA_ARGS__, &requests[started++])                  \
                   : ibcomm_##name(comm, __VA_ARGS__))
#define EITHER_PARTS(name, ...)                                                                    \
    (t->is_uneven ? EITHER_FORM(name##_uneven, in, out, counts, __VA_ARGS__)                       \
                  : EITHER_FORM(name, in, out, t->len, __VA_ARGS__))

static void make_call(ibcomm_communicator_t *comm, const struct trial *t, void *in, void *out) {
    const ibcomm_data_type_t type = IBCOMM_I32;
    int right = (t->rank + 1) % t->size, left = (t->rank + t->size - 1) % t->size, started = 0;
    size_t sent = t->len + (size_t)t->rank, received = t->len + (size_t)left;
    size_t counts[MOST_RANKS], recv_counts[MOST_RANKS];
    for (int r = 0; r < t->size; r++) {
        counts[r] = part_len(t, t->rank, r);
        recv_counts[r] = part_len(t, r, t->rank);
    }
    ibcomm_request_t *requests[2];
    switch (t->call) {
    case ALLREDUCE: OK(EITHER_FORM(allreduce, in, out, t->len, type, IBCOMM_SUM)); break;
    case REDUCE: OK(EITHER_FORM(reduce, in, out, t->len, type, IBCOMM_SUM, t->root)); break;
    case REDUCE_SCATTER: OK(EITHER_PARTS(reduce_scatter, type, IBCOMM_SUM)); break;
    case BROADCAST: OK(EITHER_FORM(broadcast, out, t->len, type, t->root)); break;
    case ALLGATHER: OK(EITHER_PARTS(allgather, type)); break;
    case GATHER: OK(EITHER_PARTS(gather, type, t->root)); break;
    case SCATTER: OK(EITHER_PARTS(scatter, type, t->root)); break;
    case ALLTOALL:
        OK(t->is_uneven ? EITHER_FORM(alltoall_uneven, in, out, counts, recv_counts, type)
                        : EITHER_FORM(alltoall, in, out, t->len, type));
        break;
    case SEND_RECV:
        if (t->rank == 0) OK(EITHER_FORM(send, in, sent, type, right, 5));
        OK(EITHER_FORM(recv, out, received, type, left, 5));
        if (t->rank != 0) OK(EITHER_FORM(send, in, sent, type, right, 5));
        break;
    default: OK(EITHER_FORM(sendrecv, in, out, sent, received, type, right, left, 6));
    }
    /* A request must have copied them. */
    memset(counts, 0xff, sizeof counts);
    memset(recv_counts, 0xff, sizeof recv_counts);
    while (started > 0) OK(ibcomm_wait(&requests[--started]));
}

static void run(ibcomm_communicator_t *comm, const struct memory *memory, const struct trial *t) {
    /* Elements beyond the buffers must stay zero. */
    size_t room = 3 * MOST_RANKS * (t->len + 1), bytes = room * sizeof(int32_t);
    int32_t *input = calloc(4, bytes), *output = input + room;
    int32_t *expected = output + room, *unchanged = expected + room;
    size_t in_len = input_len(t), out_len = model(t, expected);

    if (t->is_in_place) {
        size_t own = part_start(t, t->rank, t->rank);
        size_t in_at = in_len > 0 && in_len < out_len ? own : 0;
        size_t out_at = out_len > 0 && out_len < in_len ? own : 0;
        for (size_t i = 0; i < in_len; i++) input[in_at + i] = input_at(t->rank, i);
        void *data = memory->upload(input, bytes);
        make_call(comm, t, data, data);
        memory->download(output, data, bytes);
        CHECK(memcmp(output + out_at, expected, out_len * sizeof(int32_t)) == 0);
        CHECK(output[in_len > out_len ? in_len : out_len] == 0);
        CHECK(out_len > 0 || memcmp(output, input, bytes) == 0);
    } else {
        for (size_t i = 0; i < in_len; i++) input[i] = input_at(t->rank, i);
        void *in = memory->upload(input, bytes), *out = memory->upload(output, bytes);
        make_call(comm, t, in_len > 0 ? in : NULL, out_len > 0 ? out : NULL);
        memory->download(unchanged, in, bytes);
        memory->download(output, out, bytes);
        CHECK(memcmp(output, expected, bytes) == 0);
        CHECK(memcmp(unchanged, input, bytes) == 0);
    }
    free(input);
}

static bool exists(const struct trial *t) {
    switch (t->call) {
    case ALLREDUCE: case REDUCE: return !t->is_uneven;
    case BROADCAST: return !t->is_uneven && t->is_in_place;
    case ALLTOALL: return !(t->is_uneven && t->is_in_place);
    case SEND_RECV: case SENDRECV: return !t->is_uneven && !t->is_in_place;
    default: return true;
    }
}

void check_calls(ibcomm_communicator_t *comm, const struct memory *memory, size_t len) {
    int rank = ibcomm_rank(comm), size = ibcomm_size(comm);
    for (enum call call = 0; call < CALLS; call++) {
        for (int form = 0; form < 8; form++) {
            struct trial t = {call, form & 1, form & 2, form & 4, rank, size, (form + 1) % size, len};
            if (exists(&t)) run(comm, memory, &t);
        }
    }
    ibcomm_request_t *request;
    OK(ibcomm_start_barrier(comm, &request));
    OK(ibcomm_barrier(comm));
    OK(ibcomm_wait(&request));
}

static void *upload(const void *from, size_t bytes) { return memcpy(malloc(bytes), from, bytes); }

static void download(void *to, void *from, size_t bytes) {
    memcpy(to, from, bytes);
    free(from);
}

void test_calls(void) {
    static const size_t lens[] = {0, 1, 20011};
    ibcomm_communicator_t *comm = join();
    for (int i = 0; i < 3; i++) check_calls(comm, &(struct memory){upload, download}, lens[i]);
    leave(comm);
}
