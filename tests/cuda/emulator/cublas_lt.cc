// This file has stand-ins for cuBLASLt, written from its manual: matrices are column-major, D =
// alpha · op(A) · op(B) + beta · C + bias, and an algorithm serves only the alignments that it was
// chosen for.
#include <cublasLt.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "tests/cuda/emulator/machine.h"
#include "train/device/bf16.h"

using namespace shardkeep::emulator;

struct cublasLtContext {  // NOLINT(readability-identifier-naming)
  int device = 0;
};

namespace {

constexpr cublasStatus_t kInvalid = CUBLAS_STATUS_INVALID_VALUE;

struct Layout : cublasLtMatrixLayoutOpaque_t {
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t leading;

  int64_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }

  bool IsAt(const void* matrix, uint32_t alignment) const {
    const int64_t bytes = (leading * (columns - 1) + rows) * element_bytes();
    return IsAllocated(matrix, bytes, CurrentDevice()) &&
           reinterpret_cast<uintptr_t>(matrix) % alignment == 0;
  }

  float Get(const void* matrix, int64_t row, int64_t column) const {
    const int64_t at = row + column * leading;
    return type == CUDA_R_32F
               ? static_cast<const float*>(matrix)[at]
               : shardkeep::train::WidenBf16(static_cast<const uint16_t*>(matrix)[at]);
  }

  void Set(void* matrix, int64_t row, int64_t column, float value) const {
    const int64_t at = row + column * leading;
    if (type == CUDA_R_32F) {
      static_cast<float*>(matrix)[at] = value;
    } else {
      static_cast<uint16_t*>(matrix)[at] = shardkeep::train::RoundToBf16(value);
    }
  }
};

struct Operation : cublasLtMatmulDescOpaque_t {
  cublasComputeType_t compute;
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct Algorithm {
  uint64_t workspace_bytes = 0;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
  uint32_t bias_alignment = 0;
};

struct Preference : cublasLtMatmulPreferenceOpaque_t {
  Algorithm limits;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
};

cublasStatus_t Status(bool holds, const char* what) {
  const Lock lock = LockMachine();
  return Require(holds, what) ? CUBLAS_STATUS_SUCCESS : kInvalid;
}

cublasStatus_t StatusFor(BlasAnswer answer) {
  if (answer == BlasAnswer::kSuccess) return CUBLAS_STATUS_SUCCESS;
  return answer == BlasAnswer::kRefusal ? CUBLAS_STATUS_NOT_SUPPORTED
                                        : CUBLAS_STATUS_EXECUTION_FAILED;
}

template <typename T>
cublasStatus_t Assign(T& attribute, const void* from, size_t size) {
  if (size == sizeof(T)) std::memcpy(static_cast<void*>(&attribute), from, size);
  return Status(size == sizeof(T), "an attribute has its documented size");
}

struct Problem {
  Problem(cublasLtMatmulDesc_t description, const std::array<cublasLtMatrixLayout_t, 4>& layouts)
      : operation(*static_cast<Operation*>(description)),
        a(*static_cast<Layout*>(layouts[0])),
        b(*static_cast<Layout*>(layouts[1])),
        c(*static_cast<Layout*>(layouts[2])),
        d(*static_cast<Layout*>(layouts[3])) {}

  bool turns_a() const { return operation.transpose_a == CUBLAS_OP_T; }
  bool turns_b() const { return operation.transpose_b == CUBLAS_OP_T; }
  bool has_bias() const { return operation.epilogue == CUBLASLT_EPILOGUE_BIAS; }
  int64_t depth() const { return turns_a() ? a.rows : a.columns; }
  Layout bias() const { return {{}, d.type, d.rows, 1, d.rows}; }

  bool IsSound() const {
    return Require((turns_a() ? a.columns : a.rows) == d.rows &&
                       (turns_b() ? b.rows : b.columns) == d.columns &&
                       (turns_b() ? b.columns : b.rows) == depth() && c.rows == d.rows &&
                       c.columns == d.columns,
                   "the shapes of a product fit, as column-major matrices") &&
           Require(
               a.type == b.type && c.type == d.type && (a.type == d.type || d.type == CUDA_R_32F),
               "the dtypes of a product are in the table") &&
           Require(operation.compute == CUBLAS_COMPUTE_32F ||
                       (operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && a.type == CUDA_R_32F),
                   "a product is computed in FP32, or in TF32 from FP32") &&
           Require(has_bias() || operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT,
                   "the epilogue is a bias or nothing");
  }

  float Dot(const void* left, const void* right, int64_t i, int64_t j) const {
    const uint32_t kept = operation.compute == CUBLAS_COMPUTE_32F ? ~0U : ~0U << 13;
    const auto factor = [&](float x) {
      return double{std::bit_cast<float>(std::bit_cast<uint32_t>(x) & kept)};
    };
    double sum = 0;
    for (int64_t k = 0; k < depth(); ++k) {
      sum += factor(turns_a() ? a.Get(left, k, i) : a.Get(left, i, k)) *
             factor(turns_b() ? b.Get(right, j, k) : b.Get(right, k, j));
    }
    return static_cast<float>(sum);
  }

