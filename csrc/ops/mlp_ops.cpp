#include "ops/op.h"

namespace tk {

constexpr OpFamily kMlpOps{};

}  // namespace tk
