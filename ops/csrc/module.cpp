// The Python module for one instruction set. Each set is a library of its own, so the linker can
// never hand code built for one CPU to another.
#include "registry.h"

namespace {

// DLPack 1.x's C exchange table, which torch.Tensor carries. It describes a tensor without
// calling Python or allocating, and needs none of torch's headers.
struct ExchangeTable {
  uint32_t major, minor;
  void *older_table, *allocate, *export_owned, *import_owned;
  int (*describe)(PyObject* object, nb::dlpack::dltensor* description);
};

const ExchangeTable* exchange;
PyTypeObject* tensor_type;

void find_exchange_table() {
  nb::object type = nb::module_::import_("torch").attr("Tensor");
  const nb::object capsule = type.attr("__dlpack_c_exchange_api__");
  exchange =
      static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!exchange) throw nb::python_error();
  require(exchange->major == 1 && exchange->describe, "corelm needs a torch with DLPack 1.x");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

// The list is built on first use, because other files add to it while the library loads.
std::vector<Registration>& registry() {
  static std::vector<Registration> registrations;
  return registrations;
}

}  // namespace

bool borrow_tensor(PyObject* object, Tensor& tensor) noexcept {
  nb::dlpack::dltensor source;
  if (!PyObject_TypeCheck(object, tensor_type)) return false;
  if (exchange->describe(object, &source) != 0) {
    PyErr_Clear();
    return false;
  }
  if (source.device.device_type != nb::device::cpu::value || source.ndim > Tensor::kMaxRank)
    return false;
  tensor.address = static_cast<char*>(source.data) + source.byte_offset;
  tensor.dtype = source.dtype;
  tensor.rank = source.ndim;
  std::copy_n(source.shape, source.ndim, tensor.shape);
  std::copy_n(source.strides, source.ndim, tensor.strides);
  return true;
}

bool add_registration(const Registration& registration) {
  registry().push_back(registration);
  return true;
}

NB_MODULE(CORELM_MODULE, module) {
  find_exchange_table();
  nb::dict signatures;  // for each kernel, the types of its parameters
  for (const Registration& registration : registry()) {
    registration.bind(module, registration.name);
    nb::list types;
    for (const char* type : registration.parameter_types) types.append(type);
    if (types.size() > 0) signatures[registration.name] = types;
  }
  module.attr("signatures") = signatures;
}
