"""Op scheduling that reduces the number of live tensors.

The converter schedules ops as early as possible, such as every 1×1 convolution of the input. That enlarges
the TFLite Micro arena and causes cache misses on a CPU.
"""

from collections import Counter
from dataclasses import replace

from keras_tcn_layers.tflite.ir.graph import Graph, Op


def schedule_ops(graph: Graph) -> Graph:
    """Reorder the ops of `graph` by list scheduling.

    Among the ready ops, those that free memory run first, then those with the longest path to an output.

    Args:
        graph: A graph without variables. Only data dependencies are preserved.

    Returns:
        A graph with the same ops in a new topological order.
    """
    consumers = graph.get_consumers()
    producers = graph.get_producers()

    def list_successors(op: Op) -> list[Op]:
        return [consumer for y in op.outputs for consumer in consumers[y]]

    path_lengths: dict[Op, int] = {}
    for op in reversed(graph.ops):
        path_lengths[op] = 1 + max((path_lengths[successor] for successor in list_successors(op)), default=0)
    remaining_uses = Counter(x for op in graph.ops for x in op.inputs) + Counter(graph.outputs)
    pending_input_counts = {op: sum(x in producers for x in op.inputs) for op in graph.ops}

    def compute_priority(op: Op) -> tuple[bool, int]:
        freed_size = sum(
            x.size for x in set(op.inputs) if x in producers and remaining_uses[x] == op.inputs.count(x)
        )
        frees_memory = path_lengths[op] == 1 or freed_size >= sum(y.size for y in op.outputs)
        return frees_memory, path_lengths[op]

    ready_ops = [op for op in graph.ops if not pending_input_counts[op]]
    scheduled_ops = []
    while ready_ops:
        op = max(ready_ops, key=compute_priority)
        ready_ops.remove(op)
        scheduled_ops.append(op)
        remaining_uses.subtract(op.inputs)
        for successor in list_successors(op):
            pending_input_counts[successor] -= 1
            if not pending_input_counts[successor]:
                ready_ops.append(successor)
    return replace(graph, ops=tuple(scheduled_ops))
