// The types of block: GGUF's, and two of our own for weights with a scale and a zero point.
// ops/formats/blocks.py has their native forms. A group is 32 inputs. Each type has:
//
//   kId, kInputs, kBytes     its number, and the size of a block
//   kScalesAt, kScaleBytes   the run of a block's bytes that holds its scales
//   Codes                    how the product reads and scales its codes
//   code(block, group, i)    one code, from the block as it is stored
//   scales(bytes, group)     a group's Scales for a vector of columns, from those bytes of a chunk
#pragma once
#include <array>

#include "blocks/float16.h"
#include "matmul/product.h"

constexpr int kGroupInputs = 32;
constexpr int kChunkGroups = kChunk / kGroupInputs;

// weight = scale * (level - Offset), where a level is the code itself, or its entry in a table.
enum class Second {
  kNone,
  kAddend,     // the group also has a term that is added to each weight
  kHalfScale,  // its last 16 inputs have a scale of their own
};

template <int Bits, int Offset, Second Kind = Second::kNone, int LevelBits = Bits>
struct CodeFormat {
  static constexpr int kBits = Bits, kOffset = Offset, kLevelBits = LevelBits;
  static constexpr Second kSecond = Kind;
  static constexpr bool kHasTable = LevelBits != Bits;
};
using Table = std::array<int8_t, 16>;

struct Scales {
  Floats first, second;
};

// The scale bytes of a chunk, for a vector of columns. They lie in pairs, [pair][column].
struct ScaleBytes {
  const uint8_t* start;
  int column;

  static constexpr int offset(int at, int column) {
    return (at & ~1) * kPanel + 2 * column + at % 2;
  }
  Words pair(int at) const { return load_halves(start + offset(at, column)); }
  Words byte(int at) const { return at % 2 ? pair(at - 1) >> 8 : pair(at) & 255; }
  Floats float16(int at) const { return load_float16(start + offset(at, column)); }
};

// Byte i holds the codes i and i + 16.
inline int split_nibble(const uint8_t* bytes, int i) { return bytes[i % 16] >> i / 16 * 4 & 15; }

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <int Id, int Bits, bool HasMinimum>
struct SmallBlock {
  static constexpr int kId = Id, kInputs = 32, kScalesAt = 0, kScaleBytes = HasMinimum ? 4 : 2;
  static constexpr int kBytes = kScaleBytes + 4 * Bits;
  using Codes = std::conditional_t<HasMinimum, CodeFormat<Bits, 0, Second::kAddend>,
                                   CodeFormat<Bits, 1 << (Bits - 1)>>;

  static int code(const uint8_t* block, int, int i) {
    const int fifth = Bits == 5 ? load<uint32_t>(block + kScaleBytes) >> i & 1 : 0;
    return split_nibble(block + kBytes - 16, i) | fifth << 4;
  }
  static Scales scales(ScaleBytes bytes, int group) {
    const int at = group * kScaleBytes;
    return {bytes.float16(at), HasMinimum ? bytes.float16(at + 2) : Floats{}};
  }
};
using Q4_0 = SmallBlock<2, 4, false>;

struct Q8_0 : Q4_0 {
  static constexpr int kId = 8, kBytes = 34;
  using Codes = CodeFormat<8, 128>;
  static int code(const uint8_t* block, int, int i) { return block[2 + i] ^ 128; }
};

// Q4_K and Q5_K: each group has a scale and a minimum of 6 bits, in units of two float16.
template <int Id, int Bits>
struct KBlock {
  static constexpr int kId = Id, kInputs = 256, kScalesAt = 0, kScaleBytes = 16;
  static constexpr int kBytes = kScaleBytes + 32 * Bits;
  using Codes = CodeFormat<Bits, 0, Second::kAddend>;

  static int code(const uint8_t* block, int group, int i) {
    const int fifth = Bits == 5 ? block[kScaleBytes + i] >> group & 1 : 0;
    return (block[kBytes - 128 + group / 2 * 32 + i] >> group % 2 * 4 & 15) | fifth << 4;
  }
  static Scales scales(ScaleBytes bytes, int group) {
    const auto six_bits = [&](int which) ALWAYS_INLINE {
      const Words own = bytes.byte(4 + 4 * which + group % 4);
      const Words low = bytes.byte(12 + group % 4) >> 4 * which & 15;
      return to_floats(Ints(group < 4 ? own & 63 : low | own >> 6 << 4));
    };
    return {bytes.float16(0) * six_bits(0), -bytes.float16(2) * six_bits(1)};
  }
};

struct Q6_K {
  static constexpr int kId = 14, kInputs = 256, kBytes = 210, kScalesAt = 192, kScaleBytes = 18;
  using Codes = CodeFormat<6, 32, Second::kHalfScale>;

