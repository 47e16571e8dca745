/* Multiplies 2 x 3 by 4 x 5, and prints the status and the message. It needs no GPU. */
#include <stdio.h>
#include <torch_kernels/c_api.h>

int main(void) {
  static float never_read[64];
  int64_t a_shape[] = {2, 3}, b_shape[] = {4, 5}, out_shape[] = {2, 5};
  const DLTensor a = {never_read, {kDLCUDA, 0}, 2, {kDLFloat, 32, 1}, a_shape, NULL, 0};
  const DLTensor b = {never_read + 8, {kDLCUDA, 0}, 2, {kDLFloat, 32, 1}, b_shape, NULL, 0};
  const DLTensor out = {never_read + 32, {kDLCUDA, 0}, 2, {kDLFloat, 32, 1}, out_shape, NULL, 0};
  const TkContext context = {0};

  const TkStatus status = tk_gemm(&context, &a, &b, NULL, 1.0, 0.0, &out);
  printf("%s\n%s\n", status == TK_INVALID_ARGUMENT ? "invalid" : "other", tk_last_error());
  return tk_abi_version() != TK_ABI_VERSION;
}
