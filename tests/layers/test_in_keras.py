"""Integration with Keras: training, masking, wrappers, dtype policies and initialization."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_tcn_layers import TCN, ResidualBlock
from tests.support import oracle
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    randomize_weights,
    tensorflow_only,
    to_numpy,
)

X = make_random_array(8, 12, 3)
Y = make_random_array(8, 1, seed=1)


class SubclassedModel(keras.Model):
    def __init__(self, **arguments):
        super().__init__()
        self.tcn = TCN(4, **arguments)
        self.head = layers.Dense(1)

    def call(self, x):
        return self.head(self.tcn(x))


def assert_loss_decreases(model, x=X, y=Y, **arguments):
    model.compile(keras.optimizers.Adam(0.01), "mse", **arguments)
    if model.built:  # TensorFlow traces a step twice if the step creates variables.
        model.optimizer.build(model.trainable_variables)
    losses = [model.train_on_batch(x, y) for _ in range(12)]
    assert np.isfinite(losses).all()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("kernel_size", "block_count", "stacks", "receptive_field"),
    [(2, 2, 1, 7), (4, 7, 1, 763), (8, 4, 3, 631)],
)
def test_impulse_response_is_causal_and_matches_receptive_field(
    kernel_size, block_count, stacks, receptive_field
):
    tcn = TCN(
        [1] * block_count,
        kernel_size,
        stacks=stacks,
        activation="linear",
        kernel_initializer=keras.initializers.Constant(0.5),
        return_sequences=True,
    )
    impulse = np.zeros((1, receptive_field + 20, 1), "float32")
    impulse[0, 10] = 1
    assert np.flatnonzero(to_numpy(tcn(impulse))).tolist() == list(range(10, 10 + receptive_field))
    assert tcn.receptive_field == receptive_field


@tensorflow_only
@pytest.mark.parametrize("padding", ["causal", "same"])
@pytest.mark.parametrize("masked", [False, True])
def test_single_output_convolves_only_the_required_steps(padding, masked):
    import tensorflow as tf

    tcn = build_sequential((None, 3), TCN(3, dilations=[1, 2, 4], padding=padding)).layers[0]
    call = tf.function(lambda x: tcn(x, mask=x[..., 0] > 0 if masked else None), autograph=False)
    graph = call.get_concrete_function(tf.TensorSpec((1, 5000, 3))).graph
    conv_ops = [op for op in graph.get_operations() if op.type in ("Conv2D", "MatMul")]
    assert [op.outputs[0].shape[-2] for op in conv_ops] == [27, 13, 11, 5, 3, 1]


def test_block_equals_two_causal_convolutions_plus_a_shortcut():
    block = build_sequential((12, 3), ResidualBlock(4, 2, 3)).layers[0]
    assert [(conv.padding, conv.dilation_rate) for conv in block.convs] == [("causal", (3,))] * 2
    branch = ops.relu(block.convs[1](ops.relu(block.convs[0](X))))
    assert_close(block(X), ops.relu(branch + block.projection(X)))
    assert build_sequential((12, 4), ResidualBlock(4)).layers[0].projection is None


@pytest.mark.parametrize("jit", [False, keras.backend.backend() != "torch"])
def test_a_subclassed_model_trains(jit):
    assert_loss_decreases(SubclassedModel(dropout=0.05, dilations=[1, 3]), jit_compile=jit)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="requires PyTorch")
def test_torch_compile_traces_the_layer_without_a_graph_break():
    import torch

    model = build_sequential((12, 3), TCN(4, dilations=[1, 2]))
    x = ops.convert_to_tensor(X)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def test_unknown_length_and_masks_train_when_compiled():
    model = build_sequential((None, 3), layers.Masking(), TCN(4, dilations=[1, 2]), layers.Dense(1))
    x = X * (np.arange(12) < np.arange(5, 13)[:, None])[..., None]
    assert_loss_decreases(model, x, jit_compile=keras.backend.backend() != "torch")


def train_and_predict():
    """Run in a subprocess: oneDNN fuses ops, and without it dilated convolutions have no gradient."""
    first = TCN(19, 7, [1, 2], return_sequences=True)
    second = TCN(1, 2, [2, 3, 4])
    model = build_sequential((150, 3), first, second)
    x = make_random_array(32, 150, 3)
    assert_loss_decreases(model, x, make_random_array(32, 1))
    assert_close(
        model.predict_on_batch(x),
        oracle.compute_tcn_sequence(second, oracle.compute_tcn_sequence(first, x))[:, -1],
    )


@tensorflow_only
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_training_and_causality_with_and_without_onednn(onednn):
    code = (
        "from tests.layers import test_convolution, test_in_keras\n"
        "test_in_keras.train_and_predict()\n"
        "test_convolution.test_nan_input_does_not_affect_earlier_outputs()"
    )
    result = oracle.run_python("-c", code, TF_ENABLE_ONEDNN_OPTS=onednn)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("return_sequences", [False, True])
def test_masked_padding_does_not_change_the_output(return_sequences):
    pooling_layers = [layers.GlobalAveragePooling1D()] if return_sequences else []
    model = build_sequential(
        (None, 3),
        layers.Masking(),
        TCN(4, dilations=[1, 2], return_sequences=True),
        ResidualBlock(5),
        TCN(4, dilations=[1, 2], return_sequences=return_sequences),
        *pooling_layers,
    )
    for padding in ((5, 0), (0, 5)):
        assert_close(model(np.pad(X, [(0, 0), padding, (0, 0)])), model(X))


@pytest.mark.parametrize("steps", [5, 8])
def test_same_padding_returns_the_middle_step(steps):
    model = build_sequential((None, 3), TCN(4, dilations=[1, 2], padding="same"))
    expected = oracle.compute_tcn_sequence(model.layers[0], X[:, :steps])[:, steps // 2]
    assert_close(model.predict(X[:, :steps], verbose=0), expected)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_bidirectional_outputs_are_time_aligned_after_save_and_load(tmp_path):
    model = build_sequential((12, 3), layers.Masking(), layers.Bidirectional(TCN(2, return_sequences=True)))
    mask = np.arange(12) < np.arange(5, 13)[:, None]
    x = X * mask[..., None]
    assert_loss_decreases(model, x, make_random_array(8, 12, 4))
    model.save(tmp_path / "m.keras")
    bidirectional = model.layers[1]
    expected_outputs = (
        oracle.compute_tcn_sequence(bidirectional.forward_layer, x, mask),
        oracle.compute_tcn_sequence(bidirectional.backward_layer, x, mask)[:, ::-1],
    )
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(x), np.concatenate(expected_outputs, -1))


def test_time_distributed_matches_the_oracle():
    model = build_sequential((2, 12, 3), layers.TimeDistributed(TCN(4)))
    expected = oracle.compute_tcn_sequence(model.layers[0].layer, X)[:, -1]
    assert_close(model(X.reshape(4, 2, 12, 3)), expected.reshape(4, 2, 4))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("normalization", ["weight", "batch"])
def test_mixed_precision_matches_the_oracle_and_trains(policy, normalization):
    tcn = TCN(4, normalization=normalization, dtype=policy)
    model = build_sequential((12, 3), tcn, layers.Dense(1))
    assert keras.backend.standardize_dtype(tcn(X).dtype) == policy.removeprefix("mixed_")
    assert_close(ops.cast(tcn(X), "float32"), oracle.compute_tcn_sequence(tcn, X)[:, -1], 0.05)
    assert_loss_decreases(model)


def test_regularizers_apply_to_the_effective_kernels():
    l2 = keras.regularizers.L2(0.5)
    model = build_sequential((12, 3), TCN([4, 4], kernel_regularizer=l2, bias_regularizer=l2))
    blocks = model.layers[0].blocks
    convs = [*blocks[0].convs, blocks[0].projection, *blocks[1].convs]
    penalty = sum(0.5 * (to_numpy(w) ** 2).sum() for conv in convs for w in (conv.kernel, conv.bias))
    model.compile("sgd", "mse")
    assert model.train_on_batch(X, to_numpy(model(X))) == pytest.approx(penalty, rel=1e-4)


def test_training_flag_propagates_to_dropout_and_batch_norm():
    model = SubclassedModel(dropout=0.5, normalization="batch")
    inference_output = to_numpy(model(X))
    assert_close(model(X), inference_output)
    assert np.abs(to_numpy(model(X, training=True)) - to_numpy(model(X, training=True))).max() > 1e-3
    assert all(to_numpy(norm.moving_mean).any() for block in model.tcn.blocks for norm in block.norms)


def test_frozen_layer_uses_moving_statistics_in_training():
    model = build_sequential((12, 3), TCN(4, normalization="batch", trainable=False))
    assert not model.trainable_weights
    assert_close(model(X, training=True), oracle.compute_tcn_sequence(model.layers[0], X)[:, -1])


@pytest.mark.parametrize("spatial", [False, True])
def test_dropout_drops_channels_or_values(spatial):
    block = ResidualBlock(16, dropout=0.5, spatial_dropout=spatial, residual=False, activation="sigmoid")
    dropped = to_numpy(block(X, training=True)) == 0
    assert 0.3 < dropped.mean() < 0.7
    assert (dropped.all(1) == dropped.any(1)).all() == spatial


def test_seed_reproduces_dropout_with_and_without_return_sequences():
    last_output = to_numpy(TCN(4, dropout=0.3, seed=1)(X, training=True))
    assert_close(TCN(4, dropout=0.3, seed=1, return_sequences=True)(X, training=True)[:, -1], last_output)
    assert np.abs(to_numpy(TCN(4, dropout=0.3, seed=2)(X, training=True)) - last_output).max() > 1e-3


@pytest.mark.parametrize("seed", [None, 3])
def test_shared_initializer_produces_distinct_kernels(seed):
    tcn = TCN([3, 3], kernel_initializer=keras.initializers.HeNormal(seed))
    tcn.build((None, None, 3))
    assert len({to_numpy(conv.kernel).tobytes() for block in tcn.blocks for conv in block.convs}) == 4


def test_every_weight_of_a_skip_sum_has_a_gradient():
    tcn = TCN(2, dilations=[1], skip_sum=True, activation="tanh")
    x = make_random_array(4, 5, 4)
    tcn.build(x.shape)
    assert all(
        g.any() for g in oracle.compute_gradients(lambda x: ops.sum(tcn(x)), randomize_weights(tcn), x)
    )


def test_deep_network_has_bounded_initial_output_and_trains():
    x = make_random_array(8, 300, 3)
    model = keras.Sequential([keras.Input((300, 3)), TCN([8] * 9, 2, stacks=2, seed=0), layers.Dense(1)])
    assert np.abs(to_numpy(model(x))).max() < 10
    assert_loss_decreases(model, x)


def compute_rms(x):
    return np.sqrt(np.mean(np.square(x)))


@pytest.mark.parametrize(
    ("features", "arguments"),
    [
        (1, {"dilations": [1]}),
        (3, {"dilations": [1] * 6}),
        (3, {"dilations": [1] * 6, "normalization": None, "skip_sum": True}),
        (3, {"dilations": [1] * 40}),
        (32, {"dilations": [1] * 6}),
        (32, {"dilations": [1] * 40}),
        (3, {"dilations": [1] * 6, "activation": "linear"}),
        (3, {"dilations": [1] * 6, "bias_initializer": keras.initializers.Constant(0.1)}),
    ],
)
def test_initial_output_rms_is_close_to_input_rms(features, arguments):
    tcn = TCN(32, seed=0, **arguments)
    x = make_random_array(8, 170, features)
    tcn.build((None, None, features))
    assert 0.2 < compute_rms(oracle.compute_tcn_sequence(tcn, x)[:, -1]) < 5


def test_oldest_steps_affect_the_output_at_initialization():
    def compute_relative_sensitivity(**arguments):
        tcn = TCN(32, seed=0, **arguments)
        x = make_random_array(16, 125, 2)
        tcn.build(x.shape)
        perturbed_x = np.concatenate([make_random_array(16, 62, 2, seed=1), x[:, 62:]], 1)
        y, perturbed_y = (oracle.compute_tcn_sequence(tcn, series)[:, -1] for series in (x, perturbed_x))
        return compute_rms(y - perturbed_y) / compute_rms(y - y.mean(0))

    small_initializer = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
    assert (
        compute_relative_sensitivity(kernel_initializer=small_initializer) < 0.1
        and compute_relative_sensitivity() > 0.3
    )


@pytest.mark.parametrize("normalization", ["weight", None])
def test_seeded_clone_has_equal_initial_kernels_with_and_without_weight_norm(normalization):
    tcn = TCN([4, 4], seed=0)
    clone = TCN.from_config({**tcn.get_config(), "normalization": normalization})
    assert_close(clone(X), to_numpy(tcn(X)))


def test_output_is_independent_of_image_data_format():
    keras.config.set_image_data_format("channels_first")
    try:
        model = build_sequential((12, 3), TCN(4, separable=True))
        assert_close(model(X), oracle.compute_tcn_sequence(model.layers[0], X)[:, -1])
    finally:
        keras.config.set_image_data_format("channels_last")
