// What every kernel shares. A kernel is a plain struct of pointers and sizes, called a task, with
// one `Run` overload for each device. Arrays are dense, row-major and aligned to 16 bytes.
//
// Sizes:  T tokens, K choices per token, E experts, D model width, N expert width.
// A slot is one choice of one token, numbered token * K + choice.
// A row is a slot's position once the slots are sorted by expert; a group is one expert's rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#ifdef __CUDACC__
#define MOE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define MOE_HOST_DEVICE inline
#endif

namespace paddle_moe {

constexpr int64_t kMaxExperts = 65536;
constexpr int64_t kMaxSlots = INT32_MAX;
constexpr int64_t kMaxWidth = 1 << 20;

enum class DType { kFloat16, kBfloat16, kFloat32, kFloat64 };

struct Cpu {};

// Which grouped GEMM runs. kAuto takes the Hopper kernels wherever they apply.
enum class GemmBackend { kAuto, kPortable };

struct Gpu {
  void* stream;
  GemmBackend backend;
  std::function<void*(size_t)> allocate;  // The memory lasts until the stream has used it.

  template <typename T>
  T* Scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

// An array of one of two element types, read and written as the wider one.
template <typename Narrow, typename Wide>
struct EitherArray {
  void* data = nullptr;
  bool is_wide = false;

  MOE_HOST_DEVICE Wide operator[](int64_t i) const {
    return is_wide ? static_cast<const Wide*>(data)[i] : static_cast<const Narrow*>(data)[i];
  }
  MOE_HOST_DEVICE void Set(int64_t i, Wide value) const {
    if (is_wide) {
      static_cast<Wide*>(data)[i] = value;
    } else {
      static_cast<Narrow*>(data)[i] = static_cast<Narrow>(value);
    }
  }
};
using Integers = EitherArray<int32_t, int64_t>;
using Reals = EitherArray<float, double>;

// Consecutive runs of rows. Their lengths stay on the device. No row outside them is written.
struct Groups {
  const int32_t* offsets;  // [count + 1]; null cuts all the rows into `count` even runs.
  int32_t count;
  int32_t max_rows;  // Rows past the last group hold nothing and are never read.

  MOE_HOST_DEVICE int32_t Begin(int32_t group) const {
    return offsets ? offsets[group] : static_cast<int32_t>(int64_t{max_rows} * group / count);
  }
  MOE_HOST_DEVICE int32_t End(int32_t group) const { return Begin(group + 1); }
};

// A matrix whose rows may be picked through an index, so that no permuted copy is needed.
struct Rows {
  const void* data;
  int32_t width;
  const int32_t* index = nullptr;

  MOE_HOST_DEVICE int32_t Source(int32_t row) const { return index ? index[row] : row; }
};

template <typename A, typename B>
MOE_HOST_DEVICE constexpr A CeilDiv(A a, B b) {
  return a / b + (a % b != 0);
}

}  // namespace paddle_moe
