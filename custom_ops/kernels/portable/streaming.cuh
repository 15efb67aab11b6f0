// The grouped GEMM for a few rows in each group, whose time goes into reading the weights.
//
// A block makes a few strips of each part, for a few rows. Its warps share out the parts and the
// steps of the reduction. Each has a ring of its own, and they meet only at the end, to add up
// their sums in a fixed order.
#pragma once

#include <algorithm>

#include "kernels/portable/weight_streams.cuh"

namespace paddle_moe::portable {

constexpr int kMmaRows = 8;  // Rows are the tensor cores' right operand, this many at a time.

// The kernel's parts, and the sizes that follow from them.
template <typename Element, typename WeightStream, int kNumRows, int kNumStages>
struct Streaming {
  using T = Element;
  using Weights = WeightStream;
  static constexpr int kRows = kNumRows, kRuns = kRows / kMmaRows;
  static constexpr int kColumns = Weights::kStrips * kStripOutputs;
  static constexpr int kStages = kNumStages;
  static constexpr int kMostWarps = Weights::kIsPlain ? 8 : kRuns == 1 ? 12 : 4;
  static constexpr int kFewestBlocks = Weights::kIsPlain ? 1 : 2;  // On a multiprocessor.

  // The padding avoids bank conflicts.
  using Inputs = T[kRows][kCodeTile + kPackSize];
  union alignas(16) WarpRoom {
    struct {
      typename Weights::Stage weights;
      Inputs inputs;
    } stages[kStages];
    float sums[kRows][kColumns + 4];
  };
};

// How a warp gets a tile's rows. Those past its last keep what the stage held; their sums are
// unused.
template <typename S>
class InputStream {
  static constexpr int kLanesPerRow = kCodeTile / kPackSize;
  static constexpr int kRowsPerPass = kWarpSize / kLanesPerRow, kPasses = S::kRows / kRowsPerPass;

 public:
  __device__ InputStream(const Rows& input, const RowTile& tile)
      : matrix_(input.data, input.width), width_(input.width) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = Row(pass) < tile.rows ? input.Source(tile.row + Row(pass)) : -1;
    }
  }

  __device__ __forceinline__ void Start(int step, typename S::Inputs& stage) const {
    const int column = step * kCodeTile + Column();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (sources_[pass] < 0) continue;
      CopyVector(&stage[Row(pass)][Column()], matrix_.At(sources_[pass], column),
                 !S::Weights::kIsPlain || column < width_);
    }
  }

  // The right operands of two slices, for one run of rows.
  __device__ __forceinline__ static uint4 Read(const typename S::Inputs& stage, int run,
                                               int slice) {
    return Ldmatrix<false>(
        &stage[run * kMmaRows + Lane() % 8][slice * kSliceDepth + Lane() / 8 * 8]);
  }

 private:
  __device__ static int Row(int pass) { return pass * kRowsPerPass + Lane() / kLanesPerRow; }
  __device__ static int Column() { return Lane() % kLanesPerRow * kPackSize; }

  Matrix<const typename S::T> matrix_;
  int32_t width_;
  int32_t sources_[kPasses];
};

template <typename S>
using Operands = uint4[S::kRuns][kTileSlices / 2];

template <typename S>
__device__ __forceinline__ void MultiplySlice(uint4 left, const Operands<S>& right, int slice,
                                              float4 (&sums)[S::kRuns]) {
#pragma unroll
  for (int run = 0; run < S::kRuns; ++run) {
    const uint4 two = right[run][slice / 2];
    Mma<typename S::T>(sums[run], left, slice % 2 ? uint2{two.z, two.w} : uint2{two.x, two.y});
  }
}

template <typename S, typename Strip>
__device__ __forceinline__ void MultiplyStrip(const Strip& strip, const Operands<S>& right,
                                              float4 (&sums)[S::kRuns]) {
  if constexpr (S::Weights::kIsPlain) {
#pragma unroll
    for (int slice = 0; slice < kTileSlices; ++slice) {
      MultiplySlice<S>(strip.Fragment(slice), right, slice, sums);
    }
  } else {
#pragma unroll
    for (int first = 0; first < kTileSlices; first += Strip::kSlicesPerScale) {
      float4 bare[S::kRuns] = {};
#pragma unroll
      for (int slice = first; slice < first + Strip::kSlicesPerScale; ++slice) {
        MultiplySlice<S>(strip.BareFragment(slice), right, slice, bare);
      }
      const float upper = strip.Scale(first, 0), lower = strip.Scale(first, 1);
#pragma unroll
      for (int run = 0; run < S::kRuns; ++run) {
        sums[run].x += upper * bare[run].x, sums[run].y += upper * bare[run].y;
        sums[run].z += lower * bare[run].z, sums[run].w += lower * bare[run].w;
      }
    }
  }
}

