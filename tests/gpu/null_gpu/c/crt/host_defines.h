// CUDA's headers include this one of nvcc's, which PyTorch's wheels do not bring. Host code needs only these.
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define __device_builtin__
#define __device__
#define __host__
#define CUDARTAPI
#define CUDART_CB
