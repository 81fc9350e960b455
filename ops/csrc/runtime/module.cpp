// The Python module for one instruction set. Each set is a library of its own, so the linker can
// never hand code built for one CPU to another. No other file uses Python's API.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "runtime/early_run.h"

namespace nb = nanobind;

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

void borrow_tensor(nb::handle object, Tensor& tensor) {
  nb::dlpack::dltensor source;
  if (!PyObject_TypeCheck(object.ptr(), tensor_type)) throw nb::type_error("expected a tensor");
  if (exchange->describe(object.ptr(), &source) != 0) throw nb::python_error();
  require(source.device.device_type == nb::device::cpu::value && source.ndim <= Tensor::kMaxRank,
          "a tensor must be on the CPU, and have at most 5 axes");
  tensor.address = static_cast<char*>(source.data) + source.byte_offset;
  tensor.type_code = source.dtype.code;
  tensor.bits = source.dtype.bits;
  tensor.rank = source.ndim;
  std::copy_n(source.shape, source.ndim, tensor.shape);
  std::copy_n(source.strides, source.ndim, tensor.strides);
}

// A contiguous array of int32 or float64, which costs Python much less to make than a tensor does.
void borrow_array(nb::handle view, Tensor& tensor) {
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(view.ptr());
  const std::string_view format = buffer.format;
  require(
      (format == "i" || format == "d") && buffer.ndim <= 2 && PyBuffer_IsContiguous(&buffer, 'C'),
      "an array must be contiguous, and hold int32 or float64");
  using Code = nb::dlpack::dtype_code;
  tensor = {buffer.buf,
            uint8_t(format == "i" ? Code::Int : Code::Float),
            uint8_t(8 * buffer.itemsize),
            buffer.ndim,
            {},
            {}};
  for (int axis = 0; axis < buffer.ndim; axis++)
    tensor.shape[axis] = buffer.shape[axis],
    tensor.strides[axis] = buffer.strides[axis] / buffer.itemsize;
}

void read_arguments(const Function& function, const nb::tuple& values, Argument* arguments) {
  if (values.size() != function.parameters.size())
    throw nb::type_error("a kernel got the wrong number of arguments");
  for (size_t i = 0; i < values.size(); i++) {
    const Type type = function.parameters[i];
    if (type == Type::kOutput || type == Type::kTensor)
      borrow_tensor(values[i], arguments[i].tensor);
    else if (type == Type::kFloat)
      arguments[i].real = nb::cast<float>(values[i]);
    else
      arguments[i].integer = nb::cast<int64_t>(nb::int_(values[i]));
  }
}

int64_t call_directly(const Function& function, const nb::args& values) {
  Argument arguments[kMostParameters];
  read_arguments(function, values, arguments);
  EarlyRun::drop();
  if (function.gil == Gil::kKeep) return function.call(arguments);
  const nb::gil_scoped_release released;
  return function.call(arguments);
}

// Each of `bindings` is a pair of Binding's fields.
void add_call(Program& program, const char* name, nb::tuple values, nb::list bindings) {
  const Function& function = find_function(name);
  Call call{&function, std::vector<Argument>(function.parameters.size()), {}};
  read_arguments(function, values, call.arguments.data());
  for (const nb::handle pair : bindings)
    call.bindings.push_back({nb::cast<int>(pair[0]), nb::cast<int>(pair[1])});
  program.add(std::move(call));
}

std::vector<Tensor> borrow_inputs(const nb::tuple& values) {
  std::vector<Tensor> inputs(values.size());
  for (size_t i = 0; i < inputs.size(); i++)
    (PyMemoryView_Check(values[i].ptr()) ? borrow_array : borrow_tensor)(values[i], inputs[i]);
  return inputs;
}

void run_program(Program& program, int64_t tokens, nb::tuple values) {
  const std::vector<Tensor> inputs = borrow_inputs(values);
  const nb::gil_scoped_release released;
  EarlyRun::drop();
  program.run(tokens, inputs);
}

// Python's handle on an early run. It keeps alive all that the run reads and writes.
struct Ticket {
  nb::object values, owner;
  std::shared_ptr<EarlyRun> run;
  ~Ticket() { run->halt(); }
};

nb::capsule start_program(Program& program, int64_t tokens, nb::tuple values, nb::object owner) {
  auto run = std::make_shared<EarlyRun>(program, tokens, borrow_inputs(values));
  EarlyRun::start(run);
  return nb::capsule(new Ticket{values, owner, run},
                     [](void* own) noexcept { delete static_cast<Ticket*>(own); });
}

double finish_program(nb::capsule ticket) {
  EarlyRun& run = *static_cast<Ticket*>(ticket.data())->run;
  const nb::gil_scoped_release released;
  return run.finish();
}

// For each call: its kernel's name, its seconds, and those of them spent in parallel work.
nb::list program_times(const Program& program) {
  nb::list rows;
  for (const Call& call : program.calls())
    rows.append(nb::make_tuple(call.function->name, call.seconds, call.parallel_seconds));
  return rows;
}

}  // namespace

NB_MODULE(CORELM_MODULE, module) {
  find_exchange_table();
  const char* const type_names[] = {"Output", "Tensor", "int", "float", "bool"};
  nb::dict signatures;  // for each kernel, the types of its parameters
  for (const Function& function : registry()) {
    module.def(function.name,
               [&function](nb::args values) { return call_directly(function, values); });
    nb::list types;
    for (const Type type : function.parameters) types.append(type_names[int(type)]);
    if (function.is_kernel) signatures[function.name] = types;
  }
  module.attr("signatures") = signatures;

  // nanobind has one table of classes for all modules, so a program is passed as a capsule.
  const auto held = [](const nb::capsule& own) { return static_cast<Program*>(own.data()); };
  module.def("new_program", [] {
    return nb::capsule(new Program, [](void* own) noexcept { delete static_cast<Program*>(own); });
  });
  module.def("add_call", [=](nb::capsule own, const char* name, nb::tuple values, nb::list bound) {
    add_call(*held(own), name, values, bound);
  });
  module.def("run_program", [=](nb::capsule own, int64_t tokens, nb::tuple inputs) {
    run_program(*held(own), tokens, inputs);
  });
  module.def("start_program",
             [=](nb::capsule own, int64_t tokens, nb::tuple inputs, nb::object owner) {
               return start_program(*held(own), tokens, inputs, owner);
             });
  module.def("finish_program", finish_program);
  module.def("program_times", [=](nb::capsule own) { return program_times(*held(own)); });
}
