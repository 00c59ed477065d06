"""A command replaces or deletes only unedited files that wsitool wrote, and none of its inputs."""

import contextlib
import io
import multiprocessing
import random
import shutil
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from PIL import Image, PngImagePlugin

from tests.bags import QUICK_TRAINING_OPTIONS, write_cohort, write_labels
from tests.figures import shrink_figures
from tests.slide_files import write_slide
from wsitool.artifacts.files import write_bytes
from wsitool.artifacts.ownership import is_replaceable
from wsitool.artifacts.tables import write_table
from wsitool.artifacts.truncation import is_truncated

pytestmark = pytest.mark.slow

MANIFEST_NAME = ".wsitool-manifest"
REPOSITORY_FILES = {"README.md", ".gitignore"}  # `train` keeps a user's version and continues
ARGUMENTS_BY_COMMAND = {
    "mask": ["a.tif"],
    "qc": ["a.tif"],
    "tile": ["a.tif", "--images", "--mpp", 1],
    "select": ["a.tif", "--method", "blue-ratio", "--mpp", 1],
    "embed": ["a.tif", "--export", "h5", "--mpp", 1, "--encoder", "encoder"],
    "train": ["features", "--labels", "labels.csv", *QUICK_TRAINING_OPTIONS],
    "predict": ["features/s0.h5", "--model", "train"],
    "heatmap": ["predict", "--as", "png,geojson,html"],
    "evaluate": ["train", "--labels", "labels.csv"],
    "explore": ["features"],
    "sample": ["--slides", 1],
}
# For each command, names of user files that it must leave unchanged. They resemble its outputs, or
# match outputs that it writes only with other options or inputs.
UNRELATED_NAMES = {
    "mask": ["a.mask.failed.json", "b.mask.png", ".notes.draft-1.partial"],
    "tile": ["a.tiles/1mpp/x1_y1_tumour.png"],
    "train": ["run/predictions.mine.parquet", "run/x.attention.parquet", "screen.safetensors"],
    "heatmap": ["s0.heatmap.ome.tif"],
    "evaluate": ["survival.png", "survival-2024.svg", "roc-2024.png", "maps.parquet"],
}


def make_foreign_content(name, rng):
    """Return a file of the format of `name`, as another program writes it."""
    buffer, values = io.BytesIO(), np.array([rng.random() for _ in range(12)])
    match Path(name).suffix:
        case ".png" | ".jpg" | ".tif" | ".tiff" as suffix:
            image = Image.frombytes("RGB", (4, 4), rng.randbytes(48))
            image.save(buffer, Image.registered_extensions()[suffix])
        case ".parquet":
            pl.DataFrame({"value": values}).write_parquet(buffer)
        case ".safetensors":
            return safetensors.numpy.save({"weight": values})
        case ".h5":
            with h5py.File(buffer, "w") as file:
                file["features"] = values
        case _:
            return f'{{"value": {rng.random()}}}\n'.encode()
    return buffer.getvalue()


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return contents


def read_files(directory):
    paths = filter(Path.is_file, sorted(directory.rglob("*")))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def make_unrelated_files(command):
    names = UNRELATED_NAMES.get(command, ())
    return {name: make_foreign_content(name, random.Random(name)) for name in names}


@pytest.fixture(scope="module")
def workspace(cli, encoder, tmp_path_factory):
    """Run each command once, and return the parent of the output directories.

    Each output directory is named after its command, and already contains the command's
    `UNRELATED_NAMES` files before the run.
    """
    directory = tmp_path_factory.mktemp("ownership")
    with (
        contextlib.chdir(directory),
        shrink_figures(),
        mock.patch("wsitool.training.feature_trainer.MIN_STEPS_PER_EPOCH", 1),
    ):
        write_cohort(suffix=".h5"), write_labels(), write_slide(Path("a.tif"))
        Path("encoder").symlink_to(encoder)
        for command, arguments in ARGUMENTS_BY_COMMAND.items():
            write_files(Path(command), make_unrelated_files(command))
            cli(command, *arguments, *([] if command == "sample" else ["-o"]), command)
    return directory


@pytest.fixture
def run_command(cli, workspace, tmp_path, monkeypatch, disable_cohort_repetition):
    """Return a function that runs a command into `tmp_path / "out"` and returns its stderr."""
    monkeypatch.chdir(workspace)

    def run(command, *options, status=1):
        flag = [] if command == "sample" else ["-o"]
        arguments = command, *ARGUMENTS_BY_COMMAND[command], *options, *flag, tmp_path / "out"
        return cli(*arguments, status=status).stderr

    return run


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def list_output_names(directory):
    unrelated_names = UNRELATED_NAMES.get(directory.name, ())
    return [name for name in read_files(directory) if name not in unrelated_names]


