// How a C++ function becomes callable from Python: one line after its definition.
//
//   REGISTER_KERNEL(name, gil[, fusion])  A step calls it. A tape records the call, and
//                                         torch.compile sees an opaque op. It returns nothing.
//   REGISTER_HELPER(name, gil)            Anything else, such as packing a weight. It is called
//                                         directly, and may return an int64_t.
//
// Parameters are `const Output&`, `const Tensor&`, int64_t, float or bool. Outputs come first and
// must be contiguous. Activations are float32 with any strides, and indices are int32.
// The `forward_native` of the op that calls a kernel is that kernel's specification.
#pragma once
#include <string_view>
#include <utility>

#include "tensor.h"

// What a call does with Python's global interpreter lock. A function that takes microseconds in
// decode keeps it, because getting it back could cost more than the function does.
enum class Gil { kKeep, kRelease };

// How a replayed step may fuse a kernel with its neighbours, so that they share one barrier.
enum class Fusion {
  kNone,
  kPerToken,       // a token's results depend on that token's rows alone
  kAfterPerToken,  // it reads its second argument only in parallel_input_rows (threads.h)
};

enum class Type { kOutput, kTensor, kInt, kFloat, kBool };
constexpr int kMostParameters = 16;

// Holds a value of any Type. A bool is an integer here.
struct Argument {
  Output tensor;
  int64_t integer;
  float real;
};

struct Function {
  const char* name;
  int64_t (*call)(const Argument* arguments);
  std::vector<Type> parameters;
  bool is_kernel;
  Gil gil;
  Fusion fusion;
};

// The list is built on first use, because files add to it while the library loads.
inline std::vector<Function>& registry() {
  static std::vector<Function> functions;
  return functions;
}

inline const Function& find_function(std::string_view name) {
  const auto found = std::ranges::find(registry(), name, &Function::name);
  require(found != registry().end(), "no function of this name is registered");
  return *found;
}

template <class Parameter>
constexpr Type type_of() {
  if (std::is_same_v<Parameter, const Output&>) return Type::kOutput;
  if (std::is_same_v<Parameter, const Tensor&>) return Type::kTensor;
  if (std::is_same_v<Parameter, int64_t>) return Type::kInt;
  if (std::is_same_v<Parameter, float>) return Type::kFloat;
  if (std::is_same_v<Parameter, bool>) return Type::kBool;
  throw "registry.h lists the types that a function takes";
}

template <class Parameter>
Parameter value_of(const Argument& argument) {
  constexpr Type kType = type_of<Parameter>();
  if constexpr (kType == Type::kOutput || kType == Type::kTensor)
    return argument.tensor;
  else if constexpr (kType == Type::kFloat)
    return argument.real;
  else
    return argument.integer;
}

template <auto Target, class Result, class... Parameters>
bool add_function(Result (*)(Parameters...), const char* name, bool is_kernel, Gil gil,
                  Fusion fusion = Fusion::kNone) {
  static_assert(sizeof...(Parameters) <= kMostParameters);
  const auto call = [](const Argument* arguments) {
    return [&]<size_t... Index>(std::index_sequence<Index...>) -> int64_t {
      if constexpr (std::is_void_v<Result>)
        return Target(value_of<Parameters>(arguments[Index])...), 0;
      else
        return Target(value_of<Parameters>(arguments[Index])...);
    }(std::index_sequence_for<Parameters...>());
  };
  registry().push_back({name, call, {type_of<Parameters>()...}, is_kernel, gil, fusion});
  return true;
}

#define REGISTER_KERNEL(name, ...) \
  static const bool name##_is_registered = add_function<name>(name, #name, true, __VA_ARGS__)
#define REGISTER_HELPER(name, gil) \
  static const bool name##_is_registered = add_function<name>(name, #name, false, gil)
