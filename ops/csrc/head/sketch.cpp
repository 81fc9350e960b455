#include "head/sketch.h"

#include "registry.h"
#include "threads.h"

namespace {

template <class Reader>
void sketch_panel(const Sketch& sketch, const Packed& weight, int64_t panel) {
  Floats scale[kPanelVectors] = {}, inverse[kPanelVectors];
  weight.panel<Reader>(panel).each(weight.slices(), [&](const auto& slice) {
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++)
      scale[v] = max_of(scale[v], max_of(abs_of(slice.exact(0, v)), abs_of(slice.exact(1, v))));
  });
  for (int v = 0; v < kPanelVectors; v++) {
    scale[v] = scale[v] / 127.f + 1e-30f;
    inverse[v] = 1.f / scale[v];
  }
  using BytePairs = uint16_t __attribute__((vector_size(2 * kLanes)));
  Floats errors[kPanelVectors] = {}, squares[kPanelVectors] = {};
  int64_t index = 0;
  weight.panel<Reader>(panel).each(weight.slices(), [&](const auto& slice) {
    uint8_t* next = sketch.slice(panel, index++);
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++, next += sizeof(BytePairs)) {
      Ints pair{};
      UNROLLED_FOR (int input = 0; input < 2; input++) {
        const Floats exact = slice.exact(input, v), steps = rounded(exact * inverse[v]);
        const Floats error = exact - steps * scale[v];
        errors[v] = multiply_add(error, error, errors[v]);
        squares[v] = multiply_add(exact, exact, squares[v]);
        pair |= (__builtin_convertvector(steps, Ints) & 255) << 8 * input;
      }
      store(next, __builtin_convertvector(pair, BytePairs));
    }
  });
  SketchHeader& header = sketch.header(panel);
  for (int column = 0; column < kPanel; column++) {
    const int v = column / kLanes, lane = column % kLanes;
    header.scale[column] = scale[v][lane];
    header.error[column] = safe_norm(errors[v][lane]);
    header.norm[column] = safe_norm(squares[v][lane]) + header.error[column];
  }
}

}  // namespace

REGISTER_HELPER(sketch_capacity, Gil::kKeep);  // defined in sketch.h

void sketch_weight(const Output& sketch, const Tensor& packed) {
  require(sketch.has_shape({sketch_capacity(packed)}),
          "sketch_weight: the buffer has the wrong size");
  const Packed& weight = Packed::of(packed);
  const Sketch target(sketch.dense<uint8_t>(), weight);
  weight.with_format([&]<class Reader>() {
    parallel_for(weight.panels(),
                 [&](int64_t panel) { sketch_panel<Reader>(target, weight, panel); });
  });
}
REGISTER_HELPER(sketch_weight, Gil::kRelease);
