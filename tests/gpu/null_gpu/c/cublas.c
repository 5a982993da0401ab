// cuBLAS. Most of its functions differ only in name, so launch.py lists those that the installed PyTorch calls.
#include "null_gpu.h"

MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)

int cublasLtMatmulAlgoGetHeuristic(
    void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference, int num_wanted,
    void *algorithms, int *num_found) {
    *num_found = 1;
    return 0;
}

#include "cublas_functions.h"
