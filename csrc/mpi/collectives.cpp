#include "mpi/collectives.h"

#include <cstring>

#include "shm/kernels.h"

namespace pgx::mpi {
namespace {

constexpr size_t kScratchBudget = 8192 * KiB;
constexpr size_t kOneShotBudget = 64 * KiB;

size_t partFor(int size, size_t maxPart) {
  const size_t part = std::min(maxPart == 0 ? 512 * KiB : maxPart, kScratchBudget / size);
  return std::max(roundDown(part, kCacheLine), kCacheLine);
}

}  // namespace

MpiCollectives::MpiCollectives(const std::vector<int>& members, int rank, int tag,
                               const Health& health, size_t maxPart, bool crowded)
    : rank_(rank),
      size_(std::ssize(members)),
      part_(partFor(size_, maxPart)),
      exchange_(members, tag, health, pieceFor(maxPart), crowded),
      factors_(size_),
      sources_(size_) {}

void MpiCollectives::run(const Collective& collective) {
  try {
    dispatch(collective);
  } catch (...) {
    exchange_.giveUp();
    throw;
  }
}

void MpiCollectives::dispatch(const Collective& collective) {
  collective_ = &collective;
  const Signature& signature = collective.signature;
  exchange_.begin(collective);
  if (signature.reduction == Reduction::PremulSum) {
    shareFactors(collective.factor);
  }
  switch (signature.kind) {
    case Kind::Barrier:
      return barrier();
    case Kind::Broadcast:
      return broadcast(collective.outputs[0], signature.root);
    case Kind::AllReduce:
    case Kind::Reduce: {
      const Bytes data = collective.outputs[0];
      const bool small = data.size() <= std::min(part_, kOneShotBudget / size_);
      return small ? reduceEverywhere(data) : reduceInShares(data);
    }
    case Kind::ReduceScatter:
      return reduceScatter(collective.inputs, collective.outputs[0]);
    default:
      return move();
  }
}

// After the round at distance d, a rank has heard, through others, from the 2d ranks before it.
void MpiCollectives::barrier() {
  for (int distance = 1; distance < size_; distance *= 2) {
    exchange_.receive((rank_ - distance + size_) % size_, {}, 0);
    exchange_.send((rank_ + distance) % size_, {}, 0);
    exchange_.complete();
  }
}

// Down a binary tree. A rank passes one chunk on while it receives the next.
void MpiCollectives::broadcast(Bytes data, int root) {
  const int place = (rank_ - root + size_) % size_;
  const size_t length = 4 * part_;
  const size_t chunks = std::max<size_t>((data.size() + length - 1) / length, 1);
  for (size_t chunk = 0; chunk <= chunks; ++chunk) {
    if (place > 0 && chunk < chunks) {
      exchange_.receive(((place - 1) / 2 + root) % size_, window(data, chunk * length, length),
                        data.size());
    }
    for (const int child : {2 * place + 1, 2 * place + 2}) {
      if (child < size_ && chunk > 0) {
        exchange_.send((child + root) % size_, window(data, (chunk - 1) * length, length),
                       data.size());
      }
    }
    exchange_.complete();
  }
}

void MpiCollectives::shareFactors(double own) {
  const Bytes table(exchange_.scratch(size_ * sizeof own), size_ * sizeof own);
  const auto entry = [&](int rank) { return table.subspan(rank * sizeof own, sizeof own); };
  std::memcpy(entry(rank_).data(), &own, sizeof own);
  forEachPeer(rank_, size_, [&](int peer) {
    exchange_.receive(peer, entry(peer), 0);
    exchange_.send(peer, entry(rank_), 0);
  });
  exchange_.complete();
  std::memcpy(factors_.data(), table.data(), table.size());
}

void MpiCollectives::reduceEverywhere(Bytes data) {
  std::byte* const received = exchange_.scratch(size_ * data.size());
  forEachPeer(rank_, size_, [&](int peer) {
    if (collective_->reaches(rank_)) {
      exchange_.receive(peer, {received + peer * data.size(), data.size()}, data.size());
    }
    if (collective_->reaches(peer)) {
      exchange_.send(peer, data, data.size());
    }
  });
  exchange_.complete();
  if (collective_->reaches(rank_)) {
    reduceWithPeers(data, received, data.size(), data.data());
  }
}

// Each rank reduces one share of every chunk, then sends it to those who want it. That second
// round travels together with the first round of the next chunk.
void MpiCollectives::reduceInShares(Bytes data) {
  const size_t length = size_ * part_;
  std::byte* const received = exchange_.scratch(length);
  for (size_t offset = 0; offset < data.size(); offset += length) {
    const Bytes chunk = window(data, offset, length);
    const Bytes own = share(chunk, rank_, size_);
    forEachPeer(rank_, size_, [&](int peer) {
      exchange_.receive(peer, {received + peer * part_, own.size()}, data.size());
      exchange_.send(peer, share(chunk, peer, size_), data.size());
    });
    exchange_.complete();
    const Bytes result =
        collective_->reaches(rank_) ? own : Bytes(received + rank_ * part_, own.size());
    reduceWithPeers(own, received, part_, result.data());
    forEachPeer(rank_, size_, [&](int peer) {
      if (collective_->reaches(rank_)) {
        exchange_.receive(peer, share(chunk, peer, size_), data.size());
      }
      if (collective_->reaches(peer)) {
        exchange_.send(peer, result, data.size());
      }
    });
  }
  exchange_.complete();
}

void MpiCollectives::reduceScatter(std::span<const Bytes> inputs, Bytes output) {
  std::byte* const received = exchange_.scratch(size_ * part_);
  const size_t largest = std::ranges::max(inputs, {}, &Bytes::size).size();
  for (size_t offset = 0; offset == 0 || offset < largest; offset += part_) {
    const Bytes own = window(inputs[rank_], offset, part_);
    forEachPeer(rank_, size_, [&](int peer) {
      if (offset == 0 || !own.empty()) {
        exchange_.receive(peer, {received + peer * part_, own.size()}, output.size());
      }
      if (offset == 0 || offset < inputs[peer].size()) {
        exchange_.send(peer, window(inputs[peer], offset, part_), inputs[peer].size());
      }
    });
    exchange_.complete();
    reduceWithPeers(own, received, part_, window(output, offset, part_).data());
  }
}

// All-gather, gather, scatter and all-to-all: every part goes straight to its place.
void MpiCollectives::move() {
  forEachPeer(rank_, size_, [&](int peer) {
    if (const Bytes* part = collective_->taken(peer)) {
      exchange_.receive(peer, *part, part->size());
    }
    if (const Bytes* part = collective_->given(peer)) {
      exchange_.send(peer, *part, part->size());
    }
  });
  if (const Bytes* own = collective_->given(rank_); own && collective_->taken(rank_)) {
    shm::copyBytes(collective_->taken(rank_)->data(), own->data(), own->size());
  }
  exchange_.complete();
}

void MpiCollectives::reduceWithPeers(Bytes own, std::byte* received, size_t stride, std::byte* to) {
  for (int peer = 0; peer < size_; ++peer) {
    sources_[peer] = peer == rank_ ? own.data() : received + peer * stride;
  }
  const Signature& signature = collective_->signature;
  shm::reduce({signature.element, signature.reduction, sources_, factors_.data()}, to, own.size());
}

}  // namespace pgx::mpi
