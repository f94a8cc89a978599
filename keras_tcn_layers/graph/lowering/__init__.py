"""Rules that lower Keras calls to the nodes of a temporal graph.

A call that is lowered by a rule is streamed incrementally: only its new rows are computed. Any other call
becomes an `OpaqueNode`, and is recomputed on the entire window.

- `registry`: the `LoweringRule` type, the registration decorators, and `lower_call`, which selects a rule.
- `builder`: `NodeBuilder`, the argument of every rule. It contains the call's layer, input node and mask
  node, and creates nodes.
- `geometry`: the output length and padding of a sliding window along one axis.
- `elementwise`: the fallback for per-step calls. `registry` imports it, so it cannot register rules.
- One module per layer family: `audio`, `convolution`, `forecaster`, `pooling`, `recurrent`, `reshaping` and
  `tcn`.

To add a rule:

1. Write a function from a `NodeBuilder` to the `MaskedNode` of the layer's output. Return None for a
   configuration that the rule does not support. Copy weights with `affine.to_float64`, so that later training
   does not change an existing stream. The nodes to build from are:

   - `builder.map_steps`: a function of each step;
   - `builder.apply_convolution` and `builder.apply_sliding_window`: a function of neighboring steps;
   - `nodes.ViewNode`: cropping, padding and striding, without computation.

   If the layer propagates its input mask, pass `builder.mask` as the second argument of `MaskedNode`.

2. Decorate it with `register_rule(LayerType)`. If it is in a new module, add that to the imports below.
3. Add the layer to the generated models of `tests/support/graphs.py`, which compare streams with Keras.

A built-in layer that processes each step independently needs no rule: add its name to
`layer_traits._ELEMENTWISE_LAYERS`.

For example, this rule lowers a layer whose output step `t` is `x[t + 1] - x[t]`:

    @register_rule(Difference)
    def lower_difference(builder: NodeBuilder) -> MaskedNode:
        x = builder.input_node
        newer = ViewNode(builder.call, x, length=x.length - 1, start=1)
        older = ViewNode(builder.call, x, length=x.length - 1, start=0)
        return MaskedNode(builder.map_steps(keras.ops.subtract, newer, older))

`tests/graph/test_registry.py` runs this example.
"""

# Importing a module registers its rules.
import keras_tcn_layers.graph.lowering.audio
import keras_tcn_layers.graph.lowering.convolution
import keras_tcn_layers.graph.lowering.forecaster
import keras_tcn_layers.graph.lowering.pooling
import keras_tcn_layers.graph.lowering.recurrent
import keras_tcn_layers.graph.lowering.reshaping
import keras_tcn_layers.graph.lowering.tcn  # noqa: F401
