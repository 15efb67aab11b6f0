// Ordering work between the operator's stream and the exchange's. On a CPU all is in order already.
#pragma once

#include <memory>

#include "kernels/task.h"

namespace paddle_moe {

// The device's one stream for transfers. Its blocks go ahead of other streams' that are waiting.
struct FindExchangeStream {
  void** stream;
};

using Event = std::shared_ptr<void>;

// Marks all that the stream has been given so far.
struct RecordEvent {
  Event* event;
};

// Holds the stream's later tasks, but not the host.
struct AwaitEvent {
  Event event;
};

inline void Run(const FindExchangeStream&, Cpu) {}
inline void Run(const RecordEvent&, Cpu) {}
inline void Run(const AwaitEvent&, Cpu) {}

void Run(const FindExchangeStream&, const Gpu&);
void Run(const RecordEvent&, const Gpu&);
void Run(const AwaitEvent&, const Gpu&);

}  // namespace paddle_moe
