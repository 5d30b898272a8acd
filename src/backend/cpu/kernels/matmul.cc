#include "backend/cpu/kernels/matmul.h"

#include "core/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/matmul.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/decoders-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

// A panel, from an input on.
struct Place {
  int panel, input;
};

template <typename W>
Strips strips_at(const Matrix& matrix, Place place) {
  return {matrix.strip_of(place.panel * kPanelWidth, place.input), matrix.strip_bytes(),
          kStripWidth * Reader<W>::kBytes};
}

// What a single sweep fetches: a little ahead of itself.
Strips just_ahead(Strips strips) {
  constexpr int kLeadBytes = 512;
  strips.first += kLeadBytes;
  return strips;
}

// A source presents at most kDepth inputs of a panel to a product of at most kRows tokens.
template <typename W>
struct PlainSource {
  using Weights = W;
  static constexpr int kDepth = Workspace::kDepth;
  static constexpr int kRows = Workspace::kRows;

  static void present(const Product& whole, Place place, Place next, Workspace& /*workspace*/,
                      PanelProduct<W>& product) {
    product.panel = strips_at<W>(*whole.matrix, place);
    product.next = takes_one_sweep<W>(whole.tokens) ? just_ahead(product.panel) : strips_at<W>(*whole.matrix, next);
  }
};

// Presents a packed format's codes as they are, for so few tokens that storing the weights would cost more than
// multiplying by them.
template <typename Decoder, typename T>
struct CodeSource {
  using Weights = Code<Decoder, T>;
  static constexpr int kDepth = Decoder::kDepth;
  static constexpr int kRows = 3;

  static void present(const Product& whole, Place place, Place /*next*/, Workspace& workspace,
                      PanelProduct<Weights>& product) {
    for (int output = 0; output < kPanelWidth; output += kLanes) {
      store(Decoder::scale(*whole.matrix, place.panel * kPanelWidth + output, place.input), workspace.scales + output);
    }
    product.output_scales = workspace.scales;
    product.panel = strips_at<Weights>(*whole.matrix, place);
    product.next = just_ahead(product.panel);
  }
};

// Decodes them once for all tiles, to fp32 or BF16 weights. The sums have the same bits.
template <typename Decoder, typename W>
struct DecodedSource {
  using Weights = W;
  using Codes = Code<Decoder, Operand<W>>;
  static constexpr int kDepth = Decoder::kDepth;
  static constexpr int kRows = Workspace::kRows;

  static HWY_INLINE void put(InputPair pair, W* weights) {
    if constexpr (std::is_same_v<W, float>) {
      store(pair.even, weights);
      store(pair.odd, weights + kStripWidth);
    } else {
      store(pair.words(), reinterpret_cast<float*>(weights));
    }
  }

  static void present(const Product& whole, Place place, Place next, Workspace& workspace, PanelProduct<W>& product) {
    PanelProduct<Codes> coded{};
    CodeSource<Decoder, Operand<W>>::present(whole, place, next, workspace, coded);
    const Strips from = coded.panel;
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto* codes = reinterpret_cast<const uint8_t*>(from.first + strip * from.distance);
      W* weights = reinterpret_cast<W*>(workspace.panel) + strip * kStripWidth * kDepth;
      for (int input = 0, depth = product.depth; input < depth; input += 2, codes += from.step_bytes) {
        HWY_UNROLL(4)
        for (int output = 0; output < kStripWidth; output += kLanes) {
          put(Decoder::pair(codes + output), weights + input * kStripWidth + panel_index<W>(0, output));
        }
      }
    }
    product.panel = {reinterpret_cast<const std::byte*>(workspace.panel), sizeof(W) * kStripWidth * kDepth,
                     kStripWidth * Reader<W>::kBytes};
    product.output_scales = coded.output_scales;
    product.next = strips_at<Codes>(*whole.matrix, next);
    product.next.step_bytes = from.step_bytes * Reader<W>::kInputs / 2;
  }
};

template <typename T>
struct Operands {
  const T* data;
  int64_t stride;
};

// The tokens' inputs [first, first + count), which are read where they lie unless they need gathering, rounding or
// padding.
template <typename T>
Operands<T> operands_of(const Product& product, int first, int count, Workspace& workspace) {
  if constexpr (std::is_same_v<T, float>) {
    if (product.gather == nullptr && count % 2 == 0) return {product.in[0] + first, product.in.stride};
  }
  auto* operands = reinterpret_cast<T*>(workspace.operands);
  const int stride = operand_stride(count);
  for (int token = 0; token < product.tokens; ++token) {
    to_operands(product.in[product.gather ? product.gather[token] : token] + first, count, operands + token * stride);
  }
  return {operands, stride};
}

