// The Python module of one instruction set. Each set is a library of its own, so the linker can
// never hand code built for one CPU to another.
#include "kernels.h"
#include "matmul/lines.h"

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

NB_MODULE(CORELM_MODULE, module) {
  find_exchange_table();
  // These take microseconds in decode: getting the GIL back could cost more than they do.
  module.def("rms_norm", rms_norm);
  module.def("add_rms_norm", add_rms_norm);
  module.def("rms_norm_gated", rms_norm_gated);
  module.def("rotary_embedding", rotary_embedding);
  module.def("silu_and_mul", silu_and_mul);
  module.def("sigmoid_and_mul", sigmoid_and_mul);
  module.def("causal_conv1d", causal_conv1d);
  module.def("packed_capacity", packed_capacity);
  module.def("stream_stride", stream_stride);
  module.def("sketch_capacity", sketch_capacity);

  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("pack_weight", pack_weight, without_gil);
  module.def("unpack_rows", unpack_rows, without_gil);
  module.def("linear", linear, without_gil);
  module.def("quantize_weight", quantize_weight, without_gil);
  module.def("integer_linear", integer_linear, without_gil);
  module.def("paged_attention", paged_attention, without_gil);
  module.def("gated_delta_rule", gated_delta_rule, without_gil);
  module.def("sketch_weight", sketch_weight, without_gil);
  module.def("top_logits", top_logits, without_gil);
}
