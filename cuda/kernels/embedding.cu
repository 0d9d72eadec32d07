#include "cuda/kernels/rows.cuh"
#include "cuda/kernels/training.h"

namespace shardkeep::cuda {
namespace {

struct Table {
  explicit Table(const train::Lookup& lookup)
      : values(lookup.table),
        ids(DataOf<int32_t>(lookup.ids)),
        first_id(lookup.first_id),
        rows(lookup.table.rows) {}

  // Returns the table's row for the id of `token`, or -1 if the table does not have that id.
  __device__ int64_t RowOf(int64_t token) const {
    const int64_t row = ids[token] - first_id;
    return row >= 0 && row < rows ? row : -1;
  }

  Rows values;
  const int32_t* ids;
  int64_t first_id;
  int64_t rows;
};

__global__ void EmbedKernel(Chunks chunks, Table table, bool accumulate, Rows out) {
  chunks.ForEach([&](ChunkPlace at) {
    const int64_t row = table.RowOf(at.row);
    if (row < 0 && accumulate) return;
    const Chunk values = row < 0 ? Chunk() : table.values.Load(at.InRow(row));
    out.Store(at, accumulate ? out.Load(at) + values : values);
  });
}

struct Use {
  int32_t token;
  int32_t count;  // The number of all uses of the token's id if this is the first, and otherwise 0.
};

// Sorts the tokens by id and then by position, into `uses`. A warp counts the tokens that come
// before its own. That is quadratic, but needs no atomics, and at 65,536 tokens it is 2^27 steps of
// a warp.
__global__ void SortUsesKernel(const int32_t* ids, int64_t tokens, Use* uses) {
  for (int64_t token = GridWarp(); token < tokens; token += GridWarps()) {
    const int32_t id = ids[token];
    int32_t smaller = 0;
    int32_t equal = 0;
    int32_t equal_before = 0;
    for (int64_t other = Lane(); other < tokens; other += kLanes) {
      smaller += ids[other] < id ? 1 : 0;
      equal += ids[other] == id ? 1 : 0;
      equal_before += ids[other] == id && other < token ? 1 : 0;
    }
    smaller = ReduceLanes(smaller, Plus());
    equal = ReduceLanes(equal, Plus());
    equal_before = ReduceLanes(equal_before, Plus());
    if (Lane() > 0) continue;
    uses[smaller + equal_before] = {static_cast<int32_t>(token), equal_before == 0 ? equal : 0};
  }
}

// Adds `dout` to the table's gradient. The threads of an id's first use sum all its uses.
__global__ void EmbedBackwardKernel(Chunks chunks, Table grad, const Use* uses, Rows dout) {
  chunks.ForEach([&](ChunkPlace at) {
    const Use first = uses[at.row];
    const int64_t row = grad.RowOf(first.token);
    if (first.count == 0 || row < 0) return;
    Chunk sum;
    for (int32_t i = 0; i < first.count; ++i) {
      sum = sum + dout.Load(at.InRow(uses[at.row + i].token));
    }
    grad.values.Store(at.InRow(row), grad.values.Load(at.InRow(row)) + sum);
  });
}

}  // namespace

void Embed(Queue& queue, const train::Lookup& lookup, bool accumulate, const Matrix& out) {
  const Chunks chunks = {out.rows, out.columns};
  Launch(queue, chunks.GridOn(queue), "starting an embedding", EmbedKernel, chunks, Table(lookup),
         accumulate, out);
}

void EmbedBackward(Queue& queue, const train::Lookup& lookup, const Matrix& dout) {
  if (dout.size() == 0) return;
  Use* const uses = queue.Scratch<Use>(dout.rows);
  Launch(queue, GridFor(queue, dout.rows, kWarps), "starting to sort tokens", SortUsesKernel,
         DataOf<int32_t>(lookup.ids), dout.rows, uses);
  const Chunks chunks = {dout.rows, dout.columns};
  Launch(queue, chunks.GridOn(queue), "starting an embedding's gradient", EmbedBackwardKernel,
         chunks, Table(lookup), uses, dout);
}

}  // namespace shardkeep::cuda
