// The sizes that Hopper's tensor cores and TMA work in. Host code may include it.
#pragma once

namespace tk::sm90 {

constexpr int kWarpThreads = 32;
constexpr int kWarpsPerWarpgroup = 4;
constexpr int kWarpgroupThreads = kWarpsPerWarpgroup * kWarpThreads;
constexpr int kWgmmaRows = 64;
constexpr int kOperandBytes = 2;

// Operands lie in the 128-byte swizzle. It repeats at a period on which its buffers must start.
constexpr int kRowBytes = 128;
constexpr int kSwizzlePeriodBytes = 1024;
constexpr int kBlockBytes = kWgmmaRows * kRowBytes;

// An epilogue moves data in chunks of a warp's 16 rows.
constexpr int kChunkRows = 16;
constexpr int kChunkBytes = kChunkRows * kRowBytes;
constexpr int kChunkColumns = kRowBytes / kOperandBytes;

}  // namespace tk::sm90
