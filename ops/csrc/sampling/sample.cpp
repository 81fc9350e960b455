// Draws a token for each row, in parallel over rows and over segments of the vocabulary.
//
// Nothing is sorted but a short top k. For top_p, a winner is drawn from all tokens, and kept if
// the mass ranked before it is below top_p. If not, it and all after it are cut, and the draw is
// redone with the same noise. That gives the token which a cut made first would give.
#include <cfloat>
#include <functional>
#include <span>

#include "registry.h"
#include "sampling/draw.h"
#include "threads.h"

namespace {

constexpr int64_t kMostListed = 1024;  // a larger top k is a cut in the whole vocabulary

// A row of each of the tables that ops/sampler.py describes.
struct Settings {
  double temperature, top_k, top_p, min_p, stream_high, stream_low, position;
  double spans[2][2];  // of the table of adjustments
};
struct Adjustment {
  float id, bias, factor, penalty;

  float apply(float logit) const {
    if (logit == -INFINITY) return logit;
    logit += bias;
    return std::clamp((logit > 0 ? logit / factor : logit * factor) - penalty, -FLT_MAX, FLT_MAX);
  }
};

struct Row {
  Draw draw;
  const float* raw;
  const int32_t* mask;
  std::span<const Adjustment> adjustments[2];
  float* adjusted = nullptr;  // a copy, if it has a mask or adjustments
  std::span<Segment> segments;
  Token cut, winner;   // only tokens ranked before `cut` take part
  double limit = NAN;  // top_p times the whole mass
  int32_t* result;

  const float* logits() const { return adjusted ? adjusted : raw; }
  double mass() const {
    double total = 0;
    for (const Segment& segment : segments) total += segment.mass;
    return total;
  }
};

Draw read_draw(const Settings& settings) {
  const uint64_t stream = uint64_t(settings.stream_high) << 32 | uint64_t(settings.stream_low);
  return {float(settings.temperature),
          float(std::log(settings.min_p)),
          int64_t(settings.top_k),
          settings.top_p,
          mix(stream + uint64_t(settings.position)),
          {}};
}

// For logits that the head has already narrowed down, and masked.
void draw_from_candidates(Row& row, const int32_t* ids, int64_t count) {
  std::vector<Token> tokens;
  for (int64_t i = 0; i < count; i++) {
    if (!(row.raw[i] < INFINITY)) return;
    if (row.raw[i] == -INFINITY) continue;
    float logit = row.raw[i];
    for (const auto changes : row.adjustments) {
      const auto found = std::ranges::find(changes, float(ids[i]), &Adjustment::id);
      if (found != changes.end()) logit = found->apply(logit);
    }
    tokens.push_back({logit, ids[i]});
  }
  if (!tokens.empty()) *row.result = row.draw.from_list(tokens);
}

class VocabularyDraws {
 public:
  VocabularyDraws(std::vector<Row>& rows, int64_t width)
      : width_(width), segments_(ceil_div(width, kSegment)) {
    std::vector<Row*> changed;
    for (Row& row : rows) {
      open_.push_back(&row);
      if (row.mask || row.adjustments[0].size() || row.adjustments[1].size())
        changed.push_back(&row);
    }
    thread_local Scratch scratch;
    Segment* segments;
    float* copies;
    scratch.divide(Slice(segments, rows.size() * segments_), Slice(copies, changed.size() * width));
    for (Row& row : rows) row.segments = {std::exchange(segments, segments + segments_), segments_};
    for (Row* row : changed) row->adjusted = std::exchange(copies, copies + width);
    each_segment(changed, copy_allowed);
    parallel_for(changed.size(), [&](int64_t index) {
      float* logits = changed[index]->adjusted;
      for (const auto changes : changed[index]->adjustments)
        for (const Adjustment& change : changes)
          logits[int32_t(change.id)] = change.apply(logits[int32_t(change.id)]);
    });
  }

  void run() {
    each_segment(open_, find_peaks);
    parallel_for(open_.size(), [&](int64_t index) {
      if (!apply_top_k(*open_[index])) open_[index] = nullptr;
    });
    std::erase(open_, nullptr);
    while (!open_.empty()) {
      each_segment(open_, [](Row& row, Segment& segment, int32_t first, int32_t end) {
        row.draw.draw_segment(segment, row.logits(), first, end, row.cut,
                              row.draw.with_noise(row.draw.best));
      });
      std::erase_if(open_, [](Row* row) { return pick_winner(*row); });
      each_segment(open_, [](Row& row, Segment& segment, int32_t first, int32_t end) {
        row.draw.sum_mass(segment, row.logits(), first, end, row.winner);
      });
      std::erase_if(open_, [](Row* row) { return row->mass() < row->limit; });
      for (Row* row : open_) row->cut = row->winner;
    }
  }

 private:
  void each_segment(const std::vector<Row*>& rows, const auto& visit) const {
    parallel_for(rows.size() * segments_, [&](uint32_t task) {
      Row& row = *rows[task / segments_];
      const int32_t first = task % segments_ * kSegment;
      visit(row, row.segments[task % segments_], first, std::min(first + kSegment, width_));
    });
  }

  static void copy_allowed(Row& row, Segment&, int32_t first, int32_t end) {
    const Words lane_bits = Words(1 << lane_numbers());
    for (int32_t id = first; id < end; id += kLanes) {
      const uint32_t bits = row.mask ? uint32_t(row.mask[id / 32]) >> id % 32 : ~0u;
      const Floats values = load_some(row.raw + id, end - id);
      store_some(row.adjusted + id, (lane_bits & bits) != 0 ? values : splat(-INFINITY), end - id);
    }
  }

