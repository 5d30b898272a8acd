// Clang includes this header for every CUDA file, but CUDA 13 no longer has it. Nothing of the original is needed,
// so this one declares what else clang-tidy lacks to parse the kernels.
#pragma once

// Cooperative groups offers thread block clusters to other compilers than nvcc only on request.
#define _CG_CLUSTER_INTRINSICS_AVAILABLE

template <typename T>
__attribute__((device)) T __ldcg(const T* pointer);
template <typename T>
__attribute__((device)) T __ldcs(const T* pointer);
template <typename T>
__attribute__((device)) void __stwb(T* pointer, T value);
