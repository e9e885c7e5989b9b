#pragma once

#include "mpi/exchange.h"

namespace pgx::mpi {

// Collectives over MPI's non-blocking sends and receives.
//
// MPI's own collectives cannot be cancelled at a timeout, count in int, know no half types and
// sum in an order of their choosing. These give the same bits as shared memory does.
class MpiCollectives final : public Collectives {
 public:
  // `maxPart` is as for shm::Layout.
  MpiCollectives(const std::vector<int>& members, int rank, int tag, const Health& health,
                 size_t maxPart, bool crowded);
  void run(const Collective& collective) override;

 private:
  void barrier();
  void broadcast(Bytes data, int root);
  void shareFactors(double own);
  void reduceEverywhere(Bytes data);
  void reduceInShares(Bytes data);
  void reduceScatter(std::span<const Bytes> inputs, Bytes output);
  void move(std::span<const Bytes> inputs, std::span<const Bytes> outputs);

  // Visits the other ranks, each rank starting at its successor so that none is swamped.
  template <typename Visit>
  void forEachPeer(Visit visit) const;
  // Whether `rank` gets the result of the running collective.
  bool wants(int rank) const;
  // Reduces `own` with what each peer sent to `received + peer * stride`.
  void reduceWithPeers(Bytes own, const std::byte* received, size_t stride, std::byte* to);

  const int rank_;
  const int size_;
  const size_t part_;  // what one round of a reduction takes from each peer
  Exchange exchange_;
  Signature signature_;
  std::vector<double> factors_;
  std::vector<const std::byte*> sources_;
};

}  // namespace pgx::mpi
