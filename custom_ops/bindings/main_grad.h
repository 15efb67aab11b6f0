// Adding a weight's gradient straight to fleet's float32 `main_grad`. That tensor may be made or
// replaced between the two passes, so the backward pass asks Python for it.
#pragma once

#include <cstdint>
#include <functional>

namespace paddle_moe {

// Python sets these. A key stands for one weight.
struct MainGrads {
  std::function<void*(int64_t key)> open;  // Returns what to add to, or null for a plain gradient.
  std::function<void(int64_t key)> close;  // Called once the additions are under way.
};

inline MainGrads main_grads;

}  // namespace paddle_moe
