// The definition of FP8 arithmetic. A value times its scale is exact in any type with float32's
// range, so a product expands its operands and is then the ordinary one.
#include "kernels/fp8.h"

#include <array>

#include "kernels/cpu/real.h"
#include "kernels/random.h"

namespace paddle_moe {
namespace {

using cpu::BitCast;
using cpu::RowOf;

// E4M3 has no infinity, and one magnitude for NaN.
struct E4m3 {
  static constexpr int kDropped = 20;
  static constexpr uint32_t kSign = 0x80, kNan = 0x7f, kSmallestNormal = 8;
  static constexpr uint32_t kExponentGap = (127 - 7) << 23;
  static constexpr float kSmallest = 0x1p-9f, kLargest = 448;

  // To the nearest, and ties to even.
  static uint8_t Round(float value) {
    if (std::isnan(value)) return kNan;
    const float size = std::min(std::abs(value), kLargest);
    const uint32_t magnitude =
        size < kSmallestNormal * kSmallest
            ? std::lrint(size / kSmallest)
            : cpu::RoundOff(BitCast<uint32_t>(size) - kExponentGap, kDropped);
    return magnitude | (std::signbit(value) ? kSign : 0);
  }

  static float Widen(uint8_t bits) {
    const uint32_t size = bits & ~kSign;
    if (size == kNan) return NAN;
    const float value = size < kSmallestNormal ? size * kSmallest
                                               : BitCast<float>((size << kDropped) + kExponentGap);
    return bits & kSign ? -value : value;
  }
};

float PowerOfTwo(uint32_t exponent_field) { return BitCast<float>(exponent_field << 23); }

uint8_t& ValueAt(const Fp8Matrix& matrix, int64_t row, int32_t column) {
  return matrix.values[row * matrix.pitch + column];
}

uint8_t& ScaleAt(const Fp8Matrix& matrix, int64_t row_of_scales, int32_t column) {
  return matrix.scales[row_of_scales * matrix.scale_pitch + column / kFp8Block];
}

// Of a block within a matrix that is `width` wide.
template <typename Element>
uint32_t ScaleOf(const Element* block, int32_t rows, int32_t columns, int64_t width) {
  uint32_t largest = 0;
  for (int32_t i = 0; i < rows; ++i) {
    for (int32_t j = 0; j < columns; ++j) {
      largest = std::max(largest, BitCast<uint32_t>(float(block[i * width + j])) & INT32_MAX);
    }
  }
  return ScaleFor(largest);
}

// Hands each of a block's values to `store(row, column, value)`, and returns its scale.
template <typename Element, typename Store>
uint8_t CastBlock(const Element* block, int32_t rows, int64_t width, Store store) {
  const uint32_t scale = ScaleOf(block, rows, kFp8Block, width);
  const float inverse = PowerOfTwo(InverseOf(scale));
  for (int32_t i = 0; i < rows; ++i) {
    for (int32_t j = 0; j < kFp8Block; ++j) {
      store(i, j, E4m3::Round(float(block[i * width + j]) * inverse));
    }
  }
  return scale;
}

void Cast(DType dtype, const void* input, int64_t begin, int64_t end, const Fp8Matrix& output) {
  cpu::WithElement(dtype, [&](auto element) {
    for (int64_t row = begin; row < end; ++row) {
      const auto* values = RowOf<decltype(element)>(input, row, output.width);
      for (int32_t first = 0; first < output.width; first += kFp8Block) {
        ScaleAt(output, row, first) = CastBlock(values + first, 1, 0, [&](int, int j, uint8_t v) {
          ValueAt(output, row, first + j) = v;
        });
      }
    }
  });
}

void ExpandRow(DType dtype, const Fp8Matrix& input, int64_t row, int64_t row_of_scales,
               void* output, int64_t output_row) {
  cpu::WithElement(dtype, [&](auto element) {
    auto* values = RowOf<decltype(element)>(output, output_row, input.width);
    for (int32_t j = 0; j < input.width; ++j) {
      values[j] =
          E4m3::Widen(ValueAt(input, row, j)) * PowerOfTwo(ScaleAt(input, row_of_scales, j));
    }
  });
}

// Room for a matrix of `dtype`.
class Buffer {
 public:
  Buffer(DType dtype, int64_t rows, int64_t width) {
    cpu::WithElement(dtype, [&](auto element) { bytes_.resize(rows * width * sizeof element); });
  }
  void* data() { return bytes_.data(); }

