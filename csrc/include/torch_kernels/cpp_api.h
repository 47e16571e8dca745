// The whole C++ API of torch_kernels. Each of these headers also stands alone.
#pragma once

#include <torch_kernels/benchmark.h>
#include <torch_kernels/error.h>
#include <torch_kernels/launch.h>
#include <torch_kernels/verify.h>
