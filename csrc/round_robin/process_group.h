#pragma once

#include "core/backend.h"
#include "round_robin/stripes.h"

namespace pgx::round_robin {

// One group over several others. A call goes to its child with its arguments as they are, so the
// child's checks and abilities are the group's.
class ProcessGroupRoundRobin : public c10d::Backend {
 public:
  static constexpr const char* kName = kBackendName;
  using TensorLists = std::vector<Tensors>;

  struct Setup {
    std::vector<BackendPtr> children;
    std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> lenders;  // as for Children
    std::vector<double> weights;                                  // none if calls are never cut
    size_t stripeFrom;
    bool oneAtATime;  // on an accelerator, each collective follows the last
    Timeout timeout;
  };

  explicit ProcessGroupRoundRobin(Setup setup);

  const std::string getBackendName() const override { return kName; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Placeholder<ProcessGroupRoundRobin>>(timeout_.load());
  }
  void setTimeout(Timeout timeout) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  bool supportsCoalescing() const override { return children_->areNccl(); }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;
  void shutdown() override { end("it was destroyed.", false); }
  void abort() override { end("it was aborted.", true); }
  void close(Timeout, const std::string& reason) { end(reason, true); }
  const std::shared_ptr<History>& history() const { return children_->history; }
  bool failed() const { return children_->failed(); }

  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
#if PGX_HAS_GATHER_SINGLE
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& opts) override;
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputRows,
                        std::vector<int64_t>& inputRows,
                        const c10d::AllToAllOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

 private:
  using Call = c10::function_ref<WorkPtr(c10d::Backend& child)>;
  using Cut = c10::function_ref<std::optional<Stripes>()>;
  using Stripe =
      c10::function_ref<WorkPtr(c10d::Backend& child, const Stripes&, int64_t begin, int64_t end)>;

  // What a collective touches, and how it is cut if it is large enough.
  struct Plan {
    Logbook::Entry entry;
    c10::function_ref<Footprint()> footprint;
    c10::Device device;
    bool async;
    size_t bytes = 0;
    Cut cut = nullptr;
    Stripe stripe = nullptr;
    const Tensors* results = nullptr;  // where Gloo's future would hold something else
  };

  template <typename Written, typename Read, typename Opts, typename Method>
  WorkPtr whole(Kind kind, Written& written, Read& read, const Opts& opts, Method method);
  template <typename Opts, typename Method>
  WorkPtr inPlace(Kind kind, Tensors& tensors, const Opts& opts, Method method,
                  bool written = true);
  WorkPtr gathering(const Tensors& many, const at::Tensor& one, const c10d::AllgatherOptions& opts,
                    Call call);
  WorkPtr scattering(const at::Tensor& one, const Tensors& many,
                     const c10d::ReduceScatterOptions& opts, Call call);

  WorkPtr collective(const Plan& plan, Call call);
  WorkPtr inTurn(const Plan& plan, const Label& label, Call call);
  WorkPtr inStripes(const Stripes& stripes, const Plan& plan, const Label& label);
  WorkPtr onAll(const c10d::BarrierOptions& opts, const Label& label);
  WorkPtr message(Logbook::Entry entry, int peer, int tag, Call call);
  // Numbers the call and enters it in the logbook. A handle that `start` returns enters the
  // outcome.
  WorkPtr logged(Logbook::Entry entry, c10::function_ref<WorkPtr(const Label&)> start);
  WorkPtr callChild(size_t index, const Label& label, Call call);
  WorkPtr callInOrder(size_t index, c10::Device device, const Label& label, Call call);
  WorkPtr keep(WorkPtr work);
  bool inBlock() const { return coalescer_.load() == std::this_thread::get_id(); }
  void end(const std::string& reason, bool abort);

  const std::shared_ptr<Children> children_;
  const std::vector<double> weights_;
  const size_t stripeFrom_;
  const bool oneAtATime_;
  std::atomic<Timeout> timeout_;
  std::atomic<uint64_t> turn_{0};
  std::atomic<uint64_t> sequence_{0};

  // For `oneAtATime`: the last collective, or else the stream on which it ran.
  struct Last {
    WorkPtr work;
    c10::Stream stream;
    bool captured;
  };
  std::mutex lastMutex_;
  std::optional<Last> last_;

  std::atomic<std::thread::id> coalescer_;
  std::vector<WorkPtr> block_;              // of children that cannot coalesce
  std::optional<c10::Device> blockDevice_;  // set if a batch holds a collective
  Footprint blockFootprint_;
};

}  // namespace pgx::round_robin
