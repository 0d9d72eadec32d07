#include "train/cpu/onednn.h"

#include <dlfcn.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <string>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/shared_library.h"
#include "train/cpu/denormals.h"
#include "train/cpu/rows.h"
#include "train/cpu/tiling.h"
#include "train/device/bf16.h"

namespace shardkeep::train {
namespace {

constexpr int64_t kLeastProducts = int64_t{1} << 22;
constexpr int64_t kLargestTile = 2048;
constexpr int64_t kTileUnit = 32;
// BF16 operands are widened this much depth at a time, which bounds the size of the copies.
constexpr int64_t kWidenedDepth = 1024;

void* OpenLibrary() {
  void* library = OpenSharedLibrary(SHARDKEEP_DNNL_LIBRARY);
  if (library == nullptr) {
    Fail(ErrorKind::kUnsupported,
         "cannot load oneDNN, which multiplies matrices on this processor: {}. Install it "
         "(libdnnl2 on Debian).",
         dlerror());
  }
  return library;
}

void* Find(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) {
    Fail(ErrorKind::kUnsupported, "the oneDNN that was loaded has no {}. Install version {}.{}.",
         name, DNNL_VERSION_MAJOR, DNNL_VERSION_MINOR);
  }
  return symbol;
}

// Owns one of oneDNN's handles, which is null until oneDNN fills it in.
template <typename Handle>
struct Owned {
  explicit Owned(dnnl_status_t (*destroy_handle)(Handle)) : destroy(destroy_handle) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle != nullptr) destroy(handle);
  }

  dnnl_status_t (*destroy)(Handle);
  Handle handle = nullptr;
};

