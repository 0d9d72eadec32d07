// cuBLAS reads a row-major matrix as its transpose, so out = a · b is asked for as outᵀ = bᵀ · aᵀ,
// and its A is our b. cuBLAS's bias has one value for each row of outᵀ, and so one for each of our
// columns.
#include "cuda/train/blas.h"

#include <algorithm>

#include "ckpt/base/bytes.h"
#include "ckpt/base/fail.h"
#include "cuda/kernels/training.h"

namespace shardkeep::cuda {
namespace {

// NVIDIA recommends a workspace of this size for Hopper.
constexpr uint64_t kWorkspaceBytes = 32 * kMiB;

void CheckBlas(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw std::bad_alloc();
  Fail(ErrorKind::kDevice,
       "cuBLASLt failed while {}: {}. With CUBLASLT_LOG_LEVEL=1 it prints the reason.", doing,
       cublasLtGetStatusString(status));
}

// Returns whether `status` is a failure after which `product` can be computed in another way. A
// product with a bias overwrites its output, so it does not matter how far the library got.
bool HasAnotherWay(cublasStatus_t status, const train::Product& product) {
  if (status == CUBLAS_STATUS_SUCCESS || status == CUBLAS_STATUS_ALLOC_FAILED) return false;
  return status == CUBLAS_STATUS_NOT_SUPPORTED || static_cast<bool>(product.bias);
}

int64_t LeadingDimension(const Matrix& x) { return std::max(x.stride, x.columns); }

// Returns the alignment in bytes that every row of `x` has, up to the 256 that the library assumes
// unless it is told.
uint32_t AlignmentOf(const Matrix& x) {
  const int64_t bits =
      256 | reinterpret_cast<intptr_t>(x.data) | ByteCount(x.dtype, LeadingDimension(x));
  return static_cast<uint32_t>(bits & -bits);
}

uint32_t AlignmentOfStart(const Matrix& x) { return AlignmentOf({x.data}); }

std::array<int64_t, 5> KeyOf(const Matrix& x) {
  return {static_cast<int64_t>(x.dtype), x.rows, x.columns, x.stride, AlignmentOf(x)};
}

template <typename T>
void Set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, T value) {
  CheckBlas(cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<const void*>(&value),
                                           sizeof(T)),
            "describing a product");
}

template <typename T>
void Set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
         T value) {
  CheckBlas(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(T)),
            "describing a product");
}

}  // namespace

Blas::Blas(Queue& queue, const CudaSettings& settings)
    : queue_(queue),
      tf32_(settings.tf32),
      on_note_(settings.on_note),
      workspace_(NewDeviceBytes(kWorkspaceBytes)) {
  cublasLtHandle_t handle = nullptr;
  CheckBlas(cublasLtCreate(&handle), "starting");
  handle_.reset(handle);
}

Blas::Layout Blas::LayoutOf(const Matrix& x) {
  cublasLtMatrixLayout_t layout = nullptr;
  CheckBlas(cublasLtMatrixLayoutCreate(&layout, x.dtype == DType::kF32 ? CUDA_R_32F : CUDA_R_16BF,
                                       x.columns, x.rows, LeadingDimension(x)),
            "describing a matrix");
  return Layout(layout);
}

Blas::Plan Blas::MakePlan(const train::Product& product, const Matrix& out) const {
  Plan plan{nullptr, LayoutOf(product.a), LayoutOf(product.b), LayoutOf(out)};
  cublasLtMatmulDesc_t operation = nullptr;
  const bool rounds = tf32_ && product.a.dtype == DType::kF32;
  CheckBlas(cublasLtMatmulDescCreate(
                &operation, rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
            "describing a product");
  plan.operation.reset(operation);
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (product.bias) {
    Set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    // The heuristic needs the pointer for its alignment.
    Set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
  }

  cublasLtMatmulPreference_t preference = nullptr;
  CheckBlas(cublasLtMatmulPreferenceCreate(&preference), "describing a product");
  const std::unique_ptr<cublasLtMatmulPreferenceOpaque_t, Releaser<cublasLtMatmulPreferenceDestroy>>
      owner(preference);
  Set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  // Only this reduction scheme is allowed, since the others round partial sums to the output's
  // dtype.
  Set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentOf(product.b));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentOf(product.a));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentOf(out));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
      std::min(AlignmentOf(out), AlignmentOfStart(product.bias)));

  cublasLtMatmulHeuristicResult_t best = {};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation, plan.b.get(), plan.a.get(),
                                     plan.out.get(), plan.out.get(), preference, 1, &best, &found);
  if (HasAnotherWay(status, product)) return plan;
  CheckBlas(status, "choosing an algorithm");
  if (found > 0) plan.algorithm = best.algo;
  return plan;
}

