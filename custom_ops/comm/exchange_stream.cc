#include "comm/exchange_stream.h"

namespace paddle_moe {
namespace {

Event Mark(const Device& device) {
  Event event;
  device.Launch(RecordEvent{&event});
  return event;
}

void* ExchangeStreamOf(const Device& device) {
  void* stream = nullptr;
  device.Launch(FindExchangeStream{&stream});
  return stream;
}

}  // namespace

Loan::~Loan() try {
  if (tensors_.empty()) return;
  const Device own("a buffer", tensors_.front());
  Device exchange("a buffer", tensors_.front());
  exchange.UseStream(ExchangeStreamOf(own));
  own.Launch(AwaitEvent{Mark(exchange)});
} catch (const std::exception&) {
  return;  // The device has failed, or the process is ending, so no transfer goes on.
}

ExchangeStream::ExchangeStream(const Device& device, const Tensor& anchor, int group_id)
    : device_(device), connection_(group_id, "x", anchor, ExchangeStreamOf(device)) {}

void ExchangeStream::Follow() const { connection_.device().Launch(AwaitEvent{Mark(device_)}); }

Event ExchangeStream::Transfer() const {
  transport().Transfer();
  return Mark(connection_.device());
}

Event ExchangeStream::TransferAheadOfKernels() const {
  Follow();
  if (!transport().IsQueueEmpty()) device_.Launch(AwaitEvent{Mark(connection_.device())});
  return Transfer();
}

}  // namespace paddle_moe
