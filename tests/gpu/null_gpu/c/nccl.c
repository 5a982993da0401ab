// NCCL between the processes of one host. Each message is a file in $NULL_GPU_FOLDER, and each call blocks until done.
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "null_gpu.h"

// The numbers are those of nccl.h, which cannot be included without nvcc.
enum { SUCCESS = 0, SUM = 0 };
typedef enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 } Type;
typedef struct { char text[128]; } Id;

enum { MAX_RANKS = 64, MAX_RECEIVES = 256 };
typedef struct {
    Id id;
    int rank, size;
    long num_sent[MAX_RANKS], num_received[MAX_RANKS];
    pid_t pids[MAX_RANKS];
} Communicator;

static void fail(const char *reason) {
    fprintf(stderr, "The null GPU's NCCL: %s.\n", reason);
    abort();
}

static size_t size_of(size_t count, Type type) {
    switch (type) {
        case INT64: case UINT64: case FLOAT64: return 8 * count;
        case INT32: case UINT32: case FLOAT32: return 4 * count;
        case FLOAT16: case BFLOAT16: return 2 * count;
        default: return count;
    }
}

static size_t count_collective(size_t count, Type type) {
    null_gpu_counts[COLLECTIVES]++;
    null_gpu_counts[COLLECTIVE_BYTES] += size_of(count, type);
    return size_of(count, type);
}

// ---- Messages

static void name_message(char *path, Communicator *comm, int from, int to, long number, const char *suffix) {
    snprintf(path, PATH_MAX, "%s/%s-%d-%d-%ld%s", getenv("NULL_GPU_FOLDER"), comm->id.text, from, to, number, suffix);
}

static void send_to(Communicator *comm, int to, const void *data, size_t size) {
    char path[PATH_MAX], partial[PATH_MAX];  // renamed when whole, so that the receiver never sees a part
    name_message(partial, comm, comm->rank, to, comm->num_sent[to], ".partial");
    name_message(path, comm, comm->rank, to, comm->num_sent[to]++, "");
    FILE *file = fopen(partial, "w");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) || rename(partial, path)) {
        fail("a message cannot be written");
    }
}

// A process that its parent has not yet waited for is dead too.
static bool is_dead(pid_t pid) {
    char path[64], state = 'Z';
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    if (file == NULL) return true;
    bool is_running = fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state != 'Z';
    fclose(file);
    return !is_running;
}

static void receive_from(Communicator *comm, int from, void *data, size_t size) {
    char path[PATH_MAX];
    name_message(path, comm, from, comm->rank, comm->num_received[from]++, "");
    FILE *file;
    while ((file = fopen(path, "r")) == NULL) {
        // It may have sent the message just before it died, so look once more.
        if (comm->pids[from] && is_dead(comm->pids[from]) && access(path, F_OK) != 0) is_stuck = true;
        if (is_stuck) return;
        usleep(1000);
    }
    if (fread(data, 1, size, file) != size || fgetc(file) != EOF) fail("the ranks' sizes differ");
    fclose(file);
    unlink(path);
}

// Rank r's part lies at `data + r * stride`. With a stride of 0, all get the same.
static void send_to_each(Communicator *comm, const char *data, size_t size, size_t stride) {
    for (int rank = 0; rank < comm->size; rank++) send_to(comm, rank, data + rank * stride, size);
}

static void receive_from_each(Communicator *comm, char *data, size_t size) {
    for (int rank = 0; rank < comm->size; rank++) receive_from(comm, rank, data + rank * size, size);
}

static void add(void *total, const void *term, size_t count, Type type) {
    for (size_t i = 0; i < count; i++) {
        switch (type) {
            case INT32: ((int32_t *)total)[i] += ((int32_t *)term)[i]; break;
            case INT64: ((int64_t *)total)[i] += ((int64_t *)term)[i]; break;
            case FLOAT32: ((float *)total)[i] += ((float *)term)[i]; break;
            case FLOAT64: ((double *)total)[i] += ((double *)term)[i]; break;
            default: fail("only int32, int64, float32 and float64 can be summed");
        }
    }
}

