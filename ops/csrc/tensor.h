// A torch tensor as kernels see it: data, dtype, shape and strides, borrowed for one call.
#pragma once
#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>
#include <vector>

// Raises ValueError in Python. A task of parallel_for must not throw, so check before it starts.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Tensor {
  static constexpr int kMaxRank = 5;
  void* address;
  uint8_t type_code, bits;  // as DLPack has them
  int rank;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];  // in elements

  // uint16_t stands for bfloat16.
  template <class T>
  bool holds() const {
    enum { kInt, kUnsigned, kFloat, kBfloat = 4 };
    const int code = std::is_same_v<T, uint16_t>   ? kBfloat
                     : std::is_floating_point_v<T> ? kFloat
                     : std::is_signed_v<T>         ? kInt
                                                   : kUnsigned;
    return type_code == code && bits == 8 * sizeof(T);
  }

  int64_t width() const { return rank ? shape[rank - 1] : 1; }

  int64_t rows() const {
    int64_t count = 1;
    for (int axis = 0; axis + 1 < rank; axis++) count *= shape[axis];
    return count;
  }

  bool has_shape(std::initializer_list<int64_t> expected) const {
    return std::equal(shape, shape + rank, expected.begin(), expected.end());
  }

  bool has_shape_of(const Tensor& other) const {
    return std::equal(shape, shape + rank, other.shape, other.shape + other.rank);
  }

  // One slice along the first axis.
  Tensor operator[](int64_t index) const {
    require(rank > 0 && index >= 0 && index < shape[0], "an index is out of range");
    Tensor slice = *this;
    slice.address = static_cast<char*>(address) + index * strides[0] * bits / 8;
    std::copy_n(shape + 1, --slice.rank, slice.shape);
    std::copy_n(strides + 1, slice.rank, slice.strides);
    return slice;
  }

  // The elements of a tensor that must be contiguous.
  template <class T>
  const T* dense() const {
    require(holds<T>(), "a tensor has a dtype that this kernel does not take");
    int64_t expected = 1;
    for (int axis = rank - 1; axis >= 0 && rows() * width() > 0; axis--) {
      require(shape[axis] == 1 || strides[axis] == expected, "a tensor must be contiguous");
      expected *= shape[axis];
    }
    return static_cast<const T*>(address);
  }
};

// A tensor that a kernel writes to, and may also read. torch.compile assumes that a kernel changes
// no other argument, so only this type gives out a pointer that can be written through.
struct Output : Tensor {
  template <class T>
  T* dense() const {
    return const_cast<T*>(Tensor::dense<T>());
  }
};

// GCC drops a call that does nothing but prefetch, unless it is inlined.
__attribute__((always_inline)) inline void prefetch_floats(const float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(values + i);
}

// Reads a float32 tensor of any strides by rows, counted over all axes but the last.
class Rows {
 public:
  explicit Rows(const Tensor& tensor) : tensor_(tensor) {
    require(tensor.holds<float>() && tensor.rank >= 2, "expected rows of float32");
  }

  // Returns the row as a contiguous array: in place if it is one, or else copied into `spare`.
  const float* read(int64_t row, std::vector<float>& spare) const {
    return read_at(start_of(row), spare);
  }
  // The same for a tensor of three axes, without a division.
  const float* read(int64_t token, int64_t head, std::vector<float>& spare) const {
    const float* start = static_cast<const float*>(tensor_.address);
    return read_at(start + token * tensor_.strides[0] + head * tensor_.strides[1], spare);
  }

  __attribute__((always_inline)) void prefetch(int64_t row) const {
    prefetch_floats(start_of(row), tensor_.width());
  }

 private:
  const float* read_at(const float* start, std::vector<float>& spare) const {
    const int64_t step = tensor_.strides[tensor_.rank - 1];
    if (step == 1) [[likely]]
      return start;
    spare.resize(tensor_.width());
    for (size_t i = 0; i < spare.size(); i++) spare[i] = start[i * step];
    return spare.data();
  }

  const float* start_of(int64_t row) const {
    const float* start = static_cast<const float*>(tensor_.address);
    for (int axis = tensor_.rank - 2; axis > 0; axis--) {
      start += row % tensor_.shape[axis] * tensor_.strides[axis];
      row /= tensor_.shape[axis];
    }
    return start + row * tensor_.strides[0];
  }

  const Tensor& tensor_;
};

// The elements of `ids`, each of which must name one of `count` rows.
inline const int32_t* checked_ids(const Tensor& ids, int64_t count) {
  const int32_t* id = ids.dense<int32_t>();
  const auto exists = [&](int32_t row) { return row >= 0 && row < count; };
  require(ids.rank == 1 && std::all_of(id, id + ids.width(), exists), "an id is out of range");
  return id;
}
