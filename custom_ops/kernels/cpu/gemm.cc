#include "kernels/gemm.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/real.h"

namespace paddle_moe {
namespace {

using cpu::AsReals;
using cpu::Matrix;
using cpu::RealOf;
using cpu::RowOf;

// Bounds the gathered copy, and keeps a product in cache for the work that follows it.
constexpr int32_t kChunkRows = 512;

template <typename Real>
struct Chunk {
  int32_t group;
  int32_t first_row;
  Matrix<Real> rows;
};

// Calls `body` with each group's rows, gathered and widened a chunk at a time.
template <typename Element, typename Body, typename Real = RealOf<Element>>
void ForEachChunk(const Groups& groups, const Rows& rows, Body body) {
  const bool gathers = rows.index || !cpu::kIsReal<Element>;
  const int64_t gathered_rows = gathers ? std::min(kChunkRows, groups.max_rows) : 0;
  std::vector<Real> gathered(gathered_rows * rows.width);
  for (int32_t group = 0; group < groups.count; ++group) {
    for (int32_t first = groups.Begin(group), size; first < groups.End(group); first += size) {
      size = std::min(kChunkRows, groups.End(group) - first);
      for (int32_t i = 0; gathers && i < size; ++i) {
        Real* to = &gathered[int64_t{i} * rows.width];
        rows.Source(first + i) < 0 ? std::fill_n(to, rows.width, Real{0})
                                   : std::copy_n(RowOf<Element>(rows, first + i), rows.width, to);
      }
      const Real* data = gathers ? gathered.data() : RowOf<Real>(rows, first);
      body(Chunk<Real>{group, first, {data, size, rows.width}});
    }
  }
}

// One expert's matrix, as [outputs, inputs].
template <WeightFormat kFormat, typename Real>
void Expand(const QuantizedMatrices& matrices, int32_t expert, Real* values) {
  const uint8_t* tile = matrices.Tiles(expert, 0);
  for (int64_t top = 0; top < matrices.outputs; top += kCodeTile) {
    for (int32_t left = 0; left < matrices.inputs; left += kCodeTile, tile += TileBytes(kFormat)) {
      for (int output = 0; output < kCodeTile; ++output) {
        Real* row = values + (top + output) * matrices.inputs + left;
#pragma GCC unroll 64
        for (int input = 0; input < kCodeTile; ++input) {
          row[input] = WeightOf<kFormat, Real>(tile, output, input);
        }
      }
    }
  }
}

template <typename Real>
void MultiplyByCodes(const Matrix<Real>& rows, const Weights& weights, int32_t group, Real* out,
                     bool accumulate) {
  const std::unique_ptr<Real[]> values(new Real[int64_t{rows.columns} * weights.width]);
  WithFormat(weights.format, [&](auto format) {
    Expand<decltype(format)::value>(weights.Matrices(rows.columns), group, values.get());
  });
  cpu::Multiply(rows, {values.get(), rows.columns, weights.width, !weights.transposed}, out,
                accumulate);
}

template <typename Element, typename Real>
void MultiplyByWeights(const Matrix<Real>& rows, const Weights& weights, int32_t group, Real* out,
                       bool accumulate) {
  if (weights.IsQuantized()) return MultiplyByCodes(rows, weights, group, out, accumulate);
  const int64_t size = int64_t{rows.columns} * weights.width;
  AsReals<Element> widened;
  const Real* matrix = widened.Read(RowOf<Element>(weights.data, group, size), size);
  cpu::Multiply(rows, {matrix, rows.columns, weights.width, weights.transposed}, out, accumulate);
}

template <typename Element, typename Task, typename Real>
void ProjectChunk(const Chunk<Real>& chunk, const Task& task, const void* bias, Real* out) {
  const int32_t count = chunk.rows.rows, width = task.weights.width;
  for (int64_t i = 0; bias && i < count; ++i) {
    std::copy_n(RowOf<Element>(bias, chunk.group, width), width, out + i * width);
  }
  MultiplyByWeights<Element>(chunk.rows, task.weights, chunk.group, out, bias != nullptr);
  if (const LowRankTerm& term = task.low_rank; term.rank() > 0) {
    AsReals<Element> widened;
    const Real* rows =
        widened.Read(RowOf<Element>(term.rows, chunk.first_row), int64_t{count} * term.rank());
    MultiplyByWeights<Element>(Matrix<Real>{rows, count, term.rank()}, term.weights, chunk.group,
                               out, /*accumulate=*/true);
  }
}

template <typename Real>
std::vector<Real> ChunkBuffer(const Groups& groups, int64_t width) {
  return std::vector<Real>(std::min(kChunkRows, groups.max_rows) * width);
}

template <typename Element, typename Output>
void ProjectRows(const Project& task) {
  const int64_t width = task.weights.width;
  AsReals<Output> products;
  ForEachChunk<Element>(task.groups, task.input, [&](const auto& chunk) {
    Output* out = RowOf<Output>(task.output, chunk.first_row, width);
    ProjectChunk<Element>(chunk, task, task.bias, products.RoomFor(out, chunk.rows.rows * width));
    products.Store(out);
  });
}

template <typename Element, typename Function, typename Real = RealOf<Element>>
void Activate(const ProjectAndActivate& task, Function function) {
  const int64_t width = task.weights.width, n = width / task.activation.Parts();
  auto buffer = ChunkBuffer<Real>(task.groups, task.pre_activation ? 0 : width);
  AsReals<Element> products, results;
  ForEachChunk<Element>(task.groups, task.input, [&](const Chunk<Real>& chunk) {
    Element* kept =
        task.pre_activation ? RowOf<Element>(task.pre_activation, chunk.first_row, width) : nullptr;
    Element* activated = RowOf<Element>(task.activated, chunk.first_row, n);
    Real* pre = kept ? products.RoomFor(kept, chunk.rows.rows * width) : buffer.data();
    Real* out = results.RoomFor(activated, chunk.rows.rows * n);
    ProjectChunk<Element>(chunk, task, task.bias, pre);
    for (int32_t i = 0; i < chunk.rows.rows; ++i, pre += width, out += n) {
      for (int32_t j = 0; j < n; ++j) out[j] = function(pre[j]).value;
      if (!task.activation.gated) continue;
      for (int32_t j = 0; j < n; ++j) out[j] *= function.Up(pre[n + j]).value;
    }
    if (kept) products.Store(kept);
    results.Store(activated);
  });
}

template <typename Element, typename Function, typename Real>
void BackpropRow(const BackpropActivation& task, Function function, int32_t row,
                 const Real* grads) {
  const int32_t n = task.weights.width, width = n * task.activation.Parts();
  const Real score = static_cast<const Real*>(task.row_scores)[row];
  const Element* pre = RowOf<Element>(task.pre_activation, row, width);
  Element* pre_grads = RowOf<Element>(task.pre_activation_grads, row, width);
  Element* scored = RowOf<Element>(task.scored_activated, row, n);
  Real* parts = RowOf<Real>(task.score_grad_parts, row, CeilDiv(n, kScorePartWidth));
  for (int32_t first = 0; first < n; first += kScorePartWidth) {
    Real part = 0;
    for (int32_t j = first; j < std::min(n, first + kScorePartWidth); ++j) {
      const auto [value, slope] = function(Real{pre[j]});
      const auto [up, up_slope] =
          task.activation.gated ? function.Up(Real{pre[n + j]}) : ValueAndSlope<Real>{1, 1};
      part += grads[j] * value * up;
      scored[j] = score * value * up;
      pre_grads[j] = score * grads[j] * up * slope;
      if (task.activation.gated) pre_grads[n + j] = score * grads[j] * up_slope * value;
    }
    *parts++ = part;
  }
}

template <typename Element, typename Function, typename Real = RealOf<Element>>
void Backprop(const BackpropActivation& task, Function function) {
  const int64_t n = task.weights.width;
  auto grads = ChunkBuffer<Real>(task.groups, n);
  ForEachChunk<Element>(task.groups, task.output_grads, [&](const Chunk<Real>& chunk) {
    ProjectChunk<Element>(chunk, task, nullptr, grads.data());
    for (int32_t i = 0; i < chunk.rows.rows; ++i) {
      BackpropRow<Element>(task, function, chunk.first_row + i, &grads[i * n]);
    }
  });
}

template <typename Element, typename Output, typename Real = RealOf<Element>>
void SumOuterProducts(const WeightGradient& task) {
  const int64_t width = task.rows.width, size = task.tokens.width * width;
  for (int32_t group = 0; group < task.groups.count && !task.adds; ++group) {
    const bool empty = task.groups.Begin(group) == task.groups.End(group);
    if (empty) std::fill_n(RowOf<Output>(task.output, group, size), size, Output{0});
  }
  AsReals<Element> rows;
  AsReals<Output> sums;
  ForEachChunk<Element>(task.groups, task.tokens, [&](const Chunk<Real>& chunk) {
    const int32_t count = chunk.rows.rows;
    Matrix<Real> left = chunk.rows;
    Matrix<Real> right{rows.Read(RowOf<Element>(task.rows, chunk.first_row), count * width), count,
                       task.rows.width};
    if (task.transposed) std::swap(left, right);
    Output* out = RowOf<Output>(task.output, chunk.group, size);
    cpu::Multiply(left.Transposed(), right, sums.RoomFor(out, size),
                  /*accumulate=*/task.adds || chunk.first_row > task.groups.Begin(chunk.group));
    if (chunk.first_row + count == task.groups.End(chunk.group)) sums.Store(out);
  });
}

}  // namespace

void Run(const Project& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) {
    using Element = decltype(element);
    task.wide_output ? ProjectRows<Element, RealOf<Element>>(task)
                     : ProjectRows<Element, Element>(task);
  });
}

void Run(const ProjectAndActivate& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) {
    using Element = decltype(element);
    WithNonlinearity<RealOf<Element>>(task.activation.nonlinearity,
                                      [&](auto function) { Activate<Element>(task, function); });
  });
}

void Run(const BackpropActivation& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) {
    using Element = decltype(element);
    WithNonlinearity<RealOf<Element>>(task.activation.nonlinearity,
                                      [&](auto function) { Backprop<Element>(task, function); });
  });
}

void Run(const WeightGradient& task, Cpu) {
  if (task.row_sums) Run(task.RowSumsAlone(), Cpu{});
  cpu::WithElement(task.dtype, [&](auto element) {
    using Element = decltype(element);
    task.adds ? SumOuterProducts<Element, RealOf<Element>>(task)
              : SumOuterProducts<Element, Element>(task);
  });
}

}  // namespace paddle_moe
