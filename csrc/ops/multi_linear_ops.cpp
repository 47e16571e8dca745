#include "ops/op.h"

namespace tk {

constexpr OpFamily kMultiLinearOps{};

}  // namespace tk
