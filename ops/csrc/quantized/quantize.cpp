// Writing the format of quantized.h. Each lane of a vector works on a column of its own.
#include "quantized/quantized.h"
#include "registry.h"
#include "threads.h"

namespace {

Floats clamped(Floats values, Floats least, Floats most) {
  return -max_of(-max_of(values, least), -most);
}

// The sixteen evenly spaced values (a grid) that int4 can give to a group's bytes.
struct Levels {
  Floats step, low, inverse;

  // Takes the nearest grid whose values are all integers from 0 to 255.
  Levels(Floats wanted_step, Floats centre)
      : step(clamped(rounded(wanted_step), splat(1), splat(17))),
        low(clamped(rounded(centre - 7.5f * step), Floats{}, 255.f - 15.f * step)),
        inverse(1.f / step) {}
  Floats nibble(Floats byte) const {
    return clamped(rounded((byte - low) * inverse), Floats{}, splat(15));
  }
  Floats miss(Floats byte) const { return byte - (low + step * nibble(byte)); }
};

// Tries nine grids near the one that spans the group, and returns the one with the least error.
Levels search_levels(const Floats* bytes) {
  Floats least = bytes[0], most = bytes[0];
  for (int i = 1; i < kGroup; i++)
    least = -max_of(-least, -bytes[i]), most = max_of(most, bytes[i]);
  const Floats step = (most - least) / 15.3f;
  Floats best_step = step, best_centre = (most + least) / 2.f, best_error = splat(INFINITY);
  for (const float more : {-1.f, 0.f, 1.f})
    for (const float shift : {-0.3f, 0.f, 0.3f}) {
      const Levels grid(step + more, (most + least) / 2.f + shift * step);
      Floats sum{}, squares{};
      for (int i = 0; i < kGroup; i++) {
        const Floats miss = grid.miss(bytes[i]);
        sum += miss, squares += miss * miss;
      }
      // Shifting the grid by the mean residual lowers the squared error by mean * sum.
      const Floats mean = sum / float(kGroup), error = squares - mean * sum;
      const Ints better = error < best_error;
      best_step = better ? grid.step : best_step;
      best_centre = better ? grid.low + 7.5f * grid.step + mean : best_centre;
      best_error = better ? error : best_error;
    }
  return {best_step, best_centre};
}

Words to_words(Floats whole) { return Words(__builtin_convertvector(whole, Ints)); }

// Writes kRotation inputs from `start`, for the columns of one vector.
void write_codes(const Quantized& target, int64_t panel, int vector, int64_t start,
                 const Floats* bytes) {
  const auto write_unit = [&](int64_t unit, Words quads) {
    store(
        target.codes_of(panel) + Int8Reader::offset_of(unit, target.stride) + vector * sizeof quads,
        quads);
  };
  if (!target.groups) {
    for (int first = 0; first < kRotation; first += 4) {
      Words quads{};
      for (int i = 0; i < 4; i++) quads |= to_words(rounded(bytes[first + i])) << 8 * i;
      write_unit((start + first) / 4, quads);
    }
    return;
  }
  Words grids{};
  for (int group = 0; group < kRotation; group += kGroup) {
    const Levels grid = search_levels(bytes + group);
    grids |= (to_words(grid.step) | to_words(grid.low) << 8) << group / kGroup * 16;
    for (int first = group; first < group + kGroup; first += 8) {
      Words quads{};
      for (int i = 0; i < 8; i++)
        quads |= to_words(grid.nibble(bytes[first + i])) << (i % 4 * 8 + i / 4 * 4);
      write_unit((start + first) / 8, quads);
    }
  }
  store(target.groups_of(panel) + start / kRotation * kUnitBytes + vector * sizeof grids, grids);
}

// Quantizes one chunk of one vector's columns. Padding columns repeat the last row.
template <class Stored>
void quantize_chunk(const Quantized& target, const Stored* weight, int64_t outputs, int64_t panel,
                    int vector, int64_t chunk) {
  const int64_t start = chunk * kChunk, size = target.chunk_size(chunk);
  Floats values[kChunk], largest{}, zero_if_finite{};
  for (int lane = 0; lane < kLanes; lane++) {
    const int64_t output = std::min(panel * kPanel + vector * kLanes + lane, outputs - 1);
    const Stored* row = weight + output * target.inputs + start;
    float rotated[kChunk];
    fill_rotated(rotated, std::min(size, target.inputs - start),
                 [&](int64_t i) { return widen(row[i]) / target.balance[start + i]; });
    for (int i = 0; i < size; i++) values[i][lane] = rotated[i];
  }
  for (int i = 0; i < size; i++)
    largest = max_of(largest, abs_of(values[i])), zero_if_finite += values[i] * 0.f;
  // An int4 grid may extend past its group's values, so int4 leaves headroom in the byte's range.
  const Floats step = largest / (target.groups ? 120.f : 127.f) + 1e-30f, inverse = 1.f / step;
  store(target.scales_of(panel, chunk) + vector * kLanes, step / float(kRotation) + zero_if_finite);
  for (int i = 0; i < size; i++) values[i] = values[i] * inverse + 128.f;
  for (int i = 0; i < size; i += kRotation)
    write_codes(target, panel, vector, start + i, values + i);
}

}  // namespace

// codes, groups, scales and balance together are one weight, as quantized.h lays it out.
void quantize_weight(const Output& codes, const Output& groups, const Output& scales,
                     const Tensor& balance, const Tensor& weight) {
  const int64_t outputs = weight.rows();
  require(weight.has_shape({outputs, balance.width()}), "quantize_weight: shapes do not agree");
  const Quantized target(codes, groups, scales, balance, outputs);
  const auto run = [&](const auto* rows) {
    parallel_for(target.panels, [&](int64_t panel) {
      for (int vector = 0; vector < kPanelVectors; vector++)
        for (int64_t chunk = 0; chunk < target.chunks; chunk++)
          quantize_chunk(target, rows, outputs, panel, vector, chunk);
    });
  };
  if (weight.holds<Bf16>())
    run(weight.dense<Bf16>());
  else
    run(weight.dense<float>());
}
REGISTER_HELPER(quantize_weight, Gil::kRelease);

// Python allocates the codes, so it needs the distance between their streams (panel.h).
REGISTER_HELPER(stream_stride, Gil::kKeep);
