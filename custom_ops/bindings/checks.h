// Argument checks. They serve both shape inference, where -1 is an unknown size, and the run.
#pragma once

#include <sstream>
#include <string>

#include "bindings/compat.h"
#include "kernels/task.h"

namespace paddle_moe {

inline void Print(std::ostream& text, const Shape& shape) {
  text << '[';
  for (size_t i = 0; i < shape.size(); ++i) text << (i ? ", " : "") << shape[i];
  text << ']';
}

template <typename Part>
void Print(std::ostream& text, const Part& part) {
  text << part;
}

// Raises ValueError. PD_CHECK would lose its message inside the static executor.
template <typename... Parts>
void Require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  (Print(text, message), ...);
  PADDLE_THROW(phi::errors::InvalidArgument("%s", text.str()));
}

inline int64_t NumElements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count = size < 0 || count < 0 ? -1 : count * size;
  return count;
}

inline bool MayEqual(int64_t a, int64_t b) { return a < 0 || b < 0 || a == b; }

// The shape with another last size.
inline Shape WithWidth(Shape shape, int64_t width) {
  shape.back() = width;
  return shape;
}

inline void RequireShape(const char* name, const Shape& shape, const Shape& expected) {
  Require(std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), MayEqual), name,
          " must have shape ", expected, ", got ", shape);
}

inline void RequireRank(const char* name, const Shape& shape, size_t rank) {
  Require(shape.size() == rank, name, " must have ", rank, " dimension(s), got shape ", shape);
}

inline void RequireTokens(const Shape& x, int64_t d_model) {
  Require(!x.empty() && MayEqual(x.back(), d_model), "x must have shape [..., d_model = ", d_model,
          "], got ", x);
}

inline void RequireBetween(const char* name, int64_t value, int64_t low, int64_t high) {
  Require(low <= value && value <= high, name, " must be between ", low, " and ", high, ", got ",
          value);
}

inline void RequireSize(const char* name, int64_t size, int64_t limit) {
  if (size >= 0) RequireBetween(name, size, 1, limit);
}

inline void RequireSlotCount(const char* name, const Shape& shape) {
  Require(NumElements(shape) <= kMaxSlots, name, " would have ", NumElements(shape),
          " slots; the limit is ", kMaxSlots);
}

inline bool IsInteger(DataType dtype) {
  return dtype == DataType::INT32 || dtype == DataType::INT64;
}

inline bool IsReal(DataType dtype) {
  return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16 || dtype == DataType::FLOAT32 ||
         dtype == DataType::FLOAT64;
}

inline void RequireIntegers(const char* name, DataType dtype) {
  Require(IsInteger(dtype), name, " must be int32 or int64, got ", dtype);
}

inline void RequireReals(const char* name, DataType dtype) {
  Require(IsReal(dtype), name, " must be float16, bfloat16, float32 or float64, got ", dtype);
}

inline void RequireDtype(const char* name, DataType dtype, DataType expected) {
  Require(dtype == expected, name, " must be ", expected, ", got ", dtype);
}

inline void RequireDtypeOfX(const char* name, DataType dtype, DataType x) {
  Require(dtype == x, "x is ", x, " but ", name, " is ", dtype,
          "; cast one of them, or use paddle.amp.auto_cast");
}

// The type of logits, scores and losses in a layer of the given type.
inline DataType Widened(DataType dtype) {
  return dtype == DataType::FLOAT64 ? dtype : DataType::FLOAT32;
}

// That ids and scores fit the tokens x.
inline void RequireChoices(const Shape& x, const Shape& ids, const Shape& scores) {
  RequireShape("ids", ids, WithWidth(x, -1));
  Require(ids.back() != 0, "ids must hold at least one choice for each token, got shape ", ids);
  RequireShape("scores", scores, ids);
  RequireSlotCount("ids", ids);
}

inline void RequireChoices(DataType x, DataType ids, DataType scores) {
  RequireReals("x", x);
  RequireIntegers("ids", ids);
  RequireDtype("scores", scores, Widened(x));
}

}  // namespace paddle_moe
