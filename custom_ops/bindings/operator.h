// One description of each operator gives the order of its arguments to Paddle, to Python and to its
// own functions, which take them by name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bindings/compat.h"

namespace paddle_moe {

class Call;
using Names = std::vector<std::string>;
using Attributes = std::vector<paddle::any>;

inline Names Joined(Names names, const Names& more) {
  names.insert(names.end(), more.begin(), more.end());
  return names;
}

// A declared input's or attribute's name, without its marks or its type.
std::string_view BareName(std::string_view declared);

// Exported models hold the names and the order of all that an operator with shape inference lists
// here, so those can never change.
struct Operator {
  std::string name;
  Names inputs;
  Names attributes;  // Each as "name: type".
  Names outputs;
  Tensors (*run)(const Call&);
  Shapes (*infer_shapes)(const Call&) = nullptr;  // Null for dygraph's own operators.
  Dtypes (*infer_dtypes)(const Call&) = nullptr;
};

// From a struct with the static functions Run, InferShapes and InferDtypes.
template <typename Op>
Operator Describe(const char* name, const Names& inputs, const Names& attributes,
                  const Names& outputs) {
  return {name, inputs, attributes, outputs, Op::Run, Op::InferShapes, Op::InferDtypes};
}

// It has its operator's attributes.
struct GradientOperator {
  Names inputs;  // What is kept of the operator's inputs and outputs, and its outputs' gradients.
  Names differentiated;  // The operator's inputs that get a gradient.
  Tensors (*run)(const Call&);
  // Needed only if those inputs are not kept.
  Shapes (*infer_shapes)(const Call&) = nullptr;
  Dtypes (*infer_dtypes)(const Call&) = nullptr;
};

// Paddle parses and copies every attribute in every call. So dygraph's busiest operator has those
// that seldom change stored once, for good, and is passed only this one: where they are.
inline const std::string kStored = "stored: int64_t";
using StoredAttributes = std::vector<std::pair<std::string, paddle::any>>;

// Lists among an operator's inputs, whose entries the attributes "operands" and "passing" name. The
// second is for what the gradient operator does not keep. Each input costs Paddle time in every
// call, even one that is left out.
inline const std::string kOperands = paddle::Vec("Operands");
inline const std::string kPassing = paddle::Optional(paddle::Vec("Passing"));

// The arguments of one call. Shape inference has only the shapes, in which -1 is an unknown size,
// and type inference only the types.
class Call {
 public:
  bool Has(std::string_view name) const { return Find(name) != nullptr; }
  const Tensor& tensor(std::string_view name) const { return *Get(name).tensor; }
  Shape shape(std::string_view name) const;
  DataType dtype(std::string_view name) const;

  // Null for an optional input that was left out, or that this operator does not have.
  const Tensor* optional(std::string_view name) const;
  Tensors list(std::string_view name) const;

  template <typename T>
  const T& attribute(std::string_view name) const {
    return paddle::any_cast<const T&>(FindAttribute(name));
  }

  // The inputs that the gradient operator has a result for, in its order.
  const Names& differentiated() const;
  bool lists_operands() const { return lists_operands_; }

 private:
  friend struct Registration;

  struct Input {
    std::string_view name;
    const Tensor* tensor;
    const Shape* shape;
    DataType dtype;
  };

  Call(const Operator& op, const GradientOperator* gradient, const Attributes& attributes);

  const Input* Find(std::string_view name) const;
  const Input& Get(std::string_view name) const;
  const paddle::any& FindAttribute(std::string_view name) const;

  const Operator& op_;
  const GradientOperator* gradient_;
  const Attributes& attributes_;
  const StoredAttributes* stored_ = nullptr;
  std::vector<Input> inputs_;
  bool lists_operands_ = false;
};

// An operator, and either its forward or its backward half.
struct Registration {
  const Operator& op;
  const GradientOperator* gradient;
  bool backward = false;

  // A custom operator would replace a built-in one of the same name.
  std::string FullName() const { return "paddle_moe_" + op.name; }

  // `ranges[i]` says which of the tensors are its i-th input.
  using Range = std::pair<size_t, size_t>;
  Tensors Run(const Tensors& tensors, const std::vector<Range>& ranges,
              const Attributes& attributes) const;
  void Run(paddle::CustomOpKernelContext* context) const;
  Shapes InferShapes(const Shapes& inputs, const Attributes& attributes) const;
  Dtypes InferDtypes(const Dtypes& inputs, const Attributes& attributes) const;

  // Paddle takes plain function pointers, so each half needs functions of its own.
  struct EntryPoints {
    paddle::KernelFunc run;
    paddle::InferShapeFunc infer_shapes;
    paddle::InferDtypeFunc infer_dtypes;
  };
  bool Submit(EntryPoints forward, EntryPoints backward) const;

 private:
  const Names& inputs() const { return backward ? gradient->inputs : op.inputs; }
};

const std::vector<Registration>& RegisteredOperators();

// Paddle 3 aborts the process if inference throws while a program is being built. So the error is
// set aside, and Python raises it once Paddle returns. When a program runs, the operator repeats
// the check and throws.
std::string TakeInferenceError();

template <const Operator& kOperator, const GradientOperator* kGradient, bool kBackward>
Registration::EntryPoints EntryPointsOf() {
  static const Registration half{kOperator, kGradient, kBackward};
  return {[](paddle::CustomOpKernelContext* context) { half.Run(context); },
          [](const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attributes) {
            return half.InferShapes(inputs, attributes);
          },
          [](const Dtypes& inputs, const std::vector<Dtypes>&, const Attributes& attributes) {
            return half.InferDtypes(inputs, attributes);
          }};
}

template <const Operator& kOperator, const GradientOperator* kGradient = nullptr>
bool Register() {
  return Registration{kOperator, kGradient}.Submit(EntryPointsOf<kOperator, kGradient, false>(),
                                                   EntryPointsOf<kOperator, kGradient, true>());
}

}  // namespace paddle_moe