template <typename S, typename Stage>
__device__ __forceinline__ void MultiplyStep(const Stage& stage,
                                             float4 (&sums)[S::Weights::kStrips][S::kRuns]) {
  Operands<S> right;
#pragma unroll
  for (int i = 0; i < S::kRuns * kTileSlices / 2; ++i) {
    uint4& two = right[i / 2][i % 2] = InputStream<S>::Read(stage.inputs, i / 2, i % 2 * 2);
    if constexpr (S::Weights::kRowPower != 0) {
      using P = Pair<typename S::T>;
      const auto raised = [](uint32_t pair) {
        return (P{pair} * P{P::PowerOfTwo(S::Weights::kRowPower)}).bits;
      };
      two = {raised(two.x), raised(two.y), raised(two.z), raised(two.w)};
    }
  }
#pragma unroll
  for (int strip = 0; strip < S::Weights::kStrips; ++strip) {
    MultiplyStrip<S>(S::Weights::Read(stage.weights, strip), right, sums[strip]);
  }
}

// Leaves in `room` the sums over every `stride`th step from `first` on.
template <typename S>
__device__ __forceinline__ void MultiplySteps(const typename S::Weights& weights,
                                              const InputStream<S>& inputs, int first, int stride,
                                              int steps, typename S::WarpRoom& room) {
#pragma unroll 1
  for (int stage = 0, step = first; stage < S::kStages && step < steps; ++stage, step += stride) {
    weights.Start(step, room.stages[stage].weights);
  }
  PdlWait();
#pragma unroll
  for (int stage = 0, step = first; stage < S::kStages; ++stage, step += stride) {
    if (step < steps) inputs.Start(step, room.stages[stage].inputs);
    CpAsyncCommit();
  }

  float4 sums[S::Weights::kStrips][S::kRuns] = {};
#pragma unroll 1
  for (int step = first, stage = 0; step < steps; step += stride) {
    CpAsyncWait<S::kStages - 1>();
    __syncwarp();
    MultiplyStep<S>(room.stages[stage], sums);
    __syncwarp();
    if (const int later = step + S::kStages * stride; later < steps) {
      weights.Start(later, room.stages[stage].weights);
      inputs.Start(later, room.stages[stage].inputs);
    }
    CpAsyncCommit();
    if (++stage == S::kStages) stage = 0;
  }

  const float factor = __uint_as_float((127 + S::Weights::kSumPower) << 23);
#pragma unroll
  for (int strip = 0; strip < S::Weights::kStrips; ++strip) {
#pragma unroll
    for (int i = 0; i < 4 * S::kRuns; ++i) {
      const int row = i / 4 * kMmaRows + Lane() % 4 * 2 + i % 2;
      const int column = strip * kStripOutputs + i / 2 % 2 * 8 + Lane() / 4;
      room.sums[row][column] = (&sums[strip][i / 4].x)[i % 4] * factor;
    }
  }
}

// So few rows need no tensor cores for this.
template <typename T>
__device__ __forceinline__ void AddLowRank(const LowRankTerm& term, const Site<true>& site,
                                           int column, Floats& sum) {
  const Matrix<const T> rows(term.rows.data, term.rank());
  const Matrix<const T> weights(term.weights.data, term.weights.width);
#pragma unroll 2
  for (int i = 0; i < term.rank(); ++i) {
    const float factor = *rows.At(site.row, i);
    const Floats values = Widen(site.Load(weights.At(site.group * term.rank() + i, column)));
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) sum.at[j] += factor * values.at[j];
  }
}

template <typename S, typename Epilogue>
__device__ __forceinline__ void FinishTile(const SwappedProduct<typename S::T>& product,
                                           const RowTile& tile, const typename S::WarpRoom* rooms,
                                           const Epilogue& epilogue) {
  constexpr int kParts = Epilogue::kParts, kLanesPerRow = S::kColumns / kPackSize;
  const int width = product.PartWidth(), within = threadIdx.x % kLanesPerRow * kPackSize;
  const int column = tile.column_tile * S::kColumns + within;
  if (column >= width) return;
#pragma unroll 1
  for (int row = threadIdx.x / kLanesPerRow; row < tile.rows; row += blockDim.x / kLanesPerRow) {
    const Site<true> site{{kPackSize}, tile.group, tile.row + row, column};
    const auto inputs = epilogue.Fetch(site);
    Pack<typename Epilogue::Value> products[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Pack<float> sum = {};
#pragma unroll 2
      for (int warp = part; warp < blockDim.x / kWarpSize; warp += kParts) {
        sum = Add(sum, *reinterpret_cast<const Pack<float>*>(&rooms[warp].sums[row][within]));
      }
      Floats total = Widen(sum);
      AddLowRank<typename S::T>(product.low_rank, site, part * width + column, total);
      products[part] = Round<typename Epilogue::Value>(total);
    }
    epilogue.Finish(site, inputs, products);
  }
}

