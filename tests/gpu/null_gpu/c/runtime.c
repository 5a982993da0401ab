// The CUDA runtime and driver. Device memory is host memory, and kernels are counted but not run.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "null_gpu.h"

atomic_long null_gpu_counts[NUM_COUNTERS];
atomic_bool is_stuck;

// Python sets these two.
cudaError_t null_gpu_sticky_error;  // what a broken context answers from now on, as after a device-side assert
bool null_gpu_has_values = true;

// ---- Starting and forking

static bool has_started, was_forked_after_start;

static void after_fork_in_child(void) { was_forked_after_start = has_started; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, after_fork_in_child); }

cudaError_t enter(void) {
    has_started = true;
    return was_forked_after_start ? cudaErrorInitializationError : cudaSuccess;
}

// For the calls that also report the errors of earlier kernels.
static cudaError_t enter_and_report(void) { return was_forked_after_start ? enter() : null_gpu_sticky_error; }

int cudaGetLastError(void) { return null_gpu_sticky_error; }
int cudaPeekAtLastError(void) { return null_gpu_sticky_error; }

void *new_handle(void) {
    static atomic_long last = 0x1000;  // low numbers stand for the default streams
    return (void *)(last += 16);
}

// ---- Devices. They have an H100's limits, so that PyTorch chooses the kernels that it would choose there.

static const struct cudaDeviceProp PROPERTIES = {
    .name = "Null GPU (no real device)",
    .major = 9,
    .totalGlobalMem = 80L << 30,
    .l2CacheSize = 50 << 20,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535},
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 49152,
    .sharedMemPerBlockOptin = 232448,
    .sharedMemPerMultiprocessor = 233472,
    .unifiedAddressing = 1,
};

static _Thread_local int current_device;

static int count_visible_gpus(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (list == NULL) return NUM_GPUS;
    int count = *list != '\0';
    for (; *list; list++) count += *list == ',';
    return count;
}

int cudaGetDeviceCount(int *count) {
    *count = count_visible_gpus();
    return *count ? enter() : cudaErrorNoDevice;
}

int cudaGetDevice(int *device) {
    *device = current_device;
    return enter();
}

int cudaSetDevice(int device) {
    if (device >= count_visible_gpus()) return cudaErrorInvalidDevice;
    current_device = device;
    return enter();
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = PROPERTIES;
    properties->pciBusID = device;
    return enter();
}

// Its name in CUDA 12.
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *, int) __attribute__((alias("cudaGetDeviceProperties")));

static int attribute_value(enum cudaDeviceAttr attribute) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return PROPERTIES.major;
        case cudaDevAttrComputeCapabilityMinor: return PROPERTIES.minor;
        case cudaDevAttrMultiProcessorCount: return PROPERTIES.multiProcessorCount;
        case cudaDevAttrWarpSize: return PROPERTIES.warpSize;
        case cudaDevAttrMaxGridDimX: return PROPERTIES.maxGridSize[0];
        case cudaDevAttrMaxSharedMemoryPerBlock: return PROPERTIES.sharedMemPerBlock;
        default: return 1024;  // the others are limits that only shape a launch
    }
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
    *value = attribute_value(attribute);
    return enter();
}

int cudaDeviceCanAccessPeer(int *can) { *can = 0; return cudaSuccess; }
int cudaDriverGetVersion(int *version) { *version = 13000; return cudaSuccess; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return cudaSuccess; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return cudaSuccess; }
int cuGetErrorString(int error, const char **text) { *text = "the null GPU's driver"; return cudaSuccess; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = 1;
    return cudaSuccess;
}

// ---- Kernels

LAUNCHES_KERNEL(cudaLaunchKernel)
LAUNCHES_KERNEL(cudaLaunchKernelExC)
LAUNCHES_KERNEL(__cudaLaunchKernel)
DOES_NOTHING(cudaFuncSetAttribute)

