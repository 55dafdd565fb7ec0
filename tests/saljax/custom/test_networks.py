import pickle
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepshallow_jax
import saljax
from saljax_common.training import workdir as workdirs

CONFIG_FIELDS = {"size": 16, "steps": 20, "batch_size": 4, "checkpoint_every": 10, "augment": False}


class LinenNetwork(nn.Module):
    dropout_rate: float = 0.1

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.7, name="norm")(x)
        x = nn.Dropout(self.dropout_rate, deterministic=not train)(x)
        return nn.WeightNorm(nn.Dense(1))(x)


def make_nnx_network():
    from tests.nnx_network import NnxNetwork

    return NnxNetwork()


def train_network(network, disc_dataset, workdir, **changes):
    arguments = {"loss": optax.sigmoid_binary_cross_entropy, "optimizer": optax.adam(0.2)}
    return saljax.train(network, disc_dataset, workdir, **(arguments | CONFIG_FIELDS | changes))


@pytest.fixture(scope="module")
def finished_workdir(disc_dataset, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("linen")
    train_network(LinenNetwork(), disc_dataset, workdir)
    return workdir


@pytest.mark.parametrize("make_network", [LinenNetwork, make_nnx_network])
def test_network_with_dropout_and_batch_stats_trains_resumes_and_reloads(
    make_network, disc_dataset, finished_workdir, tmp_path
):
    workdir = finished_workdir if make_network is LinenNetwork else tmp_path / "uninterrupted"
    model = train_network(make_network(), disc_dataset, workdir)
    assert saljax.evaluate(model, disc_dataset)["max_f"] > 0.85
    statistics = model.params["collections"]
    red, _, blue = statistics.get("batch_stats", statistics)["norm"]["mean"]
    assert blue == pytest.approx(44.5 / 255, abs=0.01) and red > blue + 0.05

    resumed_workdir = shutil.copytree(workdir, tmp_path / "interrupted")
    shutil.rmtree(resumed_workdir / "checkpoints/20")
    shutil.rmtree(resumed_workdir / "last")
    train_network(make_network(), disc_dataset, resumed_workdir)
    np.testing.assert_equal(
        *(saljax.load_weights(run / "last")[1] for run in (workdir, resumed_workdir))
    )

    rgb = saljax.open_dataset(disc_dataset)[0]["image"]
    reloaded_model = pickle.loads(pickle.dumps(saljax.load(workdir, network=make_network())))
    assert reloaded_model.fingerprint == model.fingerprint
    np.testing.assert_array_equal(reloaded_model(rgb), model(rgb))
    assert np.abs(model.apply(model.params, rgb) - model(rgb)).mean() < 1 / 255


def test_dropout_varies_by_step_and_collections_ignore_padding(disc_dataset, tmp_path):
    class DropoutCounter(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic):
            is_retained = nn.Dropout(0.5)(jnp.ones(64), deterministic) > 0
            counts = self.variable("counts", "retained", jnp.zeros, 64)
            if not deterministic:
                counts.value += is_retained
            return nn.Dense(1)(x)

    # The third micro-batch contains only padding.
    train_network(DropoutCounter(), disc_dataset, tmp_path, micro_batches=3)
    counts = saljax.load_weights(tmp_path / "last")[1]["collections"]["counts"]["retained"]
    assert counts.min() > 4 and counts.max() < 16 and counts.mean() == pytest.approx(10, abs=1)


@pytest.mark.parametrize(
    ("network", "changes", "message"),
    [
        (LinenNetwork(0.2), {}, "another network"),
        (LinenNetwork(), {"loss": optax.sigmoid_focal_loss}, "another loss"),
        (LinenNetwork(), {"optimizer": optax.adam(0.1)}, "another optimizer"),
        (
            LinenNetwork(),
            {"learning_rate": 0.1, "overwrite": True},
            "learning_rate=0.1 has no effect",
        ),
        (LinenNetwork(), {"optimizer": optax.adam}, r"optax.adam\(1e-3\)"),
        (LinenNetwork, {}, "network must be a Flax module"),
        (nn.Dense(2), {}, r"\[B, H, W, 1\]"),
        (nn.Sequential([nn.BatchNorm(False), nn.Dense(1)]), {}, "when it should predict"),
        (
            LinenNetwork(),
            {"augment": lambda key, image, mask: image},
            r"<lambda> .* mask \[16, 16\]",
        ),
        ("vit", {}, "require a custom Flax network"),
    ],
)
def test_invalid_arguments_are_rejected_and_preserve_checkpoints(
    disc_dataset, finished_workdir, network, changes, message
):
    with pytest.raises(saljax.UsageError, match=message):
        train_network(network, disc_dataset, finished_workdir, **changes)
    assert (finished_workdir / "checkpoints/20").exists()


def test_run_resumes_after_upgrade_changes_code_digests(
    disc_dataset, finished_workdir, monkeypatch, caplog
):
    versions = workdirs.get_package_versions() | {"jax": "99"}
    monkeypatch.setattr(workdirs, "get_package_versions", lambda: versions)
    monkeypatch.setattr("saljax.custom.training.hash_traced_function", lambda *_: "new")
    train_network(LinenNetwork(), disc_dataset, finished_workdir)
    assert "assuming that custom code is unchanged" in caplog.text


def test_load_requires_matching_network(finished_workdir, tmp_path):
    class NegatedNetwork(LinenNetwork):
        def __call__(self, x, train):
            return -super().__call__(x, train)

    saljax.export(finished_workdir, tmp_path)
    for network, message in [
        (None, "network=YourNetwork"),
        (nn.Dense(1), "does not fit"),
        (NegatedNetwork(), r"another network \(LinenNetwork\): network=NegatedNetwork"),
    ]:
        with pytest.raises(saljax.UsageError, match=message):
            saljax.load(tmp_path, network=network)
    assert saljax.load(tmp_path, network=LinenNetwork(dropout_rate=0.0)).params


def test_external_variables_build_a_model_and_initialize_training(disc_dataset, tmp_path):
    variables = {"params": {"kernel": np.float32([[30], [0], [0]]), "bias": np.float32([-15])}}
    model = saljax.from_network(nn.Dense(1), variables, size=16)
    assert saljax.evaluate(model, disc_dataset)["max_f"] > 0.85
    saljax.train(nn.Dense(1), disc_dataset, tmp_path, init=variables, **CONFIG_FIELDS)
    assert 0 < abs(saljax.load_weights(tmp_path / "last")[1]["kernel"][0, 0] - 30) < 0.1
    other_variables = jax.tree.map(np.negative, variables)
    other_model = saljax.from_network(nn.Dense(1), other_variables, size=16)
    assert other_model.fingerprint != model.fingerprint
    with pytest.raises(saljax.UsageError, match="another set of initial params"):
        saljax.train(nn.Dense(1), disc_dataset, tmp_path, init=other_variables, **CONFIG_FIELDS)


def test_registered_backbone_supports_dropout_and_batch_stats(disc_dataset, tmp_path):
    class Backbone(nn.Module):
        @nn.compact
        def __call__(self, x, keys=None):
            x = nn.BatchNorm(keys is None, momentum=0.5)(x[:, ::4, ::4])
            return nn.Dropout(0.1, deterministic=keys is None)(x)

    deepshallow_jax.register_backbone("batch-norm", lambda config, dtype: Backbone())
    fields = CONFIG_FIELDS | {"size": 32, "shallow": "none", "head_learning_rate": 0.1}
    model = saljax.train(
        "vit", disc_dataset, tmp_path, backbone="batch-norm", pretrained="", drawn_share=0, **fields
    )
    assert saljax.evaluate(model, disc_dataset)["max_f"] > 0.7
    statistics = model.params["collections"]["batch_stats"]["backbone"]["BatchNorm_0"]
    assert statistics["mean"].max() < -0.5
