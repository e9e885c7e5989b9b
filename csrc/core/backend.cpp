#include "core/backend.h"

#include "core/work.h"

namespace pgx {
namespace {

// Sends and receives carry no options.
struct MessageOptions {
  Timeout timeout = c10d::kUnsetTimeout;
  bool asyncOp = true;
};

}  // namespace

using WorkPtr = Backend::WorkPtr;

Backend::Backend(std::string name, int rank, int size, Timeout timeout)
    : c10d::Backend(rank, size), name_(std::move(name)), timeout_(timeout) {}

template <typename Opts>
WorkPtr Backend::submit(Operation&& operation, const Opts& opts) {
  Request request;
  request.operations.push_back(std::move(operation));
  return submit(std::move(request), opts.timeout, opts.asyncOp);
}

template <typename Opts, typename Describe>
WorkPtr Backend::submitEach(Kind kind, size_t inputs, size_t outputs, const Opts& opts,
                            Describe describe) {
  check(kind).require(inputs != 0, "the list of tensors to coalesce is empty.");
  check(kind).require(inputs == outputs, "the coalesced call has ", inputs, " inputs and ", outputs,
                      " outputs. It needs an output for each input.");
  Request request;
  for (size_t i = 0; i < inputs; ++i) {
    request.operations.push_back(describe(i));
  }
  return submit(std::move(request), opts.timeout, opts.asyncOp);
}

WorkPtr Backend::submit(Request&& request, Timeout timeout, bool async) {
  timeout = timeout > kNoTimeout ? timeout : timeout_.load();
  request.timeout = timeout > kNoTimeout ? std::min(timeout, kForever) : kForever;
  request.async = async;
  if (request.kind() != Kind::Send && request.kind() != Kind::Recv) {
    request.sequence = ++sequence_;
  }
  WorkPtr work = start(request);
  if (work && coalescer_.load() == std::this_thread::get_id()) {
    coalesced_.push_back(work);
  }
  return work;
}

void Backend::startCoalescing() {
  std::thread::id owner;
  TORCH_CHECK(coalescer_.compare_exchange_strong(owner, std::this_thread::get_id()) ||
                  owner == std::this_thread::get_id(),
              name_, ": another thread has a coalescing block open on this group.");
  coalesced_.clear();  // of a block that an exception ended
}

WorkPtr Backend::endCoalescing() {
  TORCH_CHECK(coalescer_.load() == std::this_thread::get_id(), name_,
              ": this thread has no coalescing block open on this group.");
  WorkPtr work = joinWorks(rank_, std::exchange(coalesced_, {}));
  coalescer_ = std::thread::id();
  return work;
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  return submit(check(Kind::Barrier).finish(), opts);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  Checker call = check(Kind::Broadcast);
  call.root(opts.rootRank, "src");
  call.output(call.only(tensors, "tensor"), "tensor");
  return submit(call.finish(), opts);
}

Operation Backend::describeAllReduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  Checker call = check(tensor.is_sparse() ? Kind::SparseAllReduce : Kind::AllReduce);
  call.output(tensor, "tensor");
  call.reduction(op);
  return call.finish();
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return submit(describeAllReduce(check(Kind::AllReduce).only(tensors, "tensor"), opts.reduceOp),
                opts);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  return submitEach(Kind::AllReduce, tensors.size(), tensors.size(), opts,
                    [&](size_t i) { return describeAllReduce(tensors[i], opts.reduceOp); });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  Checker call = check(Kind::Reduce);
  call.root(opts.rootRank, "dst");
  call.output(call.only(tensors, "tensor"), "tensor");
  call.reduction(opts.reduceOp);
  return submit(call.finish(), opts);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  Checker call = check(Kind::AllGather);
  call.input(call.only(inputs, "tensor"), "tensor");
  call.outputs(call.only(outputs, "tensor_list"), "tensor_list");
  return submit(call.finish(), opts);
}

