#include "kernels/dispatch.h"

#include <cstring>

namespace paddle_moe {

void Run(const AddressParcels& task, Cpu) {
  for (int32_t slot = 0; slot < task.size; ++slot) task(slot);
}

void Run(const LabelParcels& task, Cpu) {
  for (int32_t slot = 0; slot < task.size; ++slot) task(slot);
}

void Run(const CopyBytes& task, Cpu) { std::memcpy(task.to, task.from, task.size); }

}  // namespace paddle_moe
