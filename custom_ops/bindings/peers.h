// The ranks of one of Paddle's communication groups, reached through NCCL or gloo.
#pragma once

#include <atomic>
#include <vector>

#include "bindings/device.h"

namespace phi::distributed {
class CommContext;
}

namespace paddle_moe {

// A tensor on the device that `tensor` is sent from. Paddle may leave an empty one on the CPU.
Tensor OnGroupsDevice(const Tensor& tensor, int group_id);

class Peers {
 public:
  static constexpr int kAlone = -1;                  // In place of a group's id.
  static inline std::atomic<int64_t> bytes_sent{0};  // By this process, to others.

  Peers(const Device& device, int group_id);

  int rank() const { return rank_; }
  int size() const { return size_; }

  // These only queue. Between two ranks, sends and receives pair up in order.
  void Send(int peer, const void* data, int64_t bytes);
  void Receive(int peer, void* data, int64_t bytes);
  void SendRows(int peer, const Tensor& rows, int64_t first, int64_t count);
  void ReceiveRows(int peer, const Tensor& rows, int64_t first, int64_t count);
  // `from` and `to` hold a run of rows for each rank.
  void SwapRows(const Tensor& from, const Numbers& sent, const Tensor& to, const Numbers& received);

  // Carries out the queue. On a GPU that is work on the operator's stream, and the host goes on.
  void Transfer();

  // Each rank's numbers, of which all must have equally many.
  std::vector<Numbers> AllGather(const Numbers& mine);

  // Fills `sum` with the sum of every rank's `part`.
  void AllReduce(const Tensor& part, const Tensor& sum) const;

 private:
  struct Message {
    void* data;
    int64_t bytes;
  };

  void TransferByGloo() const;
  void TransferByNccl() const;
  Tensor AsTensor(const Message& message) const;

  const Device& device_;
  phi::distributed::CommContext* context_ = nullptr;
  int rank_ = 0, size_ = 1;
  std::vector<std::vector<Message>> sends_, receives_;  // By peer.
};

}  // namespace paddle_moe

// The last attributes of every operator that communicates. The second is never read: having one of
// that name makes Paddle's static executor keep the operator in program order with all such others.
#define MOE_GROUP_ATTRIBUTES "group_id: int", "ring_id: int"
