#pragma once

#include <memory>
#include <vector>

#include "core/health.h"
#include "core/transport.h"
#include "shm/segment.h"

namespace pgx::shm {

// Collectives between the processes of one host.
//
// Every collective is a series of steps that all ranks take together. In a step a rank fills its
// slot, publishes the step's number, waits for the same number from every peer, and reads their
// slots. Two slots a rank are enough: no rank can fill one for step n + 2 before every peer has
// published step n + 1, and so has read step n. Meanwhile one slot is filled while the other is
// read, which pipelines the two copies.
class HostCollectives final : public Collectives {
 public:
  HostCollectives(std::shared_ptr<Segment> segment, const Health& health);
  void run(const Collective& collective) override;

 private:
  void broadcast(Bytes data, int root);
  void reduceEverywhere(Bytes data, bool wanted);
  void reduceInShares(Bytes data, bool wanted);
  void gather(Bytes input, std::span<const Bytes> outputs);
  void scatter(std::span<const Bytes> inputs, Bytes output, int root);
  void reduceScatter(std::span<const Bytes> inputs, Bytes output);
  void allToAll(std::span<const Bytes> inputs, std::span<const Bytes> outputs);

  // Calls `body(offset)` for as many windows of `length` as the largest buffer of any rank has.
  template <typename Body>
  void forEachWindow(size_t length, Body body);
  void deal(std::span<const Bytes> inputs, size_t offset);
  // Reduces `own` with what lies `offset` bytes into every peer's slot.
  void reduceWithPeers(Bytes own, size_t offset, std::byte* to, std::byte* also);

  // Where this rank writes for the next step, and where a peer wrote for the last one.
  std::byte* outbox() const { return segment_->slot(rank_, step_ + 1).data(); }
  const std::byte* inbox(int peer) const { return segment_->slot(peer, step_).data(); }
  void step();
  void awaitPeers();
  void verify();
  [[noreturn]] void reportDisagreement() const;

  const std::shared_ptr<Segment> segment_;
  const Health& health_;
  const int rank_;
  const int size_;
  const size_t part_;
  uint64_t step_ = 0;

  // Of the running collective.
  const Collective* collective_ = nullptr;
  bool verified_ = false;
  size_t largest_ = 0;
  std::vector<double> factors_;
  std::vector<const std::byte*> sources_;
};

}  // namespace pgx::shm
