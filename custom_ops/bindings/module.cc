// What Python may ask the library, beside running its operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <variant>

#include "bindings/direct_call.h"
#include "bindings/gradients.h"
#include "bindings/main_grad.h"
#include "bindings/router_settings.h"
#include "bindings/second_derivatives.h"
#include "bindings/started_pipeline.h"
#include "bindings/symbolic_shapes.h"
#include "bindings/weights.h"
#include "comm/handshake.h"
#include "kernels/cpu/blas.h"
#include "kernels/fp8.h"
#include "kernels/gemm.h"

namespace paddle_moe {
namespace {

namespace py = pybind11;
using namespace py::literals;

py::dict DescribeOperators() {
  py::dict all;
  for (const Registration& registration : RegisteredOperators()) {
    const auto& [op, gradient, backward] = registration;
    all[op.name.c_str()] =
        py::dict("inputs"_a = op.inputs, "attributes"_a = op.attributes, "outputs"_a = op.outputs,
                 "differentiated"_a = gradient ? gradient->differentiated : Names{},
                 "call_directly"_a = op.infer_shapes ? py::none() : DirectCall(registration));
  }
  return all;
}

py::dict DescribeFormats() {
  py::dict all;
  for (const auto& [name, format, dtype] : kStoredFormats) {
    all[name] = py::dict("dtype"_a = phi::DataTypeToString(dtype), "bits"_a = CodeBits(format),
                         "tile_bytes"_a = TileBytes(format));
  }
  return all;
}

RouterSettings::Encoded EncodeRouterSettings(const py::kwargs& fields) {
  RouterSettings settings;
  settings.ForEachField([&](const char* name, auto& field) {
    field = fields[name].cast<std::decay_t<decltype(field)>>();
  });
  return settings.Encode();
}

int64_t StoreAttributes(const py::kwargs& given) {
  using Value = std::variant<bool, std::string, Names, std::vector<int64_t>>;
  auto* stored = new StoredAttributes;
  for (const auto& [name, value] : given.cast<std::map<std::string, Value>>()) {
    stored->emplace_back(name, std::visit([](auto held) { return paddle::any(held); }, value));
  }
  return reinterpret_cast<int64_t>(stored);
}

// For a backward pass, which runs without the interpreter's lock. The function is never freed,
// since the interpreter is gone by then.
template <typename Result>
auto FromBackwardPass(const py::function& function) {
  return [handle = py::function(function).release()](int64_t key) {
    py::gil_scoped_acquire lock;
    try {
      return handle(key).template cast<Result>();
    } catch (const py::error_already_set& error) {
      PADDLE_THROW(phi::errors::InvalidArgument("%s", std::string(py::str(error.value()))));
    }
  };
}

void SetMainGrads(const py::function& open, const py::function& close) {
  main_grads.open = [find = FromBackwardPass<uintptr_t>(open)](int64_t key) {
    return reinterpret_cast<void*>(find(key));
  };
  main_grads.close = FromBackwardPass<void>(close);
}

}  // namespace
}  // namespace paddle_moe

PYBIND11_MODULE(_native, module) {
  using namespace paddle_moe;
  module.attr("built_for") = PADDLE_MOE_BUILT_FOR;
  module.attr("max_experts") = kMaxExperts;
  module.attr("max_width") = kMaxWidth;
  module.attr("max_expert_groups") = kMaxExpertGroups;
  module.attr("fp8_block") = kFp8Block;
  module.attr("code_tile") = kCodeTile;
  module.attr("strip_outputs") = kStripOutputs;
  py::enum_<Scoring>(module, "Scoring", py::module_local())
      .value("softmax", Scoring::kSoftmax)
      .value("sigmoid", Scoring::kSigmoid)
      .value("logits", Scoring::kLogits);
  py::enum_<GemmBackend>(module, "GemmBackend", py::module_local())
      .value("auto", GemmBackend::kAuto)
      .value("portable", GemmBackend::kPortable);

  module.def("describe_operators", DescribeOperators);
  module.def("describe_formats", DescribeFormats);
  module.def("encode_router_settings", EncodeRouterSettings);
  module.def("store_attributes", StoreAttributes);
  module.def("encode_wanted", EncodeWanted);
  module.def("take_inference_error", TakeInferenceError);
  module.def("declare_symbolic_shapes", DeclareSymbolicShapes);
  module.def("guard_static_second_derivatives", GuardStaticSecondDerivatives);
  module.def("set_main_grads", SetMainGrads);
  module.def("bytes_sent", [] { return Transport::bytes_sent.load(); });
  module.def("abandon_pipeline", [](int64_t key) { TakeStartedPipeline(key); });
  module.def("digest_of", DigestOf);
  module.def("set_transport", [](int group_id, uintptr_t open) {
    SetTransport(group_id, reinterpret_cast<OpenTransport>(open));
  });
  module.def("load_blas", cpu::LoadBlas);
#ifdef PADDLE_MOE_WITH_CUDA
  module.def("uses_wgmma",
             [](int device, bool is_16_bit, int32_t d_model, int32_t d_hidden, int32_t rank) {
               return UsesWgmma(device, is_16_bit ? DType::kBfloat16 : DType::kFloat32,
                                {d_model, d_hidden, rank});
             });
#endif
}
