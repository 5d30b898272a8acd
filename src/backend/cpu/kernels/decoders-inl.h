// The packed weight formats. A decoder turns codes into numbers that BF16 holds exactly, and leaves the scales for the
// product to apply to its sums, so no weight is rounded again. Highway compiles them once for each target.
//
//   kDepth                              how many inputs share their scales
//   pair(codes)                         two consecutive inputs of kLanes outputs
//   scale(matrix, output, input)        the scales of kLanes outputs
#if defined(HEADRACE_CPU_DECODERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_CPU_DECODERS_INL_H
#undef HEADRACE_CPU_DECODERS_INL_H
#else
#define HEADRACE_CPU_DECODERS_INL_H
#endif

#include "backend/cpu/kernels/matmul.h"
#include "backend/cpu/kernels/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

using Shorts = hn::Rebind<int16_t, Floats>;

struct InputPair {
  Vector even, odd;

  // As a panel of BF16 keeps them.
  HWY_INLINE Vector words() const {
    return hn::Or(hn::BitCast(Floats(), hn::ShiftRight<16>(hn::BitCast(Words(), even))), odd);
  }
};

HWY_INLINE hn::Vec<Shorts> load_signed(const uint8_t* codes) {
  return hn::PromoteTo(Shorts(), hn::LoadU(hn::Rebind<int8_t, Floats>(), reinterpret_cast<const int8_t*>(codes)));
}

HWY_INLINE hn::Vec<Words> load_unsigned(const uint8_t* codes) {
  return hn::PromoteTo(Words(), hn::LoadU(hn::Rebind<uint8_t, Floats>(), codes));
}

// A narrow float whose fields are shifted into those of an fp16 keeps its value but for a power of two, subnormal or
// not.
HWY_INLINE Vector from_fp16_fields(hn::Vec<Shorts> shifted, uint16_t fields) {
  const auto bits = hn::And(shifted, hn::Set(Shorts(), static_cast<int16_t>(fields)));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<Float16, Floats>(), bits));
}

struct E4m3Codes {
  static constexpr int kBits = 8;
  static constexpr float kUnit = 0x1p8F;  // What `pair` leaves for the scale to make up.

  static HWY_INLINE Vector widen(const uint8_t* codes) {
    return from_fp16_fields(hn::ShiftLeft<7>(load_signed(codes)), 0xBF80);
  }
  static HWY_INLINE InputPair pair(const uint8_t* codes) { return {widen(codes), widen(codes + kStripWidth)}; }
};

struct Fp8BlockDecoder : E4m3Codes {
  static constexpr int kDepth = kScaleBlock;

  static HWY_INLINE Vector scale(const Matrix& matrix, int output, int input) {
    return splat(kUnit * matrix.block_scale(output, input));
  }
};

struct Fp8ChannelDecoder : E4m3Codes {
  static constexpr int kDepth = kScaleBlock;  // Any depth would do, and this one stays in the first-level cache.

  static HWY_INLINE Vector scale(const Matrix& matrix, int output, int /*input*/) {
    return hn::Mul(splat(kUnit), load(&matrix.channel_scale(output)));
  }
};

struct Int4Decoder {
  static constexpr int kBits = 4;
  static constexpr int kDepth = kScaleGroup;

  static HWY_INLINE Vector widen(hn::Vec<Words> nibbles) {
    return hn::Sub(hn::ConvertTo(Floats(), hn::BitCast(hn::RebindToSigned<Floats>(), nibbles)), splat(8));
  }
  static HWY_INLINE InputPair pair(const uint8_t* codes) {
    const auto bytes = load_unsigned(codes);
    return {widen(hn::And(bytes, hn::Set(Words(), 15))), widen(hn::ShiftRight<4>(bytes))};
  }
  static HWY_INLINE Vector scale(const Matrix& matrix, int output, int input) {
    return load(&matrix.group_scale<BFloat16>(output, input));
  }
};

struct Mxfp4Decoder {
  static constexpr int kBits = 4;
  static constexpr int kDepth = kScaleGroup;

  static HWY_INLINE Vector widen(hn::Vec<Shorts> top_nibbles) {
    return hn::Mul(from_fp16_fields(hn::ShiftRight<3>(top_nibbles), 0x8E00), splat(0x1p14F));
  }
  static HWY_INLINE InputPair pair(const uint8_t* codes) {
    const auto bytes = load_signed(codes);
    return {widen(hn::ShiftLeft<12>(bytes)), widen(hn::ShiftLeft<8>(bytes))};
  }
  // The exponents 0 and 255 need a bit of the fraction, to be 2^-127 and NaN.
  static HWY_INLINE Vector scale(const Matrix& matrix, int output, int input) {
    const auto exponents = load_unsigned(&matrix.group_scale<uint8_t>(output, input));
    const auto is_extreme = hn::Or(hn::Eq(exponents, hn::Zero(Words())), hn::Eq(exponents, hn::Set(Words(), 255)));
    const auto fraction = hn::IfThenElseZero(is_extreme, hn::Set(Words(), 1 << 22));
    return hn::BitCast(Floats(), hn::Or(hn::ShiftLeft<23>(exponents), fraction));
  }
};

// Weights that a tile decodes in its registers, and multiplies by operands of type T.
template <typename Decoder, typename T>
struct Code;

template <typename Decoder, typename T>
struct Reader<Code<Decoder, T>> {
  using Operand = T;
  static constexpr int kInputs = 2;
  static constexpr int kBytes = kInputs * Decoder::kBits / 8;

  static HWY_INLINE Vector read(const std::byte* step, int output, int input) {
    const InputPair pair = Decoder::pair(reinterpret_cast<const uint8_t*>(step) + output);
    if constexpr (std::is_same_v<T, BFloat16>) return pair.words();
    return input == 0 ? pair.even : pair.odd;
  }
};

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
