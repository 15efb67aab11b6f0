#include "kernels/narrow.h"

#include "kernels/cpu/real.h"

namespace paddle_moe {

void Run(const BackpropFactor& task, Cpu) {
  Run(task.narrowed_grads, Cpu{});
  Run(task.b_grads, Cpu{});
}

void Run(const ScoreRows& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) {
    using Element = decltype(element);
    const auto* scores = static_cast<const cpu::RealOf<Element>*>(task.row_scores);
    for (int32_t row = task.groups.Begin(0); row < task.groups.Begin(task.groups.count); ++row) {
      const Element* from = cpu::RowOf<Element>(task.rows, row);
      Element* to = cpu::RowOf<Element>(task.output, row, task.rows.width);
      for (int32_t j = 0; j < task.rows.width; ++j) to[j] = scores[row] * from[j];
    }
  });
}

}  // namespace paddle_moe
