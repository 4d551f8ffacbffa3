// CUDA graphs. Nodes run in the order they were added, and an executable graph is the graph itself.
#include <algorithm>
#include <utility>

#include "state.h"

struct CUgraphNode_st {
  stand_in::Work work;
  CUgraph child = nullptr;
};

struct CUgraph_st {
  std::vector<CUgraphNode> nodes;
};

namespace stand_in {
namespace {

int global_captures = 0;
thread_local int own_captures = 0;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void CountCapture(CUstreamCaptureMode mode, int change) {
  if (mode == CU_STREAM_CAPTURE_MODE_GLOBAL) global_captures += change;
  if (mode != CU_STREAM_CAPTURE_MODE_RELAXED) own_captures += change;
}

CUresult AddNode(CUgraphNode* node, CUgraph graph, CUgraphNode_st content) {
  return Give(node, graph->nodes.emplace_back(new CUgraphNode_st(content)));
}

template <class Parameters>
Work KernelNode(const Parameters& p) {
  return Kernel(p.func ? p.func : reinterpret_cast<CUfunction>(p.kern),
                {p.gridDimX, p.gridDimY, p.gridDimZ}, {p.blockDimX, p.blockDimY, p.blockDimZ},
                p.kernelParams);
}

Work CopyNode(const CUDA_MEMCPY3D& p) {
  return Copy(reinterpret_cast<void*>(p.dstDevice), reinterpret_cast<void*>(p.srcDevice),
              p.WidthInBytes);
}

Work FillNode(const CUDA_MEMSET_NODE_PARAMS& p) {
  return Fill(p.dst, p.value, p.elementSize, p.width);
}

void EnqueueNodes(CUgraph graph, CUstream stream) {
  for (const CUgraphNode node : graph->nodes) {
    if (node->child) EnqueueNodes(node->child, stream);
    if (node->work.run) Enqueue(stream, node->work, true);
  }
}

}  // namespace

void Capture(CUgraph graph, const Work& work) { graph->nodes.push_back(new CUgraphNode_st{work}); }

bool CaptureForbidsUnsafeCalls() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  return own_captures || (thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && global_captures);
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  ENTER(kInit);
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode*,
                                     const CUgraphEdgeData*, size_t, CUstreamCaptureMode mode) {
  ENTER(kInit);
  stream->capture_mode = mode;
  CountCapture(mode, 1);
  return Give(&stream->capture, graph);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return cuStreamBeginCaptureToGraph(stream, new CUgraph_st, nullptr, nullptr, 0, mode);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER(kInit);
  CountCapture(stream->capture_mode, -1);
  return Give(graph, std::exchange(stream->capture, nullptr));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  ENTER(kInit);
  return Give(status, Resolve(stream) && Resolve(stream)->capture);
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return Give(graph, new CUgraph_st); }

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return Give(executable, graph);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  ENTER(kInit);
  Log({"graph launch"});
  EnqueueNodes(reinterpret_cast<CUgraph>(executable), stream);
  return CUDA_SUCCESS;
}

ACCEPT(cuGraphDestroy, CUgraph)
ACCEPT(cuGraphExecDestroy, CUgraphExec)
ACCEPT(cuDeviceGraphMemTrim, CUdevice)
ACCEPT(cuGraphKernelNodeSetAttribute, CUgraphNode, CUkernelNodeAttrID, const CUkernelNodeAttrValue*)

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  ENTER(kInit);
  if (nodes) std::copy_n(graph->nodes.begin(), std::min(*count, graph->nodes.size()), nodes);
  return Give(count, graph->nodes.size());
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  ENTER(kInit);
  if (nodes && !graph->nodes.empty()) *nodes = graph->nodes[0];
  return Give(count, !graph->nodes.empty());
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  if (node->child) return Give(type, CU_GRAPH_NODE_TYPE_GRAPH);
  const bool is_kernel = node->work.kind == "kernel";
  return Give(type, is_kernel ? CU_GRAPH_NODE_TYPE_KERNEL : CU_GRAPH_NODE_TYPE_EMPTY);
}

CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t) {
  ENTER(kInit);
  return AddNode(node, graph, {});
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                              const CUDA_KERNEL_NODE_PARAMS* parameters) {
  ENTER(kInit);
  return AddNode(node, graph, {KernelNode(*parameters)});
}

CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                              const CUDA_MEMCPY3D* parameters, CUcontext) {
  ENTER(kInit);
  return AddNode(node, graph, {CopyNode(*parameters)});
}

CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                              const CUDA_MEMSET_NODE_PARAMS* parameters, CUcontext) {
  ENTER(kInit);
  return AddNode(node, graph, {FillNode(*parameters)});
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                                  CUgraph child) {
  ENTER(kInit);
  return AddNode(node, graph, {{}, child});
}

CUresult cuGraphAddNode_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode*,
                           const CUgraphEdgeData*, size_t, CUgraphNodeParams* parameters) {
  ENTER(kInit);
  switch (parameters->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      return AddNode(node, graph, {KernelNode(parameters->kernel)});
    case CU_GRAPH_NODE_TYPE_GRAPH:
      return AddNode(node, graph, {{}, parameters->graph.graph});
    default:
      CannotRun("a graph node of type " + std::to_string(parameters->type));
  }
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  ENTER(kInit);
  return Give(&node->work, KernelNode(*parameters));
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec, CUgraphNode node,
                                        const CUDA_MEMCPY3D* parameters, CUcontext) {
  ENTER(kInit);
  return Give(&node->work, CopyNode(*parameters));
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec, CUgraphNode node,
                                        const CUDA_MEMSET_NODE_PARAMS* parameters, CUcontext) {
  ENTER(kInit);
  return Give(&node->work, FillNode(*parameters));
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec, CUgraphNode node, CUgraph child) {
  ENTER(kInit);
  return Give(&node->child, child);
}

}  // extern "C"
}  // namespace stand_in
