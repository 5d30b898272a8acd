#include "backend/cpu/kernels/matmul.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/matmul.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

template <typename W>
struct Decoded {
  const W* weights;
  float scale;
  const void* next;  // The stored weights that follow.
};

// A decoder presents at most kDepth inputs of a panel as fp32 or BF16 weights with one scale.
template <typename W>
struct PlainDecoder {
  using Weights = W;
  static constexpr int kDepth = Workspace::kDepth;

  static Decoded<W> decode(const Matrix& matrix, int panel, int input, int /*depth*/, W* /*buffer*/) {
    return {matrix.panel<W>(panel) + input * kPanelWidth, 1, matrix.panel<W>(panel + 1) + input * kPanelWidth};
  }
};

struct Fp8Decoder {
  using Weights = BFloat16;
  static constexpr int kDepth = kScaleBlock;

  // Shifted into the fields of an fp16, an E4M3 number is 2^-8 of its value, subnormal or not.
  static HWY_INLINE hn::Vec<Words> widen(const int8_t* codes) {
    const hn::Rebind<int16_t, Floats> shorts;
    const auto shifted = hn::ShiftLeft<7>(hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<int8_t, Floats>(), codes)));
    const auto halves = hn::BitCast(hn::Rebind<Float16, Floats>(), hn::AndNot(hn::Set(shorts, 0x4000), shifted));
    return hn::BitCast(Words(), hn::PromoteTo(Floats(), halves));
  }

  static Decoded<BFloat16> decode(const Matrix& matrix, int panel, int input, int depth, BFloat16* buffer) {
    const int8_t* codes = matrix.panel<int8_t>(panel) + input * kPanelWidth;
    for (int pair = 0; pair < depth * kPanelWidth; pair += 2 * kPanelWidth) {
      HWY_UNROLL(4)
      for (int output = 0; output < kPanelWidth; output += kLanes) {
        const int8_t* even = codes + pair + output;
        const auto words = hn::Or(hn::ShiftRight<16>(widen(even)), widen(even + kPanelWidth));
        hn::StoreU(hn::BitCast(Pairs(), words), Pairs(), buffer + pair + 2 * output);
      }
    }
    const int block_row = panel * kPanelWidth / kScaleBlock;
    return {buffer, 256 * matrix.scales[block_row * matrix.scale_columns() + input / kScaleBlock],
            codes + depth * kPanelWidth};
  }
};

template <typename Decoder>
void multiply_decoded(const Product& product, int first_panel, int end_panel, Workspace& workspace) {
  using W = typename Decoder::Weights;
  const Matrix& matrix = *product.matrix;
  auto* operands = reinterpret_cast<Operand<W>*>(workspace.operands);
  for (int first = 0; first < matrix.inputs; first += Workspace::kDepth) {
    const int inputs = std::min(Workspace::kDepth, matrix.inputs - first);
    const int stride = operand_stride(inputs);
    for (int token = 0; token < product.tokens; ++token) {
      to_operands(product.in[product.gather ? product.gather[token] : token] + first, inputs,
                  operands + token * stride);
    }
    for (int panel = first_panel; panel < end_panel; ++panel) {
      for (int input = 0; input < inputs; input += Decoder::kDepth) {
        const int depth = std::min(Decoder::kDepth, inputs - input);
        const auto decoded =
            Decoder::decode(matrix, panel, first + input, depth, reinterpret_cast<W*>(workspace.panel));
        multiply_panel<W>({.operands = operands + input,
                           .operand_stride = stride,
                           .panel = decoded.weights,
                           .depth = depth,
                           .scale = decoded.scale,
                           .accumulates = product.accumulates || first + input > 0,
                           .out = product.out.from(0, panel * kPanelWidth),
                           .next = decoded.next,
                           .next_word_bytes = size_of(matrix.format) == 1 ? 2 : 4},
                          0, product.tokens);
      }
    }
  }
}

void multiply(const Product& product, int first_panel, int end_panel, Workspace& workspace) {
  switch (product.matrix->format) {
    case WeightFormat::kFloat32:
      return multiply_decoded<PlainDecoder<float>>(product, first_panel, end_panel, workspace);
    case WeightFormat::kBFloat16:
      return multiply_decoded<PlainDecoder<BFloat16>>(product, first_panel, end_panel, workspace);
    case WeightFormat::kFp8Block:
      return multiply_decoded<Fp8Decoder>(product, first_panel, end_panel, workspace);
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(multiply);

void multiply(const Product& product, int first_panel, int end_panel, Workspace& workspace) {
  HWY_DYNAMIC_DISPATCH(multiply)(product, first_panel, end_panel, workspace);
}

}  // namespace headrace::cpu
#endif
