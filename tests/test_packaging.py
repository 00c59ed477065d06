"""The installed program. `benchmarks/installs.sh` also tests installing its dependencies."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROJECT_ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_installed(tmp_path):
    """Install the wheel in `environment/`, and return a function that runs a command there."""
    pip = sys.executable, "-m", "pip", "--quiet"
    subprocess.run([*pip, "wheel", "--no-deps", PROJECT_ROOT], check=True)
    venv.create(venv_directory := tmp_path / "environment", symlinks=True)
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    python, (wheel,) = venv_directory / "bin/python", tmp_path.glob("*.whl")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wheel], check=True)
    # Adds the dependencies to sys.path. The .pth file of the editable checkout is not processed.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    environment = os.environ | {"PATH": f"{venv_directory}/bin:/usr/bin:/bin", "PYTHONPATH": ""}

    def run_command(*command):
        return subprocess.check_output(command, env=environment, text=True).strip()

    return run_command


def list_package_files(directory):
    paths = (path for path in directory.rglob("*.*") if "__pycache__" not in path.parts)
    return {path.relative_to(directory) for path in paths if not path.name.startswith(".")}


def test_wheel_installs_command_and_every_package_file(run_installed, tmp_path):
    (package,) = tmp_path.glob("environment/lib/*/site-packages/wsitool")
    assert run_installed("python", "-c", "import wsitool; print(*wsitool.__path__)") == str(package)
    installed_files = list_package_files(package)
    assert installed_files == list_package_files(PROJECT_ROOT / "wsitool")
    assert {Path("py.typed"), Path("api/signatures.pyi")} < installed_files
    (wheel,) = tmp_path.glob("*.whl")
    assert (
        run_installed("wsitool", "--version")
        == run_installed("python", "-m", "wsitool", "--version")
        == f"wsitool {wheel.name.split('-')[1]}"
    )


@pytest.mark.benchmark
def test_installed_wheel_passes_smoke_test(run_installed):
    assert "sample-001.heatmap.html" in run_installed(PROJECT_ROOT / "examples/ci_smoke.sh")


def test_shell_completes_commands_and_options():
    def get_completions(*words):
        variables = {"COMP_WORDS": " ".join(words), "COMP_CWORD": str(len(words) - 1)}
        environment = os.environ | variables | {"_WSITOOL_COMPLETE": "complete_bash"}
        return subprocess.check_output(["wsitool"], env=environment, text=True).split()

    assert get_completions("wsitool", "hea") == ["heatmap"]
    assert get_completions("wsitool", "embed", "--sha") == ["--shard"]


def test_no_color_disables_terminal_colors():
    def detect_colors(**variables):
        environment = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""} | variables
        result = subprocess.run(
            "wsitool mask x; wsitool -h", shell=True, capture_output=True, env=environment
        )
        return [
            bool(re.search(rb"\x1b\[[\d;]*3\d", stream))
            for stream in (result.stdout, result.stderr)
        ]

    assert detect_colors() == [True, True]
    assert detect_colors(NO_COLOR="1") == [False, False]
