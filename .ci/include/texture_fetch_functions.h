// Clang 19 includes this header for every CUDA file, but CUDA 13 no longer has it. Nothing in it is needed.
