#include "ops/op.h"

namespace tk {

constexpr OpFamily kRopeOps{};

}  // namespace tk
