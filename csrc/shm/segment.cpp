#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/health.h"

namespace pgx::shm {
namespace {

// For all of a rank's cells, and again for all of its rings.
constexpr size_t kBudget = 1536 * KiB;
// The cells and the tensor data that passes through them should stay in one core's L2 cache.
constexpr size_t kBestPart = 64 * KiB;

flock byteOf(int rank, short type) {
  flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

Layout::Layout(int size, size_t maxPart) {
  const size_t cap = maxPart == 0 ? kBestPart : maxPart;
  part = std::max(roundDown(std::min(cap, kBudget / size), kCacheLine), kCacheLine);
  slot = roundUp(4 * std::min(cap, kBestPart), kCacheLine);
  // Computing the whole result saves a step, and costs trading the whole input with every peer.
  oneShot = std::min(part, roundUp(32 * KiB / size / size, kCacheLine));
  ring = std::max(roundDown(std::min(slot, kBudget / size), 4 * kCacheLine), 8 * kCacheLine);
  packet = ring / 4 - kCacheLine;
  eager = std::min(packet, 16 * KiB);

  slotStride = roundUp(sizeof(Slot) + slot, kApart);
  peersOffset = kSlotsOffset + 2 * slotStride;
  cellStride = roundUp(part, kApart);
  peerStride = cellStride + sizeof(Ring) + ring;
  region = roundUp(peersOffset + size * peerStride, sysconf(_SC_PAGESIZE));
}

Segment::Segment(int descriptor, int rank, int size, size_t maxPart, bool crowded)
    : rank(rank), size(size), crowded(crowded), layout(size, maxPart), descriptor_(descriptor) {
  const auto require = [&](bool succeeded, const char* action) {
    if (!succeeded) {
      const std::string cause = std::strerror(errno);
      close(descriptor);
      throw Failure(std::string("cannot ") + action + " shared memory: " + cause);
    }
  };
  int reserved;
  do {
    reserved = fallocate(descriptor, 0, rank * layout.region, layout.region);
  } while (reserved != 0 && errno == EINTR);
  require(reserved == 0, "reserve");
  flock lock = byteOf(rank, F_WRLCK);
  require(fcntl(descriptor, F_SETLK, &lock) == 0, "lock");
  void* base =
      mmap(nullptr, size * layout.region, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  require(base != MAP_FAILED, "map");
  base_ = static_cast<std::byte*>(base);
}

Segment::~Segment() {
  munmap(base_, size * layout.region);
  close(descriptor_);
}

bool Segment::present(int peer) const {
  // Unlike F_GETLK, this also sees the locks of the calling process.
  flock lock = byteOf(peer, F_WRLCK);
  return fcntl(descriptor_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void Segment::leave() const {
  flock lock = byteOf(rank, F_UNLCK);
  fcntl(descriptor_, F_SETLK, &lock);
}

}  // namespace pgx::shm
