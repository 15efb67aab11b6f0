// Running one of dygraph's own operators without Paddle's dispatcher, which takes the host tens of
// microseconds and is needed only to record a gradient.
#pragma once

#include <pybind11/pybind11.h>

#include "bindings/operator.h"

namespace paddle_moe {

// A Python function from a dict of all the operator's arguments to a list of its outputs. The
// tensors must be contiguous.
pybind11::object DirectCall(const Registration& registration);

}  // namespace paddle_moe