  static int code(const uint8_t* block, int group, int i) {
    const int low = block[group / 4 * 64 + group % 2 * 32 + i] >> group % 4 / 2 * 4 & 15;
    return low | (block[128 + group / 4 * 32 + i] >> group % 4 * 2 & 3) << 4;
  }
  static Scales scales(ScaleBytes bytes, int group) {
    const Words both = bytes.pair(2 * group);
    const Floats unit = bytes.float16(16);
    return {unit * to_floats(Ints(both << 24) >> 24), unit * to_floats(Ints(both << 16) >> 24)};
  }
};

struct IQ4_NL : Q4_0 {
  static constexpr int kId = 20;
  static constexpr Table kTable = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
  using Codes = CodeFormat<4, 128, Second::kNone, 8>;
};

struct IQ4_XS : IQ4_NL {
  static constexpr int kId = 23, kInputs = 256, kBytes = 136, kScaleBytes = 8;

  static int code(const uint8_t* block, int group, int i) {
    return split_nibble(block + kScaleBytes + 16 * group, i);
  }
  static Scales scales(ScaleBytes bytes, int group) {
    const Words low = bytes.pair(4 + group / 4 * 2) >> group % 4 * 4 & 15;
    const Words high = bytes.pair(2) >> 2 * group & 3;
    return {bytes.float16(0) * to_floats(Ints(low | high << 4) - 32), Floats{}};
  }
};

// The table has twice E2M1's values, so the scale is half the block's power of two.
struct MXFP4 {
  static constexpr int kId = 39, kInputs = 32, kBytes = 17, kScalesAt = 0, kScaleBytes = 1;
  static constexpr Table kTable = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  using Codes = CodeFormat<4, 15, Second::kNone, 5>;

  static int code(const uint8_t* block, int, int i) { return split_nibble(block + 1, i); }
  static Scales scales(ScaleBytes bytes, int group) {
    const Words power = bytes.byte(group);
    return {Floats(power < 2 ? (power + 1) << 21 : (power - 1) << 23), Floats{}};
  }
};

// weight = scale * (code - zero). A block starts with the float32 scale, whose lowest byte is the
// zero point instead.
template <int Bits, int Inputs>
struct ZeroPointBlock {
  static constexpr int kId = 1000 * Bits + Inputs, kInputs = Inputs, kScalesAt = 0, kScaleBytes = 4;
  static constexpr int kBytes = kScaleBytes + Inputs * Bits / 8;
  using Codes = CodeFormat<Bits, Bits == 8 ? 128 : 0, Second::kAddend>;

  static int code(const uint8_t* block, int group, int i) {
    const uint8_t* codes = block + kScaleBytes + group * 4 * Bits;
    return Bits == 8 ? codes[i] : split_nibble(codes, i);
  }
  static Scales scales(ScaleBytes bytes, int group) {
    const int at = group * kGroupInputs / Inputs * kScaleBytes;
    const Floats scale = Floats(bytes.pair(at + 2) << 16 | (bytes.pair(at) & 0xff00));
    return {scale, scale * to_floats(Codes::kOffset - Ints(bytes.byte(at)))};
  }
};

// A type with its lower bits set to half their range, so that a head's scan need not read them.
template <class Whole>
struct UpperBits : Whole {
  static constexpr int kId = 100 + Whole::kId, kLowerBits = Whole::Codes::kBits - 4;
  static constexpr Table kTable = {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15};
  using Codes = CodeFormat<4, 15, Whole::Codes::kSecond, 5>;

  static int code(const uint8_t* block, int group, int i) {
    return Whole::code(block, group, i) >> kLowerBits;
  }
  static Scales scales(ScaleBytes bytes, int group) {
    constexpr float kHalfRange = 1 << (kLowerBits - 1);
    const Scales whole = Whole::scales(bytes, group);
    return {whole.first * kHalfRange, whole.second * kHalfRange};
  }
};

// Calls run.operator()<Type>() for the type of this number. Returns whether there is one.
inline bool with_block_type(int id, const auto& run) {
  return [&]<class... Types>(Types...) {
    return ((Types::kId == id && (run.template operator()<Types>(), true)) || ...);
  }(Q4_0{}, SmallBlock<3, 4, true>{}, SmallBlock<6, 5, false>{}, SmallBlock<7, 5, true>{}, Q8_0{},
         KBlock<12, 4>{}, KBlock<13, 5>{}, Q6_K{}, IQ4_NL{}, IQ4_XS{}, MXFP4{},
         ZeroPointBlock<4, 32>{}, ZeroPointBlock<4, 128>{}, ZeroPointBlock<8, 32>{},
         ZeroPointBlock<8, 128>{}, UpperBits<Q6_K>{}, UpperBits<Q8_0>{});
}
