// Matrix products, from cuBLAS and cuBLASLt. As on Ampere, float32 ones are TF32 where allowed.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <cstring>

#include "state.h"

struct cublasContext {
  CUstream stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace stand_in {
namespace {

constexpr cublasStatus_t kOk = CUBLAS_STATUS_SUCCESS;

template <class To, class From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

float ToTf32(float value) { return BitCast<float>((BitCast<uint32_t>(value) + 0x1000) & ~0x1fffu); }

struct Matrices {
  const void* data;
  cudaDataType type;
  int64_t row_step, column_step, batch_step;

  Matrices Transposed(bool wanted) const {
    return wanted ? Matrices{data, type, column_step, row_step, batch_step} : *this;
  }

  template <class T>
  T& At(int64_t batch, int64_t row, int64_t column) const {
    return ((T*)data)[batch * batch_step + row * row_step + column * column_step];
  }

  double Get(int64_t b, int64_t i, int64_t j) const {
    if (type == CUDA_R_64F) return At<double>(b, i, j);
    if (type == CUDA_R_16F) return float(At<_Float16>(b, i, j));
    if (type == CUDA_R_16BF) return BitCast<float>(uint32_t{At<uint16_t>(b, i, j)} << 16);
    if (type != CUDA_R_32F) CannotRun("a matrix product of type " + std::to_string(type));
    return At<float>(b, i, j);
  }

  void Set(int64_t b, int64_t i, int64_t j, double wide) const {
    if (type == CUDA_R_64F) At<double>(b, i, j) = wide;
    const float value = wide;
    const auto bits = BitCast<uint32_t>(value);
    if (type == CUDA_R_16F) At<_Float16>(b, i, j) = value;
    if (type == CUDA_R_16BF) At<uint16_t>(b, i, j) = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if (type == CUDA_R_32F) At<float>(b, i, j) = value;
  }
};

// d = relu(alpha * a @ b + beta * c + bias)
struct Product {
  Matrices a, b, c, d;
  int64_t batches, rows, columns, depth;
  double alpha, beta;
  bool tf32, relu = false;
  Matrices bias = {};

  template <class T>
  T Entry(int64_t n, int64_t i, int64_t j) const {
    T sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const T x = a.Get(n, i, k), y = b.Get(n, k, j);
      sum += tf32 ? ToTf32(x) * ToTf32(y) : x * y;
    }
    sum =
        T(alpha) * sum + T(beta ? beta * c.Get(n, i, j) : 0) + T(bias.data ? bias.Get(n, i, j) : 0);
    return relu && sum < 0 ? 0 : sum;
  }

  void operator()() const {
    for (int64_t n = 0; n < batches; ++n) {
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < columns; ++j) {
          d.Set(n, i, j, d.type == CUDA_R_64F ? Entry<double>(n, i, j) : Entry<float>(n, i, j));
        }
      }
    }
  }
};

Product ByVector(cudaDataType type, bool turn_a, int m, int n, double alpha, const void* a, int lda,
                 const void* x, int x_step, double beta, void* y, int y_step) {
  const Matrices vector{x, type, x_step, 0, 0}, result{y, type, y_step, 0, 0};
  return {Matrices{a, type, 1, lda, 0}.Transposed(turn_a),
          vector,
          result,
          result,
          1,
          turn_a ? n : m,
          1,
          turn_a ? m : n,
          alpha,
          beta,
          /*tf32=*/false};
}

// Alpha or beta, for a result of this type.
double Scalar(const void* at, cudaDataType type) {
  return type == CUDA_R_64F ? *static_cast<const double*>(at) : *static_cast<const float*>(at);
}

cublasStatus_t Multiply(const Product& product, CUstream stream) {
  const std::lock_guard lock(Mutex());
  Enqueue(stream, {"kernel", product.tf32 ? "gemm in TF32" : "gemm", 0, product});
  return kOk;
}

// A cuBLASLt descriptor: its attributes, by number.
using Attributes = std::map<int, int64_t>;

