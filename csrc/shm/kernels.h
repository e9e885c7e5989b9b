// Copying and reducing, with the best instructions that this processor has.
#pragma once

#include "core/types.h"

namespace pgx::shm {

// The buffers must not overlap, unless they are the same.
void copyBytes(std::byte* to, const std::byte* from, size_t bytes);

// Note [Same bits]: every path combines the sources in their order, accumulates types narrower
// than float32 in float32, and rounds once. So a result does not depend on the algorithm, the
// transport, the processor or the rank that computes it.
struct Reducer {
  Element element;
  Reduction reduction;
  std::span<const std::byte* const> sources;
  const double* factors;  // one for each source; read for PremulSum only
};

// Writes the result to `to`, which may be one of the sources, and to `also` unless that is null.
// No pointer needs any alignment.
void reduce(const Reducer& reducer, std::byte* to, std::byte* also, size_t bytes);

// The two halves of `reduce`. The first starts at `offset`; the second handles the commonest
// reductions, and returns how many bytes it did.
void reducePortable(const Reducer& reducer, std::byte* to, size_t offset, size_t bytes);
size_t reduceAvx2(const Reducer& reducer, std::byte* to, std::byte* also, size_t bytes);
size_t copyAvx2(std::byte* to, const std::byte* from, size_t bytes);

}  // namespace pgx::shm
