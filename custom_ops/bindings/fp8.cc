#include "bindings/fp8.h"

#include <utility>

namespace paddle_moe {
namespace {

constexpr const char *kNow = "Fp8Now", *kThen = "Fp8Then";

void RequireFp8(const Device& device, DataType dtype) {
  const bool is_wide = dtype == DataType::FLOAT32 || dtype == DataType::FLOAT64;
  Require(dtype == DataType::BFLOAT16 || (device.IsCpu() && is_wide),
          "precision='fp8' needs x in bfloat16", device.IsCpu() ? ", float32 or float64" : "",
          ", got ", dtype);
#ifdef PADDLE_MOE_WITH_CUDA
  Require(device.IsCpu() || UsesWgmma(device.place().GetDeviceId(), DType::kBfloat16, {}),
          "precision='fp8' needs a Hopper GPU (sm_90) and a library built with CUDA 12.1 or later, "
          "which is not so on ",
          device.place());
#endif
}

void RequireWholeBlocks(const char* name, int32_t width) {
  Require(width % kFp8Block == 0, "precision='fp8' needs ", name, " to be a multiple of ",
          kFp8Block, ", got ", width);
}

void RequireFp8(const Device& device, const ExpertWeights& weights) {
  RequireFp8(device, weights.dtype);
  RequireWholeBlocks("d_model", weights.d_model);
  RequireWholeBlocks("d_hidden", weights.d_hidden);
  Require(weights.up.rank == 0 && weights.down.rank == 0, "precision='fp8' does not take LoRA");
  Require(weights.up.format == WeightFormat::kPlain && weights.down.format == WeightFormat::kPlain,
          "precision='fp8' does not take quantised weights");
}

// Hands out consecutive parts of some memory.
struct Cursor {
  uintptr_t start;
  int64_t used = 0;

  uint8_t* Take(int64_t bytes) {
    return reinterpret_cast<uint8_t*>(start + std::exchange(used, used + Aligned(bytes)));
  }

  Fp8Matrix TakeCopy(int64_t rows, int32_t width) {
    uint8_t* values = Take(rows * width);
    uint8_t* scales = Take(rows / kFp8Block * ScalesPerRow(width));
    return {values, scales, rows, width, width, ScalesPerRow(width)};
  }
};

// What has been done to one set of copies. It lies in a tensor of int64 on the host: "Fp8Now" goes
// with the copies, and "Fp8Then" is what that held when a call began.
struct History {
  int64_t casts, searches;
  int64_t was_put_back;  // A backward pass made the last search, so not for the caller's weights.

