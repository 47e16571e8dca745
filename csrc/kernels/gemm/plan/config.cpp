#include "kernels/gemm/plan/config.h"

#include <cstdio>

#include "kernels/common/device.h"
#include "kernels/common/error.h"

namespace tk::gemm {
namespace {

struct Field {
  const char* name;
  int Config::* member;
  int lowest, highest;
};

constexpr Field kFields[] = {
    {"swizzle", &Config::swizzle, 1, 1024},     {"splits", &Config::splits, 1, 64},
    {"remainders", &Config::remainders, 0, 64}, {"prefetch", &Config::prefetch, 0, 256},
    {"realign_a", &Config::realign_a, 0, 1},    {"realign_b", &Config::realign_b, 0, 1},
    {"trim", &Config::trim, 0, kMostTrim},      {"transposed", &Config::transposed, 0, 1}};

std::string tile_name(const Tile& tile) {
  constexpr const char* kKindNames[] = {"cooperative", "pingpong", "skinny"};
  return concat(kKindNames[static_cast<int>(tile.kind)], '_', tile.m, 'x', tile.n, '_',
                tile.stages);
}

int find_tile(const std::string& name) {
  std::string known;
  for (int index = 0; index < kTileCount; ++index) {
    if (tile_name(kTiles[index]) == name) return index;
    known += (index > 0 ? ", " : "") + tile_name(kTiles[index]);
  }
  reject("the tile '", name, "' is not built; these are: ", known);
}

void set_field(Config& config, const std::string& word) {
  char excess = 0;
  if (std::sscanf(word.c_str(), "cluster=%1dx%1d%c", &config.cluster_m, &config.cluster_n,
                  &excess) == 2) {
    for (const int side : {config.cluster_m, config.cluster_n}) {
      if (side != 1 && side != 2) reject("'", word, "' needs sides of 1 or 2");
    }
    return;
  }
  for (const Field& field : kFields) {
    int value = 0;
    if (std::sscanf(word.c_str(), concat(field.name, "=%6d%c").c_str(), &value, &excess) != 1) {
      continue;
    }
    if (value < field.lowest || value > field.highest) {
      reject("'", word, "' needs a value from ", field.lowest, " to ", field.highest);
    }
    config.*field.member = value;
    return;
  }
  reject("'", word, "' is not a setting");
}

}  // namespace

std::string to_string(const Config& config) {
  std::string text =
      concat(tile_name(config.tile()), " cluster=", config.cluster_m, 'x', config.cluster_n);
  for (const Field& field : kFields) {
    if (config.*field.member != field.lowest)
      text += concat(' ', field.name, '=', config.*field.member);
  }
  return text;
}

Config parse_config(std::string_view text) {
  std::istringstream words{std::string(text)};
  std::string word;
  words >> word;
  Config config;
  config.tile_index = find_tile(word);
  while (words >> word) set_field(config, word);
  if (config.tile().kind == Kind::kSkinny &&
      (config.cluster_size() > 1 || config.remainders > 0 || config.splits > kMaxClusterSize)) {
    reject("a skinny tile needs cluster=1x1, remainders=0 and at most ", kMaxClusterSize,
           " splits");
  }
  if (config.trim % kTrimStep != 0) reject("trim needs a multiple of ", kTrimStep);
  return config;
}

}  // namespace tk::gemm
