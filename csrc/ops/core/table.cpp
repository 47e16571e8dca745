#include "ops/core/table.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/common/error.h"

namespace tk {
namespace {

// A row, with a handle for each number of parameters that a caller may give.
struct Entry {
  explicit Entry(const Op& op)
      : row(&op), parameters(op.parameters, op.parameters + op.parameter_count) {
    const Parameter* end = op.parameters + op.parameter_count;
    released = std::find_if(op.parameters, end, [](auto& each) { return each.is_appended; }) -
               op.parameters;
    required = op.parameter_count;
    while (required > 0 && op.parameters[required - 1].has_default) --required;
    for (int count = 0; count <= op.parameter_count; ++count) {
      handles.push_back({op.name, parameters.data(), count, op.output_count});
    }
  }

  const Op* row;
  std::vector<TkParameter> parameters;
  std::vector<TkOp> handles;
  int required, released;
};

// By name, so that the order is not the linker's. It is never destroyed, since a runtime may call
// an op while the process exits.
std::vector<Entry>& table() {
  static auto& entries = *new std::vector<Entry>;
  return entries;
}

const Entry* entry_of(const TkOp* handle) {
  const auto holds_it = [&](const Entry& entry) {
    const std::less_equal<const TkOp*> is_at_most;
    return is_at_most(&entry.handles.front(), handle) && is_at_most(handle, &entry.handles.back());
  };
  // A run asks for the row that its plan just did.
  thread_local size_t last = 0;
  const std::vector<Entry>& entries = table();
  if (holds_it(entries[last])) return &entries[last];
  const auto found = std::find_if(entries.begin(), entries.end(), holds_it);
  if (found == entries.end()) return nullptr;
  last = found - entries.begin();
  return &*found;
}

}  // namespace

void Registration::add(const Op& row) {
  if (row.output_count > TK_MAX_OUTPUTS) reject(row.name, " has too many outputs");
  const auto is_later = [&](const Entry& other) {
    return std::strcmp(other.row->name, row.name) > 0;
  };
  table().emplace(std::find_if(table().begin(), table().end(), is_later), row);
}

const Op& row_of(const TkOp* handle) {
  if (const Entry* entry = entry_of(handle)) return *entry->row;
  reject("needs an op from tk_op_at or tk_find_op");
}

}  // namespace tk

int32_t tk_op_count(void) { return tk::table().size(); }

const TkOp* tk_op_at(int32_t index) {
  if (index < 0 || index >= tk_op_count()) return nullptr;
  const tk::Entry& entry = tk::table()[index];
  return &entry.handles[entry.released];
}

const TkOp* tk_find_op(const char* name) {
  for (const tk::Entry& entry : tk::table()) {
    if (name != nullptr && std::strcmp(entry.row->name, name) == 0) {
      return &entry.handles[entry.released];
    }
  }
  return nullptr;
}

const TkOp* tk_op_with_parameters(const TkOp* op, int32_t count) {
  const tk::Entry* entry = tk::entry_of(op);
  if (entry == nullptr) return nullptr;
  if (count == TK_ALL_PARAMETERS) return &entry->handles.back();
  const bool is_valid = count >= entry->required && count <= entry->row->parameter_count;
  return is_valid ? &entry->handles[count] : nullptr;
}
