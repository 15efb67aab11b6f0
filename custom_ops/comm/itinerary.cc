#include "comm/itinerary.h"

#include <cstring>

namespace paddle_moe {
namespace {

constexpr int kNumFacts = sizeof(Itinerary::Facts) / sizeof(int64_t);

// `cells` rise in the order of `from`.
void Renumber(const Device& device, const std::vector<int>& cells, const Numbers& sizes,
              const Numbers& from, const Numbers& to, const int32_t* rows, const Tensor& output) {
  RenumberRows task{rows, Data<int32_t>(output), static_cast<int32_t>(output.numel())};
  for (const int cell : cells) {
    if (sizes[cell] == 0) continue;
    if (task.num_runs == task.kMaxRuns) device.Launch(task), task.num_runs = 0;
    task.starts[task.num_runs] = from[cell], task.new_starts[task.num_runs] = to[cell];
    task.starts[++task.num_runs] = from[cell] + sizes[cell];
  }
  device.Launch(task);
}

}  // namespace

Cells::Cells(Numbers sizes, int num_phases, int own_rank)
    : sizes_(std::move(sizes)),
      num_phases_(num_phases),
      own_rank_(own_rank),
      outward_(sizes_.size() + 1),
      homeward_(sizes_.size()) {
  std::partial_sum(sizes_.begin(), sizes_.end(), outward_.begin() + 1);
  int64_t row = 0;
  const auto append = [&](int cell) {
    going_home_.push_back(cell);
    homeward_[cell] = row;
    row += sizes_[cell];
  };
  const int num_ranks = sizes_.size() / (num_phases * num_phases);
  for (int last = 0; last < num_phases; ++last) {
    homeward_phase_starts_.push_back(row);
    for (int peer = 0; peer < num_ranks; ++peer) {
      for (int first = 0; peer != own_rank && first < num_phases; ++first) {
        append(Cell(peer, first, last));
      }
    }
  }
  homeward_phase_starts_.push_back(row);
  for (int cell = Cell(own_rank, 0, 0); cell < Cell(own_rank + 1, 0, 0); ++cell) append(cell);
}

Span Cells::Outward(int peer) const { return Outward(peer, {0, num_phases_}); }

Span Cells::Outward(int peer, Phases phases) const {
  const int64_t first = outward_[Cell(peer, phases.begin, 0)];
  return {first, outward_[Cell(peer, phases.end, 0)] - first};
}

Span Cells::Homeward(int peer, int phase) const {
  const int64_t first = homeward_[Cell(peer, 0, phase)];
  const int end = Cell(peer, num_phases_ - 1, phase);
  return {first, homeward_[end] + sizes_[end] - first};
}

Span Cells::HomewardToAll(Phases phases) const {
  const int64_t first = homeward_phase_starts_[phases.begin];
  return {first, homeward_phase_starts_[phases.end] - first};
}

Span Cells::HomewardOwn() const {
  return {homeward_phase_starts_.back(), Outward(own_rank_).count};
}

void Cells::ToHomeward(const Device& device, const int32_t* rows, const Tensor& renumbered) const {
  std::vector<int> going_out(sizes_.size());
  std::iota(going_out.begin(), going_out.end(), 0);
  Renumber(device, going_out, sizes_, outward_, homeward_, rows, renumbered);
}

void Cells::ToOutward(const Device& device, const Tensor& renumbered) const {
  Renumber(device, going_home_, sizes_, homeward_, outward_, nullptr, renumbered);
}

Tensor Itinerary::Encode() const {
  Numbers numbers(kNumFacts);
  std::memcpy(numbers.data(), &facts, sizeof(facts));
  numbers.insert(numbers.end(), sent.sizes().begin(), sent.sizes().end());
  numbers.insert(numbers.end(), received.sizes().begin(), received.sizes().end());
  return HostTensor(numbers);
}

Itinerary Itinerary::Decode(const Tensor& tensor) {
  const Numbers numbers = ReadIntegers(tensor);
  Facts facts;
  std::memcpy(&facts, numbers.data(), sizeof(facts));
  const auto first = numbers.begin() + kNumFacts, middle = first + (numbers.end() - first) / 2;
  return {facts, {first, middle}, {middle, numbers.end()}};
}

}  // namespace paddle_moe
