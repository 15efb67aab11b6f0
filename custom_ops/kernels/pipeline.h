// Laying tokens out for the pipelined exchange. A rank runs its experts in phases, a few in each. A
// token travels for the first phase that needs it, and returns after the last. The tokens for one
// rank that agree in both phases form a cell.
#pragma once

#include "kernels/dispatch.h"

namespace paddle_moe {

constexpr int kMaxPhases = 6;
constexpr int kCellsPerRank = kMaxPhases * kMaxPhases;  // By first phase, then last.

// Gives each slot that stands for a sending its cell, numbered over all ranks.
struct AssignCells {
  Slots slots;
  int32_t top_k;
  const int32_t* expert_phases;  // [E]. If null, every token stays for all the phases.
  const int32_t* ranks;          // [size]: each slot's destination
  int32_t* cells;                // [size]. It holds `send_ranks` before.
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t slot) const {
    if (cells[slot] < 0) return;
    int32_t first = 0, last = kMaxPhases - 1;
    if (expert_phases) {
      first = last = expert_phases[slots.Expert(slot)];
      for (int64_t later = slot + 1; later % top_k != 0; ++later) {
        if (ranks[later] != ranks[slot]) continue;
        const int32_t phase = expert_phases[slots.Expert(later)];
        first = phase < first ? phase : first;
        last = phase > last ? phase : last;
      }
    }
    cells[slot] = ranks[slot] * kCellsPerRank + first * kMaxPhases + last;
  }
};

// Among the rows of all ranks, those of this rank itself.
struct OwnRows {
  int32_t begin, end;
};

// Writes the size of each cell, and the number of slots, into the message for its rank.
struct RecordCells {
  const int32_t* cell_offsets;  // [size + 1]
  const int32_t* slot_counts;   // [ranks]
  Traffic* first_traffic;
  int32_t* first_cells;
  int32_t message_words;
  int32_t own_rank;
  OwnRows* own_rows;
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t cell) const {
    const int64_t rank = cell / kCellsPerRank, message = rank * message_words;
    first_cells[message + cell % kCellsPerRank] = cell_offsets[cell + 1] - cell_offsets[cell];
    if (cell % kCellsPerRank != 0) return;
    const OwnRows rows{cell_offsets[cell], cell_offsets[cell + kCellsPerRank]};
    *reinterpret_cast<Traffic*>(reinterpret_cast<int32_t*>(first_traffic) + message) = {
        rows.end - rows.begin, slot_counts[rank]};
    if (rank == own_rank) *own_rows = rows;
  }
};

// The fixed-size exchange needs no sort: every rank gets `max_tokens` rows, one for each token.
struct LayOutFixedRows {
  Destinations destinations;
  const int32_t* send_ranks;  // [num_slots]
  int32_t num_slots, top_k, max_tokens, own_rank;
  int32_t* slot_rows;  // [num_slots]
  OwnRows* own_rows;
  int32_t* ids;  // [ranks, max_tokens, K]: numbered within that rank, or -1
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t at) const {
    const int32_t rank = at / (max_tokens * top_k), slot = at % (max_tokens * top_k);
    const bool goes_there = slot < num_slots && destinations.ranks[slot] == rank;
    ids[at] = goes_there ? destinations.local_ids[slot] : -1;
    if (at == 0) *own_rows = {own_rank * max_tokens, (own_rank + 1) * max_tokens};
    if (at >= num_slots) return;
    slot_rows[at] = send_ranks[at] < 0 ? -1 : send_ranks[at] * max_tokens + at / top_k;
  }
};

// Copies each token to its slots' rows, reading it once. A null destination's rows are left out.
struct ScatterRows {
  const void* tokens;  // [num_tokens, row_bytes], which is even
  int32_t num_tokens, row_bytes, top_k;
  const int32_t* slot_rows;  // [num_tokens, K], or -1
  const OwnRows* own_rows;   // If null, all rows count as others.
  void* others;              // Indexed by row.
  void* own;                 // Starts with the first own row.

  // Null if the slot's copy is left out.
  MOE_HOST_DEVICE char* Destination(int64_t slot, OwnRows kept) const {
    const int64_t row = slot_rows[slot];
    const bool is_own = kept.begin <= row && row < kept.end;
    char* start = static_cast<char*>(is_own ? own : others);
    return row < 0 || !start ? nullptr : start + (is_own ? row - kept.begin : row) * row_bytes;
  }
};

// Moves runs of rows. It holds them itself, since a CUDA graph cannot capture an upload.
struct RenumberRows {
  static constexpr int kMaxRuns = 256;

  const int32_t* rows;  // [size], or -1. If null, they are 0, 1, 2 and so on.
  int32_t* renumbered;  // [size]. Left alone for a row outside the runs.
  int32_t size;
  int32_t num_runs = 0;
  int32_t starts[kMaxRuns + 1];  // Rising. Each run ends where the next starts.
  int32_t new_starts[kMaxRuns];

  MOE_HOST_DEVICE void operator()(int64_t at) const {
    const int32_t row = rows ? rows[at] : at;
    if (row < 0) renumbered[at] = -1;
    if (row < starts[0] || row >= starts[num_runs]) return;
    int run = 0;
    for (int end = num_runs; end - run > 1;) {
      const int middle = (run + end) / 2;
      (starts[middle] <= row ? run : end) = middle;
    }
    renumbered[at] = new_starts[run] + row - starts[run];
  }
};

// For each run of groups, offsets in which the other groups are empty.
struct SplitGroups {
  Groups groups;
  int32_t first_groups[kMaxPhases + 1];
  int32_t* offsets;  // [runs, groups + 1]
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t at) const {
    const int32_t run = at / (groups.count + 1), group = at % (groups.count + 1);
    const int32_t low = first_groups[run], high = first_groups[run + 1];
    offsets[at] = groups.Begin(group < low ? low : group > high ? high : group);
  }
};

struct FillWords {
  int32_t* words;
  int32_t value;
  int32_t size;

  MOE_HOST_DEVICE void operator()(int64_t at) const { words[at] = value; }
};

// Turns a result into NaN, of any float type, unless all the stamps are alike.
struct SpoilUnlessAlike {
  const int32_t* stamps;
  int32_t num_stamps;
  uint16_t* halves;
  int64_t size;

  MOE_HOST_DEVICE void operator()(int64_t at) const {
    for (int32_t i = 1; i < num_stamps; ++i) {
      if (stamps[i] != stamps[0]) halves[at] = 0xffff;
    }
  }
};

void Run(const AssignCells&, Cpu);
void Run(const RecordCells&, Cpu);
void Run(const LayOutFixedRows&, Cpu);
void Run(const ScatterRows&, Cpu);
void Run(const RenumberRows&, Cpu);
void Run(const SplitGroups&, Cpu);
void Run(const FillWords&, Cpu);
void Run(const SpoilUnlessAlike&, Cpu);

void Run(const AssignCells&, const Gpu&);
void Run(const RecordCells&, const Gpu&);
void Run(const LayOutFixedRows&, const Gpu&);
void Run(const ScatterRows&, const Gpu&);
void Run(const RenumberRows&, const Gpu&);
void Run(const SplitGroups&, const Gpu&);
void Run(const FillWords&, const Gpu&);
void Run(const SpoilUnlessAlike&, const Gpu&);

}  // namespace paddle_moe