def get_recompute_options(command):
    options = {"evaluate": [], "explore": [], "sample": ["--seed", 1]}
    return options.get(command, ["--force"])


@pytest.mark.parametrize("command", UNRELATED_NAMES)
def test_files_with_similar_names_are_kept(workspace, command):
    assert make_unrelated_files(command).items() <= read_files(workspace / command).items()


@pytest.mark.parametrize("command", ARGUMENTS_BY_COMMAND)
def test_foreign_file_with_output_name_stops_command(
    run_command, workspace, output_directory, command
):
    rng, names = random.Random(command), list_output_names(workspace / command)
    single_names = [[name] for name in names if name not in REPOSITORY_FILES]
    for foreign_names in [names, *single_names]:
        contents = {
            name: rng.choice([make_foreign_content(name, rng), rng.randbytes(rng.randint(1, 99))])
            for name in foreign_names
        }
        write_files(output_directory, contents)
        stderr = run_command(command, *get_recompute_options(command))
        assert read_files(output_directory) == contents
        assert any(str(output_directory / name) in stderr for name in foreign_names), stderr
        shutil.rmtree(output_directory)


@pytest.mark.parametrize("command", ARGUMENTS_BY_COMMAND)
def test_edited_output_stops_command(run_command, workspace, output_directory, command):
    shutil.copytree(workspace / command, output_directory)
    original_contents = read_files(output_directory)
    for name in list_output_names(workspace / command):
        if Path(name).name not in {*REPOSITORY_FILES, MANIFEST_NAME}:
            edited_contents = write_files(
                output_directory, {name: original_contents[name] + b"\nedited\n"}
            )
            assert f"{name} was changed" in run_command(command, *get_recompute_options(command))
            assert read_files(output_directory) == original_contents | edited_contents
            write_files(output_directory, {name: original_contents[name]})


@pytest.mark.parametrize("command", ARGUMENTS_BY_COMMAND)
def test_outputs_without_a_manifest_are_recognized(workspace, output_directory, command):
    shutil.copytree(
        workspace / command, output_directory, ignore=shutil.ignore_patterns(MANIFEST_NAME)
    )
    protected_names = {
        name for name in read_files(output_directory) if not is_replaceable(output_directory / name)
    }
    assert (
        protected_names - {*REPOSITORY_FILES, "labels.csv"} == make_unrelated_files(command).keys()
    )


@pytest.mark.parametrize("command", ["mask", "tile", "sample"])
def test_outputs_without_a_manifest_are_replaced(run_command, workspace, output_directory, command):
    shutil.copytree(
        workspace / command, output_directory, ignore=shutil.ignore_patterns(MANIFEST_NAME)
    )
    run_command(command, *get_recompute_options(command), status=0)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_edited_preview_is_kept(run_command, workspace, output_directory, has_manifest):
    shutil.copytree(workspace / "mask", output_directory)
    if not has_manifest:
        (output_directory / MANIFEST_NAME).unlink()
    with Image.open(output_directory / "a.mask.png") as preview:
        preview.putpixel((0, 0), (255, 0, 0))
        preview.save(output_directory / "a.mask.png")
    edited_content = (output_directory / "a.mask.png").read_bytes()
    assert "1 up to date" in run_command("mask", status=0)
    assert "a.mask.png" in run_command("mask", "--force")
    assert (output_directory / "a.mask.png").read_bytes() == edited_content


def test_edited_heatmap_with_intact_header_is_kept(run_command, workspace, output_directory):
    shutil.copytree(workspace / "heatmap", output_directory)
    with Image.open(output_directory / "s0.heatmap.png") as image:
        (metadata := PngImagePlugin.PngInfo()).add_text("wsitool", image.info["wsitool"])
        image.crop((0, 0, 9, 9)).save(output_directory / "s0.heatmap.png", pnginfo=metadata)
    assert "s0.heatmap.png was changed" in run_command("heatmap", "--force")


def test_conflict_for_last_slide_stops_before_any_write(run_command, output_directory, tmp_path):
    contents = write_files(output_directory, {"z.mask.png": b"drawn by hand"})
    assert "z.mask.png" in run_command("mask", write_slide(tmp_path / "z.tif"))
    assert read_files(output_directory) == contents