// Warns that cuBLASLt has no algorithm for `product`, unless the product is small and misaligned.
// That case is neither a surprise nor costly.
void Blas::NoteRefusal(const train::Product& product, const Matrix& out) const {
  constexpr int64_t kCostlyTerms = int64_t{1} << 27;
  const int64_t depth = product.a.size() / out.rows;
  const bool is_aligned =
      std::min({AlignmentOf(product.a), AlignmentOf(product.b), AlignmentOf(out)}) >= 16;
  if (!on_note_ || (!is_aligned && out.size() * depth < kCostlyTerms)) return;
  on_note_({NoteLevel::kWarning,
            fmt::format("cuBLASLt has no algorithm for a {} product of {} x {} and {} x {}, so it "
                        "runs far slower. Sizes that are multiples of 8 suit it best.",
                        DTypeName(product.a.dtype), out.rows, depth, depth, out.columns)});
}

Blas::Plan& Blas::PlanFor(const train::Product& product, const Matrix& out) {
  const Key key = {KeyOf(product.a),
                   KeyOf(product.b),
                   KeyOf(product.bias),
                   KeyOf(out),
                   {product.transpose_a, product.transpose_b}};
  auto known = plans_.find(key);
  if (known == plans_.end()) {
    known = plans_.emplace(key, MakePlan(product, out)).first;
    if (!known->second.algorithm && !product.bias) NoteRefusal(product, out);
  }
  return known->second;
}

// Queues `product` in the library, and returns false if it must be computed in another way. The
// library is not asked again for that kind of product, so all steps of a run round alike.
bool Blas::TryInLibrary(const train::Product& product, const Matrix& out) {
  cudaStream_t stream = queue_.stream();
  Plan& plan = PlanFor(product, out);
  if (!plan.algorithm) return false;
  if (product.bias) Set(plan.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
  const float alpha = 1;
  const float beta = product.accumulate ? 1 : 0;
  const cublasStatus_t status =
      cublasLtMatmul(handle_.get(), plan.operation.get(), &alpha, product.b.data, plan.b.get(),
                     product.a.data, plan.a.get(), &beta, out.data, plan.out.get(), out.data,
                     plan.out.get(), &*plan.algorithm, workspace_.get(), kWorkspaceBytes, stream);
  if (!HasAnotherWay(status, product)) {
    CheckBlas(status, "starting a product");
    return true;
  }
  plan.algorithm.reset();
  if (!product.bias) {
    NoteRefusal(product, out);
  } else if (status != CUBLAS_STATUS_NOT_SUPPORTED && on_note_) {
    // Unlike a refusal, a failure need not come again in the job that resumes this one.
    on_note_({NoteLevel::kWarning,
              fmt::format("on GPU {}, cuBLASLt failed in a product with a fused bias: {}. The bias "
                          "is added separately from now on, which may change the last bits. With "
                          "CUBLASLT_LOG_LEVEL=1 it prints the reason.",
                          queue_.ordinal(), cublasLtGetStatusString(status))});
  }
  return false;
}

void Blas::MatMul(const train::Product& product, const Matrix& out) {
  if (out.size() == 0) return;
  // The library cannot take an empty product, or a bias with another dtype than the output's.
  if (product.a.size() == 0 || (product.bias && product.bias.dtype != out.dtype)) {
    PlainMatMul(queue_, product, out);
    return;
  }
  if (TryInLibrary(product, out)) return;
  if (!product.bias) {
    PlainMatMul(queue_, product, out);
    return;
  }
  // Adding the product to the bias rounds the sum once, as the epilogue does. A stride of 0 repeats
  // the bias in every row.
  Convert(queue_, {product.bias.data, out.dtype, out.rows, out.columns, 0}, out);
  MatMul({product.a, product.b, product.transpose_a, product.transpose_b, {}, true}, out);
}

}  // namespace shardkeep::cuda
