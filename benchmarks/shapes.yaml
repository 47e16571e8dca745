# M x N x K of F.linear: M tokens, and a weight of N outputs by K inputs.
model:
  - [16384, 768, 768]
  - [16384, 2304, 768]
  - [16384, 3072, 768]
  - [16384, 768, 3072]
  - [8192, 14336, 4096]
  - [8192, 4096, 14336]
square:
  - [1024, 1024, 1024]
  - [2048, 2048, 2048]
  - [4096, 4096, 4096]
  - [8192, 8192, 8192]
odd:
  - [8192, 50257, 768]
  - [4095, 4097, 4099]
decode:
  - [1, 4096, 4096]
  - [16, 4096, 4096]
  - [16, 14336, 4096]
  - [64, 4096, 14336]
  - [16, 2048, 2048]
  - [128, 4096, 4096]
linear_gelu:
  - [16384, 3072, 768]

# Batch, heads, sequence, head size.
attention:
  - [32, 12, 512, 64]
  - [4, 32, 4096, 64]
  - [4, 16, 4096, 128]
  - [1, 16, 16384, 128]
attention_padded:
  - [32, 12, 512, 64]
  - [8, 16, 4096, 128]
attention_memory:
  - [1, 16, 4096, 128]
  - [1, 16, 65536, 128]
# Batch, cached tokens, heads of q, heads of k, head size.
attention_decode:
  - [8, 8192, 32, 8, 128]

# Tokens, width, hidden width.
gelu_mlp:
  - [16384, 768, 3072]
swiglu_mlp:
  - [8192, 2048, 8192]
# Tokens, width, and the outputs of Q, K and V.
qkv:
  - [8192, 2048, 2048, 512, 512]
qkv_decode:
  - [16, 2048, 2048, 512, 512]
# Rows, width.
norm:
  - [65536, 768]
  - [16384, 4096]
# Batch, sequence, heads of q, heads of k, head size.
rope:
  - [4, 2048, 32, 8, 64]
  - [4, 2048, 32, 8, 128]
# Tokens, width, vocabulary.
loss:
  - [8192, 2048, 128256]
  - [16384, 768, 50257]
