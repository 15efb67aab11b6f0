#include "kernels/routing.h"

#include <numeric>
#include <vector>

namespace paddle_moe {
namespace {

std::vector<int32_t> Histogram(const Slots& slots) {
  std::vector<int32_t> counts(slots.num_experts);
  for (int32_t slot = 0; slot < slots.size; ++slot) {
    if (const int32_t expert = slots.Expert(slot); expert >= 0) ++counts[expert];
  }
  return counts;
}

}  // namespace

void Run(const CountSlots& task, Cpu) {
  const auto counts = Histogram(task.slots);
  for (size_t expert = 0; expert < counts.size(); ++expert) task.counts.Set(expert, counts[expert]);
}

void Run(const SortSlots& task, Cpu) {
  const auto counts = Histogram(task.slots);
  task.offsets[0] = 0;
  std::partial_sum(counts.begin(), counts.end(), task.offsets + 1);
  std::vector<int32_t> next_row(task.offsets, task.offsets + counts.size());
  for (int32_t slot = 0; slot < task.slots.size; ++slot) {
    const int32_t expert = task.slots.Expert(slot);
    task.Record(slot, expert, expert < 0 ? -1 : next_row[expert]++);
  }
}

void Run(const PruneSlots& task, Cpu) {
  std::vector<int32_t> seen(task.slots.num_experts);
  for (int32_t slot = 0; slot < task.slots.size; ++slot) {
    const int32_t expert = task.slots.Expert(slot);
    task.Record(slot, expert, expert < 0 ? -1 : seen[expert]++);
  }
}

void Run(const GrantCapacity& task, Cpu) {
  for (int32_t expert = 0; expert < task.size; ++expert) task(expert);
}

void Run(const DropSecondChoices& task, Cpu) {
  for (int32_t token = 0; token < task.size; ++token) task(token);
}

}  // namespace paddle_moe
