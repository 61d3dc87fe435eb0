"""The package works once installed, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from support import EXAMPLE, ROOT

pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_converts_a_model(exported, tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    run(programs / "pip", "install", "--no-deps", requirement)
    # The dependencies are borrowed, which saves installing torch again. This path comes after the copy's own.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    project = shutil.copytree(EXAMPLE, tmp_path / "project")
    if source == "git":  # the wheel shows that an installed copy exports and builds
        shutil.copytree(exported("ranged", engine=True), project / "build" / "shapes")

    assert str(packages) in run(programs / "python", "-c", "import frcnn2trt; print(frcnn2trt.__file__)", cwd=project)
    assert "Verification passed" in run(programs / "frcnn2trt", "convert", "shapes.yaml", cwd=project)
    assert "Wrote" in run(programs / "frcnn2trt", "init", "--architecture", "fasterrcnn_resnet50_fpn", cwd=project)
    run(programs / "frcnn2trt", "package", "build/shapes", "--cpp", "cpp", cwd=project)
    assert (project / "cpp" / "include" / "frcnn2trt" / "detector.h").is_file()
