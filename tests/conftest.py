import os
import shutil

import filelock
import pytest
import torch
from hypothesis import settings
from support import CONFIG, config_of, example_model, pictures

import frcnn2trt
from frcnn2trt.engine.cuda import find_gpu
from frcnn2trt.experiment.contenders import torchvision_export

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

IN_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IN_WORKER:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and find_gpu() is None:
        pytest.skip("needs an NVIDIA GPU, and the driver finds none")


# Which tests a worker ran before differs from run to run, and must not change an untrained model's weights.
@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """One for all the workers of a run."""
    return tmp_path_factory.getbasetemp().parent if IN_WORKER else tmp_path_factory.getbasetemp()


@pytest.fixture(scope="session")
def exported(run_folder):
    """The folder of a variant, exported once per run. Tests that change it take a copy."""

    def folder_of(variant):
        folder = run_folder / f"exported-{variant}"
        with filelock.FileLock(f"{folder}.lock"):
            if not (folder / "model.json").exists():
                frcnn2trt.export_config(config_of(variant), folder)
        return folder

    return folder_of


@pytest.fixture
def copy_of(exported, tmp_path):
    return lambda variant: shutil.copytree(exported(variant), tmp_path / variant)


@pytest.fixture
def converted(copy_of):
    """A folder of this test's own, with a graph and an engine."""
    return frcnn2trt.build_engine(CONFIG, copy_of("ranged")).folder


@pytest.fixture(scope="session")
def torchvisions_onnx(tmp_path_factory):
    path = tmp_path_factory.mktemp("torchvision") / "faster_rcnn.onnx"
    path.write_bytes(torchvision_export(example_model(), pictures(1)))
    return path
