/* NVML for a machine with the GPUs in $ARCHS and the driver $DRIVER. Built with AS_CUDA, it is a
 * CUDA driver that only says that it was loaded. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef AS_CUDA

__attribute__((constructor)) static void announce(void) {
  puts("libcuda");
  fflush(stdout);
}

#else

static int archs[2];

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = sscanf(getenv("ARCHS"), "%d %d", &archs[0], &archs[1]);
  return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = atoi(getenv("DRIVER"));
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int** gpu) {
  *gpu = &archs[index];
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(const int* gpu, int* major, int* minor) {
  *major = *gpu / 10;
  *minor = *gpu % 10;
  return 0;
}

#endif
