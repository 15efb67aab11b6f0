// Copying, clearing and waiting, in the order of the operator's stream.
#pragma once

#include "kernels/task.h"

namespace paddle_moe {

// Within the device, or between it and the host. Pageable memory may be reused at once.
struct CopyBytes {
  const void* from;
  void* to;
  int64_t size;
};

struct ZeroBytes {
  void* to;
  int64_t size;
};

// Holds the host until the stream has done all earlier tasks.
struct WaitForDevice {};

void Run(const CopyBytes&, Cpu);
void Run(const ZeroBytes&, Cpu);
void Run(const WaitForDevice&, Cpu);

void Run(const CopyBytes&, const Gpu&);
void Run(const ZeroBytes&, const Gpu&);
void Run(const WaitForDevice&, const Gpu&);

}  // namespace paddle_moe
