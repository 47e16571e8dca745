// The op table, and the handles by which the C API knows its rows.
#pragma once

#include "ops/core/op.h"

namespace tk {

// Raises unless `handle` is the table's.
const Op& row_of(const TkOp* handle);

}  // namespace tk
