#include "bindings/operator.h"

#include <stdexcept>
#include <utility>

#include "bindings/checks.h"
#include "bindings/second_derivatives.h"

namespace paddle_moe {
namespace {

thread_local std::string inference_error;

std::vector<Registration>& Registry() {
  static std::vector<Registration> registry;
  return registry;
}

bool StartsWith(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

bool IsOptional(std::string_view declared) { return declared.find("@OPTIONAL") != declared.npos; }

Names GradientsOf(const Names& names) {
  Names gradients;
  for (const std::string& name : names) gradients.push_back(paddle::Grad(name));
  return gradients;
}

// A static program differentiates a gradient operator only if one of these is not a constant.
Names VaryingInputs(const GradientOperator& gradient) {
  Names varying;
  for (const std::string& name : gradient.inputs) {
    const bool is_gradient = name.find("@GRAD") != name.npos;
    const Names& differentiated = gradient.differentiated;
    if (is_gradient || std::count(differentiated.begin(), differentiated.end(), name)) {
      varying.push_back(name);
    }
  }
  return varying;
}

// The kernels throw the standard library's exceptions, on which Paddle aborts the process.
Tensors WithPaddleErrors(Tensors (*run)(const Call&), const Call& call) try {
  return run(call);
} catch (const std::runtime_error& error) {
  PADDLE_THROW(phi::errors::External("%s", error.what()));
} catch (const std::logic_error& error) {
  PADDLE_THROW(phi::errors::PreconditionNotMet("%s", error.what()));
} catch (const std::bad_alloc&) {
  PADDLE_THROW(phi::errors::ResourceExhausted("paddle_moe ran out of the host's memory"));
}

template <typename Results, typename Infer>
Results Deferring(Infer infer, const Results& on_failure) {
  try {
    return infer();
  } catch (const std::exception& error) {
    inference_error = error.what();
    return on_failure;
  }
}

}  // namespace

std::string_view BareName(std::string_view declared) {
  return declared.substr(
      0, std::min({declared.find("@OPTIONAL"), declared.find("@VECTOR"), declared.find(':')}));
}

const std::vector<Registration>& RegisteredOperators() { return Registry(); }

std::string TakeInferenceError() { return std::exchange(inference_error, ""); }

Call::Call(const Operator& op, const GradientOperator* gradient, const Attributes& attributes)
    : op_(op), gradient_(gradient), attributes_(attributes) {
  if (op.attributes.empty() || op.attributes.front() != kStored) return;
  stored_ = reinterpret_cast<const StoredAttributes*>(attribute<int64_t>("stored"));
}

Shape Call::shape(std::string_view name) const {
  const Input& input = Get(name);
  return input.tensor ? input.tensor->shape() : *input.shape;
}

DataType Call::dtype(std::string_view name) const { return Get(name).dtype; }

const Tensor* Call::optional(std::string_view name) const {
  const Input* input = Find(name);
  return input ? input->tensor : nullptr;
}

Tensors Call::list(std::string_view name) const {
  Tensors tensors;
  for (const Input& input : inputs_) {
    if (input.name == name) tensors.push_back(*input.tensor);
  }
  return tensors;
}

const Names& Call::differentiated() const {
  return lists_operands_ ? attribute<Names>("operands") : gradient_->differentiated;
}

const Call::Input* Call::Find(std::string_view name) const {
  for (const Input& input : inputs_) {
    if (input.name == name) return &input;
  }
  return nullptr;
}

const Call::Input& Call::Get(std::string_view name) const {
  if (const Input* input = Find(name)) return *input;
  PADDLE_THROW(phi::errors::NotFound("%s lacks the input %s", op_.name, std::string(name)));
}

const paddle::any& Call::FindAttribute(std::string_view name) const {
  for (size_t i = 0; i < op_.attributes.size(); ++i) {
    const std::string& declared = op_.attributes[i];
    if (StartsWith(declared, name) && declared[name.size()] == ':') return attributes_.at(i);
  }
  for (size_t i = 0; stored_ && i < stored_->size(); ++i) {
    if ((*stored_)[i].first == name) return (*stored_)[i].second;
  }
  PADDLE_THROW(phi::errors::NotFound("%s lacks the attribute %s", op_.name, std::string(name)));
}

Tensors Registration::Run(const Tensors& tensors, const std::vector<Range>& ranges,
                          const Attributes& attributes) const {
  Call call(op, gradient, attributes);
  call.inputs_.reserve(tensors.size());
  for (size_t i = 0; i < inputs().size(); ++i) {
    const std::string& declared = inputs()[i];
    const auto [first, last] = ranges.at(i);
    if (first == last) {
      PADDLE_THROW(phi::errors::PreconditionNotMet(
          "An earlier backward pass has freed what %s kept for it. To go through a graph twice, "
          "pass retain_graph=True the first time.",
          FullName()));
    }
    const Names* names = declared == kOperands ? &call.attribute<Names>("operands") : nullptr;
    call.lists_operands_ |= names != nullptr;
    if (declared == kPassing) names = &call.attribute<Names>("passing");
    for (size_t at = first; at < last; ++at) {
      const Tensor& tensor = tensors[at];
      const bool is_present = IsPresent(tensor);
      if (!is_present && IsOptional(declared)) continue;
      const std::string_view name = names ? names->at(at - first) : BareName(declared);
      Require(!is_present || tensor.is_dense_tensor(), name, " must be a dense tensor, not sparse");
      call.inputs_.push_back(
          {name, &tensor, nullptr, is_present ? tensor.dtype() : DataType::UNDEFINED});
    }
  }
  return WithPaddleErrors(backward ? gradient->run : op.run, call);
}

void Registration::Run(paddle::CustomOpKernelContext* context) const {
  const Tensors results = Run(*context->AllMutableInput(), context->InputRange(), context->Attrs());
  const std::vector<Tensor*>& outputs = *context->AllMutablePlainOutput();
  for (size_t i = 0; i < outputs.size(); ++i) paddle::AssignTensorImpl(results.at(i), outputs[i]);
}

Shapes Registration::InferShapes(const Shapes& shapes, const Attributes& attributes) const {
  Call call(op, gradient, attributes);
  for (size_t i = 0; i < inputs().size(); ++i) {
    if (shapes[i].empty() && IsOptional(inputs()[i])) continue;
    call.inputs_.push_back({BareName(inputs()[i]), nullptr, &shapes[i], DataType::UNDEFINED});
  }
  if (backward) return gradient->infer_shapes(call);
  return Deferring([&] { return op.infer_shapes(call); }, Shapes(op.outputs.size(), Shape{-1}));
}

Dtypes Registration::InferDtypes(const Dtypes& dtypes, const Attributes& attributes) const {
  Call call(op, gradient, attributes);
  for (size_t i = 0; i < inputs().size(); ++i) {
    if (dtypes[i] == DataType::UNDEFINED && IsOptional(inputs()[i])) continue;
    call.inputs_.push_back({BareName(inputs()[i]), nullptr, nullptr, dtypes[i]});
  }
  if (backward) return gradient->infer_dtypes(call);
  return Deferring([&] { return op.infer_dtypes(call); },
                   Dtypes(op.outputs.size(), DataType::FLOAT32));
}

bool Registration::Submit(EntryPoints of_forward, EntryPoints of_backward) const {
  const auto submit = [&](size_t order, const auto& half, const Names& outputs, EntryPoints entry) {
    paddle::OpMetaInfoBuilder builder(FullName(), order);
    builder.Inputs(Names(half.inputs)).Attrs(Names(op.attributes)).Outputs(Names(outputs));
    builder.SetKernelFn(entry.run);
    if (half.infer_shapes) builder.SetInferShapeFn(entry.infer_shapes);
    if (half.infer_dtypes) builder.SetInferDtypeFn(entry.infer_dtypes);
  };
  Registry().push_back(*this);
  if (!gradient && !op.infer_shapes) return true;  // It is only ever called directly.
  submit(0, op, op.outputs, of_forward);
  if (!gradient) return true;
  const Names results = GradientsOf(gradient->differentiated);
  submit(1, *gradient, results, of_backward);
  paddle::OpMetaInfoBuilder(FullName(), 2)
      .Inputs(GradientsOf(results))
      .Outputs(GradientsOf(VaryingInputs(*gradient)))
      .SetKernelFn([](auto...) { RefuseSecondDerivative(); })
      .SetInferShapeFn([](const auto&...) -> Shapes { RefuseSecondDerivative(); });
  return true;
}

}  // namespace paddle_moe
