#include "ops/op.h"

namespace tk {

constexpr OpFamily kNormOps{};

}  // namespace tk