Attributes& AttributesOf(void* descriptor) { return *static_cast<Attributes*>(descriptor); }

cublasStatus_t SetAttribute(void* descriptor, int attribute, const void* value, size_t bytes) {
  std::memcpy(&(AttributesOf(descriptor)[attribute] = 0), value, bytes);
  return kOk;
}

cublasStatus_t Destroy(void* descriptor) {
  delete &AttributesOf(descriptor);
  return kOk;
}

template <class T, class Value>
cublasStatus_t Output(T* destination, Value value) {
  Give(destination, value);
  return kOk;
}

Matrices InLayout(const void* data, cublasLtMatrixLayout_t layout) {
  Attributes& of = AttributesOf(layout);
  const Matrices by_column{data, cudaDataType(of[CUBLASLT_MATRIX_LAYOUT_TYPE]), 1,
                           of[CUBLASLT_MATRIX_LAYOUT_LD],
                           of[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET]};
  return by_column.Transposed(of[CUBLASLT_MATRIX_LAYOUT_ORDER] == CUBLASLT_ORDER_ROW);
}

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return Output(handle, new cublasContext); }
cublasStatus_t cublasDestroy(cublasHandle_t) { return kOk; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return kOk; }
cublasStatus_t cublasSetPointerMode(cublasHandle_t, cublasPointerMode_t) { return kOk; }

cublasStatus_t cublasGetPointerMode(cublasHandle_t, cublasPointerMode_t* mode) {
  return Output(mode, CUBLAS_POINTER_MODE_HOST);
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return Output(&handle->stream, stream);
}

cublasStatus_t cublasGetStream(cublasHandle_t handle, cudaStream_t* stream) {
  return Output(stream, handle->stream);
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
  return Output(&handle->math, math);
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* math) {
  return Output(math, handle->math);
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t turn_a, cublasOperation_t turn_b, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, long long a_step, const void* b,
    cudaDataType b_type, int ldb, long long b_step, const void* beta, void* c, cudaDataType c_type,
    int ldc, long long c_step, int batches, cublasComputeType_t compute, cublasGemmAlgo_t) {
  const Matrices result{c, c_type, 1, ldc, c_step};
  const bool tf32 = a_type == CUDA_R_32F && (handle->math == CUBLAS_TF32_TENSOR_OP_MATH ||
                                             compute == CUBLAS_COMPUTE_32F_FAST_TF32);
  return Multiply({Matrices{a, a_type, 1, lda, a_step}.Transposed(turn_a),
                   Matrices{b, b_type, 1, ldb, b_step}.Transposed(turn_b), result, result, batches,
                   m, n, k, Scalar(alpha, c_type), Scalar(beta, c_type), tf32},
                  handle->stream);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t turn_a,
                            cublasOperation_t turn_b, int m, int n, int k, const void* alpha,
                            const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, turn_a, turn_b, m, n, k, alpha, a, a_type, lda, 0, b,
                                    b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}

