// A model and its drafter as they are on the device. blocks/model.h and blocks/drafter.h say what the parts mean.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backend/cuda/drafter/seats.h"
#include "backend/cuda/layers.h"
#include "backend/cuda/ranks/sharing.h"
#include "backend/cuda/residual_mix.h"
#include "backend/cuda/weights/weight_store.h"
#include "blocks/cache_layout.h"
#include "blocks/model.h"

namespace headrace::cuda {

// The way from tokens to logits.
struct Network {
  Matrix embedding;
  std::vector<Layer> layers;
  Norm final_norm;
  Matrix head;         // This member's rows.
  int vocabulary = 0;  // The whole head's rows, without padding.

  Norm norm_before(size_t layer) const { return layer < layers.size() ? layers[layer].norm : final_norm; }
};

struct DeviceFeatures {
  struct Tap {
    size_t site = 0;
    Norm norm;  // May have no weight.
  };

  std::vector<Tap> taps;
  bool taps_mixes = false;
  std::optional<Norm> joint_norm;
  std::optional<Matrix> fuse;
};

struct DeviceChain {
  Norm embedding_norm, feature_norm;
  std::optional<Matrix> join;
  bool starts_from_normed_feature = false;
  bool feeds_back_normed = false;
};

struct DeviceBlock {
  struct Markov {
    Matrix embed, project;
    std::optional<Matrix> gate;
    const float* gate_bias = nullptr;
  };

  Norm context_norm;
  BlockShape shape;
  std::optional<Markov> markov;
  ConfidenceHead confidence;
};

struct DeviceDrafter {
  DeviceFeatures features;
  Network network;  // Its layers are attention blocks and MLPs in turn.
  std::variant<DeviceChain, DeviceBlock> body;
  const Token* head_tokens = nullptr;
  int max_drafts = 0;
  StepLimits limits;  // Of its passes.
};

struct DeviceModel {
  int hidden = 0;
  Sharing sharing;
  Network target;
  std::vector<MixSite> mixes;  // None, or one before each of the target's layers and one before its head.
  std::optional<DeviceDrafter> drafter;
};

// Places every weight in `store`, and ties the mixers to `memory`. Throws a SetupError for a block that the kernels
// cannot run.
DeviceModel place_model(const Model& model, const CacheLayout& layout, const MixerMemory& memory, WeightStore& store);

}  // namespace headrace::cuda
