// Says, for each entry point of c10d::Backend, what a call touches and how it can be cut.
#include "round_robin/entry.h"
#include "round_robin/process_group.h"

namespace pgx::round_robin {
namespace {

using Group = ProcessGroupRoundRobin;
using Child = c10d::Backend;

c10::Device deviceOf(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.device() : c10::kCPU;
}

template <typename Item>
c10::Device deviceOf(const std::vector<Item>& list) {
  return list.empty() ? c10::kCPU : deviceOf(list[0]);
}

template <typename Opts>
Opts asynchronous(Opts opts) {
  opts.asyncOp = true;
  return opts;
}

}  // namespace

template <typename Written, typename Read, typename Opts, typename Method>
WorkPtr Group::whole(Kind kind, Written& written, Read& read, const Opts& opts, Method method) {
  const c10::Device device = deviceOf(written).is_cpu() ? deviceOf(read) : deviceOf(written);
  return collective({entryOf(kind, written, read, opts), [&] { return Footprint(written, read); },
                     device, opts.asyncOp},
                    [&](Child& child) { return std::invoke(method, child, written, read, opts); });
}

template <typename Opts, typename Method>
WorkPtr Group::inPlace(Kind kind, Tensors& tensors, const Opts& opts, Method method, bool written) {
  return collective(
      {entryOf(kind, tensors, nullptr, opts), [&] { return Footprint(tensors, nullptr); },
       deviceOf(tensors), opts.asyncOp, tensors.empty() ? 0 : bytesIn(tensors[0]),
       [&] { return Stripes::of(tensors, written); },
       [&](Child& child, const Stripes& stripes, int64_t begin, int64_t end) {
         Tensors stripe = stripes.one(begin, end);
         return std::invoke(method, child, stripe, asynchronous(opts));
       }},
      [&](Child& child) { return std::invoke(method, child, tensors, opts); });
}

WorkPtr Group::gathering(const Tensors& many, const at::Tensor& one,
                         const c10d::AllgatherOptions& opts, Call call) {
  return collective({entryOf(Kind::AllGather, many, one), [&] { return Footprint(many, one); },
                     deviceOf(one), opts.asyncOp, bytesIn(one) * size_,
                     [&] { return Stripes::gathering(many, one, rank_, size_); },
                     [&](Child& child, const Stripes& stripes, int64_t begin, int64_t end) {
                       TensorLists outputs = stripes.many(begin, end);
                       Tensors inputs = stripes.one(begin, end);
                       return child.allgather(outputs, inputs, asynchronous(opts));
                     },
                     &many},
                    call);
}

WorkPtr Group::scattering(const at::Tensor& one, const Tensors& many,
                          const c10d::ReduceScatterOptions& opts, Call call) {
  return collective(
      {entryOf(Kind::ReduceScatter, one, many, opts), [&] { return Footprint(one, many); },
       deviceOf(one), opts.asyncOp, bytesIn(one) * size_,
       [&] { return Stripes::scattering(one, many, rank_, size_); },
       [&](Child& child, const Stripes& stripes, int64_t begin, int64_t end) {
         Tensors outputs = stripes.one(begin, end);
         TensorLists inputs = stripes.many(begin, end);
         return child.reduce_scatter(outputs, inputs, asynchronous(opts));
       }},
      call);
}

WorkPtr Group::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return inPlace(Kind::Broadcast, tensors, opts, &Child::broadcast, opts.rootRank != rank_);
}

WorkPtr Group::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return inPlace(Kind::AllReduce, tensors, opts, &Child::allreduce);
}

WorkPtr Group::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return inPlace(Kind::AllReduce, tensors, opts, &Child::allreduce_sparse);
}

WorkPtr Group::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) {
  return inPlace(Kind::AllReduce, tensors, opts, &Child::allreduce_coalesced);
}

WorkPtr Group::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return inPlace(Kind::Reduce, tensors, opts, &Child::reduce, opts.rootRank == rank_);
}

