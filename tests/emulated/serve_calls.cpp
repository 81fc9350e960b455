// Runs kernels that were built for another CPU, for module.py. It reads each call from standard
// input, with all the memory that the call may touch, and writes back the outputs' memory.
#include <cstdio>
#include <string>

#include "registry.h"
#include "threads.h"

namespace {

void read_bytes(void* target, size_t size) {
  if (std::fread(target, 1, size, stdin) != size) std::exit(0);
}

template <class Value = int64_t>
Value read_value() {
  Value value;
  read_bytes(&value, sizeof value);
  return value;
}

void write_text(const std::string& text) { std::printf("%s\n", text.c_str()); }

struct Storage {
  int64_t size = read_value();
  std::unique_ptr<char, decltype(&std::free)> bytes{
      static_cast<char*>(std::aligned_alloc(4096, round_up(size + 1, 4096))), std::free};
  bool is_written = read_value();
  Storage() { read_bytes(bytes.get(), size); }
};

Argument read_argument(Type type, const std::vector<Storage>& storages) {
  if (type == Type::kFloat) return {{}, 0, float(read_value<double>())};
  if (type == Type::kInt || type == Type::kBool) return {{}, read_value(), 0};
  Output tensor;
  tensor.address = storages[read_value()].bytes.get();
  tensor.address = static_cast<char*>(tensor.address) + read_value();
  tensor.type_code = read_value();
  tensor.bits = read_value();
  tensor.rank = read_value();
  read_bytes(tensor.shape, 8 * tensor.rank);
  read_bytes(tensor.strides, 8 * tensor.rank);
  return {tensor, 0, 0};
}

}  // namespace

int main() {
  for (const Function& function : registry()) {
    std::string line = function.name + std::string(function.is_kernel ? " kernel" : " helper");
    for (const Type type : function.parameters) line += " " + std::to_string(int(type));
    write_text(line);
  }
  write_text("");
  while (std::fflush(stdout) == 0) {
    const Function& function = registry()[read_value()];
    omp_set_num_threads(read_value());
    const std::vector<Storage> storages(read_value());
    std::vector<Argument> arguments;
    for (const Type type : function.parameters) arguments.push_back(read_argument(type, storages));
    try {
      write_text(std::to_string(function.call(arguments.data())));
    } catch (const std::invalid_argument& error) {
      write_text(std::string("error: ") + error.what());
    }
    for (const Storage& storage : storages)
      if (storage.is_written) std::fwrite(storage.bytes.get(), 1, storage.size, stdout);
  }
}
