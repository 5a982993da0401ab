// What the parts of the library share. A function declares only its first arguments, as far as it reads them.
#pragma once
#include <driver_types.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { NUM_GPUS = 8 };

// In the order of `Counts` in counting.py.
enum Counter { LAUNCHES, HOST_WAITS, COPIES_TO_DEVICE, COPIES_TO_HOST, COLLECTIVES, COLLECTIVE_BYTES, NUM_COUNTERS };
extern atomic_long null_gpu_counts[NUM_COUNTERS];

// A collective's peer has died. Its kernel never ends, as over NVLink, and so neither does a wait for the device.
extern atomic_bool is_stuck;

// Starts CUDA. It fails in a process that was forked after CUDA had started, as the driver does.
cudaError_t enter(void);

// For calls that have nothing to do, that launch a kernel, and that make an object which is never looked into.
#define DOES_NOTHING(name) int name(void) { return enter(); }
#define LAUNCHES_KERNEL(name) int name(void) { null_gpu_counts[LAUNCHES]++; return enter(); }
#define MAKES_HANDLE(name) int name(void **handle) { *handle = new_handle(); return enter(); }
void *new_handle(void);