  void Note(CastWeights::Choice choice, bool puts_back) {
    ++casts;
    if (choice != CastWeights::kChangedIfASampleShows) ++searches, was_put_back = puts_back;
  }
};

// Null if there is none, or if a hook on saved tensors has moved it.
History* HistoryIn(const Tensor* tensor) {
  return tensor && tensor->is_cpu() ? Data<History>(*tensor) : nullptr;
}

void CastInto(const Device& device, const ExpertWeights& weights, void* memory, bool with_backward,
              bool takes_samples, CastWeights::Choice choice) {
  const auto cast = [&](const ProductOperands& operands, const Fp8Weights::Copies& copies) {
    device.Launch(CastWeights{.dtype = device.LayerType(weights.dtype),
                              .weights = operands.weight,
                              .groups = weights.num_experts,
                              .in = copies.forward.width,
                              .out = copies.backward.width,
                              .forward = copies.forward,
                              .backward = with_backward ? copies.backward : Fp8Matrix{},
                              .fingerprints = copies.fingerprints,
                              .samples = takes_samples ? copies.samples : nullptr,
                              .choice = choice});
  };
  const Fp8Weights all(weights, memory);
  cast(weights.up, all.up);
  cast(weights.down, all.down);
}

// Dygraph's operator that makes the copies, for the experts' operands and for tokens like "X".
// Given earlier ones and their history, it instead casts into those the blocks that have changed.
Tensors Cast(const Call& call) {
  const Device device("up_weight", call.tensor(kUp.weight));
  const ExpertWeights weights = ReadExpertWeights(device, call);
  RequireFp8(device, weights);
  const bool with_backward = call.attribute<bool>("with_backward");
  const bool takes_samples = call.attribute<bool>("takes_samples");
  const Shape shape{Fp8Weights(weights, nullptr).Bytes(with_backward)};
  if (!call.Has(kFp8Weights)) {
    const Tensor copies = device.Empty(shape, DataType::UINT8);
    CastInto(device, weights, Data(copies), with_backward, takes_samples, CastWeights::kAll);
    return {copies, HostTensor({0, 0, 0}), HostTensor({0, 0, 0})};
  }

  const Tensor &copies = call.tensor(kFp8Weights), &history = call.tensor(kNow);
  RequireShape("the earlier FP8 weights", copies.shape(), shape);
  History& now = *HistoryIn(&history);
  const bool trusts = call.attribute<bool>("trusts_samples") && !now.was_put_back;
  const auto choice = trusts ? CastWeights::kChangedIfASampleShows : CastWeights::kChanged;
  now.Note(choice, /*puts_back=*/false);
  CastInto(device, weights, device.Read("the FP8 weights", copies), with_backward, takes_samples,
           choice);
  return {copies, history, HostTensor({now.casts, now.searches, now.was_put_back})};
}

const Operator kCast{
    "cast_weights",
    {"X", kUp.weight, kDown.weight, paddle::Optional(kFp8Weights), paddle::Optional(kNow)},
    {"activation: std::string", "with_backward: bool", "takes_samples: bool",
     "trusts_samples: bool"},
    {kFp8Weights, kNow, kThen},
    Cast};
const bool kRegistered = Register<kCast>();

}  // namespace

Fp8Weights::Fp8Weights(const ExpertWeights& weights, void* memory) {
  Cursor cursor{reinterpret_cast<uintptr_t>(memory)};
  const auto copy = [&](int64_t width, int32_t depth) {
    return cursor.TakeCopy(weights.num_experts * width, depth);
  };
  up.forward = copy(weights.d_up(), weights.d_model);
  down.forward = copy(weights.d_model, weights.d_hidden);
  for (Copies* copies : {&up, &down}) {
    const int64_t blocks = copies->forward.rows / kFp8Block * (copies->forward.width / kFp8Block);
    copies->fingerprints =
        reinterpret_cast<uint64_t*>(cursor.Take(blocks * CastWeights::kBands * sizeof(uint64_t)));
    copies->samples = cursor.Take(blocks * CastWeights::kSampleBytes);
  }
  forward_bytes_ = cursor.used;
  up.backward = copy(weights.d_model, weights.d_up());
  down.backward = copy(weights.d_hidden, weights.d_model);
  bytes_ = cursor.used;
}

ExpertWeights WithFp8(const Device& device, const Call& call, ExpertWeights weights) {
  const Tensor* copies = call.optional(kFp8Weights);
  if (!copies) return weights;
  RequireFp8(device, weights);
  Require(copies->numel() >= Fp8Weights(weights, nullptr).Bytes(call.Has("Y@GRAD")),
          "the FP8 weights were not made for this pass");
  weights.fp8 = device.Read("the FP8 weights", copies);
  weights.fp8_gradients = call.attribute<bool>("fp8_gradients");
  return weights;
}

void PutBackFp8(const Device& device, const Call& call, const ExpertWeights& weights) {
  if (!call.Has(kNow)) return;
  History *now = HistoryIn(call.optional(kNow)), *then = HistoryIn(call.optional(kThen));
  if (now && then && now->casts == then->casts) return;
  const bool was_kept = now && then && now->searches == then->searches;
  const auto choice = was_kept ? CastWeights::kChangedIfASampleShows : CastWeights::kChanged;
  if (now) now->Note(choice, /*puts_back=*/true);
  CastInto(device, weights, weights.fp8, /*with_backward=*/true, /*takes_samples=*/true, choice);
}

int64_t Fp8RowsBytes(int64_t rows, int32_t width) { return rows * (width + ScalesPerRow(width)); }

Fp8Matrix Fp8RowsAt(void* memory, int64_t rows, int32_t width) {
  auto* values = static_cast<uint8_t*>(memory);
  return {values, values + rows * width, rows, width, width, ScalesPerRow(width)};
}

Fp8Matrix Fp8TokensAt(const void* memory, int64_t count, int32_t width) {
  // Each block starts a cache line, which is what one step gathers.
  const int32_t pitch = width + CeilDiv(ScalesPerRow(width), kFp8Block) * kFp8Block;
  auto* values = static_cast<uint8_t*>(const_cast<void*>(memory));
  return {values, values ? values + width : nullptr, count, width, pitch, pitch};
}

Tensor CastTokens(const Device& device, DataType dtype, const void* tokens, int64_t count,
                  int32_t width) {
  RequireFp8(device, dtype);
  RequireWholeBlocks("x's width", width);
  const Tensor cast = device.Empty({count, Fp8TokensAt(nullptr, 0, width).pitch}, DataType::UINT8);
  device.Launch(CastRows{device.LayerType(dtype), tokens, Fp8TokensAt(Data(cast), count, width)});
  return cast;
}

}  // namespace paddle_moe
