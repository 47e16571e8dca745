"""OpenCL and ROCm, for which TVM's wheel has no runtime: we launch their kernels ourselves."""
