#include "backend/cpu/kernels/matmul.h"

#include "core/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/matmul.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/decoders-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

// A source presents at most kDepth inputs of a panel to a product, as fp32 or BF16 weights.
template <typename W>
struct PlainSource {
  using Weights = W;
  static constexpr int kDepth = Workspace::kDepth;

  // A single sweep fetches a little ahead of itself. Several fetch the next panel, which is often another thread's.
  static void present(const Product& whole, int panel, int input, Workspace& /*workspace*/, PanelProduct<W>& product) {
    constexpr int kLeadBytes = 8192;
    product.panel = whole.matrix->panel<W>(panel) + input * kPanelWidth;
    product.next =
        product.panel + (takes_one_sweep<W>(whole.tokens) ? kLeadBytes : whole.matrix->panel_bytes()) / sizeof(W);
  }
};

template <typename Decoder, typename W>
struct PackedSource {
  using Weights = W;
  static constexpr int kDepth = Decoder::kDepth;
  static constexpr int kPairBytes = kPanelWidth * Decoder::kBits / 4;

  static HWY_INLINE void put(InputPair pair, int input, int output, W* weights) {
    if constexpr (std::is_same_v<W, float>) {
      store(pair.even, weights + panel_index<W>(input, output));
      store(pair.odd, weights + panel_index<W>(input + 1, output));
    } else {
      const auto words = hn::Or(hn::ShiftRight<16>(hn::BitCast(Words(), pair.even)), hn::BitCast(Words(), pair.odd));
      hn::StoreU(hn::BitCast(Pairs(), words), Pairs(), weights + input * kPanelWidth + 2 * output);
    }
  }

  static void present(const Product& whole, int panel, int input, Workspace& workspace, PanelProduct<W>& product) {
    const Matrix& matrix = *whole.matrix;
    auto* weights = reinterpret_cast<W*>(workspace.panel);
    const uint8_t* codes = matrix.panel<uint8_t>(panel) + input / 2 * kPairBytes;
    for (int i = 0, depth = product.depth; i < depth; i += 2, codes += kPairBytes) {
      HWY_UNROLL(4)
      for (int output = 0; output < kPanelWidth; output += kLanes)
        put(Decoder::pair(codes + output), i, output, weights);
    }
    for (int output = 0; output < kPanelWidth; output += kLanes) {
      store(Decoder::scale(matrix, panel * kPanelWidth + output, input), workspace.scales + output);
    }
    product.panel = weights;
    product.output_scales = workspace.scales;
    product.next = codes;
    product.next_word_bytes = std::max<int>(Decoder::kBits / 2 / sizeof(W), 1);
  }
};

template <typename Source>
void multiply_from(const Product& product, int first_panel, int end_panel, Workspace& workspace) {
  using W = typename Source::Weights;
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
      for (int input = 0; input < inputs; input += Source::kDepth) {
        PanelProduct<W> part{.operands = operands + input,
                             .operand_stride = stride,
                             .depth = std::min(Source::kDepth, inputs - input),
                             .accumulates = product.accumulates || first + input > 0,
                             .out = product.out.from(0, panel * kPanelWidth)};
        Source::present(product, panel, first + input, workspace, part);
        multiply_panel(part, 0, product.tokens);
      }
    }
  }
}

using Kernel = void(const Product&, int, int, Workspace&);

template <typename Decoder>
Kernel* packed_kernel(DType activations) {
  return activations == DType::kFloat32 ? multiply_from<PackedSource<Decoder, float>>
                                        : multiply_from<PackedSource<Decoder, BFloat16>>;
}

Kernel* kernel_for(const Matrix& matrix) {
  switch (matrix.format) {
    case WeightFormat::kFloat32:
      return multiply_from<PlainSource<float>>;
    case WeightFormat::kBFloat16:
      return multiply_from<PlainSource<BFloat16>>;
    case WeightFormat::kFp8Block:
      return packed_kernel<Fp8BlockDecoder>(matrix.activations);
    case WeightFormat::kFp8Channel:
      return packed_kernel<Fp8ChannelDecoder>(matrix.activations);
    case WeightFormat::kInt4:
      return packed_kernel<Int4Decoder>(matrix.activations);
    case WeightFormat::kMxfp4:
      return packed_kernel<Mxfp4Decoder>(matrix.activations);
  }
  broken_invariant("a weight format has no kernel");
}

void multiply(const Product& product, int first_panel, int end_panel, Workspace& workspace) {
  kernel_for (*product.matrix)(product, first_panel, end_panel, workspace);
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
