#include "kernels/cuda/launch.cuh"
#include "kernels/pipeline.h"

namespace paddle_moe::cuda {
namespace {

// Of one token, a warp takes this many units for each lane, so that their loads overlap.
constexpr int kUnitsPerLane = 4, kUnitsPerWarp = kUnitsPerLane * kWarpSize;

// Each lane looks up one slot, and the warp then serves those that have a destination.
template <typename Unit>
__global__ void ScatterUnits(ScatterRows task) {
  const int units = task.row_bytes / sizeof(Unit), warps = CeilDiv(units, kUnitsPerWarp);
  const int64_t token = ThreadIndex() / kWarpSize / warps;
  const int first = ThreadIndex() / kWarpSize % warps * kUnitsPerWarp + Lane();
  PdlTriggerThenWait();
  if (token >= task.num_tokens) return;
  const OwnRows own = task.own_rows ? *task.own_rows : OwnRows{};
  const Unit* from = static_cast<const Unit*>(task.tokens) + token * units + first;
  for (int choice = Lane(); choice - Lane() < task.top_k; choice += kWarpSize) {
    char* row = choice < task.top_k ? task.Destination(token * task.top_k + choice, own) : nullptr;
    unsigned lanes = __ballot_sync(kAllLanes, row != nullptr);
    if (!lanes) continue;
    Unit values[kUnitsPerLane];
#pragma unroll
    for (int i = 0; i < kUnitsPerLane; ++i) {
      if (first + i * kWarpSize < units) values[i] = from[i * kWarpSize];
    }
    for (; lanes; lanes &= lanes - 1) {
      const auto address =
          __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row), __ffs(lanes) - 1);
      Unit* to = reinterpret_cast<Unit*>(address) + first;
#pragma unroll
      for (int i = 0; i < kUnitsPerLane; ++i) {
        if (first + i * kWarpSize < units) to[i * kWarpSize] = values[i];
      }
    }
  }
}

template <typename Unit>
void Scatter(const ScatterRows& task, const Gpu& gpu) {
  const int warps = CeilDiv(task.row_bytes / int{sizeof(Unit)}, kUnitsPerWarp);
  Launch(ScatterUnits<Unit>, Cover(task.num_tokens, warps * kWarpSize), gpu, task);
}

// Unlike `ForEachItem`, it indexes the task's arrays where they are, and makes no copy of them.
template <typename Task>
__global__ void ForEachItemOfTable(const __grid_constant__ Task task) {
  PdlTriggerThenWait();
  if (ThreadIndex() < task.size) task(ThreadIndex());
}

}  // namespace
}  // namespace paddle_moe::cuda

namespace paddle_moe {

using namespace cuda;

void Run(const AssignCells& task, const Gpu& gpu) { RunItems(task, gpu); }
void Run(const RecordCells& task, const Gpu& gpu) { RunItems(task, gpu); }
void Run(const LayOutFixedRows& task, const Gpu& gpu) { RunItems(task, gpu); }
void Run(const SplitGroups& task, const Gpu& gpu) { RunItems(task, gpu); }
void Run(const FillWords& task, const Gpu& gpu) { RunItems(task, gpu); }
void Run(const SpoilUnlessAlike& task, const Gpu& gpu) { RunItems(task, gpu); }

void Run(const RenumberRows& task, const Gpu& gpu) {
  Launch(ForEachItemOfTable<RenumberRows>, Cover(task.size), gpu, task);
}

void Run(const ScatterRows& task, const Gpu& gpu) {
  task.row_bytes % sizeof(uint4) == 0 ? Scatter<uint4>(task, gpu) : Scatter<uint16_t>(task, gpu);
}

}  // namespace paddle_moe