// Returns whether the processor has BF16 instructions. Without them oneDNN has no BF16 product, or
// one that is slower than its F32 product.
bool HasBf16Units() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared.
#define SHARDKEEP_DNNL(name) \
  decltype(&dnnl_##name) name = reinterpret_cast<decltype(name)>(Find(handle, "dnnl_" #name))
// NOLINTEND(bugprone-macro-parentheses)

struct OneDnn::Library {
  void* handle = OpenLibrary();
  // These two are null if oneDNN was built without OpenMP. The number of threads is a setting of
  // the calling thread.
  int (*get_threads)() = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_max_threads"));
  void (*set_threads)(int) = reinterpret_cast<void (*)(int)>(dlsym(handle, "omp_set_num_threads"));

  SHARDKEEP_DNNL(engine_create);
  SHARDKEEP_DNNL(stream_create);
  SHARDKEEP_DNNL(stream_destroy);
  SHARDKEEP_DNNL(memory_desc_init_by_strides);
  SHARDKEEP_DNNL(memory_create);
  SHARDKEEP_DNNL(memory_destroy);
  SHARDKEEP_DNNL(post_ops_create);
  SHARDKEEP_DNNL(post_ops_append_sum);
  SHARDKEEP_DNNL(primitive_attr_create);
  SHARDKEEP_DNNL(primitive_attr_set_post_ops);
  SHARDKEEP_DNNL(matmul_desc_init);
  SHARDKEEP_DNNL(primitive_desc_create);
  SHARDKEEP_DNNL(primitive_desc_destroy);
  SHARDKEEP_DNNL(primitive_create);
  SHARDKEEP_DNNL(primitive_execute);
  SHARDKEEP_DNNL(primitive_destroy);

  dnnl_engine_t engine = nullptr;
  dnnl_post_ops_t sum = nullptr;
  dnnl_primitive_attr_t accumulating = nullptr;

  Library() {
    if (engine_create(&engine, dnnl_cpu, 0) != dnnl_success ||
        post_ops_create(&sum) != dnnl_success || post_ops_append_sum(sum, 1) != dnnl_success ||
        primitive_attr_create(&accumulating) != dnnl_success ||
        primitive_attr_set_post_ops(accumulating, sum) != dnnl_success) {
      Fail(ErrorKind::kUnsupported, "oneDNN was loaded, but cannot use this processor.");
    }
  }

  bool Wrap(const Matrix& x, bool transpose, dnnl_memory_desc_t& layout,
            Owned<dnnl_memory_t>& memory) const {
    const int64_t stride = std::max(x.stride, x.columns);
    const dnnl_dims_t sizes = {transpose ? x.columns : x.rows, transpose ? x.rows : x.columns};
    const dnnl_dims_t strides = {transpose ? 1 : stride, transpose ? stride : 1};
    return memory_desc_init_by_strides(&layout, 2, sizes,
                                       x.dtype == DType::kF32 ? dnnl_f32 : dnnl_bf16,
                                       strides) == dnnl_success &&
           memory_create(&memory.handle, &layout, engine, x.data) == dnnl_success;
  }

  // Returns false if oneDNN fails. Creating the primitive each time is cheap, since oneDNN caches
  // the code that it has generated for a shape.
  bool Multiply(const Product& tile, const Matrix& sums) const {
    dnnl_memory_desc_t layouts[3];
    Owned a(memory_destroy);
    Owned b(memory_destroy);
    Owned out(memory_destroy);
    dnnl_matmul_desc_t operation;
    Owned choice(primitive_desc_destroy);
    Owned primitive(primitive_destroy);
    Owned stream(stream_destroy);
    if (!Wrap(tile.a, tile.transpose_a, layouts[0], a) ||
        !Wrap(tile.b, tile.transpose_b, layouts[1], b) || !Wrap(sums, false, layouts[2], out) ||
        matmul_desc_init(&operation, &layouts[0], &layouts[1], nullptr, &layouts[2]) !=
            dnnl_success ||
        primitive_desc_create(&choice.handle, &operation, tile.accumulate ? accumulating : nullptr,
                              engine, nullptr) != dnnl_success ||
        primitive_create(&primitive.handle, choice.handle) != dnnl_success ||
        stream_create(&stream.handle, engine, dnnl_stream_default_flags) != dnnl_success) {
      return false;
    }
    const dnnl_exec_arg_t arguments[] = {
        {DNNL_ARG_SRC, a.handle}, {DNNL_ARG_WEIGHTS, b.handle}, {DNNL_ARG_DST, out.handle}};
    return primitive_execute(primitive.handle, stream.handle, 3, arguments) == dnnl_success;
  }
};

const OneDnn& OneDnn::Get() {
  // The instance is never destroyed, since another thread may still be multiplying when the process
  // exits.
  static const OneDnn* const instance = new OneDnn;
  return *instance;
}

OneDnn::OneDnn() : library_(std::make_unique<Library>()) {}

bool OneDnn::TryTile(const Product& tile, const Matrix& sums) const {
  const Library& library = *library_;
  if (library.set_threads == nullptr) return library.Multiply(tile, sums);
  const int threads = library.get_threads();
  library.set_threads(1);
  const bool done = library.Multiply(tile, sums);
  library.set_threads(threads);
  return done;
}

// Tests oneDNN on a small product of `dtype`. oneDNN picks its code by the processor and the
// layout, so each combination of transposes, strides and accumulation is tried. The operands are
// small integers, which are exact in BF16, and whose sums are exact in any order.
bool OneDnn::MultipliesRightly(DType dtype) const {
  constexpr int64_t kSize = 67;
  std::vector<float> wide(4 * kSize * kSize);
  std::vector<uint16_t> narrow(wide.size());
  for (size_t i = 0; i < wide.size(); ++i) {
    wide[i] = static_cast<float>(i * i % 13) - 6;
    narrow[i] = RoundToBf16(wide[i]);
  }
  void* data = dtype == DType::kF32 ? static_cast<void*>(wide.data()) : narrow.data();
  for (int form = 0; form < 16; ++form) {
    const int64_t stride = form < 8 ? kSize : 2 * kSize;
    const Matrix both = {data, dtype, 2 * kSize, kSize, stride};
    const Product tile = {.a = both.Rows(0, kSize),
                          .b = both.Rows(kSize, kSize),
                          .transpose_a = (form & 1) != 0,
                          .transpose_b = (form & 2) != 0,
                          .accumulate = (form & 4) != 0};
    std::vector<float> sums(kSize * stride, 1);
    if (!TryTile(tile, {sums.data(), DType::kF32, kSize, kSize, stride})) return false;
    for (int64_t i = 0; i < kSize; ++i) {
      for (const int64_t j : {i, kSize - 1 - i}) {
        float expected = tile.accumulate ? 1 : 0;
        for (int64_t k = 0; k < kSize; ++k) {
          expected += wide[tile.transpose_a ? k * stride + i : i * stride + k] *
                      wide[kSize * stride + (tile.transpose_b ? j * stride + k : k * stride + j)];
        }
        if (sums[i * stride + j] != expected) return false;
      }
    }
  }
  return true;
}

bool OneDnn::NeedsWidening(DType dtype) const {
  if (dtype == DType::kBF16) {
    static const bool native = HasBf16Units() && MultipliesRightly(DType::kBF16);
    if (native) return false;
  }
  static const bool sound = MultipliesRightly(DType::kF32);
  if (!sound) {
    Fail(ErrorKind::kUnsupported,
         "oneDNN gets a product wrong on this processor. Set DNNL_MAX_CPU_ISA=AVX2 and try again.");
  }
  return dtype == DType::kBF16;
}

bool OneDnn::Multiply(const Product& product, const float* bias, const Matrix& out,
                      const Kernels& kernels, ThreadPool& pool) const {
  const int64_t depth = product.transpose_a ? product.a.rows : product.a.columns;
  if (out.size() < kLeastProducts / depth) return false;
  const bool widen = NeedsWidening(product.a.dtype);
  const int64_t step = widen ? std::min(depth, kWidenedDepth) : depth;
  const Tiling tiles({out.rows, kTileUnit, kLargestTile}, {out.columns, kTileUnit, kLargestTile},
                     depth, pool.threads());

  pool.ForEach(tiles.size(), tiles.cost(), [&](int64_t i, Scratch& scratch) {
    const FlushDenormals flush;
    const Range rows = tiles.Rows(i);
    const Range columns = tiles.Columns(i);
    const Matrix target = BlockOf(out, rows, columns);
    Matrix sums = target;
    if (out.dtype == DType::kBF16) {
      sums = Matrix::Dense(scratch.Take(target.size()), DType::kF32, target.rows, target.columns);
      if (product.accumulate) ReadAll(kernels, target, RowOf<float>(sums), sums.stride);
    }
    if (bias != nullptr) WriteAll(kernels, bias + columns.begin, 0, sums);

    float* wide_a = widen ? scratch.Take(rows.size() * step) : nullptr;
    float* wide_b = widen ? scratch.Take(columns.size() * step) : nullptr;
    const auto operand = [&](const Matrix& x, Range x_rows, Range x_columns, float* wide) {
      const Matrix block = BlockOf(x, x_rows, x_columns);
      if (wide == nullptr) return block;
      ReadAll(kernels, block, wide, block.columns);
      return Matrix::Dense(wide, DType::kF32, block.rows, block.columns);
    };
    for (int64_t k = 0; k < CeilDiv(depth, step); ++k) {
      const Range part = NthRun(k, step, depth);
      Product tile = product;
      tile.a = product.transpose_a ? operand(product.a, part, rows, wide_a)
                                   : operand(product.a, rows, part, wide_a);
      tile.b = product.transpose_b ? operand(product.b, columns, part, wide_b)
                                   : operand(product.b, part, columns, wide_b);
      tile.accumulate = product.accumulate || bias != nullptr || k > 0;
      if (!TryTile(tile, sums)) {
        Fail(ErrorKind::kUnsupported,
             "oneDNN failed to multiply {} x {} by {} x {}. Memory may have run out.", rows.size(),
             part.size(), part.size(), columns.size());
      }
    }
    WriteAll(kernels, RowOf<float>(sums), sums.stride, target);
  });
  return true;
}

}  // namespace shardkeep::train
