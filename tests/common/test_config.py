import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest

import bsfe_jax
import deepshallow_jax
from saljax_common import config as configs
from saljax_common.config import override_config, read_recipe
from saljax_common.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Config(configs.Config):
    steps: int = 1
    learning_rate: float = 0.1
    augment: bool = True
    name: str = "a"
    sizes: tuple[int, ...] = ()


PRESETS = {"small": Config(), "large": Config(steps=9)}


def test_override_config_accepts_text_and_typed_values():
    text_changes = {"steps": "1e3", "learning_rate": "3e-4", "augment": "False", "sizes": "[1, 2]"}
    typed_changes = {"steps": 1000, "learning_rate": 3e-4, "augment": False, "sizes": [1, 2]}
    expected = Config(1000, 3e-4, False, "a", (1, 2))
    assert override_config(Config(), text_changes) == expected
    assert override_config(Config(), typed_changes) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learningrate": 1}, "did you mean 'learning_rate'"),
        ({"steps": 1.5}, "steps must be an integer, got 1.5"),
        ({"steps": True}, "steps must be an integer, got True"),
        ({"steps": np.True_}, "steps must be an integer"),
        ({"steps": "1,000"}, "steps must be an integer"),
        ({"steps": "inf"}, "steps must be an integer"),
        ({"learning_rate": "nan"}, "a finite number"),
        ({"learning_rate": np.inf}, "a finite number"),
        ({"learning_rate": False}, "a finite number"),
        ({"augment": "maybe"}, "true or false"),
        ({"augment": 1}, "true or false"),
        ({"name": None}, "name must be a valid string, got None"),
        ({"sizes": "1,x"}, "sizes must be an integer, got '1,x'"),
    ],
)
def test_override_config_rejects_invalid_changes(changes, message):
    with pytest.raises(UsageError, match=message):
        override_config(Config(), changes)


def test_numpy_scalars_and_paths_become_builtin_types():
    values = np.int64(2**62 + 1), np.float32(0.1), np.False_, Path("b"), np.uint8(3)
    config = Config(*values)
    assert dataclasses.astuple(config) == (2**62 + 1, 0.1, False, "b", (3,))
    assert [type(value) for value in dataclasses.astuple(config)] == [int, float, bool, str, tuple]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 0}, "steps must be greater than or equal to 1, got 0."),
        ({"drop_path": 1}, "drop_path must be less than 1, got 1."),
        ({"output_stride": "4"}, "output_stride must be 8 or 16, got '4'."),
        ({"optimizer": "lion"}, "optimizer must be 'adamw' or 'sgd', got 'lion'."),
        ({"size": 100}, "size must be a multiple of 14 (182, 224, 364, ...), got 100."),
        ({"grow": True}, "backbone must be resnet101 if grow is true, got 'dinov2-small'."),
    ],
)
def test_constructor_replace_and_override_raise_the_same_error(changes, message):
    config = deepshallow_jax.DeepShallowConfig()
    for build_config in (
        lambda: deepshallow_jax.DeepShallowConfig(**changes),
        lambda: dataclasses.replace(config, **changes),
        lambda: override_config(config, changes),
    ):
        with pytest.raises(UsageError) as error:
            build_config()
        assert str(error.value) == message


@pytest.mark.parametrize("presets", [bsfe_jax.PRESETS, deepshallow_jax.PRESETS])
def test_presets_survive_pickle_and_asdict_with_their_names(presets):
    for name, preset in presets.items():
        for copy in pickle.loads(pickle.dumps(preset)), type(preset)(**dataclasses.asdict(preset)):
            assert (copy, hash(copy), copy.preset) == (preset, hash(preset), name)
        assert dataclasses.replace(preset, preset="") == preset
        with pytest.raises(UsageError, match="No config field 'preset'"):
            override_config(preset, {"preset": "paper"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_recipe_returns_preset_and_changes(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text('{"preset": "large",\r\n "name": "é"}', encoding)
    assert read_recipe(path, PRESETS) == ("large", {"name": "é"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"steps": 1,}', "not valid JSON"),
        ('{"steps": 1, "steps": 2}', "given twice"),
        ("[1]", "one JSON object"),
        ('{"preset": "huge"}', "choose from small, large"),
    ],
)
def test_read_recipe_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_recipe(tmp_path / "config.json", PRESETS)
