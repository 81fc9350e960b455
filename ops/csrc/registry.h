// How a C++ function becomes callable from Python: one line after its definition.
//
//   REGISTER_KERNEL(name, gil)   A decoder layer calls it. A tape records the call, and
//                                torch.compile sees it as an opaque op. It returns nothing.
//   REGISTER_HELPER(name, gil)   Anything else, such as packing a weight. It is called directly.
//
// Parameters are `const Output&`, `const Tensor&`, int64_t, float or bool. Outputs come first and
// must be contiguous. Activations are float32 with any strides, and indices are int32.
// The `forward_native` of the op that calls a kernel is that kernel's specification.
#pragma once
#include <span>

#include "tensor.h"

// What a call does with Python's global interpreter lock. A function that takes microseconds in
// decode keeps it, because getting it back could cost more than the function does.
enum class Gil { kKeep, kRelease };

struct Registration {
  const char* name;
  void (*bind)(nb::module_& module, const char* name);
  std::span<const char* const> parameter_types;  // empty for a helper
};

// Adds to the list that module.cpp binds. It runs while the library loads, and returns true.
bool add_registration(const Registration& registration);

template <auto Function, Gil Policy>
void bind_function(nb::module_& module, const char* name) {
  if constexpr (Policy == Gil::kRelease)
    module.def(name, Function, nb::call_guard<nb::gil_scoped_release>());
  else
    module.def(name, Function);
}

// The name of a parameter's type, from which kernels.py writes the torch.library schema.
template <class Parameter>
constexpr const char* type_name() {
  if (std::is_same_v<Parameter, const Output&>) return "Output";
  if (std::is_same_v<Parameter, const Tensor&>) return "Tensor";
  if (std::is_same_v<Parameter, int64_t>) return "int";
  if (std::is_same_v<Parameter, float>) return "float";
  if (std::is_same_v<Parameter, bool>) return "bool";
  return nullptr;
}

template <class... Parameters>
std::span<const char* const> parameter_types(void (*)(Parameters...)) {
  static_assert((type_name<Parameters>() && ...), "registry.h lists the types that a kernel takes");
  static constexpr const char* kNames[] = {type_name<Parameters>()...};
  return kNames;
}

#define REGISTER_KERNEL(name, gil)         \
  static const bool name##_is_registered = \
      add_registration({#name, bind_function<name, gil>, parameter_types(name)})
#define REGISTER_HELPER(name, gil) \
  static const bool name##_is_registered = add_registration({#name, bind_function<name, gil>, {}})
