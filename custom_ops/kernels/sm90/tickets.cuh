// Hands out tiles at run time, so that a block that starts late costs only its share of the work.
// Ticket t stands for tiles 2t and 2t + 1, one for each block of a pair. One thread of the pair
// draws it from a counter in global memory, and posts it to the producers of both blocks.
#pragma once

#include "kernels/sm90/ptx.cuh"
#include "kernels/sm90/ticket_counters.cuh"

namespace paddle_moe::sm90 {

struct Mailbox {
  uint64_t posted[kMailboxSlots];  // Barriers.
  uint32_t tickets[kMailboxSlots];

  MOE_INLINE void InitBarriers() {
    for (uint64_t& barrier : posted) InitBarrier(SharedAddress(&barrier), 1);
  }
};

// Every producer warp calls Draw, Post and Receive in turn, once for each ticket. Draw does not
// wait for its result, so there should be other work before Post.
class Tickets {
 public:
  MOE_INLINE Tickets(int counter, uint32_t mailbox)
      : counter_(counter),
        mailbox_(mailbox),
        draws_(counter != kNoCounter && ClusterRank() == 0 && threadIdx.x == 0) {}

  MOE_INLINE void Draw() { IncrementIf(draws_, &ticket_counters[counter_], drawn_); }

  MOE_INLINE void Post() const {
#pragma unroll
    for (int rank = 0; rank < kClusterSize; ++rank) {
      SendWordIf(draws_, rank, Slot(), drawn_, Barrier());
    }
  }

  MOE_INLINE int Receive() {
    if (counter_ == kNoCounter) return received_++ * NumPairs() + blockIdx.x / kClusterSize;
    WaitBarrier(Barrier(), received_ / kMailboxSlots % 2);
    const int ticket = Uniform(LoadSharedWord(Slot()));
    ++received_;
    return ticket;
  }

  // Each pair stops at its first ticket past the work, so the highest of those is the launch's last
  // draw. Its holder leaves the counter at zero for the next launch.
  MOE_INLINE void Finish(int tickets_with_work) const {
    if (draws_ && drawn_ == tickets_with_work + NumPairs() - 1) ticket_counters[counter_] = 0;
  }

 private:
  MOE_INLINE static unsigned NumPairs() { return gridDim.x / kClusterSize; }
  MOE_INLINE uint32_t Barrier() const {
    return mailbox_ + offsetof(Mailbox, posted) + received_ % kMailboxSlots * sizeof(uint64_t);
  }
  MOE_INLINE uint32_t Slot() const {
    return mailbox_ + offsetof(Mailbox, tickets) + received_ % kMailboxSlots * sizeof(uint32_t);
  }

  int counter_;
  uint32_t mailbox_;
  bool draws_;
  uint32_t drawn_ = 0;
  unsigned received_ = 0;
};

}  // namespace paddle_moe::sm90
