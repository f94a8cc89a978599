"""Registration and selection of lowering rules. The package docstring shows how to add a rule."""

from collections.abc import Callable, Mapping

from keras import layers

from keras_tcn_layers.graph.forecast_calls import get_future_input
from keras_tcn_layers.graph.keras_graph import Call, SymbolicTensor
from keras_tcn_layers.graph.layer_traits import get_operation_name, has_builtin_activations, is_per_step
from keras_tcn_layers.graph.lowering.builder import (
    LoweringContext,
    MaskedNode,
    NodeBuilder,
    make_unbounded_error,
)
from keras_tcn_layers.graph.lowering.elementwise import CallEvaluator, lower_per_step_call
from keras_tcn_layers.graph.nodes import OpaqueNode, ViewNode

# Returns the nodes of a call's only output, or None if it does not support the call's configuration.
type LoweringRule = Callable[[NodeBuilder], MaskedNode | None]

# Keyed by layer type and input rank.
_LAYER_RULES: dict[tuple[type, int], LoweringRule] = {}
# Keyed by the class name of a `keras.ops` operation.
_OPERATION_RULES: dict[str, LoweringRule] = {}


def register_rule(*layer_types: type, input_rank: int = 3) -> Callable[[LoweringRule], LoweringRule]:
    """Return a decorator that registers a lowering rule for some layer types.

    The rule is not used for a layer that has a custom activation, `data_format="channels_first"` or more than
    one positional argument.

    Args:
        *layer_types: The exact layer classes. A subclass does not match, because it can override `call`.
        input_rank: The rank of the layer's first input: 3 for `(batch, time, channels)`, or 4 for
            `(batch, time, bins, channels)`. A rule for rank 4 is used only in streams.

    Returns:
        A decorator that returns the rule unchanged. It raises a `ValueError` if one of `layer_types` already
        has a rule for `input_rank`.
    """

    def add_rule(rule: LoweringRule) -> LoweringRule:
        for layer_type in layer_types:
            if (layer_type, input_rank) in _LAYER_RULES:
                raise ValueError(
                    f"A lowering rule is already registered for {layer_type.__name__} with "
                    f"input_rank={input_rank}. Extend that rule instead of registering another."
                )
        for layer_type in layer_types:
            _LAYER_RULES[layer_type, input_rank] = rule
        return rule

    return add_rule


def register_operation_rule(name: str) -> Callable[[LoweringRule], LoweringRule]:
    """Return a decorator that registers a rule for the `keras.ops` operation whose class name is `name`.

    The rule is used for inputs of any rank, and only for calls that are not per-step.
    """

    def add_rule(rule: LoweringRule) -> LoweringRule:
        _OPERATION_RULES[name] = rule
        return rule

    return add_rule


def lower_call(
    call: Call,
    evaluate_call: CallEvaluator,
    inputs: Mapping[SymbolicTensor, MaskedNode],
    context: LoweringContext,
) -> list[MaskedNode] | None:
    """Lower a call whose inputs all have a time axis, except for a `Forecaster`'s future covariates.

    The first of these that applies is used: the rule of the layer, the generic lowering of a per-step call,
    and the rule of the operation.

    Args:
        call: The call.
        evaluate_call: Computes the call's outputs from its input tensors.
        inputs: The nodes of the call's inputs.
        context: The properties of the stream or window.

    Returns:
        The nodes of each output, or None if the call must be evaluated on the entire window.

    Raises:
        ValueError: If an unbounded stream does not support the call, or the window is too short for it.
    """
    lengths = {nodes.node.length for x, nodes in inputs.items() if x is not get_future_input(call)}
    if call.kwargs.get("training") or len(lengths) > 1:
        return None
    builder = NodeBuilder.from_call(call, inputs, context)
    if output := _apply_rule(_find_layer_rule(call, context), builder):
        return [output]
    if is_per_step(call):
        return lower_per_step_call(builder, evaluate_call)
    if output := _apply_rule(_OPERATION_RULES.get(get_operation_name(call) or ""), builder):
        return [output]
    return None


def _find_layer_rule(call: Call, context: LoweringContext) -> LoweringRule | None:
    """Return the rule that is registered for the layer of `call`, or None if there is no applicable one."""
    layer = call.operation
    input_rank = len(call.inputs[0].shape)
    # A single window has no rows to cache, so a 2-D layer is most efficient unchanged.
    if input_rank == 4 and not context.every:
        return None
    # Rules read optional arguments by keyword only. `Dense` has none that affect inference.
    if len(call.args) != 1 and type(layer) is not layers.Dense:
        return None
    if not has_builtin_activations(layer) or getattr(layer, "data_format", None) == "channels_first":
        return None
    return _LAYER_RULES.get((type(layer), input_rank))


def _apply_rule(rule: LoweringRule | None, builder: NodeBuilder) -> MaskedNode | None:
    """Return the result of `rule`, after checking that it computes no rows before the first sample."""
    output = rule(builder) if rule else None
    if output is None:
        return None
    is_computed = not isinstance(output.node, ViewNode | OpaqueNode)
    if is_computed and builder.context.is_longer_than_series(output.node):
        raise make_unbounded_error(builder.call, "returns more steps than the stream has received")
    return output
