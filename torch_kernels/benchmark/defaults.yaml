# The settings of `python -m torch_kernels bench`. A file given with --config overrides them key by key.
benchmark:
  rounds: 9 # turns that each variant takes; the median counts
  round_ms: 25 # the length of a turn
  seed: 0 # of the random inputs

# With no GPU, cpu_dtype and cpu_shapes take the place of dtype and shapes.
modules:
  gemm: # M, N, K
    dtype: bfloat16
    shapes: [[16, 4096, 4096], [1024, 1024, 1024], [4096, 4096, 4096], [16384, 3072, 768]]
    cpu_dtype: float32
    cpu_shapes: [[8, 1024, 1024], [256, 256, 256]]
    backends: [cutlass, triton, cutile]
  linear: # M, N, K; with a bias
    dtype: bfloat16
    shapes: [[128, 4096, 4096], [16384, 3072, 768]]
    cpu_dtype: float32
    cpu_shapes: [[256, 512, 128]]
    activation: gelu # or gelu_tanh, relu, silu, quick_gelu, squared_relu, none
  gelu: # any number of sizes
    dtype: bfloat16
    shapes: [[4096, 1024], [65536, 1024]]
    cpu_dtype: float32
    cpu_shapes: [[1024, 1024]]
  flash_attention: # batch, heads, sequence, head size
    dtype: bfloat16
    shapes: [[32, 12, 512, 64], [4, 16, 4096, 128]]
    cpu_dtype: float32
    cpu_shapes: [[1, 4, 256, 64]]
    causal: false
    backward: false # true times the forward and backward passes together
