#include "core/backend.h"

#include "core/work.h"

namespace pgx {

using WorkPtr = Backend::WorkPtr;

Backend::Backend(std::string name, int rank, int size, Timeout timeout)
    : c10d::Backend(rank, size), name_(std::move(name)), timeout_(timeout) {}

void Backend::requirePairs(Kind kind, size_t inputs, size_t outputs) const {
  TORCH_CHECK_VALUE(inputs != 0 && inputs == outputs, name_, ": ", name(kind),
                    ": the coalesced call has ", inputs, " inputs and ", outputs,
                    " outputs. It needs at least one input, and an output for each.");
}

WorkPtr Backend::submit(Request& request, Timeout timeout, bool async) {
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
  Request request;
  add(request, Kind::Barrier);
  return submit(request, opts);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  Request request;
  Checker call = add(request, Kind::Broadcast);
  call.root(opts.rootRank, "src");
  call.output(call.only(tensors, "tensor"), "tensor");
  return submit(request, opts);
}

void Backend::addAllReduce(Request& request, const at::Tensor& tensor,
                           const c10d::ReduceOp& op) const {
  Checker call = add(request, tensor.is_sparse() ? Kind::SparseAllReduce : Kind::AllReduce);
  call.output(tensor, "tensor");
  call.reduction(op);
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  TORCH_CHECK_VALUE(tensors.size() == 1, name_,
                    ": all_reduce: expects one tensor, but got a list of ", tensors.size(),
                    ". Use allreduce_coalesced for several.");
  Request request;
  addAllReduce(request, tensors[0], opts.reduceOp);
  return submit(request, opts);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  requirePairs(Kind::AllReduce, tensors.size(), tensors.size());
  Request request;
  for (size_t i = 0; i < tensors.size(); ++i) {
    addAllReduce(request, tensors[i], opts.reduceOp);
  }
  return submit(request, opts);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  Request request;
  Checker call = add(request, Kind::Reduce);
  call.root(opts.rootRank, "dst");
  call.output(call.only(tensors, "tensor"), "tensor");
  call.reduction(opts.reduceOp);
  return submit(request, opts);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  Request request;
  Checker call = add(request, Kind::AllGather);
  call.input(call.only(inputs, "tensor"), "tensor");
  call.outputs(call.only(outputs, "tensor_list"), "tensor_list");
  call.requireSidesFit();
  return submit(request, opts);
}

void Backend::addAllGather(Request& request, const at::Tensor& output,
                           const at::Tensor& input) const {
  Checker call = add(request, Kind::AllGather);
  call.input(input, "input_tensor");
  call.output(output, "output_tensor");
  call.cutOutput();
  call.requireSidesFit();
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& opts) {
  Request request;
  addAllGather(request, output, input);
  return submit(request, opts);
}

// `outputs[rank][i]` receives that rank's `inputs[i]`.
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  requirePairs(Kind::AllGather, inputs.size(), inputs.size());
  Request request;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Checker call = add(request, Kind::AllGather);
    Tensors column;
    for (const Tensors& list : outputs) {
      call.require(list.size() == inputs.size(), "a list in `output_tensor_lists` has ",
                   list.size(), " tensors, and needs one for each of the ", inputs.size(),
                   " inputs.");
      column.push_back(list[i]);
    }
    call.input(inputs[i], "input_tensor_list");
    call.outputs(column, "output_tensor_lists");
    call.requireSidesFit();
  }
  return submit(request, opts);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& opts) {
  requirePairs(Kind::AllGather, inputs.size(), outputs.size());
  Request request;
  for (size_t i = 0; i < inputs.size(); ++i) {
    addAllGather(request, outputs[i], inputs[i]);
  }
  return submit(request, opts);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  Request request;
  Checker call = add(request, Kind::Gather);
  call.root(opts.rootRank, "dst");
  call.input(call.only(inputs, "tensor"), "tensor");
  if (opts.rootRank == rank_) {
    call.outputs(call.only(outputs, "gather_list"), "gather_list");
  } else {
    call.require(outputs.empty() || outputs[0].empty(), "only rank `dst` may pass `gather_list`.");
  }
  call.requireSidesFit();
  return submit(request, opts);
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  Request request;
  Checker call = add(request, Kind::Scatter);
  call.root(opts.rootRank, "src");
  call.output(call.only(outputs, "tensor"), "tensor");
  if (opts.rootRank == rank_) {
    call.inputs(call.only(inputs, "scatter_list"), "scatter_list");
  } else {
    call.require(inputs.empty() || inputs[0].empty(), "only rank `src` may pass `scatter_list`.");
  }
  call.requireSidesFit();
  return submit(request, opts);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  Request request;
  Checker call = add(request, Kind::ReduceScatter);
  call.output(call.only(outputs, "output"), "output");
  call.inputs(call.only(inputs, "input_list"), "input_list");
  call.reduction(opts.reduceOp);
  call.requireSidesFit();
  return submit(request, opts);
}

void Backend::addReduceScatter(Request& request, const at::Tensor& output, const at::Tensor& input,
                               const c10d::ReduceOp& op) const {
  Checker call = add(request, Kind::ReduceScatter);
  call.output(output, "output");
  call.input(input, "input");
  call.cutInput();
  call.reduction(op);
  call.requireSidesFit();
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& opts) {
  Request request;
  addReduceScatter(request, output, input, opts.reduceOp);
  return submit(request, opts);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  requirePairs(Kind::ReduceScatter, inputs.size(), outputs.size());
  Request request;
  for (size_t i = 0; i < inputs.size(); ++i) {
    addReduceScatter(request, outputs[i], inputs[i], opts.reduceOp);
  }
  return submit(request, opts);
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& outputRows, std::vector<int64_t>& inputRows,
                               const c10d::AllToAllOptions& opts) {
  Request request;
  Checker call = add(request, Kind::AllToAll);
  call.input(input, "input");
  call.output(output, "output");
  call.cutInput(inputRows);
  call.cutOutput(outputRows);
  call.requireSidesFit();
  return submit(request, opts);
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  Request request;
  Checker call = add(request, Kind::AllToAll);
  call.inputs(inputs, "input_tensor_list");
  call.outputs(outputs, "output_tensor_list");
  call.requireSidesFit();
  return submit(request, opts);
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  Request request;
  Checker call = add(request, Kind::Send);
  call.root(destination, "dst");
  call.tag(tag);
  call.input(call.only(tensors, "tensor"), "tensor");
  return submit(request);
}

WorkPtr Backend::receive(const Tensors& tensors, std::optional<int> source, int tag) {
  Request request;
  Checker call = add(request, Kind::Recv);
  if (source) {
    call.root(*source, "src");
  } else {
    request.operations[0].signature.root = kAnySource;
  }
  call.tag(tag);
  call.output(call.only(tensors, "tensor"), "tensor");
  return submit(request);
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return receive(tensors, source, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return receive(tensors, std::nullopt, tag);
}

}  // namespace pgx