Operation Backend::describeAllGather(const at::Tensor& output, const at::Tensor& input) const {
  Checker call = check(Kind::AllGather);
  call.input(input, "input_tensor");
  call.output(output, "output_tensor");
  call.cutOutput();
  return call.finish();
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& opts) {
  return submit(describeAllGather(output, input), opts);
}

// `outputs[rank][i]` receives that rank's `inputs[i]`.
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  return submitEach(Kind::AllGather, inputs.size(), inputs.size(), opts, [&](size_t i) {
    Checker call = check(Kind::AllGather);
    Tensors column;
    for (const Tensors& list : outputs) {
      call.require(list.size() == inputs.size(), "a list in `output_tensor_lists` has ",
                   list.size(), " tensors, and needs one for each of the ", inputs.size(),
                   " inputs.");
      column.push_back(list[i]);
    }
    call.input(inputs[i], "input_tensor_list");
    call.outputs(column, "output_tensor_lists");
    return call.finish();
  });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& opts) {
  return submitEach(Kind::AllGather, inputs.size(), outputs.size(), opts,
                    [&](size_t i) { return describeAllGather(outputs[i], inputs[i]); });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  Checker call = check(Kind::Gather);
  call.root(opts.rootRank, "dst");
  call.input(call.only(inputs, "tensor"), "tensor");
  if (opts.rootRank == rank_) {
    call.outputs(call.only(outputs, "gather_list"), "gather_list");
  } else {
    call.require(outputs.empty() || outputs[0].empty(), "only rank `dst` may pass `gather_list`.");
  }
  return submit(call.finish(), opts);
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  Checker call = check(Kind::Scatter);
  call.root(opts.rootRank, "src");
  call.output(call.only(outputs, "tensor"), "tensor");
  if (opts.rootRank == rank_) {
    call.inputs(call.only(inputs, "scatter_list"), "scatter_list");
  } else {
    call.require(inputs.empty() || inputs[0].empty(), "only rank `src` may pass `scatter_list`.");
  }
  return submit(call.finish(), opts);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  Checker call = check(Kind::ReduceScatter);
  call.output(call.only(outputs, "output"), "output");
  call.inputs(call.only(inputs, "input_list"), "input_list");
  call.reduction(opts.reduceOp);
  return submit(call.finish(), opts);
}

Operation Backend::describeReduceScatter(const at::Tensor& output, const at::Tensor& input,
                                         const c10d::ReduceOp& op) const {
  Checker call = check(Kind::ReduceScatter);
  call.output(output, "output");
  call.input(input, "input");
  call.cutInput();
  call.reduction(op);
  return call.finish();
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& opts) {
  return submit(describeReduceScatter(output, input, opts.reduceOp), opts);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  return submitEach(Kind::ReduceScatter, inputs.size(), outputs.size(), opts, [&](size_t i) {
    return describeReduceScatter(outputs[i], inputs[i], opts.reduceOp);
  });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& outputRows, std::vector<int64_t>& inputRows,
                               const c10d::AllToAllOptions& opts) {
  Checker call = check(Kind::AllToAll);
  call.input(input, "input");
  call.output(output, "output");
  call.cutInput(inputRows);
  call.cutOutput(outputRows);
  return submit(call.finish(), opts);
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  Checker call = check(Kind::AllToAll);
  call.inputs(inputs, "input_tensor_list");
  call.outputs(outputs, "output_tensor_list");
  return submit(call.finish(), opts);
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  Checker call = check(Kind::Send);
  call.root(destination, "dst");
  call.tag(tag);
  call.input(call.only(tensors, "tensor"), "tensor");
  return submit(call.finish(), MessageOptions());
}

Operation Backend::describeRecv(const Tensors& tensors, std::optional<int> source, int tag) const {
  Checker call = check(Kind::Recv);
  call.root(source.value_or(0), "src");
  call.tag(tag);
  call.output(call.only(tensors, "tensor"), "tensor");
  Operation operation = call.finish();
  operation.signature.root = source.value_or(kAnySource);
  return operation;
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return submit(describeRecv(tensors, source, tag), MessageOptions());
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return submit(describeRecv(tensors, std::nullopt, tag), MessageOptions());
}

}  // namespace pgx
