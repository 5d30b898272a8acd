// RoPE: pairs of channels turn by an angle that grows with the position.
#pragma once

#include <numbers>

#include "backend/cuda/attention/rows.cuh"

namespace headrace::cuda::attention {

struct Rotation {
  float cosine;
  float sine;

  // Whole turns are removed in double precision, as fp32 would lose the angle's last digits.
  __device__ static Rotation at(int position, float frequency) {
    const double turns = position * static_cast<double>(frequency) * (std::numbers::inv_pi / 2);
    Rotation rotation;
    sincospif(2 * static_cast<float>(turns - rint(turns)), &rotation.sine, &rotation.cosine);
    return rotation;
  }

  __device__ void apply(float& x, float& y) const {
    const float turned_x = x * cosine - y * sine;
    y = y * cosine + x * sine;
    x = turned_x;
  }
};

// Turns value i of both pieces by rotations[i].
__device__ inline void rotate(Floats (&pieces)[2], const Rotation* rotations) {
#pragma unroll
  for (int i = 0; i < kPieceValues; ++i) rotations[i].apply(pieces[0].values[i], pieces[1].values[i]);
}

}  // namespace headrace::cuda::attention
