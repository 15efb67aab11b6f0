#include "kernels/copies.h"

#include "kernels/cpu/items.h"
#include "kernels/cpu/real.h"

namespace paddle_moe {

void Run(const ChooseCopies& task, Cpu) { cpu::RunItems(task); }
void Run(const AddToLoad& task, Cpu) { cpu::RunItems(task); }

void Run(const AddUp& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) {
    using Element = decltype(element);
    for (int64_t i = 0; i < task.size; ++i) task.At<Element, cpu::RealOf<Element>>(i);
  });
}

}  // namespace paddle_moe
