// The memory that the ranks of one group share, and how it is laid out.
#pragma once

#include <atomic>

#include "core/transport.h"
#include "shm/doorbell.h"

namespace pgx::shm {

// Processors fetch cache lines in pairs, so what different ranks write stays two lines apart.
constexpr size_t kApart = 2 * kCacheLine;

// What a rank says about the collective that it is in. See HostCollectives::verify.
struct Call {
  Signature signature;
  uint64_t largest;  // bytes in the largest buffer
  uint64_t balance;
  double factor;
};

// One of a rank's two buffers for collectives. Its data follows it.
struct alignas(kCacheLine) Slot {
  std::atomic<uint64_t> step;
  Call call;

  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
};

// A queue of bytes from one rank to another. Its data follows it.
struct Ring {
  alignas(kApart) std::atomic<uint64_t> written;
  alignas(kApart) std::atomic<uint64_t> read;

  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
};

// Sizes that follow from the number of ranks. A rank's region stays under 4 MiB however many
// there are, so the pieces shrink as the group grows.
struct Layout {
  // `maxPart` caps the pieces, so that tests can cross every boundary with small tensors. Zero
  // leaves them as tuned.
  Layout(int size, size_t maxPart);

  size_t part;     // what one step of a collective carries to each peer
  size_t slot;     // one part for each rank
  size_t oneShot;  // the largest reduction that every rank computes whole
  size_t ring;
  size_t packet;  // the most data that enters a ring at once
  size_t eager;   // the largest message that is sent before its receive is posted
  size_t region;  // two slots and a ring from each rank
};

// One rank's view of the shared file, which has a region for each rank.
class Segment {
 public:
  // Maps the file open at `descriptor`, which it takes over, and reserves this rank's region so
  // that its pages are near this rank and touching them cannot raise SIGBUS. Throws Failure.
  Segment(int descriptor, int rank, int size, size_t maxPart, bool crowded);
  ~Segment();
  Segment(const Segment&) = delete;

  Slot& slot(int owner, uint64_t step) const {
    return at<Slot>(owner, kBells + step % 2 * slotStride(layout));
  }
  Ring& ring(int from, int to) const {
    return at<Ring>(to, kBells + 2 * slotStride(layout) + from * ringStride(layout));
  }
  Doorbell& stepBell() const { return at<Doorbell>(0, 0); }
  Doorbell& mailBell(int owner) const { return at<Doorbell>(owner, kApart); }

  // Each rank holds a lock on one byte of the file, and the kernel drops it when the rank dies.
  bool present(int peer) const;
  void leave() const;

  const int rank;
  const int size;
  const bool crowded;
  const Layout layout;

 private:
  friend Layout;
  static constexpr size_t kBells = 2 * kApart;
  static size_t slotStride(const Layout& layout) {
    return roundUp(sizeof(Slot) + layout.slot, kApart);
  }
  static size_t ringStride(const Layout& layout) { return sizeof(Ring) + layout.ring; }

  template <typename T>
  T& at(int owner, size_t offset) const {
    return *reinterpret_cast<T*>(base_ + owner * layout.region + offset);
  }

  int descriptor_;
  std::byte* base_ = nullptr;
};

}  // namespace pgx::shm