WorkPtr Group::allgather(TensorLists& outputs, Tensors& inputs,
                         const c10d::AllgatherOptions& opts) {
  if (outputs.size() != 1 || inputs.size() != 1 || std::ssize(outputs[0]) != size_) {
    return whole(Kind::AllGather, outputs, inputs, opts, &Child::allgather);
  }
  return gathering(outputs[0], inputs[0], opts,
                   [&](Child& child) { return child.allgather(outputs, inputs, opts); });
}

WorkPtr Group::_allgather_base(at::Tensor& output, at::Tensor& input,
                               const c10d::AllgatherOptions& opts) {
  return gathering({output}, input, opts,
                   [&](Child& child) { return child._allgather_base(output, input, opts); });
}

WorkPtr Group::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                   const c10d::AllgatherOptions& opts) {
  return whole(Kind::AllGather, outputs, inputs, opts, &Child::allgather_coalesced);
}

WorkPtr Group::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                               const c10d::AllgatherOptions& opts) {
  if (outputs.size() != 1 || inputs.size() != 1) {
    return whole(Kind::AllGather, outputs, inputs, opts, &Child::allgather_into_tensor_coalesced);
  }
  return gathering(outputs, inputs[0], opts, [&](Child& child) {
    return child.allgather_into_tensor_coalesced(outputs, inputs, opts);
  });
}

WorkPtr Group::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  return whole(Kind::Gather, outputs, inputs, opts, &Child::gather);
}

#if PGX_HAS_GATHER_SINGLE
WorkPtr Group::gather_single(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& opts) {
  return whole(Kind::Gather, output, input, opts, &Child::gather_single);
}
#endif

WorkPtr Group::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  return whole(Kind::Scatter, outputs, inputs, opts, &Child::scatter);
}

WorkPtr Group::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                              const c10d::ReduceScatterOptions& opts) {
  if (outputs.size() != 1 || inputs.size() != 1 || std::ssize(inputs[0]) != size_) {
    return whole(Kind::ReduceScatter, outputs, inputs, opts, &Child::reduce_scatter);
  }
  return scattering(outputs[0], inputs[0], opts,
                    [&](Child& child) { return child.reduce_scatter(outputs, inputs, opts); });
}

WorkPtr Group::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                    const c10d::ReduceScatterOptions& opts) {
  return scattering(output, {input}, opts,
                    [&](Child& child) { return child._reduce_scatter_base(output, input, opts); });
}

WorkPtr Group::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                               const c10d::ReduceScatterOptions& opts) {
  if (outputs.size() != 1 || inputs.size() != 1) {
    return whole(Kind::ReduceScatter, outputs, inputs, opts,
                 &Child::reduce_scatter_tensor_coalesced);
  }
  return scattering(outputs[0], inputs, opts, [&](Child& child) {
    return child.reduce_scatter_tensor_coalesced(outputs, inputs, opts);
  });
}

WorkPtr Group::alltoall_base(at::Tensor& output, at::Tensor& input,
                             std::vector<int64_t>& outputRows, std::vector<int64_t>& inputRows,
                             const c10d::AllToAllOptions& opts) {
  return whole(Kind::AllToAll, output, input, opts, [&](Child& child, auto&...) {
    return child.alltoall_base(output, input, outputRows, inputRows, opts);
  });
}

WorkPtr Group::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return whole(Kind::AllToAll, outputs, inputs, opts, &Child::alltoall);
}

WorkPtr Group::send(Tensors& tensors, int destination, int tag) {
  return message(entryOf(Kind::Send, nullptr, tensors), destination, tag,
                 [&](Child& child) { return child.send(tensors, destination, tag); });
}

WorkPtr Group::recv(Tensors& tensors, int source, int tag) {
  return message(entryOf(Kind::Recv, tensors, nullptr), source, tag,
                 [&](Child& child) { return child.recv(tensors, source, tag); });
}

WorkPtr Group::recvAnysource(Tensors& tensors, int tag) {
  return message(entryOf(Kind::Recv, tensors, nullptr), kAnySource, tag,
                 [&](Child& child) { return child.recvAnysource(tensors, tag); });
}

}  // namespace pgx::round_robin
