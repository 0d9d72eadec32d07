#include "cuda/train/cuda_collectives.h"

#include <stdexcept>
#include <utility>

namespace shardkeep::cuda {
namespace {

using train::Matrix;

ncclDataType_t SummedType(const Matrix& x) {
  switch (x.dtype) {
    case DType::kF32:
      return ncclFloat32;
    case DType::kBF16:
      return ncclBfloat16;
    case DType::kF64:
      return ncclFloat64;
    default:
      throw std::logic_error("only F32, BF16 and F64 are summed");
  }
}

// This class needs no ncclGroupStart, since the ranks issue their transfers in one order.
class NcclCollectives final : public train::Collectives {
 public:
  NcclCollectives(Network& network, Communicator& group, Timeout timeout)
      : network_(network),
        rank_(group.rank()),
        size_(group.size()),
        link_(network.Join(group, timeout)) {}
  ~NcclCollectives() override { network_.Leave(link_); }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  Ticket AllReduce(const Matrix& x) override {
    const ncclDataType_t type = SummedType(x);
    return Issue("an all-reduce", x, [=](ncclComm_t ranks, cudaStream_t stream) {
      return ncclAllReduce(x.data, x.data, x.size(), type, ncclSum, ranks, stream);
    });
  }

  Ticket ReduceScatter(const Matrix& whole, const Matrix& part) override {
    const ncclDataType_t type = SummedType(part);
    return Issue("a reduce-scatter", part, [=](ncclComm_t ranks, cudaStream_t stream) {
      return ncclReduceScatter(whole.data, part.data, part.size(), type, ncclSum, ranks, stream);
    });
  }

  Ticket AllGather(const Matrix& part, const Matrix& whole) override {
    return Issue("an all-gather", part, [=](ncclComm_t ranks, cudaStream_t stream) {
      return ncclAllGather(part.data, whole.data, part.size_bytes(), ncclUint8, ranks, stream);
    });
  }

  Ticket Send(const Matrix& x, int to) override {
    return Issue("a send", x, [=](ncclComm_t ranks, cudaStream_t stream) {
      return ncclSend(x.data, x.size_bytes(), ncclUint8, to, ranks, stream);
    });
  }

  Ticket Receive(const Matrix& x, int from) override {
    return Issue("a receive", x, [=](ncclComm_t ranks, cudaStream_t stream) {
      return ncclRecv(x.data, x.size_bytes(), ncclUint8, from, ranks, stream);
    });
  }

  void Await(Ticket ticket) override { network_.Await(link_, ticket); }

 private:
  Ticket Issue(const char* name, const Matrix& x, Network::Call call) {
    if (x.size() > 0) last_ = network_.Issue(link_, name, std::move(call));
    return last_;
  }

  Network& network_;
  int rank_;
  int size_;
  Network::Link& link_;
  Ticket last_ = 0;
};

class LoneCollectives final : public train::Collectives {
 public:
  explicit LoneCollectives(train::Ops& ops) : ops_(ops) {}

  int rank() const override { return 0; }
  int size() const override { return 1; }
  Ticket AllReduce(const Matrix&) override { return 0; }
  Ticket ReduceScatter(const Matrix& whole, const Matrix& part) override {
    return Copy(whole, part);
  }
  Ticket AllGather(const Matrix& part, const Matrix& whole) override { return Copy(part, whole); }
  Ticket Send(const Matrix&, int) override { throw std::logic_error("there is no other rank"); }
  Ticket Receive(const Matrix&, int) override { throw std::logic_error("there is no other rank"); }
  void Await(Ticket) override {}

 private:
  Ticket Copy(const Matrix& from, const Matrix& to) {
    if (from.data != to.data)
      ops_.Copy(from, Matrix::Dense(to.data, to.dtype, from.rows, from.columns));
    return 0;
  }

  train::Ops& ops_;
};

}  // namespace

std::unique_ptr<train::Collectives> ConnectNccl(Network& network, Communicator& group,
                                                Timeout timeout) {
  return std::make_unique<NcclCollectives>(network, group, timeout);
}

std::unique_ptr<train::Collectives> ConnectAlone(train::Ops& ops) {
  return std::make_unique<LoneCollectives>(ops);
}

}  // namespace shardkeep::cuda
