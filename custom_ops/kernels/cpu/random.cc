#include "kernels/random.h"

#include "kernels/cpu/real.h"

namespace paddle_moe {

void Run(const FillUniform& task, Cpu) {
  for (int64_t i = 0; i < task.size; ++i) task(i);
}

void Run(const Jitter& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) {
    using Element = decltype(element);
    for (int64_t i = 0; i < task.size; ++i) task.Apply<Element, cpu::RealOf<Element>>(i);
  });
}

}  // namespace paddle_moe
