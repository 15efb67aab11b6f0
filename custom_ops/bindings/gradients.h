// The results of a gradient operator. Paddle does not say which are wanted, so Python does.
#pragma once

#include "bindings/device.h"
#include "bindings/operator.h"

namespace paddle_moe {

class Gradients {
 public:
  Gradients(const Device& device, const Call& call, const Names& wanted)
      : names_(call.differentiated()) {
    for (const std::string& name : names_) {
      const bool is_wanted = std::find(wanted.begin(), wanted.end(), name) != wanted.end();
      // Only a list may have a gap.
      tensors_.push_back(!is_wanted && call.lists_operands()
                             ? Tensor()
                             : device.EmptyIf(is_wanted, call.shape(name), call.dtype(name)));
    }
  }

  // Null if it is not wanted, or has no elements.
  void* Of(std::string_view name) const {
    const auto found = std::find(names_.begin(), names_.end(), name);
    return found == names_.end() ? nullptr : Data(tensors_[found - names_.begin()]);
  }

  const Tensors& tensors() const { return tensors_; }

 private:
  const Names& names_;
  Tensors tensors_;
};

// Exported models hold the wanted gradients as one number, with a bit for each that there can be.
inline int EncodeWanted(const Names& differentiated, const Names& wanted) {
  int bits = 0;
  for (size_t i = 0; i < differentiated.size(); ++i) {
    bits |= std::count(wanted.begin(), wanted.end(), differentiated[i]) << i;
  }
  return bits;
}

inline Names DecodeWanted(const Names& differentiated, int bits) {
  Names wanted;
  for (size_t i = 0; i < differentiated.size(); ++i) {
    if (bits >> i & 1) wanted.push_back(differentiated[i]);
  }
  return wanted;
}

}  // namespace paddle_moe
