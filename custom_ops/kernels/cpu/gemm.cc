#include "kernels/gemm.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/real.h"

namespace paddle_moe {
namespace {

using cpu::Matrix;
using cpu::RowOf;

// Bounds the gathered copy, and keeps a product in cache for the work that follows it.
constexpr int32_t kChunkRows = 512;

template <typename Real>
struct Chunk {
  int32_t group;
  int32_t first_row;
  Matrix<Real> rows;
};

// Calls `body` with each group's rows, gathered a chunk at a time.
template <typename Real, typename Body>
void ForEachChunk(const Groups& groups, const Rows& rows, Body body) {
  const int64_t gathered_rows = rows.index ? std::min(kChunkRows, groups.max_rows) : 0;
  std::vector<Real> gathered(gathered_rows * rows.width);
  for (int32_t group = 0; group < groups.count; ++group) {
    for (int32_t first = groups.Begin(group), size; first < groups.End(group); first += size) {
      size = std::min(kChunkRows, groups.End(group) - first);
      for (int32_t i = 0; rows.index && i < size; ++i) {
        Real* to = &gathered[int64_t{i} * rows.width];
        rows.Source(first + i) < 0 ? std::fill_n(to, rows.width, Real{0})
                                   : std::copy_n(RowOf<Real>(rows, first + i), rows.width, to);
      }
      const Real* data = rows.index ? gathered.data() : RowOf<Real>(rows, first);
      body(Chunk<Real>{group, first, {data, size, rows.width}});
    }
  }
}

template <typename Real>
void ProjectChunk(const Chunk<Real>& chunk, const Weights& weights, const void* bias, Real* out) {
  const int32_t depth = chunk.rows.columns, width = weights.width;
  for (int64_t i = 0; bias && i < chunk.rows.rows; ++i) {
    std::copy_n(RowOf<Real>(bias, chunk.group, width), width, out + i * width);
  }
  const Real* matrix = RowOf<Real>(weights.data, chunk.group, int64_t{depth} * width);
  cpu::Multiply(chunk.rows, {matrix, depth, width, weights.transposed}, out, bias != nullptr);
}

template <typename Real>
std::vector<Real> ChunkBuffer(const Groups& groups, int64_t width) {
  return std::vector<Real>(std::min(kChunkRows, groups.max_rows) * width);
}

template <typename Real, typename Function>
void Activate(const ProjectAndActivate& task, Function function) {
  const int32_t width = task.weights.width, n = width / task.activation.Parts();
  auto buffer = ChunkBuffer<Real>(task.groups, task.pre_activation ? 0 : width);
  ForEachChunk<Real>(task.groups, task.input, [&](const Chunk<Real>& chunk) {
    Real* pre = task.pre_activation ? RowOf<Real>(task.pre_activation, chunk.first_row, width)
                                    : buffer.data();
    Real* out = RowOf<Real>(task.activated, chunk.first_row, n);
    ProjectChunk(chunk, task.weights, task.bias, pre);
    for (int32_t i = 0; i < chunk.rows.rows; ++i, pre += width, out += n) {
      for (int32_t j = 0; j < n; ++j) out[j] = function(pre[j]).value;
      if (!task.activation.gated) continue;
      for (int32_t j = 0; j < n; ++j) out[j] *= function.Up(pre[n + j]).value;
    }
  });
}

template <typename Real, typename Function>
void BackpropRow(const BackpropActivation& task, Function function, int32_t row,
                 const Real* grads) {
  const int32_t n = task.weights.width, width = n * task.activation.Parts();
  const Real score = static_cast<const Real*>(task.row_scores)[row];
  const Real* pre = RowOf<Real>(task.pre_activation, row, width);
  Real* pre_grads = RowOf<Real>(task.pre_activation_grads, row, width);
  Real* scored = RowOf<Real>(task.scored_activated, row, n);
  Real* parts = RowOf<Real>(task.score_grad_parts, row, CeilDiv(n, kScorePartWidth));
  for (int32_t first = 0; first < n; first += kScorePartWidth) {
    Real part = 0;
    for (int32_t j = first; j < std::min(n, first + kScorePartWidth); ++j) {
      const auto [value, slope] = function(pre[j]);
      const auto [up, up_slope] =
          task.activation.gated ? function.Up(pre[n + j]) : ValueAndSlope<Real>{1, 1};
      part += grads[j] * value * up;
      scored[j] = score * value * up;
      pre_grads[j] = score * grads[j] * up * slope;
      if (task.activation.gated) pre_grads[n + j] = score * grads[j] * up_slope * value;
    }
    *parts++ = part;
  }
}

template <typename Real, typename Function>
void Backprop(const BackpropActivation& task, Function function) {
  const int64_t n = task.weights.width;
  auto grads = ChunkBuffer<Real>(task.groups, n);
  ForEachChunk<Real>(task.groups, task.output_grads, [&](const Chunk<Real>& chunk) {
    ProjectChunk(chunk, task.weights, nullptr, grads.data());
    for (int32_t i = 0; i < chunk.rows.rows; ++i) {
      BackpropRow(task, function, chunk.first_row + i, &grads[i * n]);
    }
  });
}

template <typename Real>
void SumOuterProducts(const WeightGradient& task) {
  const int64_t size = int64_t{task.tokens.width} * task.rows.width;
  for (int32_t group = 0; group < task.groups.count && !task.adds; ++group) {
    const bool empty = task.groups.Begin(group) == task.groups.End(group);
    if (empty) std::fill_n(RowOf<Real>(task.output, group, size), size, Real{0});
  }
  ForEachChunk<Real>(task.groups, task.tokens, [&](const Chunk<Real>& chunk) {
    Matrix<Real> left = chunk.rows;
    Matrix<Real> right{RowOf<Real>(task.rows, chunk.first_row), left.rows, task.rows.width};
    if (task.transposed) std::swap(left, right);
    cpu::Multiply(left.Transposed(), right, RowOf<Real>(task.output, chunk.group, size),
                  /*accumulate=*/task.adds || chunk.first_row > task.groups.Begin(chunk.group));
  });
}

}  // namespace

void Run(const Project& task, Cpu) {
  cpu::WithReal(task.dtype, [&](auto real) {
    using Real = decltype(real);
    ForEachChunk<Real>(task.groups, task.input, [&](const Chunk<Real>& chunk) {
      Real* out = RowOf<Real>(task.output, chunk.first_row, task.weights.width);
      ProjectChunk(chunk, task.weights, task.bias, out);
    });
  });
}

void Run(const ProjectAndActivate& task, Cpu) {
  cpu::WithReal(task.dtype, [&](auto real) {
    using Real = decltype(real);
    WithNonlinearity<Real>(task.activation.nonlinearity,
                           [&](auto function) { Activate<Real>(task, function); });
  });
}

void Run(const BackpropActivation& task, Cpu) {
  cpu::WithReal(task.dtype, [&](auto real) {
    using Real = decltype(real);
    WithNonlinearity<Real>(task.activation.nonlinearity,
                           [&](auto function) { Backprop<Real>(task, function); });
  });
}

void Run(const WeightGradient& task, Cpu) {
  if (task.row_sums) Run(task.RowSumsAlone(), Cpu{});
  cpu::WithReal(task.dtype, [&](auto real) { SumOuterProducts<decltype(real)>(task); });
}

}  // namespace paddle_moe
