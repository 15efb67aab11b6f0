// The 16-bit epilogues, followed by the cast for the next product. These finish a batch of packs at
// a time: no product runs meanwhile, so only other packs can hide a pack's latencies.
#pragma once

#include "kernels/sm90/fp8/cast.cuh"
#include "kernels/sm90/tensor_map.cuh"
#include "kernels/sm90/tile.cuh"

namespace paddle_moe::sm90 {

// Unless an epilogue has `kReadsByRow`, what it fetches for one row serves for all.
template <typename Epilogue>
using InputsOf = decltype(std::declval<Epilogue>().Fetch(Site<true>{}));

template <typename Epilogue, int kBatchPacks>
struct PackBatch {
  Site<true> sites[kBatchPacks];
  InputsOf<Epilogue> inputs[kBatchPacks];
  Pack<Bfloat16> products[kBatchPacks][Epilogue::kParts];
};

struct Fp8BiasEpilogue : BiasEpilogue<Bfloat16> {
  using Base = BiasEpilogue<Bfloat16>;
  static constexpr bool kReadsByRow = false;
  static constexpr int kBatchPacks = 4;

  MOE_INLINE void FinishBatch(const PackBatch<Base, kBatchPacks>& batch) const {
#pragma unroll
    for (int i = 0; i < kBatchPacks; ++i)
      Finish(batch.sites[i], batch.inputs[i], batch.products[i]);
  }
};

template <bool kGated>
struct Fp8ActivateEpilogue : ActivateEpilogue<Bfloat16, kGated> {
  using Base = ActivateEpilogue<Bfloat16, kGated>;
  static constexpr bool kReadsByRow = false;
  static constexpr int kBatchPacks = 4;
  Fp8Writer writer;

  explicit Fp8ActivateEpilogue(const InFp8<ProjectAndActivate>& fp8)
      : Base(fp8.task), writer(fp8.output) {}

  MOE_INLINE void FinishBatch(const PackBatch<Base, kBatchPacks>& batch) const {
    Pack<Bfloat16> packs[kBatchPacks];
    WithNonlinearity<Bfloat16>(this->nonlinearity, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kBatchPacks; ++i) {
        packs[i] = this->Activate(batch.sites[i], batch.inputs[i], batch.products[i], function);
      }
    });
    writer.Store(batch.sites, packs);
  }
};

template <bool kGated>
struct Fp8BackpropEpilogue : BackpropEpilogue<Bfloat16, kGated> {
  using Base = BackpropEpilogue<Bfloat16, kGated>;
  static constexpr bool kReadsByRow = true;
  static constexpr int kBatchPacks = 2;  // More would spill.
  CUtensorMap map;                       // Of the pre-activation.
  Fp8Writer writer;

  explicit Fp8BackpropEpilogue(const InFp8<BackpropActivation>& fp8)
      : Base(fp8.task),
        map(MapMatrices(fp8.task.pre_activation, 1, fp8.task.groups.max_rows, fp8.output.width,
                        kTileM)),
        writer(fp8.output) {}

  // Brings a quarter of the tile's pre-activation into L2.
  MOE_INLINE void Prefetch(const Tile& tile, int quarter) const {
    const int column = tile.column + quarter * kBox;
    if (tile.rows == 0 || column >= this->width) return;
#pragma unroll
    for (int half = 0; half < Base::kHalves; ++half) {
      TmaPrefetch(map, {column + half * this->width, tile.row, 0});
    }
  }

  MOE_INLINE void FinishBatch(const PackBatch<Base, kBatchPacks>& batch) const {
    Pack<Bfloat16> gate_grads[kBatchPacks], up_grads[kBatchPacks];
    WithNonlinearity<Bfloat16>(this->nonlinearity, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kBatchPacks; ++i) {
        this->Backprop(batch.sites[i], batch.inputs[i], batch.products[i], function, gate_grads[i],
                       up_grads[i]);
      }
    });
    writer.Store(batch.sites, gate_grads);
    if constexpr (kGated) {
      Site<true> sites[kBatchPacks];
#pragma unroll
      for (int i = 0; i < kBatchPacks; ++i)
        sites[i] = batch.sites[i], sites[i].column += this->width;
      writer.Store(sites, up_grads);
    }
  }
};

}  // namespace paddle_moe::sm90
