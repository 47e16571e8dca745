#include "ops/op.h"

namespace tk {

constexpr OpFamily kLossOps{};

}  // namespace tk