int __cudaGetKernel(void **kernel, void *function) { *kernel = function; return cudaSuccess; }
int __cudaPushCallConfiguration(void) { return cudaSuccess; }
int __cudaPopCallConfiguration(void) { return cudaSuccess; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return cudaSuccess; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .ptxVersion = 90, .binaryVersion = 90, .maxThreadsPerBlock = PROPERTIES.maxThreadsPerBlock, .numRegs = 32};
    return enter();
}

// ---- Streams and events. All work is done when its call returns, so they order nothing.

MAKES_HANDLE(cudaStreamCreate)
MAKES_HANDLE(cudaStreamCreateWithFlags)
MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return cudaSuccess; }
int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return cudaSuccess; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = cudaStreamCaptureStatusNone; return enter(); }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 0; return cudaSuccess; }

int cudaEventQuery(void) {
    cudaError_t error = enter_and_report();
    return error == cudaSuccess && is_stuck ? cudaErrorNotReady : error;
}

int cudaStreamQuery(void) { return cudaEventQuery(); }

static cudaError_t wait_for_device(void) {
    null_gpu_counts[HOST_WAITS]++;
    while (is_stuck) usleep(10000);
    return enter_and_report();
}

int cudaDeviceSynchronize(void) { return wait_for_device(); }
int cudaStreamSynchronize(void) { return wait_for_device(); }
int cudaEventSynchronize(void) { return wait_for_device(); }

// ---- Memory. Blocks are remembered so that `is_pinned` has an answer. PyTorch reuses them, so none is freed.

enum { MAX_BLOCKS = 1 << 16 };
static struct Block {
    char *start;
    size_t size;
    enum cudaMemoryType type;
    int device;
} blocks[MAX_BLOCKS];
static atomic_int num_blocks;

static cudaError_t allocate(void **pointer, size_t size, enum cudaMemoryType type) {
    // Pages that are never written cost nothing, so a model larger than the host's memory can be counted.
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *pointer = mmap(NULL, size ? size : 1, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (*pointer == MAP_FAILED || num_blocks >= MAX_BLOCKS) return cudaErrorMemoryAllocation;
    blocks[num_blocks++] = (struct Block){*pointer, size, type, current_device};
    return enter();
}

int cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeDevice); }
int cudaHostAlloc(void **pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeHost); }
DOES_NOTHING(cudaFree)
DOES_NOTHING(cudaFreeHost)
DOES_NOTHING(cudaHostUnregister)

int cudaMemGetInfo(size_t *available, size_t *total) {
    *available = *total = PROPERTIES.totalGlobalMem;
    return enter();
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    for (struct Block *block = blocks; block < blocks + num_blocks; block++) {
        if (block->start <= pointer && pointer < block->start + block->size) {
            attributes->type = block->type;
            attributes->device = block->device;
        }
    }
    return enter();
}

// While values.py runs an operator's host code, memory must stay as it is: the CPU's kernel has yet to read it.
static _Thread_local bool is_dry_run;
void null_gpu_set_dry_run(bool on) { is_dry_run = on; }

// Without values, small copies are still made, since the host may branch on what they hold.
static bool writes(size_t size) { return !is_dry_run && (null_gpu_has_values || size <= 4096); }

int cudaMemcpyAsync(void *to, void *from, size_t size, enum cudaMemcpyKind kind) {
    bool to_host = kind == cudaMemcpyDeviceToHost;
    null_gpu_counts[to_host ? COPIES_TO_HOST : kind == cudaMemcpyHostToDevice ? COPIES_TO_DEVICE : LAUNCHES]++;
    if (to_host && is_dry_run) {
        memset(to, 0, size);  // the host code reads what a kernel should have written, such as a count
    } else if (to_host || writes(size)) {
        memmove(to, from, size);
    }
    return enter_and_report();
}

int cudaMemcpy(void *to, void *from, size_t size, enum cudaMemcpyKind kind) {
    wait_for_device();
    return cudaMemcpyAsync(to, from, size, kind);
}

int cudaMemsetAsync(void *to, int value, size_t size) {
    null_gpu_counts[LAUNCHES]++;
    if (writes(size)) memset(to, value, size);
    return enter_and_report();
}
