// What the kernels share that swap the operands: with the weights on the tensor cores' left side,
// they can take any number of rows on the right.
#pragma once

#include "kernels/cuda/gemm_tasks.cuh"

namespace paddle_moe::cuda {

// The epilogue is chosen at run time, since these kernels are compiled for each format already.
template <typename T>
class AnyEpilogue {
 public:
  explicit AnyEpilogue(const Project& task) {
    const int32_t width = task.weights.width;
    if (task.wide_output) {
      kind_ = Kind::kWide, wide_ = {{task.output, width}};
    } else if (task.bias) {
      kind_ = Kind::kBias, bias_ = {{task.output, width}, {task.bias, width}};
    } else {
      kind_ = Kind::kStore, store_ = {{task.output, width}};
    }
  }

  explicit AnyEpilogue(const ProjectAndActivate& task) {
    if (task.activation.gated) {
      kind_ = Kind::kGated, gated_ = ActivateEpilogue<T, true>(task);
    } else {
      kind_ = Kind::kActivate, activate_ = ActivateEpilogue<T, false>(task);
    }
  }

  MOE_HOST_DEVICE int Parts() const { return kind_ == Kind::kGated ? 2 : 1; }

  // The only kind that transposed weights have.
  __device__ const StoreEpilogue<T>& store() const { return store_; }

  // Calls `body` with the epilogue.
  template <bool kMayBeWide, typename Body>
  __device__ __forceinline__ void Visit(Body body) const {
    if (kind_ == Kind::kGated) return body(gated_);
    if (kind_ == Kind::kActivate) return body(activate_);
    if (kind_ == Kind::kBias) return body(bias_);
    if constexpr (kMayBeWide) {
      if (kind_ == Kind::kWide) return body(wide_);
    }
    body(store_);
  }

 private:
  enum class Kind { kStore, kWide, kBias, kActivate, kGated } kind_;
  union {
    StoreEpilogue<T> store_ = {};
    StoreEpilogue<float> wide_;
    BiasEpilogue<T> bias_;
    ActivateEpilogue<T, false> activate_;
    ActivateEpilogue<T, true> gated_;
  };
};

template <typename T>
struct SwappedProduct : Product {
  AnyEpilogue<T> epilogue;

  template <typename Task>
  explicit SwappedProduct(const Task& task)
      : Product{task.groups, task.input, task.weights, task.low_rank}, epilogue(task) {}

  MOE_HOST_DEVICE int32_t PartWidth() const { return weights.width >> (epilogue.Parts() - 1); }
};

// Some of a group's rows, by one run of its columns.
struct RowTile {
  int32_t group;
  int32_t row;
  int32_t rows;  // 0 past the last tile.
  int32_t column_tile;
};

// No more tiles than this make up one column of tiles.
inline int64_t MostRowTiles(const Groups& groups, int tile_rows) {
  const int32_t with_rows = std::min(groups.count, groups.max_rows);
  return with_rows + (groups.max_rows - with_rows) / tile_rows;
}

// Tiles are numbered column by column within a group, so that neighbours share their weights. A
// group's rows are shared out evenly, in runs of kGranule. The whole warp must call this.
template <int kMostRows, int kGranule>
__device__ __forceinline__ RowTile FindRowTile(const Groups& groups, int column_tiles, int index) {
  constexpr int kPerLane = 4;  // Most layers' offsets then take one trip to memory.
  for (int window = 0; window < groups.count; window += kPerLane * kWarpSize) {
    const int first = window + kPerLane * Lane();
    int offsets[kPerLane + 1], tiles[kPerLane], own = 0;
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i) {
      const int group = min(first + i, groups.count);
      offsets[i] = groups.offsets ? groups.offsets[group] : group * groups.max_rows;
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      own += tiles[i] = CeilDiv<unsigned>(offsets[i + 1] - offsets[i], kMostRows) * column_tiles;
    }
    int end = own;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, step);
      if (Lane() >= step) end += earlier;
    }
    const unsigned beyond = __ballot_sync(kAllLanes, index < end);
    if (beyond == 0) {
      index -= __shfl_sync(kAllLanes, end, kWarpSize - 1);
      continue;
    }

    int local = index - (end - own), group = first, begin = offsets[0], stop = offsets[1];
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) {
      if (group == first + i - 1 && local >= tiles[i - 1]) {
        local -= tiles[i - 1], ++group, begin = offsets[i], stop = offsets[i + 1];
      }
    }
    const auto found = [&](int value) { return __shfl_sync(kAllLanes, value, __ffs(beyond) - 1); };
    const unsigned place = found(local), length = found(stop - begin);
    const unsigned height = CeilDiv(length, kMostRows), down = place % height;
    const unsigned granules = CeilDiv(length, kGranule), each = granules / height;
    const unsigned longer = granules - each * height;  // So many tiles get one more.
    const int row = (down * each + min(down, longer)) * kGranule;
    const int rows = min((each + (down < longer)) * kGranule, length - row);
    return {found(group), found(begin) + row, rows, static_cast<int>(place / height)};
  }
  return {};
}

// Each is compiled in a file of its own for each 16-bit type.

// With `starts_early`, it reads the offsets and the weights before the earlier kernels have
// finished. Without, the next kernel starts only once those have.
template <typename T>
void RunStreamingGemm(const SwappedProduct<T>&, bool starts_early, const Gpu&);

template <typename T>
void RunHopperQuantizedGemm(const SwappedProduct<T>&, const Gpu&);

// The rest of the task, once its product lies in `scored_activated`.
void FinishBackprop(const BackpropActivation&, const Gpu&);

}  // namespace paddle_moe::cuda
