#include "kernels/dispatch.h"

namespace paddle_moe {
namespace {

template <typename Task>
void RunItems(const Task& task) {
  for (int32_t i = 0; i < task.size; ++i) task(i);
}

}  // namespace

void Run(const LookUpDestinations& task, Cpu) { RunItems(task); }
void Run(const RecordTraffic& task, Cpu) { RunItems(task); }
void Run(const LabelSentTokens& task, Cpu) { RunItems(task); }

}  // namespace paddle_moe
