// Counting, sorting and dropping slots. An id outside [0, num_experts) marks a dropped slot.
#pragma once

#include <type_traits>

#include "kernels/task.h"

namespace paddle_moe {

struct Slots {
  Integers ids;
  int32_t size;
  int32_t num_experts;

  // The slot's expert, or -1.
  MOE_HOST_DEVICE int32_t Expert(int64_t slot) const { return ExpertOf(ids[slot]); }
  template <typename Id>
  MOE_HOST_DEVICE int32_t ExpertOf(Id id) const {
    return std::make_unsigned_t<Id>(id) < uint32_t(num_experts) ? static_cast<int32_t>(id) : -1;
  }
};

struct CountSlots {
  Slots slots;
  Integers counts;  // [E]
};

// A stable sort by expert.
struct SortSlots {
  Slots slots;
  int32_t top_k;
  int32_t* offsets;              // [E + 1]
  Integers row_tokens;           // [size]
  int32_t* slot_rows = nullptr;  // [size], -1 where dropped; optional
  Reals scores = {};             // [size]; optional, with row_scores
  Reals row_scores = {};         // [size]

  MOE_HOST_DEVICE void Record(int32_t slot, int32_t /*expert*/, int32_t row) const {
    if (slot_rows) slot_rows[slot] = row;
    if (row >= 0) RecordRow(slot, row);
  }
  MOE_HOST_DEVICE void RecordRow(int32_t slot, int32_t row) const {
    row_tokens.Set(row, top_k == 1 ? slot : slot / top_k);
    if (row_scores.data) row_scores.Set(row, scores[slot]);
  }
};

// Keeps each expert's earliest `quotas[expert]` slots.
struct PruneSlots {
  Slots slots;
  Integers quotas;  // [E]
  Integers pruned;  // [size]

  // `rank` counts the earlier slots of the same expert.
  MOE_HOST_DEVICE void Record(int32_t slot, int32_t expert, int32_t rank) const {
    pruned.Set(slot, expert >= 0 && rank < quotas[expert] ? expert : -1);
  }
};

// Shares out each expert's capacity, lowest worker first.
struct GrantCapacity {
  Integers requests;  // [workers, size]
  Integers capacity;  // [size]
  Integers granted;   // [workers, size]
  int32_t num_workers;
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t expert) const {
    int64_t left = capacity[expert];
    for (int64_t at = expert; at < int64_t{num_workers} * size; at += size) {
      const int64_t wanted = requests[at] < left ? requests[at] : left;
      const int64_t grant = wanted > 0 ? wanted : 0;
      granted.Set(at, grant);
      left -= grant;
    }
  }
};

// Drops a token's second choice where twice its score is below the token's random draw.
struct DropSecondChoices {
  Integers ids;   // [size, 2]
  Reals scores;   // [size, 2]
  Reals draws;    // [size]
  Integers kept;  // [size, 2]
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t token) const {
    const int64_t second = 2 * token + 1;
    kept.Set(second - 1, ids[second - 1]);
    kept.Set(second, 2 * scores[second] < draws[token] ? -1 : ids[second]);
  }
};

void Run(const CountSlots&, Cpu);
void Run(const SortSlots&, Cpu);
void Run(const PruneSlots&, Cpu);
void Run(const GrantCapacity&, Cpu);
void Run(const DropSecondChoices&, Cpu);

void Run(const CountSlots&, const Gpu&);
void Run(const SortSlots&, const Gpu&);
void Run(const PruneSlots&, const Gpu&);
void Run(const GrantCapacity&, const Gpu&);
void Run(const DropSecondChoices&, const Gpu&);

}  // namespace paddle_moe
