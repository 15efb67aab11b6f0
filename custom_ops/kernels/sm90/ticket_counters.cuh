// Which counter a launch draws its tickets from. Every launch leaves its counter at zero, so
// launches that run one after another share one, and nothing is allocated or cleared for them.
#pragma once

#include <map>
#include <mutex>
#include <utility>

#include "kernels/sm90/config.cuh"

namespace paddle_moe::sm90 {

// Without a counter, the pairs take the tickets in fixed turns.
constexpr int kNoCounter = -1;

// Each file that compiles the kernel has its own, so a launch names a counter by its index.
static __device__ uint32_t ticket_counters[kTicketCounters];

// Names the launches that are sure to run in order with the next one on `stream`. A graph can be
// replayed on any stream, so captured launches are ordered only within their own capture.
inline std::pair<uint64_t, uint64_t> SequenceOf(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id;
  Check(cudaStreamGetCaptureInfo(stream, &status, &id));
  if (status != cudaStreamCaptureStatusNone) return {id, reinterpret_cast<uintptr_t>(stream)};
  // Unlike a handle, an id is never reused. Asking for it would break a capture.
  Check(cudaStreamGetId(stream, &id));
  return {id, 0};
}

// Nothing tells us when a stream or a graph is gone, so a counter is never taken back.
inline int TicketCounterOf(const Gpu& gpu) {
  static std::mutex mutex;
  static std::map<std::pair<uint64_t, uint64_t>, int> counters;
  const auto sequence = SequenceOf(static_cast<cudaStream_t>(gpu.stream));
  const std::lock_guard lock(mutex);
  if (const auto found = counters.find(sequence); found != counters.end()) return found->second;
  const int unused = counters.size();
  return unused < kTicketCounters ? counters[sequence] = unused : kNoCounter;
}

}  // namespace paddle_moe::sm90