 private:
  std::vector<char> bytes_;
};

// Runs `task` on the expanded operands. `input` is its member of that meaning.
template <typename Task>
void Multiply(const InFp8<Task>& fp8, Task task, Rows Task::* input) {
  const Groups& groups = task.groups;
  const int64_t depth = fp8.input.width, width = task.weights.width;
  Buffer rows(task.dtype, groups.max_rows, depth), weights(task.dtype, fp8.weights.rows, depth);
  for (int32_t row = groups.Begin(0); row < groups.Begin(groups.count); ++row) {
    const int32_t source = (task.*input).Source(row);
    ExpandRow(task.dtype, fp8.input, source, source, rows.data(), row);
  }
  for (int64_t row = 0; row < fp8.weights.rows; ++row) {
    if (groups.Begin(row / width) == groups.End(row / width)) continue;
    ExpandRow(task.dtype, fp8.weights, row, row / kFp8Block, weights.data(), row);
  }
  task.*input = {rows.data(), fp8.input.width};
  task.weights = {weights.data(), task.weights.width, /*transposed=*/true};
  Run(task, Cpu{});
}

template <typename Task>
void CastResult(const InFp8<Task>& fp8, const void* result) {
  const Groups& groups = fp8.task.groups;
  Cast(fp8.task.dtype, result, groups.Begin(0), groups.Begin(groups.count), fp8.output);
}

// Rounds one column of a run of rows, which has one scale.
template <typename Element>
void RoundColumn(Element* column, int32_t rows, int64_t width) {
  const uint32_t scale = ScaleOf(column, rows, 1, width);
  for (int32_t i = 0; i < rows; ++i) {
    Element& value = column[i * width];
    value =
        E4m3::Widen(E4m3::Round(float(value) * PowerOfTwo(InverseOf(scale)))) * PowerOfTwo(scale);
  }
}

// A weight gradient's operand, gathered and rounded.
Buffer RoundedByColumn(DType dtype, const Groups& groups, const Rows& input) {
  Buffer rounded(dtype, groups.max_rows, input.width);
  cpu::WithElement(dtype, [&](auto element) {
    using Element = decltype(element);
    const auto at = [&](int32_t row) { return RowOf<Element>(rounded.data(), row, input.width); };
    for (int32_t row = groups.Begin(0); row < groups.Begin(groups.count); ++row) {
      if (input.Source(row) >= 0) std::copy_n(RowOf<Element>(input, row), input.width, at(row));
    }
    for (int32_t group = 0; group < groups.count; ++group) {
      for (int64_t row = groups.Begin(group); row < groups.End(group); row += kFp8Block) {
        const int32_t rows = std::min<int64_t>(kFp8Block, groups.End(group) - row);
        for (int32_t j = 0; j < input.width; ++j) RoundColumn(at(row) + j, rows, input.width);
      }
    }
  });
  return rounded;
}

// Says whether any has changed.
template <typename Element>
bool RenewSamples(const CastWeights& task) {
  bool changed = false;
  for (int32_t index = 0; index < task.NumBlocks(); ++index) {
    const Element* now = static_cast<const Element*>(task.weights) + task.SampleAt(index);
    char* was = RowOf<char>(task.samples, index, task.kSampleBytes);
    changed |=
        task.choice == task.kChangedIfASampleShows && std::memcmp(was, now, task.kSampleBytes) != 0;
    std::memcpy(was, now, task.kSampleBytes);
  }
  return changed;
}

using Fingerprints = std::array<uint64_t, CastWeights::kBands>;

template <typename Element>
Fingerprints FingerprintsOf(const CastWeights& task, const CastWeights::Block& block) {
  constexpr int kWordSize = sizeof(uint64_t) / sizeof(Element);
  Fingerprints sums = {};
  for (int i = 0; i < kFp8Block; ++i) {
    const Element* row = RowOf<Element>(task.weights, block.backward_row + i, task.out);
    for (int j = 0; j < kFp8Block; j += kWordSize) {
      uint64_t word;
      std::memcpy(&word, row + block.backward_column + j, sizeof(word));
      sums[i * task.kBands / kFp8Block] += BitsAt(word, i * kFp8Block + j);
    }
  }
  return sums;
}

template <typename Element>
void CastBlockOfWeights(const CastWeights& task, const CastWeights::Block& block) {
  const auto store = [&](int i, int j, uint8_t value) {
    ValueAt(task.forward, block.forward_row + j, block.forward_column + i) = value;
    if (!task.backward.values) return;
    ValueAt(task.backward, block.backward_row + i, block.backward_column + j) = value;
  };
  const Element* first = RowOf<Element>(task.weights, block.backward_row, task.out);
  const uint8_t scale = CastBlock(first + block.backward_column, kFp8Block, task.out, store);
  ScaleAt(task.forward, block.forward_row / kFp8Block, block.forward_column) = scale;
  if (!task.backward.values) return;
  ScaleAt(task.backward, block.backward_row / kFp8Block, block.backward_column) = scale;
}

}  // namespace

void Run(const CastRows& task, Cpu) {
  Cast(task.dtype, task.input, 0, task.output.rows, task.output);
}

void Run(const ExpandRows& task, Cpu) {
  for (int64_t row = 0; row < task.input.rows; ++row) {
    ExpandRow(task.dtype, task.input, row, row, task.output, row);
  }
}

void Run(const CastWeights& task, Cpu) {
  cpu::WithElement(task.dtype, [&](auto element) {
    using Element = decltype(element);
    const bool shows = task.samples && RenewSamples<Element>(task);
    if (task.choice == task.kChangedIfASampleShows && !shows) return;
    for (int32_t index = 0; index < task.NumBlocks(); ++index) {
      const Fingerprints now = FingerprintsOf<Element>(task, task.BlockAt(index));
      uint64_t* was = RowOf<uint64_t>(task.fingerprints, index, task.kBands);
      if (task.choice != task.kAll && std::equal(now.begin(), now.end(), was)) continue;
      CastBlockOfWeights<Element>(task, task.BlockAt(index));
      std::copy(now.begin(), now.end(), was);  // Last, since another thread's call may read it.
    }
  });
}

void Run(const InFp8<Project>& fp8, Cpu) { Multiply(fp8, fp8.task, &Project::input); }

void Run(const InFp8<ProjectAndActivate>& fp8, Cpu) {
  ProjectAndActivate task = fp8.task;
  Buffer activated(task.dtype, task.groups.max_rows, fp8.output.width);
  task.activated = activated.data();
  Multiply(fp8, task, &ProjectAndActivate::input);
  CastResult(fp8, task.activated);
}

void Run(const InFp8<BackpropActivation>& fp8, Cpu) {
  Multiply(fp8, fp8.task, &BackpropActivation::output_grads);
  CastResult(fp8, fp8.task.pre_activation_grads);
}

void Run(const Fp8WeightGradient& fp8, Cpu) {
  if (fp8.row_sums) Run(fp8.RowSumsAlone(), Cpu{});
  Buffer tokens = RoundedByColumn(fp8.dtype, fp8.groups, fp8.tokens);
  Buffer rows = RoundedByColumn(fp8.dtype, fp8.groups, fp8.rows);
  WeightGradient task = fp8;
  task.tokens = {tokens.data(), fp8.tokens.width};
  task.rows.data = rows.data();
  task.row_sums = nullptr;
  Run(task, Cpu{});
}

}  // namespace paddle_moe