cublasStatus_t cublasSgemmEx(cublasHandle_t handle, cublasOperation_t turn_a,
                             cublasOperation_t turn_b, int m, int n, int k, const float* alpha,
                             const void* a, cudaDataType a_type, int lda, const void* b,
                             cudaDataType b_type, int ldb, const float* beta, void* c,
                             cudaDataType c_type, int ldc) {
  return cublasGemmEx(handle, turn_a, turn_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta,
                      c, c_type, ldc, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t turn_a,
                           cublasOperation_t turn_b, int m, int n, int k, const float* alpha,
                           const float* a, int lda, const float* b, int ldb, const float* beta,
                           float* c, int ldc) {
  return cublasSgemmEx(handle, turn_a, turn_b, m, n, k, alpha, a, CUDA_R_32F, lda, b, CUDA_R_32F,
                       ldb, beta, c, CUDA_R_32F, ldc);
}

cublasStatus_t cublasDgemm(cublasHandle_t handle, cublasOperation_t turn_a,
                           cublasOperation_t turn_b, int m, int n, int k, const double* alpha,
                           const double* a, int lda, const double* b, int ldb, const double* beta,
                           double* c, int ldc) {
  return cublasGemmEx(handle, turn_a, turn_b, m, n, k, alpha, a, CUDA_R_64F, lda, b, CUDA_R_64F,
                      ldb, beta, c, CUDA_R_64F, ldc, CUBLAS_COMPUTE_64F, CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t turn_a, int m, int n,
                           const float* alpha, const float* a, int lda, const float* x, int x_step,
                           const float* beta, float* y, int y_step) {
  return Multiply(ByVector(CUDA_R_32F, turn_a, m, n, *alpha, a, lda, x, x_step, *beta, y, y_step),
                  handle->stream);
}

cublasStatus_t cublasDgemv(cublasHandle_t handle, cublasOperation_t turn_a, int m, int n,
                           const double* alpha, const double* a, int lda, const double* x,
                           int x_step, const double* beta, double* y, int y_step) {
  return Multiply(ByVector(CUDA_R_64F, turn_a, m, n, *alpha, a, lda, x, x_step, *beta, y, y_step),
                  handle->stream);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return Output(handle, new char); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t) { return kOk; }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t it) { return Destroy(it); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t it) { return Destroy(it); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t it) {
  return Destroy(it);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Output(preference, new Attributes);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t compute,
                                        cudaDataType_t) {
  return Output(product, new Attributes{{CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, compute}});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t ld) {
  return Output(layout, new Attributes{{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                                       {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                                       {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                                       {CUBLASLT_MATRIX_LAYOUT_LD, ld},
                                       {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1}});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  return SetAttribute(preference, attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  return SetAttribute(product, attribute, value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  return SetAttribute(layout, attribute, value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                void* value, size_t bytes, size_t*) {
  std::memcpy(value, &AttributesOf(layout)[attribute], bytes);
  return kOk;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* found, int* count) {
  *found = {};
  return Output(count, 1);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t descriptor, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t*, void*,
                              size_t, cudaStream_t stream) {
  const std::lock_guard lock(Mutex());
  Attributes &how = AttributesOf(descriptor), &result = AttributesOf(d_layout);
  const bool turn_a = how[CUBLASLT_MATMUL_DESC_TRANSA];
  const int64_t epilogue = how[CUBLASLT_MATMUL_DESC_EPILOGUE];
  if (epilogue & ~(CUBLASLT_EPILOGUE_DEFAULT | CUBLASLT_EPILOGUE_RELU_BIAS)) {
    CannotRun("a matrix product with epilogue " + std::to_string(epilogue));
  }
  Product product{
      InLayout(a, a_layout).Transposed(turn_a),
      InLayout(b, b_layout).Transposed(how[CUBLASLT_MATMUL_DESC_TRANSB]),
      InLayout(c, c_layout),
      InLayout(d, d_layout),
      result[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT],
      result[CUBLASLT_MATRIX_LAYOUT_ROWS],
      result[CUBLASLT_MATRIX_LAYOUT_COLS],
      AttributesOf(a_layout)[turn_a ? CUBLASLT_MATRIX_LAYOUT_ROWS : CUBLASLT_MATRIX_LAYOUT_COLS],
      Scalar(alpha, InLayout(d, d_layout).type),
      Scalar(beta, InLayout(d, d_layout).type),
      how[CUBLASLT_MATMUL_DESC_COMPUTE_TYPE] == CUBLAS_COMPUTE_32F_FAST_TF32,
      bool(epilogue & CUBLASLT_EPILOGUE_RELU)};
  if (epilogue & CUBLASLT_EPILOGUE_BIAS) {
    product.bias = {(void*)how[CUBLASLT_MATMUL_DESC_BIAS_POINTER], product.d.type, 1, 0, 0};
  }
  return Multiply(product, stream);
}

}  // extern "C"
}  // namespace stand_in
