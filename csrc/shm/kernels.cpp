#include "shm/kernels.h"

#include <cstring>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace pgx::shm {
namespace {

#if defined(__x86_64__)

const bool kHasAvx2 = [] {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
}();

// torch.set_flush_denormal holds for one thread of one rank, and must not change a result.
class KeepDenormals {
 public:
  KeepDenormals() {
    if (saved_ & kFlush) {
      _mm_setcsr(saved_ & ~kFlush);
    }
  }
  ~KeepDenormals() {
    if (saved_ & kFlush) {
      _mm_setcsr(saved_);
    }
  }

 private:
  static constexpr unsigned kFlush = 0x8040;  // flush to zero, denormals are zero
  const unsigned saved_ = _mm_getcsr();
};

#endif

}  // namespace

void copyBytes(std::byte* to, const std::byte* from, size_t bytes) {
  if (to == from) {
    return;
  }
  size_t done = 0;
#if defined(__x86_64__)
  if (kHasAvx2) {
    done = copyAvx2(to, from, bytes);
  }
#endif
  if (done < bytes) {
    std::memcpy(to + done, from + done, bytes - done);
  }
}

void reduce(const Reducer& reducer, std::byte* to, std::byte* also, size_t bytes) {
  size_t done = 0;
#if defined(__x86_64__)
  const KeepDenormals guard;
  if (kHasAvx2) {
    done = reduceAvx2(reducer, to, also, bytes);
  }
#endif
  if (done < bytes) {
    reducePortable(reducer, to, done, bytes);
    if (also != nullptr) {
      copyBytes(also + done, to + done, bytes - done);
    }
  }
}

}  // namespace pgx::shm
