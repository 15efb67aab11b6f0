#include "kernels/pipeline.h"

#include <cstring>

#include "kernels/cpu/items.h"

namespace paddle_moe {

void Run(const AssignCells& task, Cpu) { cpu::RunItems(task); }
void Run(const RecordCells& task, Cpu) { cpu::RunItems(task); }
void Run(const LayOutFixedRows& task, Cpu) { cpu::RunItems(task); }
void Run(const RenumberRows& task, Cpu) { cpu::RunItems(task); }
void Run(const SplitGroups& task, Cpu) { cpu::RunItems(task); }
void Run(const FillWords& task, Cpu) { cpu::RunItems(task); }
void Run(const SpoilUnlessAlike& task, Cpu) { cpu::RunItems(task); }

void Run(const ScatterRows& task, Cpu) {
  const OwnRows own = task.own_rows ? *task.own_rows : OwnRows{};
  for (int64_t slot = 0; slot < int64_t{task.num_tokens} * task.top_k; ++slot) {
    const char* token = static_cast<const char*>(task.tokens) + slot / task.top_k * task.row_bytes;
    if (char* row = task.Destination(slot, own)) std::memcpy(row, token, task.row_bytes);
  }
}

}  // namespace paddle_moe
