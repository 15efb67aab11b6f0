#include "bindings/peers.h"

#include "kernels/dispatch.h"

// Were it hidden, this library would get a registry of groups of its own, and an empty one.
#pragma GCC visibility push(default)
#include "paddle/phi/core/distributed/comm_context_manager.h"

// Paddle exports these two classes, but their headers need gloo's and NCCL's, which it lacks.
struct CUstream_st;
typedef enum { ncclSum } ncclRedOp_t;

namespace phi::distributed {

class GlooCommContext final : public CommContext {
 public:
  void Send(const DenseTensor&, int peer, uint32_t tag);
  void Recv(DenseTensor*, int peer, uint32_t tag);
  void AllReduce(DenseTensor* sum, const DenseTensor& part, int operation, uint32_t tag);
};

class NCCLCommContext final : public CommContext {
 public:
  void GroupStart();
  void GroupEnd();
  void Send(const DenseTensor&, const int64_t& count, const int& peer, CUstream_st*);
  void Recv(DenseTensor*, const int64_t& count, const int& peer, CUstream_st*);
  void AllReduce(DenseTensor* sum, const DenseTensor& part, ncclRedOp_t, CUstream_st*);
};

}  // namespace phi::distributed
#pragma GCC visibility pop

namespace paddle_moe {
namespace {

using phi::distributed::GlooCommContext;
using phi::distributed::NCCLCommContext;

// Paddle's own tags count each rank's calls, which differ between ranks that send unevenly.
constexpr uint32_t kGlooTag = 0x7ffffff0;
constexpr int kGlooSum = 0;

auto& Contexts() { return phi::distributed::CommContextManager::GetInstance(); }

std::string KeyOf(int group_id, bool by_gloo) {
  return by_gloo ? std::to_string(group_id) : "nccl_ids/" + std::to_string(group_id) + "/0";
}

}  // namespace

Tensor OnGroupsDevice(const Tensor& tensor, int group_id) {
  if (tensor.numel() > 0 || !Contexts().Has(KeyOf(group_id, /*by_gloo=*/false))) return tensor;
  return Allocate({0}, tensor.dtype(), paddle::DefaultGPUPlace());
}

Peers::Peers(const Device& device, int group_id) : device_(device) {
  if (group_id != kAlone) {
    const std::string key = KeyOf(group_id, device.IsCpu());
    Require(Contexts().Has(key), "group ", group_id, " cannot carry tensors that are on ",
            device.place(), ": those on a CPU need the gloo backend, and those on a GPU need NCCL");
    context_ = Contexts().Get(key);
    rank_ = context_->GetRank(), size_ = context_->GetSize();
  }
  sends_.resize(size_);
  receives_.resize(size_);
}

void Peers::Send(int peer, const void* data, int64_t bytes) {
  if (bytes > 0) sends_[peer].push_back({const_cast<void*>(data), bytes});
  if (peer != rank_) bytes_sent += bytes;
}

void Peers::Receive(int peer, void* data, int64_t bytes) {
  if (bytes > 0) receives_[peer].push_back({data, bytes});
}

void Peers::SendRows(int peer, const Tensor& rows, int64_t first, int64_t count) {
  Send(peer, Data<char>(rows) + first * RowBytes(rows), count * RowBytes(rows));
}

void Peers::ReceiveRows(int peer, const Tensor& rows, int64_t first, int64_t count) {
  Receive(peer, Data<char>(rows) + first * RowBytes(rows), count * RowBytes(rows));
}

void Peers::SwapRows(const Tensor& from, const Numbers& sent, const Tensor& to,
                     const Numbers& received) {
  int64_t first_sent = 0, first_received = 0;
  for (int peer = 0; peer < size_; ++peer) {
    SendRows(peer, from, first_sent, sent[peer]);
    ReceiveRows(peer, to, first_received, received[peer]);
    first_sent += sent[peer], first_received += received[peer];
  }
}

void Peers::Transfer() {
  for (size_t i = 0; i < sends_[rank_].size(); ++i) {
    const Message& own = sends_[rank_][i];
    device_.Launch(CopyBytes{own.data, receives_[rank_][i].data, own.bytes});
  }
  sends_[rank_].clear();
  receives_[rank_].clear();
  if (context_) device_.IsCpu() ? TransferByGloo() : TransferByNccl();
  sends_.assign(size_, {});
  receives_.assign(size_, {});
}

// A send blocks. So all ranks visit their peers in ascending order, and the lower one sends first.
void Peers::TransferByGloo() const {
  auto* gloo = static_cast<GlooCommContext*>(context_);
  for (int peer = 0; peer < size_; ++peer) {
    const auto send = [&] {
      for (const Message& m : sends_[peer]) gloo->Send(Dense(AsTensor(m)), peer, kGlooTag);
    };
    if (rank_ < peer) send();
    for (const Message& m : receives_[peer]) gloo->Recv(&Dense(AsTensor(m)), peer, kGlooTag);
    if (rank_ > peer) send();
  }
}

void Peers::TransferByNccl() const {
#ifdef PADDLE_MOE_WITH_CUDA
  auto* nccl = static_cast<NCCLCommContext*>(context_);
  auto* stream = static_cast<CUstream_st*>(device_.stream());
  nccl->GroupStart();
  for (int peer = 0; peer < size_; ++peer) {
    for (const Message& m : sends_[peer]) nccl->Send(Dense(AsTensor(m)), m.bytes, peer, stream);
    for (const Message& m : receives_[peer]) nccl->Recv(&Dense(AsTensor(m)), m.bytes, peer, stream);
  }
  nccl->GroupEnd();
#endif
}

std::vector<Numbers> Peers::AllGather(const Numbers& mine) {
  if (size_ == 1) return {mine};
  const int64_t count = mine.size();
  const Tensor part = HostTensor(mine).copy_to(device_.place(), /*blocking=*/true);
  const Tensor table = device_.Empty({size_, count}, DataType::INT64);
  for (int peer = 0; peer < size_; ++peer) {
    SendRows(peer, part, 0, 1);
    ReceiveRows(peer, table, peer, 1);
  }
  Transfer();
  const Numbers all = ReadIntegers(table);
  std::vector<Numbers> rows;
  for (auto row = all.begin(); row != all.end(); row += count) rows.emplace_back(row, row + count);
  return rows;
}

void Peers::AllReduce(const Tensor& part, const Tensor& sum) const {
  if (device_.IsCpu()) {
    return static_cast<GlooCommContext*>(context_)->AllReduce(&Dense(sum), Dense(part), kGlooSum,
                                                              kGlooTag);
  }
#ifdef PADDLE_MOE_WITH_CUDA
  static_cast<NCCLCommContext*>(context_)->AllReduce(&Dense(sum), Dense(part), ncclSum,
                                                     static_cast<CUstream_st*>(device_.stream()));
#endif
}

// As bytes, which serves every type.
Tensor Peers::AsTensor(const Message& message) const {
  return paddle::from_blob(message.data, {message.bytes}, DataType::INT8, phi::DataLayout::NCHW,
                           device_.place());
}

}  // namespace paddle_moe
