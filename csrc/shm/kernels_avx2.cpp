// Copies and floating-point sums with AVX2 and F16C, one cache line at a time.
//
// These loops wait for memory or for another core's cache, not for arithmetic. So they prefetch,
// which makes them faster than memcpy here, and wider vectors would gain nothing.
#if defined(__x86_64__)

#include <immintrin.h>

#include "shm/kernels.h"

// An attribute, not a compiler flag: shared inline functions must stay free of these instructions.
#define PGX_AVX2 __attribute__((target("avx2,f16c,prfchw")))

namespace pgx::shm {
namespace {

constexpr size_t kAhead = 16 * kCacheLine;

PGX_AVX2 __m256i load256(const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

PGX_AVX2 void store256(std::byte* to, __m256i value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), value);
}

// Each format widens 32 bytes into kVectors vectors, and narrows them again.
struct Float32 {
  using Scalar = float;
  using Vector = __m256;
  static constexpr int kVectors = 1;
  PGX_AVX2 static void widen(__m256i bits, Vector* out) { out[0] = _mm256_castsi256_ps(bits); }
  PGX_AVX2 static __m256i narrow(const Vector* in) { return _mm256_castps_si256(in[0]); }
};

struct Float64 {
  using Scalar = double;
  using Vector = __m256d;
  static constexpr int kVectors = 1;
  PGX_AVX2 static void widen(__m256i bits, Vector* out) { out[0] = _mm256_castsi256_pd(bits); }
  PGX_AVX2 static __m256i narrow(const Vector* in) { return _mm256_castpd_si256(in[0]); }
};

struct Float16 {
  using Scalar = float;
  using Vector = __m256;
  static constexpr int kVectors = 2;
  PGX_AVX2 static void widen(__m256i bits, Vector* out) {
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(bits));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1));
  }
  PGX_AVX2 static __m256i narrow(const Vector* in) {
    return _mm256_set_m128i(_mm256_cvtps_ph(in[1], _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(in[0], _MM_FROUND_TO_NEAREST_INT));
  }
};

// A bfloat16 is the upper half of a float32. One vector takes the even elements and one the odd
// ones, which needs no shuffle.
struct BFloat16 {
  using Scalar = float;
  using Vector = __m256;
  static constexpr int kVectors = 2;
  PGX_AVX2 static void widen(__m256i bits, Vector* out) {
    out[0] = _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16));
    out[1] = _mm256_castsi256_ps(_mm256_and_si256(bits, _mm256_set1_epi32(~0xffff)));
  }
  PGX_AVX2 static __m256i narrow(const Vector* in) {
    return _mm256_blend_epi16(_mm256_srli_epi32(toNearestEven(in[0]), 16), toNearestEven(in[1]),
                              0xaa);
  }
  // A NaN survives: it came from a bfloat16 or is the default one, so its lower half is zero.
  PGX_AVX2 static __m256i toNearestEven(Vector value) {
    const __m256i bits = _mm256_castps_si256(value);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff));
  }
};

template <typename Format, Reduction reduction>
PGX_AVX2 inline void loadLine(const std::byte* from, const double* factor,
                              typename Format::Vector* out) {
  __builtin_prefetch(from + kAhead);
  Format::widen(load256(from), out);
  Format::widen(load256(from + 32), out + Format::kVectors);
  if constexpr (reduction == Reduction::PremulSum) {
    for (int v = 0; v < 2 * Format::kVectors; ++v) {
      out[v] *= static_cast<typename Format::Scalar>(*factor);
    }
  }
}

// `kCount` is the number of sources, or zero for any number.
template <typename Format, Reduction reduction, size_t kCount>
PGX_AVX2 void sum(const Reducer& reducer, std::byte* to, std::byte* also, size_t bytes) {
  constexpr int kVectors = 2 * Format::kVectors;
  const size_t count = kCount != 0 ? kCount : reducer.sources.size();
  const auto* const sources = reducer.sources.data();
  const double* const factors = reducer.factors;
  for (size_t at = 0; at < bytes; at += kCacheLine) {
    typename Format::Vector totals[kVectors], values[kVectors];
    loadLine<Format, reduction>(sources[0] + at, factors, totals);
    for (size_t source = 1; source < count; ++source) {
      loadLine<Format, reduction>(sources[source] + at, factors + source, values);
      for (int v = 0; v < kVectors; ++v) {
        totals[v] += values[v];
      }
    }
    if constexpr (reduction == Reduction::Avg) {
      for (auto& total : totals) {
        total /= static_cast<typename Format::Scalar>(count);
      }
    }
    const __m256i low = Format::narrow(totals);
    const __m256i high = Format::narrow(totals + Format::kVectors);
    __builtin_prefetch(to + at + kAhead, 1);
    store256(to + at, low);
    store256(to + at + 32, high);
    if (also != nullptr) {
      __builtin_prefetch(also + at + kAhead, 1);
      store256(also + at, low);
      store256(also + at + 32, high);
    }
  }
}

using Kernel = void (*)(const Reducer&, std::byte*, std::byte*, size_t);

template <typename Format>
Kernel choose(const Reducer& reducer) {
  const bool pair = reducer.sources.size() == 2;
  switch (reducer.reduction) {
    case Reduction::Sum:
      return pair ? sum<Format, Reduction::Sum, 2> : sum<Format, Reduction::Sum, 0>;
    case Reduction::Avg:
      return pair ? sum<Format, Reduction::Avg, 2> : sum<Format, Reduction::Avg, 0>;
    case Reduction::PremulSum:
      return sum<Format, Reduction::PremulSum, 0>;
    default:
      return nullptr;
  }
}

Kernel choose(const Reducer& reducer) {
  switch (reducer.element) {
    case Element::Float16:
      return choose<Float16>(reducer);
    case Element::BFloat16:
      return choose<BFloat16>(reducer);
    case Element::Float32:
      return choose<Float32>(reducer);
    case Element::Float64:
      return choose<Float64>(reducer);
    default:
      return nullptr;
  }
}

PGX_AVX2 void copyLines(std::byte* to, const std::byte* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(from + at + kAhead);
    __builtin_prefetch(to + at + kAhead, 1);
    const __m256i low = load256(from + at);
    const __m256i high = load256(from + at + 32);
    store256(to + at, low);
    store256(to + at + 32, high);
  }
}

}  // namespace

size_t reduceAvx2(const Reducer& reducer, std::byte* to, std::byte* also, size_t bytes) {
  const Kernel kernel = choose(reducer);
  if (kernel == nullptr) {
    return 0;
  }
  bytes = roundDown(bytes, kCacheLine);
  kernel(reducer, to, also, bytes);
  return bytes;
}

size_t copyAvx2(std::byte* to, const std::byte* from, size_t bytes) {
  bytes = roundDown(bytes, kCacheLine);
  copyLines(to, from, bytes);
  return bytes;
}

}  // namespace pgx::shm

#endif