template <typename Source>
void multiply_from(const Product& product, int first_panel, int end_panel, Workspace& workspace) {
  using W = typename Source::Weights;
  const Matrix& matrix = *product.matrix;
  for (int first = 0; first < matrix.inputs; first += Workspace::kDepth) {
    const int inputs = std::min(Workspace::kDepth, matrix.inputs - first);
    const auto operands = operands_of<Operand<W>>(product, first, inputs, workspace);
    for (int panel = first_panel; panel < end_panel; ++panel) {
      Place next_panel{panel + 1, first};
      if (panel + 1 == end_panel && first + inputs < matrix.inputs) next_panel = {first_panel, first + inputs};
      for (int input = 0; input < inputs; input += Source::kDepth) {
        PanelProduct<W> part{.operands = operands.data + input,
                             .operand_stride = operands.stride,
                             .depth = std::min(Source::kDepth, inputs - input),
                             .accumulates = product.accumulates || first + input > 0,
                             .out = product.out.from(0, panel * kPanelWidth)};
        const Place next = input + part.depth < inputs ? Place{panel, first + input + part.depth} : next_panel;
        Source::present(product, {panel, first + input}, next, workspace, part);
        multiply_panel<W, Source::kRows>(part, 0, product.tokens);
      }
    }
  }
}

using Kernel = void(const Product&, int, int, Workspace&);

template <typename Decoder, typename W>
Kernel* packed_kernel_as(int tokens) {
  using Codes = CodeSource<Decoder, Operand<W>>;
  return tokens <= Codes::kRows ? multiply_from<Codes> : multiply_from<DecodedSource<Decoder, W>>;
}

template <typename Decoder>
Kernel* packed_kernel(const Product& product) {
  return product.matrix->activations == DType::kFloat32 ? packed_kernel_as<Decoder, float>(product.tokens)
                                                        : packed_kernel_as<Decoder, BFloat16>(product.tokens);
}

Kernel* kernel_for(const Product& product) {
  switch (product.matrix->format) {
    case WeightFormat::kFloat32:
      return multiply_from<PlainSource<float>>;
    case WeightFormat::kBFloat16:
      return multiply_from<PlainSource<BFloat16>>;
    case WeightFormat::kFp8Block:
      return packed_kernel<Fp8BlockDecoder>(product);
    case WeightFormat::kFp8Channel:
      return packed_kernel<Fp8ChannelDecoder>(product);
    case WeightFormat::kInt4:
      return packed_kernel<Int4Decoder>(product);
    case WeightFormat::kMxfp4:
      return packed_kernel<Mxfp4Decoder>(product);
  }
  broken_invariant("a weight format has no kernel");
}

void multiply(const Product& product, int first_panel, int end_panel, Workspace& workspace) {
  kernel_for(product)(product, first_panel, end_panel, workspace);
}

// In squares of four rows and words, which every target can shuffle within a vector's 128-bit block.
void interleave(Rows rows, int words, float* strip) {
  const hn::FixedTag<float, 4> four;
  int word = 0;
  for (; word + 4 <= words; word += 4) {
    HWY_UNROLL(4)
    for (int row = 0; row < kStripWidth; row += 4) {
      const auto at = [&](int i) HWY_ATTR { return hn::LoadU(four, rows[row + i] + word); };
      const auto put = [&](auto a, auto b, int i) HWY_ATTR {
        hn::StoreU(hn::InterleaveLower(four, a, b), four, strip + (word + i) * kStripWidth + row);
        hn::StoreU(hn::InterleaveUpper(four, a, b), four, strip + (word + i + 1) * kStripWidth + row);
      };
      put(hn::InterleaveLower(four, at(0), at(2)), hn::InterleaveLower(four, at(1), at(3)), 0);
      put(hn::InterleaveUpper(four, at(0), at(2)), hn::InterleaveUpper(four, at(1), at(3)), 2);
    }
  }
  for (int i = word * kStripWidth; i < words * kStripWidth; ++i) {
    hwy::CopyBytes<sizeof(float)>(rows[i % kStripWidth] + i / kStripWidth, strip + i);
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(multiply);
HWY_EXPORT(interleave);

void multiply(const Product& product, int first_panel, int end_panel, Workspace& workspace) {
  HWY_DYNAMIC_DISPATCH(multiply)(product, first_panel, end_panel, workspace);
}

void interleave(Rows rows, int words, float* strip) { HWY_DYNAMIC_DISPATCH(interleave)(rows, words, strip); }

}  // namespace headrace::cpu
#endif
