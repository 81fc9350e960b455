// A depthwise causal convolution, and optionally SiLU. Each task covers one sequence and one tile
// of channels, so no two tasks touch the same state.
#include "layout.h"
#include "powers.h"
#include "registry.h"
#include "threads.h"

constexpr int64_t kChannelTile = 96;

// states: [slots, taps - 1, channels], oldest input first. weight: [taps, channels].
// bias: [channels].
void causal_conv1d(const Output& out, const Output& states, const Tensor& x, const Tensor& weight,
                   const Tensor& bias, bool activates, const Tensor& positions,
                   const Tensor& starts, const Tensor& slots, const Tensor& snapshots) {
  const int64_t tokens = x.rows(), channels = x.width(), taps = weight.rows();
  require(out.has_shape_of(x) && weight.has_shape({taps, channels}) && bias.has_shape({channels}) &&
              states.rank == 3 && states.has_shape({states.shape[0], taps - 1, channels}),
          "causal_conv1d: shapes do not agree");
  const auto spans = checked_spans(tokens, states.shape[0], positions, starts, slots, snapshots);
  const Rows inputs(x);
  float *results = out.dense<float>(), *memory = states.dense<float>();
  const float *weights = weight.dense<float>(), *biases = bias.dense<float>();
  const int32_t* snapshot = snapshots.dense<int32_t>();
  const int64_t tiles = ceil_div(channels, kChannelTile);

  parallel_for(spans.size() * tiles, [&](int64_t task) {
    const StateSpan& span = spans[task / tiles];
    const int64_t first = task % tiles * kChannelTile;
    const int64_t count = std::min(kChannelTile, channels - first);
    thread_local Scratch scratch;
    std::vector<float*> window(taps);  // the last inputs, newest last
    for (int64_t tap = 0; tap < taps; tap++)
      window[tap] = scratch.floats(taps * kChannelTile) + tap * kChannelTile;
    const auto stored = [&](int64_t slot, int64_t tap) {
      return memory + (slot * (taps - 1) + tap - 1) * channels + first;
    };
    const auto save = [&](int64_t slot) {
      for (int64_t tap = 1; tap < taps; tap++) std::copy_n(window[tap], count, stored(slot, tap));
    };
    for (int64_t tap = 1; tap < taps; tap++) {
      if (span.source < 0)
        std::fill_n(window[tap], count, 0.f);
      else
        std::copy_n(stored(span.source, tap), count, window[tap]);
    }
    std::vector<float> spare;
    for (int64_t row = span.first; row < span.end; row++) {
      std::rotate(window.begin(), window.begin() + 1, window.end());
      std::copy_n(inputs.read(row, spare) + first, count, window.back());
      for (int64_t i = 0; i < count; i += kLanes) {
        Floats sum = load_some(biases + first + i, count - i);
        for (int64_t tap = 0; tap < taps; tap++)
          sum = multiply_add(load_some(window[tap] + i, count - i),
                             load_some(weights + tap * channels + first + i, count - i), sum);
        store_some(results + row * channels + first + i, activates ? silu(sum) : sum, count - i);
      }
      if (snapshot[row] >= 0) save(snapshot[row]);
    }
    save(span.target);
  });
}
REGISTER_KERNEL(causal_conv1d, Gil::kKeep);
