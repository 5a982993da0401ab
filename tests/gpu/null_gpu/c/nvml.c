// NVML, through which PyTorch counts the GPUs without starting CUDA. Each function returns 0 for success.
#include <stdio.h>

#include "null_gpu.h"

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = NUM_GPUS; return 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, void **device) { *device = (void *)(index + 1L); return 0; }

int nvmlDeviceGetUUID(void *device, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%ld", (long)device);
    return 0;
}
