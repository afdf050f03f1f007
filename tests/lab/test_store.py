"""Results folders: what they keep, what damage does to them, and those of earlier releases."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from adagrad_jax import lab
from adagrad_jax.lab import cli, runner, trainer
from adagrad_jax.lab.store import Store

HERE = Path(__file__).parent
STOPPED = HERE / "stored_checkpoints" / "0.1.0"
CONFIG = STOPPED / "config.toml"


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    """A finished run's files, with the checkpoint that it had on the way."""
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "CHECKPOINT_SECONDS", 0)
        patch.setattr(trainer.bisect, "bisect", lambda *arguments: 0)  # one measurement a stretch
        patch.setattr(Path, "unlink", lambda *arguments, **options: None)
        lab.run(CONFIG, only=["adam"], out=folder, progress=False)
    return folder


@pytest.fixture
def store(unfinished, tmp_path):
    shutil.copytree(unfinished, tmp_path / "out")
    return Store(tmp_path / "out", lab.load_config(CONFIG, only=["adam"]), None)


def flips(path):
    """Flips one bit in each byte of a file in turn."""
    data = path.read_bytes()
    for i, byte in enumerate(data):
        path.write_bytes(data[:i] + bytes([byte ^ 1 << i % 8]) + data[i + 1 :])
        yield
    path.write_bytes(data)


def test_any_flipped_bit_or_cut_in_a_checkpoint_is_refused(store):
    path = store.folder / "curves/1-0.msgpack"
    for _ in flips(path):
        with pytest.raises(lab.InputError, match=r"1-0\.msgpack: it is damaged"):
            store.checkpoint((0, 0), dict)
    data = path.read_bytes()
    for cut in (1, 32, 33, len(data)):
        path.write_bytes(data[:-cut])
        with pytest.raises(lab.InputError, match="damaged"):
            store.checkpoint((0, 0), dict)


def test_another_runs_checkpoint_is_refused(store):
    shutil.copy(store.folder / "curves/1-0.msgpack", store.folder / "curves/1-1.msgpack")
    with pytest.raises(lab.InputError, match="another run's"):
        store.checkpoint((0, 1), dict)


@pytest.mark.parametrize("name", ["config.json", "curves/1-0.json", "parameters/1-0.npz"])
def test_a_flipped_bit_in_a_result_is_refused_or_harmless(name, store):
    def read():
        experiment = lab.load_results(store.folder)
        weights = experiment["adam"].parameters()
        return experiment.config, experiment["adam"].curves, repr(weights)

    expected, refusals = read(), []
    for _ in flips(store.folder / name):
        try:
            assert read() == expected
        except lab.InputError as error:
            refusals.append(str(error))
    assert refusals
    assert all(Path(name).name in refusal for refusal in refusals)


def test_the_saved_parameters_give_the_last_loss(store):
    outcome = lab.load_results(store.folder)["adam"]
    ((a, y),) = lab.datasets.load_libsvm(STOPPED / "data.txt")
    with np.load(store.folder / "parameters/1-0.npz") as archive:
        np.testing.assert_array_equal(archive["weights"], outcome.parameters(0)["weights"])
        margins = (2 * y - 1) * (a @ archive["weights"])
    assert np.logaddexp(0, -margins).mean() == pytest.approx(outcome.final("loss"), rel=1e-12)
    with pytest.raises(KeyError, match="Seed 5"):
        outcome.parameters(5)


def test_a_full_disk_names_the_file_and_the_command_goes_on_later(store, monkeypatch, capsys):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    whole = lab.load_results(store.folder)["adam"].curves[0]
    for name in ("curves/1-0.json", "parameters/1-0.npz"):
        (store.folder / name).unlink()
    arguments = ["run", str(CONFIG), "--only", "adam", "--out", str(store.folder), "--quiet"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert cli.main(arguments) == 1
    path = store.folder / "parameters/1-0.npz"
    assert capsys.readouterr().err.endswith(f"adagrad-jax: {path}: No space left on device.\n")
    assert not list(store.folder.rglob("*.partial"))
    assert cli.main(arguments) == 0
    assert lab.load_results(store.folder)["adam"].curves[0].series == whole.series


@pytest.mark.parametrize("folder", sorted(HERE.glob("stored_results/*")), ids=lambda p: p.name)
def test_released_results_and_configs_open(folder):
    stored, fresh = lab.load_results(folder), lab.run(folder / "config.toml", progress=False)
    assert len(stored.outcomes) == len(fresh.outcomes) > 0
    for old, new in zip(stored.outcomes, fresh.outcomes, strict=True):
        np.testing.assert_allclose(old.by_seed("loss"), new.by_seed("loss"), rtol=1e-6)


@pytest.mark.parametrize("folder", sorted(HERE.glob("stored_checkpoints/*")), ids=lambda p: p.name)
def test_runs_that_a_release_left_unfinished_go_on_to_its_results(folder, tmp_path, monkeypatch):
    shutil.copytree(folder / "results", tmp_path / "out")
    starts, extend = set(), trainer.Trainer.extend
    monkeypatch.setattr(
        trainer.Trainer, "extend", lambda *a: (starts.add(a[2].steps_taken), extend(*a))[1]
    )
    experiment = lab.run(folder / "config.toml", out=tmp_path / "out", progress=False)
    assert starts == {40}
    for label, losses in json.loads((folder / "losses.json").read_bytes()).items():
        np.testing.assert_allclose(experiment[label].typical("loss"), losses, rtol=1e-12)


def test_results_from_a_later_release_are_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"format": 99}')
    with pytest.raises(lab.InputError, match="its format is 99"):
        lab.load_results(tmp_path)