static void receive_sum(Communicator *comm, void *total, size_t count, Type type, int reduction) {
    if (reduction != SUM) fail("the only reduction is the sum");
    size_t size = size_of(count, type);
    void *term = malloc(size);
    receive_from(comm, 0, total, size);  // starting from zeros would lose the sign of -0.0
    for (int rank = 1; rank < comm->size; rank++) {
        receive_from(comm, rank, term, size);
        add(total, term, count, type);
    }
    free(term);
}

// ---- Communicators

int ncclGetUniqueId(Id *id) {
    *id = (Id){0};
    snprintf(id->text, sizeof id->text, "%d.%p", getpid(), new_handle());
    return SUCCESS;
}

int ncclCommInitRank(Communicator **made, int size, Id id, int rank) {
    if (size > MAX_RANKS) fail("there are too many ranks");
    Communicator *comm = *made = malloc(sizeof *comm);
    *comm = (Communicator){.id = id, .rank = rank, .size = size};
    pid_t pid = getpid();
    send_to_each(comm, (char *)&pid, sizeof pid, 0);
    receive_from_each(comm, (char *)comm->pids, sizeof pid);
    return SUCCESS;
}

int ncclCommInitRankConfig(Communicator **made, int size, Id id, int rank) {
    return ncclCommInitRank(made, size, id, rank);
}

int ncclCommCount(Communicator *comm, int *size) { *size = comm->size; return SUCCESS; }
int ncclCommUserRank(Communicator *comm, int *rank) { *rank = comm->rank; return SUCCESS; }
int ncclCommGetAsyncError(Communicator *comm, int *error) { *error = SUCCESS; return SUCCESS; }
int ncclCommAbort(void) { is_stuck = false; return SUCCESS; }
DOES_NOTHING(ncclCommFinalize)
DOES_NOTHING(ncclCommDestroy)
DOES_NOTHING(ncclCommRegister)
DOES_NOTHING(ncclCommDeregister)

// ---- Collectives

int ncclAllReduce(char *input, char *output, size_t count, Type type, int reduction, Communicator *comm) {
    send_to_each(comm, input, count_collective(count, type), 0);
    receive_sum(comm, output, count, type, reduction);
    return SUCCESS;
}

int ncclReduceScatter(char *input, char *output, size_t count, Type type, int reduction, Communicator *comm) {
    size_t size = count_collective(count, type);
    send_to_each(comm, input, size, size);
    receive_sum(comm, output, count, type, reduction);
    return SUCCESS;
}

int ncclAllGather(char *input, char *output, size_t count, Type type, Communicator *comm) {
    size_t size = count_collective(count, type);
    send_to_each(comm, input, size, 0);
    receive_from_each(comm, output, size);
    return SUCCESS;
}

int ncclAlltoAll(char *input, char *output, size_t count, Type type, Communicator *comm) {
    size_t size = count_collective(count, type);
    send_to_each(comm, input, size, size);
    receive_from_each(comm, output, size);
    return SUCCESS;
}

int ncclBroadcast(char *input, char *output, size_t count, Type type, int root, Communicator *comm) {
    size_t size = count_collective(count, type);
    if (comm->rank == root) send_to_each(comm, input, size, 0);
    receive_from(comm, root, output, size);
    return SUCCESS;
}

int ncclBcast(char *data, size_t count, Type type, int root, Communicator *comm) {
    return ncclBroadcast(data, data, count, type, root, comm);
}

// ---- Sends and receives. Receives wait for the end of their group, since the sends that they need may come later.

static _Thread_local struct Receive {
    Communicator *comm;
    int from;
    void *data;
    size_t size;
} receives[MAX_RECEIVES];
static _Thread_local int num_receives;

DOES_NOTHING(ncclGroupStart)

int ncclSend(char *input, size_t count, Type type, int to, Communicator *comm) {
    send_to(comm, to, input, count_collective(count, type));
    return SUCCESS;
}

int ncclRecv(char *output, size_t count, Type type, int from, Communicator *comm) {
    if (num_receives == MAX_RECEIVES) fail("a group has too many receives");
    receives[num_receives++] = (struct Receive){comm, from, output, size_of(count, type)};
    return SUCCESS;
}

int ncclGroupEnd(void) {
    for (struct Receive *next = receives; next < receives + num_receives; next++) {
        receive_from(next->comm, next->from, next->data, next->size);
    }
    num_receives = 0;
    return SUCCESS;
}
