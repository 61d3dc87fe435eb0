"""What users are told on machines that are not here. The driver is a stand-in, and TensorRT-RTX is the real one."""

import sys
from importlib import metadata

import pytest
from stand_ins import with_gpu
from support import CONFIG, IMAGES, cli

import frcnn2trt
from frcnn2trt.engine import backend, cuda, installs
from frcnn2trt.engine.targets import rtx_misses

pytestmark = pytest.mark.skipif(cuda.find_gpu() is not None, reason="needs a machine with no GPU")

T4, ORIN, H100 = (7, 5), (8, 7), (9, 0)


@pytest.fixture(autouse=True)
def _no_classic_tensorrt(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)


@pytest.mark.parametrize(
    ("capability", "fix"), [(T4, "engine.targets: [sm75]"), (ORIN, "classic TensorRT"), (H100, "pip install tensorrt")]
)
def test_an_engine_that_this_gpu_cannot_load_is_not_built(monkeypatch, tmp_path, capability, fix):
    with_gpu(monkeypatch, capability=capability)
    assert fix in cli("convert", CONFIG, "--out", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("capability", "targets", "loads"),
    [
        ((8, 9), [], True),
        ((12, 1), [], True),
        (T4, ["sm75"], True),
        ((8, 6), ["sm89"], False),
        ((10, 0), ["current"], False),
    ],
)
def test_the_gpu_is_compared_with_the_targets(capability, targets, loads):
    assert (rtx_misses(cuda.Gpu(0, "x", capability, (13, 0)), targets) is None) == loads


def test_a_folder_whose_engine_is_for_other_gpus_says_so(converted, monkeypatch):
    with_gpu(monkeypatch, capability=H100)
    assert "Stand-in (SM 9.0) is not among the engine's targets" in frcnn2trt.load(converted).why_no_engine


@pytest.mark.filterwarnings("ignore:Checking")
def test_gpu_check_skips_what_this_gpu_cannot_load(monkeypatch, tmp_path):
    with_gpu(monkeypatch, capability=H100)
    assert {check.outcome for check in frcnn2trt.gpu_check(CONFIG, IMAGES, tmp_path)} == {"skipped"}
    assert "use classic TensorRT" in (tmp_path / "report.md").read_text()


def test_a_runtime_that_cannot_start_is_explained_and_not_called_usable(converted, monkeypatch):
    with_gpu(monkeypatch)  # the real runtime then misses the real driver

    def refuse(logger):
        logger.log(logger.Severity.ERROR, "CUDA initialization failure")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(backend.import_backend("rtx").trt, "Runtime", refuse)
    assert "runtime cannot start: CUDA initialization failure" in frcnn2trt.load(converted).why_no_engine
    assert "TensorRT-RTX  not usable" in cli("doctor", status=1)


@pytest.mark.skipif(not metadata.version("cuda-bindings").startswith("13"), reason="needs the CUDA 13 libraries")
def test_doctor_names_what_a_cuda_12_driver_cannot_run(monkeypatch):
    with_gpu(monkeypatch, version=12040)
    output = cli("doctor", status=1)
    assert "Stand-in (SM 8.6), with a driver for CUDA 12.4" in output
    assert "tensorrt-rtx-cu13-libs && pip install tensorrt-rtx-cu12" in output
    assert 'pip install "cuda-bindings<13"' in output
    assert "torch is built for CUDA 13" in output


def test_a_cpu_torch_is_named_as_that(monkeypatch):
    monkeypatch.setattr(installs.runpy, "run_path", lambda _: {"cuda": None})
    assert "torch is a CPU build" in installs.torch_mismatch(cuda.Gpu(0, "x", (8, 6), (13, 0)))


def test_a_system_tensorrt_is_found_from_a_plain_environment(monkeypatch, tmp_path):
    """The package is a stand-in."""
    (tmp_path / "tensorrt").mkdir()
    (tmp_path / "tensorrt" / "__init__.py").write_text("from .version import __version__")
    (tmp_path / "tensorrt" / "version.py").write_text("__version__ = '10.3.0'")
    monkeypatch.setattr(backend, "SYSTEM_PACKAGES", tmp_path)
    del sys.modules["tensorrt"]
    assert str(backend.import_backend("tensorrt")) == "TensorRT 10.3.0"
    assert str(tmp_path) not in sys.path
    del sys.modules["tensorrt.version"]
