#include "kernels/reduce.h"

#include <algorithm>
#include <numeric>

#include "kernels/cpu/real.h"

namespace paddle_moe {
namespace {

using cpu::AsReals;
using cpu::RealOf;
using cpu::RowOf;

template <typename Element, typename Real>
void AddScored(const Element* row, int32_t width, const void* scores, int64_t at, Real* sum) {
  const Real score = scores ? static_cast<const Real*>(scores)[at] : 1;
  for (int32_t j = 0; j < width; ++j) sum[j] += score * row[j];
}

template <typename Element, typename Real = RealOf<Element>>
void SumSlots(const Combine& task) {
  AsReals<Element> sums;
  for (int64_t place = 0; place < task.num_tokens; ++place) {
    const int64_t token = task.tokens ? task.tokens[place] : place;
    Element* output = RowOf<Element>(task.output, place, task.width);
    Real* sum = sums.RoomFor(output, task.width);
    std::fill_n(sum, task.width, Real{0});
    if (task.addend) std::copy_n(RowOf<Element>(task.addend, place, task.width), task.width, sum);
    for (int64_t slot = token * task.top_k; slot < (token + 1) * task.top_k; ++slot) {
      const int32_t row = task.slot_rows[slot];
      if (row < 0) continue;
      AddScored(RowOf<Element>(task.rows, row, task.width), task.width, task.scores, slot, sum);
    }
    sums.Store(output);
  }
}

template <typename Element, typename Real = RealOf<Element>>
void SumGroups(const BiasGradient& task) {
  AsReals<Element> sums;
  const int32_t width = task.rows.width;
  for (int32_t group = 0; group < task.groups.count; ++group) {
    Element* output = RowOf<Element>(task.output, group, width);
    Real* sum = sums.RoomFor(output, width);
    std::fill_n(sum, width, Real{0});
    for (int32_t row = task.groups.Begin(group); row < task.groups.End(group); ++row) {
      AddScored(RowOf<Element>(task.rows, row), width, task.row_scores, row, sum);
    }
    sums.Store(output);
  }
}

template <typename Element, typename Real = RealOf<Element>>
Real SumParts(const ScoreGradient& task, int32_t slot) {
  if (task.slot_rows[slot] < 0) return 0;
  const Real* parts = RowOf<Real>(task.parts, task.slot_rows[slot], task.num_parts);
  const Real sum = std::accumulate(parts, parts + task.num_parts, Real{0});
  if (!task.bias) return sum;
  const int32_t width = task.output_grads.width;
  const Element* bias = RowOf<Element>(task.bias, task.slots.Expert(slot), width);
  const Element* grads = RowOf<Element>(task.output_grads, slot / task.top_k);
  return std::inner_product(bias, bias + width, grads, sum);
}

}  // namespace

void Run(const Combine& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) { SumSlots<decltype(element)>(task); });
}

void Run(const BiasGradient& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) { SumGroups<decltype(element)>(task); });
}

void Run(const ScoreGradient& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) {
    using Element = decltype(element);
    for (int32_t slot = 0; slot < task.slots.size; ++slot) {
      static_cast<RealOf<Element>*>(task.score_grads)[slot] = SumParts<Element>(task, slot);
    }
  });
}

}  // namespace paddle_moe
