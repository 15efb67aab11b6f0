#include "kernels/memory.h"

#include <cstring>

namespace paddle_moe {

void Run(const CopyBytes& task, Cpu) { std::memcpy(task.to, task.from, task.size); }
void Run(const ZeroBytes& task, Cpu) { std::memset(task.to, 0, task.size); }
void Run(const WaitForDevice&, Cpu) {}

}  // namespace paddle_moe
