// A call as the logbook has it. The arguments have not been checked, and need not be valid.
#pragma once

#include "core/backend.h"

namespace pgx::round_robin {

inline void count(std::nullptr_t, uint64_t&, Signature&) {}

inline void count(const at::Tensor& tensor, uint64_t& bytes, Signature& signature) {
  if (tensor.defined()) {
    bytes += bytesIn(tensor);
    signature.dtype = static_cast<int8_t>(tensor.scalar_type());
  }
}

template <typename Item>
void count(const std::vector<Item>& list, uint64_t& bytes, Signature& signature) {
  for (const Item& item : list) {
    count(item, bytes, signature);
  }
}

template <typename Written, typename Read>
Logbook::Entry entryOf(Kind kind, const Written& written, const Read& read) {
  Logbook::Entry entry{.signature = {kind}};
  count(written, entry.outputBytes, entry.signature);
  count(read, entry.inputBytes, entry.signature);
  return entry;
}

template <typename Written, typename Read, typename Opts>
Logbook::Entry entryOf(Kind kind, const Written& written, const Read& read, const Opts& opts) {
  Logbook::Entry entry = entryOf(kind, written, read);
  if constexpr (requires { opts.reduceOp; }) {
    entry.signature.reduction = reductionOf(opts.reduceOp.op_);
  }
  if constexpr (requires { opts.rootRank; }) {
    entry.signature.root = static_cast<int32_t>(opts.rootRank);
  }
  return entry;
}

}  // namespace pgx::round_robin