  static void find_peaks(Row& row, Segment& segment, int32_t first, int32_t end) {
    Floats peaks = splat(-INFINITY), broken{};
    const float *raw = row.raw, *logits = row.logits();
    for (int32_t id = first; id < end; id += kLanes) {
      broken = load_some(raw + id, end - id) < INFINITY ? broken : splat(1);
      peaks = max_of(peaks, load_logits(logits + id, end - id));
    }
    segment.peaks = peaks, segment.peak = max_lanes(peaks), segment.is_broken = max_lanes(broken);
  }

  // At least the `count` best tokens. The maxima of the lanes give a lower bound on them.
  std::vector<Token> best_tokens(const Row& row, size_t count) const {
    float threshold = std::ranges::max(row.segments, {}, &Segment::peak).peak;
    if (count > 1) {
      std::vector<float> peaks(std::max<size_t>(count, segments_ * kLanes), -INFINITY);
      for (uint32_t i = 0; i < segments_; i++) store(&peaks[i * kLanes], row.segments[i].peaks);
      std::ranges::nth_element(peaks, peaks.begin() + count - 1, std::greater());
      threshold = peaks[count - 1];
    }
    threshold = std::max(threshold, -FLT_MAX);
    std::vector<Token> tokens;
    const float* logits = row.logits();
    for (uint32_t i = 0; i < segments_; i++)
      for (int lane = 0; row.segments[i].peak >= threshold && lane < kLanes; lane++) {
        if (row.segments[i].peaks[lane] < threshold) continue;
        const int32_t end = std::min<int32_t>((i + 1) * kSegment, width_);
        for (int32_t id = i * kSegment + lane; id < end; id += kLanes)
          if (logits[id] >= threshold) tokens.push_back({logits[id], id});
      }
    return tokens;
  }

  // Returns whether the row still has to be drawn from the whole vocabulary.
  bool apply_top_k(Row& row) const {
    if (std::ranges::any_of(row.segments, &Segment::is_broken)) return false;
    const size_t top_k = row.draw.top_k < width_ ? row.draw.top_k : 0;
    const bool is_short = top_k && top_k <= kMostListed;
    std::vector<Token> tokens = best_tokens(row, is_short ? top_k : top_k + 1);
    if (tokens.empty()) return false;
    if (is_short) {
      *row.result = row.draw.from_list(tokens);
      return false;
    }
    row.draw.best = *std::min_element(tokens.begin(), tokens.end());
    if (top_k && tokens.size() > top_k) {
      std::nth_element(tokens.begin(), tokens.begin() + top_k, tokens.end());
      row.cut = tokens[top_k];
    }
    return true;
  }

  // Returns whether top_p surely keeps the winner.
  static bool pick_winner(Row& row) {
    Candidate winner;
    for (const Segment& segment : row.segments) winner.keep_better(segment.winner);
    row.winner = winner.token, *row.result = winner.token.id;
    if (std::isnan(row.limit)) row.limit = row.draw.top_p * row.mass();
    return row.draw.top_p >= 1 || row.winner.id == row.draw.best.id;
  }

  const int32_t width_;
  const uint32_t segments_;
  std::vector<Row*> open_;
};

}  // namespace

void sample_tokens(const Output& tokens, const Tensor& logits, const Tensor& ids,
                   const Tensor& allowed, const Tensor& settings, const Tensor& adjustments) {
  const int64_t count = logits.rows(), width = logits.width(), words = ceil_div(width, 32);
  const bool is_listed = ids.rank == 2, is_masked = !is_listed && allowed.rank == 2;
  require(logits.rank == 2 && width > 0 && tokens.has_shape({count}) &&
              (!is_listed || ids.has_shape_of(logits)) &&
              (!is_masked || allowed.has_shape({count, words})) &&
              settings.has_shape({count, sizeof(Settings) / sizeof(double)}) &&
              adjustments.has_shape({adjustments.rows(), sizeof(Adjustment) / sizeof(float)}),
          "sample_tokens: shapes do not agree");
  const auto* all_settings = reinterpret_cast<const Settings*>(settings.dense<double>());
  const std::span table(reinterpret_cast<const Adjustment*>(adjustments.dense<float>()),
                        adjustments.rows());
  for (const Adjustment& change : table)
    require(is_listed || (change.id >= 0 && change.id < width), "sample_tokens: no such token");
  std::vector<Row> rows(count);
  for (int64_t i = 0; i < count; i++) {
    const Settings& own = all_settings[i];
    require(own.temperature > 0 && own.top_k >= 0 && own.top_k <= INT32_MAX && own.min_p <= 1 &&
                own.min_p >= 0,
            "sample_tokens: a setting is out of range");
    rows[i].draw = read_draw(own);
    rows[i].raw = logits.dense<float>() + i * width;
    rows[i].mask = is_masked ? allowed.dense<int32_t>() + i * words : nullptr;
    for (const int part : {0, 1}) {
      const auto [start, end] = own.spans[part];
      require(0 <= start && start <= end && end <= table.size(), "sample_tokens: no such rows");
      rows[i].adjustments[part] = table.subspan(start, end - start);
    }
    rows[i].result = tokens.dense<int32_t>() + i, *rows[i].result = -1;
  }
  if (!is_listed) return VocabularyDraws(rows, width).run();
  const int32_t* id = ids.dense<int32_t>();
  parallel_for(count, [&](int64_t i) { draw_from_candidates(rows[i], id + i * width, width); });
}
REGISTER_KERNEL(sample_tokens, Gil::kRelease);
