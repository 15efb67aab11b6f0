// The transports over Paddle's own groups, and the choice among them.
#include <map>

#include "comm/transport.h"

// After the rest of Paddle's headers, which keep their own visibility.
#include "comm/paddle_contexts.h"

namespace paddle_moe {
namespace {

using phi::distributed::CommContext;
using phi::distributed::GlooCommContext;
using phi::distributed::NCCLCommContext;

constexpr int kNoGroup = -1;

std::map<int, OpenTransport> own_transports;  // By group.

// As bytes, which serves every type.
Tensor AsTensor(void* data, int64_t bytes, const Device& device) {
  return paddle::from_blob(data, {bytes}, DataType::INT8, phi::DataLayout::NCHW, device.place());
}

class Alone : public Transport {
 public:
  explicit Alone(const Device& device) : Transport(device, 0, 1) {}

  void AllReduce(const Tensor& part, const Tensor& sum) override {
    device().Launch(CopyBytes{Data(part), Data(sum), Bytes(part)});
  }

 private:
  void Exchange(const Messages&, const Messages&) override {}
};

class Gloo : public Transport {
 public:
  Gloo(const Device& device, CommContext* context)
      : Transport(device, context->GetRank(), context->GetSize()),
        context_(static_cast<GlooCommContext*>(context)) {}

  void AllReduce(const Tensor& part, const Tensor& sum) override {
    context_->AllReduce(&Dense(sum), Dense(part), kSum, kTag);
  }

 private:
  // Paddle's own tags count each rank's calls, which differ between ranks that send unevenly.
  static constexpr uint32_t kTag = 0x7ffffff0;
  static constexpr int kSum = 0;

  // A send blocks. So all ranks visit their peers in ascending order, and the lower sends first.
  void Exchange(const Messages& sends, const Messages& receives) override {
    for (int peer = 0; peer < size(); ++peer) {
      const auto send = [&] {
        for (const auto& [data, bytes] : sends[peer]) {
          context_->Send(Dense(AsTensor(data, bytes, device())), peer, kTag);
        }
      };
      if (rank() < peer) send();
      for (const auto& [data, bytes] : receives[peer]) {
        context_->Recv(&Dense(AsTensor(data, bytes, device())), peer, kTag);
      }
      if (rank() > peer) send();
    }
  }

  GlooCommContext* context_;
};

#ifdef PADDLE_MOE_WITH_CUDA
class Nccl : public Transport {
 public:
  Nccl(const Device& device, CommContext* context)
      : Transport(device, context->GetRank(), context->GetSize()),
        context_(static_cast<NCCLCommContext*>(context)),
        stream_(static_cast<CUstream_st*>(device.stream())) {}

  void AllReduce(const Tensor& part, const Tensor& sum) override {
    context_->AllReduce(&Dense(sum), Dense(part), ncclSum, stream_);
  }

 private:
  void Exchange(const Messages& sends, const Messages& receives) override {
    context_->GroupStart();
    for (int peer = 0; peer < size(); ++peer) {
      for (const auto& [data, bytes] : sends[peer]) {
        context_->Send(Dense(AsTensor(data, bytes, device())), bytes, peer, stream_);
      }
      for (const auto& [data, bytes] : receives[peer]) {
        context_->Recv(&Dense(AsTensor(data, bytes, device())), bytes, peer, stream_);
      }
    }
    context_->GroupEnd();
  }

  NCCLCommContext* context_;
  CUstream_st* stream_;
};
#endif

// Null if the group has no such back end.
CommContext* ContextOf(int group_id, bool on_cpu) {
  const std::string id = std::to_string(group_id), key = on_cpu ? id : "nccl_ids/" + id + "/0";
  auto& contexts = phi::distributed::CommContextManager::GetInstance();
  return contexts.Has(key) ? contexts.Get(key) : nullptr;
}

Tensor OnGroupsDevice(const Tensor& tensor, int group_id) {
  if (tensor.numel() > 0 || !ContextOf(group_id, /*on_cpu=*/false)) return tensor;
  return Allocate({0}, tensor.dtype(), paddle::DefaultGPUPlace());
}

std::unique_ptr<Transport> Open(const Device& device, int group_id) {
  if (group_id == kNoGroup) return std::make_unique<Alone>(device);
  if (const auto own = own_transports.find(group_id); own != own_transports.end()) {
    return std::unique_ptr<Transport>(own->second(device));
  }
  CommContext* context = ContextOf(group_id, device.IsCpu());
  Require(context, "group ", group_id, " cannot carry tensors that are on ", device.place(),
          ": those on a CPU need the gloo backend, and those on a GPU need NCCL");
#ifdef PADDLE_MOE_WITH_CUDA
  if (!device.IsCpu()) return std::make_unique<Nccl>(device, context);
#endif
  return std::make_unique<Gloo>(device, context);
}

}  // namespace

void SetTransport(int group_id, OpenTransport open) { own_transports[group_id] = open; }

Connection::Connection(int group_id, const char* name, const Tensor& first, void* stream)
    : device_(name, OnGroupsDevice(first, group_id)) {
  if (stream) device_.UseStream(stream);
  transport_ = Open(device_, group_id);
}

}  // namespace paddle_moe
