// The router's settings. They travel as one list of numbers, since Paddle parses each attribute's
// name anew in every call; both sides make and read that list here, by name.
#pragma once

#include <vector>

#include "kernels/gating.h"

namespace paddle_moe {

struct RouterSettings {
  using Encoded = std::vector<float>;

  int top_k;
  Scoring scoring;
  bool renormalize;
  float scale;
  int num_groups;
  int top_groups;
  float balance_loss;
  bool balance_by_sequence;
  float z_loss;
  float jitter;
  GemmBackend gemm;
  int wanted_grads;  // See EncodeWanted.
  // See RouterPeers. A group is its id plus one.
  int tensor_group;
  int context_group;
  bool averages_context;
  int part;  // This rank's place among them all.

  // Exported models hold this order. A new field goes last, and means nothing new when it is 0.
  template <typename Visit>
  void ForEachField(Visit visit) {
    visit("top_k", top_k);
    visit("scoring", scoring);
    visit("renormalize", renormalize);
    visit("scale", scale);
    visit("num_groups", num_groups);
    visit("top_groups", top_groups);
    visit("balance_loss", balance_loss);
    visit("balance_by_sequence", balance_by_sequence);
    visit("z_loss", z_loss);
    visit("jitter", jitter);
    visit("gemm", gemm);
    visit("wanted_grads", wanted_grads);
    visit("tensor_group", tensor_group);
    visit("context_group", context_group);
    visit("averages_context", averages_context);
    visit("part", part);
  }

  Encoded Encode() {
    Encoded list;
    ForEachField([&](const char*, auto field) { list.push_back(static_cast<float>(field)); });
    return list;
  }

  static RouterSettings Decode(const Encoded& list) {
    RouterSettings settings{};
    auto next = list.begin();
    settings.ForEachField([&](const char*, auto& field) {
      if (next != list.end()) field = static_cast<std::decay_t<decltype(field)>>(*next++);
    });
    return settings;
  }
};

}  // namespace paddle_moe
