#pragma once

#include "mpi/exchange.h"

namespace pgx::mpi {

// Collectives over MPI's non-blocking sends and receives.
//
// MPI's own collectives cannot notice ranks that disagree, count in int, know no half types and
// sum in an order of their choosing. These give the same bits as shared memory does.
class MpiCollectives final : public Collectives {
 public:
  // `maxPart` is as for shm::Layout.
  MpiCollectives(const std::vector<int>& members, int rank, int tag, const Health& health,
                 size_t maxPart, bool crowded);
  void run(const Collective& collective) override;

 private:
  void dispatch(const Collective& collective);
  void barrier();
  void broadcast(Bytes data, int root);
  void shareFactors(double own);
  void reduceEverywhere(Bytes data);
  void reduceInShares(Bytes data);
  void reduceScatter(std::span<const Bytes> inputs, Bytes output);
  void move();

  // Reduces `own` with what each peer sent to `received + peer * stride`.
  void reduceWithPeers(Bytes own, std::byte* received, size_t stride, std::byte* to);

  const int rank_;
  const int size_;
  const size_t part_;  // what one round of a reduction takes from each peer
  Exchange exchange_;
  const Collective* collective_ = nullptr;  // the running one
  std::vector<double> factors_;
  std::vector<std::byte*> sources_;
};

}  // namespace pgx::mpi
