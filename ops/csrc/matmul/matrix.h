// A weight matrix in any format, as linear layers and experts use it.
#pragma once
#include "matmul/row_blocks.h"
#include "next_weight.h"

// Up to kMostBlockRows rows of x, laid out once for use with every panel of a matrix.
struct InputBlock {
  uint8_t* data;  // `row_bytes` for each row, in the matrix's own order
  int rows;

  // The usual order: the inputs as `multiply` reads them, and then any terms, [chunk][row].
  template <class Input>
  Input* inputs(int64_t chunk = 0) const {
    return reinterpret_cast<Input*>(data) + chunk * rows * kChunk;
  }
  template <class Terms>
  Terms* terms(int64_t chunks) const {
    return reinterpret_cast<Terms*>(inputs<int8_t>(chunks));
  }
};

class Matrix {
 public:
  const int64_t outputs, inputs, row_bytes;

  Matrix(int64_t outputs, int64_t inputs, int64_t chunk_bytes)
      : outputs(outputs),
        inputs(inputs),
        row_bytes(round_up(ceil_div(inputs, kChunk) * chunk_bytes, 64)) {}
  virtual ~Matrix() = default;

  virtual void set_row(InputBlock x, int row, const float* source) const = 0;
  // result[rows][kPanel] = x times a panel, over a range of chunks. `work` holds partial sums.
  virtual void multiply(MatrixView result, MatrixView work, InputBlock x, int64_t panel,
                        ChunkRange range) const = 0;
  // Only for prefetching.
  virtual WeightStreams streams() const { return {}; }
};

// out = x @ matrix.T + bias, on all threads. A bias of shape [0] means that there is none.
void apply_matrix(const Output& out, const Tensor& x, const Matrix& matrix, const Tensor& bias);

// Each borrows the tensors of its format: matmul/packed.h, quantized/quantized.h,
// codebook/codebook.h and blocks/layout.h.
std::unique_ptr<Matrix> packed_matrix(const Tensor& packed);
std::unique_ptr<Matrix> integer_matrix(int64_t outputs, const Tensor& codes, const Tensor& groups,
                                       const Tensor& scales, const Tensor& balance);
std::unique_ptr<Matrix> codebook_matrix(int64_t outputs, const Tensor& panels, const Tensor& scales,
                                        const Tensor& levels, const Tensor& balance);
std::unique_ptr<Matrix> block_matrix(const Tensor& codes, const Tensor& side,
                                     const Tensor& segments, const Tensor& order);