  Operation operation;
  Layout a, b, c, d;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cublasLtGetStatusString(cublasStatus_t) { return "the emulator refuses"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = new cublasLtContext{CurrentDevice()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  *layout =
      new Layout{{}, type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading};
  return Status(rows > 0 && columns > 0 && leading >= static_cast<int64_t>(rows) &&
                    (type == CUDA_R_32F || type == CUDA_R_16BF),
                "a matrix is not empty, and its leading dimension is at least its rows");
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  delete static_cast<Layout*>(layout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  *description = new Operation{{}, compute};
  return Status(scale == CUDA_R_32F, "alpha and beta are FP32");
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  delete static_cast<Operation*>(description);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  auto& operation = *static_cast<Operation*>(description);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
      return Assign(operation.transpose_a, value, size);
    case CUBLASLT_MATMUL_DESC_TRANSB:
      return Assign(operation.transpose_b, value, size);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
      return Assign(operation.epilogue, value, size);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
      return Assign(operation.bias, value, size);
    default:
      return Status(false, "an attribute of a product is known");
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  *preference = new Preference{};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  delete static_cast<Preference*>(preference);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t size) {
  auto& preference = *static_cast<Preference*>(handle);
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return Assign(preference.limits.workspace_bytes, value, size);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return Assign(preference.reductions, value, size);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
      return Assign(
          preference.limits.alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES],
          value, size);
    default:
      return Status(false, "a preference is known");
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t handle, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  const Lock lock = LockMachine();
  const Problem problem(description, {a, b, c, d});
  const auto& preference = *static_cast<Preference*>(handle);
  if (!problem.IsSound() ||
      !Require(wanted > 0 && (preference.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
               "partial sums stay in FP32")) {
    return kInvalid;
  }
  if (!TheMachine().settings.blas_has_algorithms) return CUBLAS_STATUS_NOT_SUPPORTED;
  const BlasAnswer answer = TheMachine().settings.blas_heuristic_with_epilogue;
  if (problem.has_bias() && answer != BlasAnswer::kSuccess) return StatusFor(answer);
  Algorithm algorithm = preference.limits;
  algorithm.bias_alignment =
      1U << std::countr_zero(16 | reinterpret_cast<uintptr_t>(problem.operation.bias));
  results[0] = {.workspaceSize = algorithm.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS};
  std::memcpy(results[0].algo.data, &algorithm, sizeof algorithm);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* chosen,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Lock lock = LockMachine();
  ++ThreadCounts().blas_calls;
  const Problem p(description, {a_layout, b_layout, c_layout, d_layout});
  Algorithm algorithm;
  std::memcpy(static_cast<void*>(&algorithm), chosen->data, sizeof algorithm);
  const auto& [in_a, in_b, in_c, in_d] = algorithm.alignments;
  const std::shared_ptr<Stream> state = FindStream(stream);
  if (!state || !p.IsSound() ||
      !Require(handle->device == CurrentDevice(), "a handle is used on its own device") ||
      !Require(p.a.IsAt(a, in_a) && p.b.IsAt(b, in_b) && p.c.IsAt(c, in_c) && p.d.IsAt(d, in_d) &&
                   (!p.has_bias() || p.bias().IsAt(p.operation.bias, algorithm.bias_alignment)),
               "operands are in device memory, and aligned as their algorithm needs") ||
      !Require(c != d || c_layout == d_layout, "a product in place has one layout for C and D") ||
      !Require(workspace_bytes >= algorithm.workspace_bytes &&
                   IsAllocated(workspace, static_cast<int64_t>(workspace_bytes), CurrentDevice()) &&
                   reinterpret_cast<uintptr_t>(workspace) % 256 == 0,
               "the workspace is large enough, and aligned to 256 bytes")) {
    return kInvalid;
  }
  const Settings& settings = TheMachine().settings;
  const BlasAnswer answer =
      p.has_bias() ? settings.blas_product_with_epilogue : settings.blas_product_without_epilogue;
  if (answer == BlasAnswer::kRefusal) return StatusFor(answer);
  // A product that fails spoils its output.
  EnqueueWork(*state,
              [=, times = answer == BlasAnswer::kFailure ? NAN : *static_cast<const float*>(alpha),
               old_times = *static_cast<const float*>(beta)] {
                for (int64_t j = 0; j < p.d.columns; ++j) {
                  for (int64_t i = 0; i < p.d.rows; ++i) {
                    float value = times * p.Dot(a, b, i, j);
                    if (old_times != 0) value += old_times * p.c.Get(c, i, j);
                    if (p.has_bias()) value += p.bias().Get(p.operation.bias, i, 0);
                    p.d.Set(d, i, j, value);
                  }
                }
              });
  return StatusFor(answer);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
