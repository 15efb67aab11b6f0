// Moves bytes between the ranks of one group. All that communicates goes through this.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "bindings/device.h"
#include "bindings/operator.h"

namespace paddle_moe {

class Transport {
 public:
  static inline std::atomic<int64_t> bytes_sent{0};  // By this process, to others.

  virtual ~Transport() = default;

  const Device& device() const { return device_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  // These only queue. Between two ranks, sends and receives pair up in order.
  void Send(int peer, const void* data, int64_t bytes);
  void Receive(int peer, void* data, int64_t bytes);
  void SendRows(int peer, const Tensor& rows, int64_t first, int64_t count);
  void ReceiveRows(int peer, const Tensor& rows, int64_t first, int64_t count);
  // `from` and `to` hold a run of rows for each rank.
  void AllToAll(const Tensor& from, const Numbers& sent, const Tensor& to, const Numbers& received);

  bool IsQueueEmpty() const;
  // Carries out the queue. On a GPU that is work on the device's stream, and the host goes on.
  void Transfer();

  // Each rank's numbers, of which all must have equally many.
  std::vector<Numbers> AllGather(const Numbers& mine);

  // Fills `sum` with the sum of every rank's `part`.
  virtual void AllReduce(const Tensor& part, const Tensor& sum) = 0;

 protected:
  struct Message {
    void* data;
    int64_t bytes;
  };
  using Messages = std::vector<std::vector<Message>>;  // By peer.

  Transport(const Device& device, int rank, int size)
      : device_(device), rank_(rank), size_(size), sends_(size), receives_(size) {}

  // None of them is from this rank to itself.
  virtual void Exchange(const Messages& sends, const Messages& receives) = 0;

 private:
  const Device& device_;
  int rank_, size_;
  Messages sends_, receives_;
};

// Gives a group a transport from outside this library, in the place of Paddle's.
using OpenTransport = Transport* (*)(const Device& device);
void SetTransport(int group_id, OpenTransport open);

// The last attributes of every operator that communicates. The second is never read: having one of
// that name makes Paddle's static executor keep the operator in program order with all such others.
inline const Names kGroupAttributes{"group_id: int", "ring_id: int"};

// One call's way to the other ranks of its "group_id".
class Connection {
 public:
  // It runs where `first` is, unless that is empty: Paddle may leave such a tensor on the CPU.
  // `stream`, if it is given, takes the place of the operator's.
  Connection(int group_id, const char* name, const Tensor& first, void* stream = nullptr);
  Connection(const Call& call, const char* name, const Tensor& first)
      : Connection(call.attribute<int>("group_id"), name, first) {}

  const Device& device() const { return device_; }
  Transport& transport() const { return *transport_; }

 private:
  Device device_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace paddle_moe
