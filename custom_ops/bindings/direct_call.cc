#include "bindings/direct_call.h"

#include <map>

#include "bindings/checks.h"
#include "paddle/utils/pybind.h"

// Paddle exports this, but ships no header for it.
namespace paddle::pybind {
void ThrowExceptionToPython(std::exception_ptr error);
}

namespace paddle_moe {
namespace {

using Convert = paddle::any (*)(py::handle);

template <typename T>
paddle::any Converted(py::handle value) {
  return value.cast<T>();
}

Convert ConverterFor(const std::string& declared) {
  static const std::map<std::string, Convert> kOfType{
      {"bool", Converted<bool>},
      {"int", Converted<int>},
      {"int64_t", Converted<int64_t>},
      {"float", Converted<float>},
      {"std::string", Converted<std::string>},
      {"std::vector<int>", Converted<std::vector<int>>},
      {"std::vector<float>", Converted<std::vector<float>>}};
  return kOfType.at(declared.substr(declared.find(' ') + 1));
}

class Caller {
 public:
  explicit Caller(const Registration& registration) : registration_(registration) {
    for (const std::string& input : registration.op.inputs) inputs_.emplace_back(BareName(input));
    for (const std::string& attribute : registration.op.attributes) {
      attributes_.emplace_back(BareName(attribute), ConverterFor(attribute));
    }
  }

  Tensors operator()(const py::dict& arguments) const {
    Tensors tensors;
    std::vector<Registration::Range> ranges;
    for (const py::str& name : inputs_) {
      const size_t first = tensors.size();
      Append(arguments[name], tensors);
      ranges.emplace_back(first, tensors.size());
    }
    Attributes attributes;
    for (const auto& [name, convert] : attributes_) attributes.push_back(convert(arguments[name]));

    try {
      const py::gil_scoped_release unlocked;
      Tensors results = registration_.Run(tensors, ranges, attributes);
      // A result may be an input, whose place in the graph it must not share.
      for (Tensor& result : results) result = Tensor(result.impl());
      return results;
    } catch (...) {
      paddle::pybind::ThrowExceptionToPython(std::current_exception());
      throw py::error_already_set();
    }
  }

 private:
  static void Append(const py::object& given, Tensors& tensors) {
    if (py::isinstance<py::list>(given)) {
      for (const py::handle entry : given) tensors.push_back(entry.cast<Tensor>());
    } else {
      tensors.push_back(given.is_none() ? Tensor() : given.cast<Tensor>());
    }
  }

  const Registration registration_;
  std::vector<py::str> inputs_;
  std::vector<std::pair<py::str, Convert>> attributes_;
};

}  // namespace

py::object DirectCall(const Registration& registration) {
  return py::cpp_function(Caller(registration));
}

}  // namespace paddle_moe
