// Transfers that run beside the operator's kernels, on the device's exchange stream.
#pragma once

#include "comm/transport.h"
#include "kernels/streams.h"

namespace paddle_moe {

// Paddle hands freed memory to the operator's stream at once. So whatever a transfer uses is lent
// here, and is freed only once that stream waits for the transfers, even after an error.
class Loan {
 public:
  Loan() = default;
  Loan(Loan&&) = default;
  ~Loan();

  Tensor Add(const Tensor& tensor) { return tensors_.emplace_back(tensor); }

 private:
  Tensors tensors_;
};

class ExchangeStream {
 public:
  // `device` is the operator's, and `anchor` any tensor on it.
  ExchangeStream(const Device& device, const Tensor& anchor, int group_id);

  // What it carries out runs on this stream.
  Transport& transport() const { return connection_.transport(); }

  // Its later work waits for all that the operator has launched so far. That must come between
  // allocating memory and a transfer into it, since an earlier kernel may still use that memory.
  void Follow() const;

  // Starts the transport's queue. Returns what tells of its end.
  Event Transfer() const;

  // Follows and transfers, and holds the operator's next kernel back until the transfer can start.
  // A product that started first would keep every multiprocessor until its end.
  Event TransferAheadOfKernels() const;

 private:
  const Device& device_;
  Connection connection_;
};

}  // namespace paddle_moe