def test_conflict_for_piped_slide_stops_command(cli):
    contents = write_files(Path("masks"), {"a.mask.png": b"drawn by hand"})
    result = cli("mask", "-", stdin=f"{write_slide(Path('a.tif'))}\n", status=1)
    assert "a.mask.png" in result.stderr
    assert read_files(Path("masks")) == contents


def test_embed_keeps_a_foreign_export_at_another_scale(run_command, output_directory):
    contents = write_files(
        output_directory, {"h5/2mpp/a.h5": make_foreign_content("a.h5", random.Random(0))}
    )
    run_command("embed", status=0)
    assert contents.items() <= read_files(output_directory).items()


@pytest.mark.parametrize(
    ("command", "name"), [("evaluate", "patients.parquet"), ("explore", "slides.parquet")]
)
def test_label_table_is_not_replaced(cli, workspace, command, name):
    write_table(Path(name), pl.read_csv(workspace / "labels.csv"))  # so that wsitool owns it
    contents = read_files(Path())
    arguments = workspace / ARGUMENTS_BY_COMMAND[command][0], "--labels", name, "-o", "."
    assert f"{name} is one of the command's inputs" in cli(command, *arguments, status=1).stderr
    assert read_files(Path()) == contents


def test_select_does_not_replace_its_tile_table(cli, workspace, output_directory):
    shutil.copytree(workspace / "tile", output_directory)
    result = cli(
        "select", output_directory, "--method", "blue-ratio", "-o", output_directory, status=1
    )
    assert "a.tiles.parquet is one of the command's inputs" in result.stderr


def test_train_does_not_replace_its_initial_model(run_command, workspace, output_directory):
    shutil.copytree(workspace / "train", output_directory)
    assert "model.json is one of the command's inputs" in run_command(
        "train", "--init", output_directory, "--force"
    )


def test_train_keeps_existing_readme_and_gitignore(run_command, output_directory):
    contents = write_files(
        output_directory, {"README.md": b"# Our study\n", ".gitignore": b"*.log\n"}
    )
    assert "add the line run/" in run_command("train", status=0)
    assert contents.items() <= read_files(output_directory).items()
    assert (output_directory / "run/.gitignore").read_text() == "*\n"


def test_model_card_with_an_edited_generated_section_is_kept(
    run_command, workspace, output_directory
):
    shutil.copytree(workspace / "train", output_directory)
    card = (output_directory / "README.md").read_text().replace("## Results", "## Internal results")
    (output_directory / "README.md").write_text(card)
    run_command("train", status=0)
    assert (output_directory / "README.md").read_text() == card


def test_edited_config_record_is_kept_when_used_as_config(cli):
    cli("mask", write_slide(Path("a.tif")))
    config_path = Path("masks/mask.config.toml")
    config_path.write_text(text := config_path.read_text() + "# a note\n")
    cli("mask", "--config", config_path)
    assert config_path.read_text() == text


def test_write_succeeds_after_kill_before_rename(tmp_path):
    write_bytes(path := tmp_path / "a.txt", b"first")
    with (
        mock.patch.object(Path, "replace", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        write_bytes(path, b"second")
    with (tmp_path / MANIFEST_NAME).open("ab") as manifest:
        manifest.write(b"0123abc")  # simulates a line that a killed process left incomplete
    for content in (b"third", b"fourth"):
        write_bytes(path, content)
    assert path.read_bytes() == b"fourth"


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_concurrent_processes_list_every_file(tmp_path):
    def write_outputs(worker):
        for index in range(20):
            write_bytes(tmp_path / f"{worker}-{index}.txt", b"slide")
            write_bytes(tmp_path / "summary.txt", f"{worker} {index}".encode())

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=write_outputs, args=[worker]) for worker in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 4
    assert sum(map(is_replaceable, tmp_path.glob("*.txt"))) == 81


@pytest.mark.parametrize("command", ARGUMENTS_BY_COMMAND)
def test_truncation_is_detected_in_every_format(workspace, tmp_path, command):
    rng = random.Random(command)
    for name in list_output_names(workspace / command):
        suffix, content = Path(name).suffix, (workspace / command / name).read_bytes()
        assert not is_truncated(workspace / command / name), name
        if suffix not in ("", ".toml", ".md", ".csv", ".tiff") and command != "sample":
            truncated_path = tmp_path / f"truncated{suffix}"
            truncated_path.write_bytes(content[: rng.randrange(len(content) - 9)])
            assert is_truncated(truncated_path), name
