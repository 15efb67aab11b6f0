#include <map>
#include <mutex>

#include "kernels/cuda/launch.cuh"
#include "kernels/streams.h"

namespace paddle_moe {

void Run(const FindExchangeStream& task, const Gpu&) {
  static std::mutex mutex;
  static std::map<int, cudaStream_t> streams;
  const std::lock_guard lock(mutex);
  cudaStream_t& stream = streams[cuda::CurrentDevice()];
  if (!stream) {
    int highest;
    cuda::Check(cudaDeviceGetStreamPriorityRange(nullptr, &highest));
    cuda::Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest));
  }
  *task.stream = stream;
}

// An event may be destroyed while a stream still waits for it.
void Run(const RecordEvent& task, const Gpu& gpu) {
  cudaEvent_t event;
  cuda::Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  task.event->reset(event, cudaEventDestroy);
  cuda::Check(cudaEventRecord(event, static_cast<cudaStream_t>(gpu.stream)));
}

void Run(const AwaitEvent& task, const Gpu& gpu) {
  cuda::Check(cudaStreamWaitEvent(static_cast<cudaStream_t>(gpu.stream),
                                  static_cast<cudaEvent_t>(task.event.get())));
}

}  // namespace paddle_moe
