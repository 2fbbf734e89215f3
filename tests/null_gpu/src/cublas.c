// cuBLAS and cuBLASLt. Torch allocates their workspaces itself, so those are real.

// Only C++ uses the half types, and their headers need one that torch does not bring.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#include <cublasLt.h>
#include <cublas_v2.h>

#include "state.h"

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  if (!pay_for_handle()) return CUBLAS_STATUS_ALLOC_FAILED;
  *handle = new_handle();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) {
  *mode = CUBLAS_DEFAULT_MATH;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t *mode) {
  *mode = CUBLAS_POINTER_MODE_HOST;
  return CUBLAS_STATUS_SUCCESS;
}

GIVES(cublasStatus_t, cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *out), new_handle())
GIVES(cublasStatus_t,
      cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *out, cublasComputeType_t compute, cudaDataType_t scale),
      new_handle())
GIVES(cublasStatus_t,
      cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *out, cudaDataType type, uint64_t rows,
                                 uint64_t columns, int64_t stride),
      new_handle())

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *count) {
  results[0] = (cublasLtMatmulHeuristicResult_t){0};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}