template <typename S>
__global__ void __launch_bounds__(S::kMostWarps* kWarpSize, S::kFewestBlocks)
    StreamingGemm(const __grid_constant__ SwappedProduct<typename S::T> product,
                  bool starts_early) {
  if constexpr (kUsesTensorCores<typename S::T>) {
    extern __shared__ __align__(128) char memory[];
    auto* rooms = reinterpret_cast<typename S::WarpRoom*>(memory);
    const int column_tiles = CeilDiv<unsigned>(product.PartWidth(), S::kColumns);
    const int steps = CeilDiv<unsigned>(product.input.width, kCodeTile);
    const int warp = threadIdx.x / kWarpSize, gated = product.epilogue.Parts() - 1;
    const int stride = blockDim.x / kWarpSize >> gated, part = (warp & gated) * product.PartWidth();
    if (!starts_early) PdlWait();
    PdlTrigger();
    const RowTile tile = FindRowTile<S::kRows, kMmaRows>(product.groups, column_tiles, blockIdx.x);
    if (tile.rows == 0) return PdlWait();

    MultiplySteps<S>({product, tile.group, part + tile.column_tile * S::kColumns},
                     {product.input, tile}, warp >> gated, stride, steps, rooms[warp]);
    __syncthreads();
    product.epilogue.template Visit<S::Weights::kIsPlain>(
        [&](const auto& epilogue) { FinishTile<S>(product, tile, rooms, epilogue); });
  } else {
    __trap();
  }
}

template <typename S>
int64_t MostBlocks(const SwappedProduct<typename S::T>& product) {
  return MostRowTiles(product.groups, S::kRows) * CeilDiv(product.PartWidth(), S::kColumns);
}

// `warps` must be even, and is cut to what fits.
template <typename S>
void LaunchStreaming(const SwappedProduct<typename S::T>& product, int warps, bool starts_early,
                     const Gpu& gpu) {
  constexpr int kRoomBytes = sizeof(typename S::WarpRoom);
  const int fitting = Attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>() / kRoomBytes / 2 * 2;
  const int most = std::min(S::kMostWarps, fitting);
  warps = std::min(warps, most);
  AllowSharedBytes(reinterpret_cast<const void*>(StreamingGemm<S>), most * kRoomBytes);
  Launch(StreamingGemm<S>, {dim3(MostBlocks<S>(product)), warps * kWarpSize, warps * kRoomBytes},
         gpu, product, starts_early);
}

// How many warps a block gets. The numbers are the best of those that were timed on an H200.
struct WarpRule {
  int deep;  // The fewest for a long reduction. A short one starts from 2.
  int each;  // Few blocks get more, until the card has about this many for each multiprocessor,
  int most;  // or a block has these.
};

template <typename S>
void RunStreaming(const SwappedProduct<typename S::T>& product, WarpRule rule, bool starts_early,
                  const Gpu& gpu) {
  constexpr int kDeepSteps = 48;
  const int64_t wanted = rule.each * NumMultiprocessors() / MostBlocks<S>(product);
  const int steps = CeilDiv(product.input.width, kCodeTile) * product.epilogue.Parts();
  int warps = steps >= kDeepSteps ? rule.deep : 2;
  while (2 * warps <= wanted && warps < steps) warps *= 2;
  LaunchStreaming<S>(product, std::min(warps, rule.most), starts_early, gpu);
}

}  // namespace paddle_moe::portable

template <typename T>
void paddle_moe::cuda::RunStreamingGemm(const SwappedProduct<T>& product, bool starts_early,
                                        const Gpu& gpu) {
  using namespace portable;
  if (!product.weights.IsQuantized()) {
    // Whole cache lines read fastest, unless that leaves most of the card idle.
    using Wide = Streaming<T, PlainStream<T, 4>, kMmaRows, 2>;
    using Narrow = Streaming<T, PlainStream<T, 1>, kMmaRows, 2>;
    return MostBlocks<Wide>(product) >= NumMultiprocessors() / 4
               ? RunStreaming<Wide>(product, {4, 10, 4}, starts_early, gpu)
               : RunStreaming<Narrow>(product, {4, 24, 8}, starts_early, gpu);
  }
  WithFormat(product.weights.format, [&](auto format) {
    using Codes = CodeStream<T, decltype(format)::value>;
    const int deep = CodeBits(decltype(format)::value) == 8 ? 6 : 4;
    product.groups.max_rows <= int64_t{kMmaRows} * product.groups.count
        ? RunStreaming<Streaming<T, Codes, kMmaRows, 2>>(product, {deep, 64, 12}, starts_early, gpu)
        : RunStreaming<Streaming<T, Codes, 4 * kMmaRows, 2>>(product, {4, 32, 4}, starts_early,
                                                             gpu);
  });
}
