// A copy that behaves as a transfer between cards does: it holds multiprocessors, and takes its
// time.
#pragma once

#include <cstdint>

struct PacedCopies {
  static constexpr int kMost = 64;
  struct Copy {
    const void* from;
    void* to;
    int64_t bytes;
  };

  Copy copies[kMost];
  int count = 0;
  float bytes_per_nanosecond;
};

void Start(const PacedCopies& copies, void* stream);
