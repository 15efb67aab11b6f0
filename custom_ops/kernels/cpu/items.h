// Running a task that is a function of one index.
#pragma once

#include <cstdint>

namespace paddle_moe::cpu {

template <typename Task>
void RunItems(const Task& task) {
  for (int64_t i = 0; i < task.size; ++i) task(i);
}

}  // namespace paddle_moe::cpu
