"""The manual matches the program: its reference, links, settings and Python example."""

import re
from pathlib import Path

import pytest

from tests.reference import format_reference
from tests.slide_files import copy_slides
from wsitool.models.registry import ARCHITECTURES
from wsitool.training.feature_trainer import FeatureTrainingSettings
from wsitool.training.stage_schedule import PixelTrainingSettings

PROJECT_ROOT = Path(__file__).parents[1]
PAGE_PATHS = sorted([*PROJECT_ROOT.glob("*.md"), *PROJECT_ROOT.glob("docs/*.md")])


def test_command_reference_matches_cli():
    assert (PROJECT_ROOT / "docs/reference.md").read_text() == format_reference()


@pytest.mark.slow
@pytest.mark.usefixtures("disable_cohort_repetition", "small_figures")
def test_python_example_runs(encoder, cohort):
    copy_slides(cohort, Path("demo"), 12)
    example, *_ = re.findall(
        r"```python\n(.*?)```", (PROJECT_ROOT / "docs/python.md").read_text(), re.S
    )
    namespace = {}
    exec(example.replace('"resnet18"', repr(str(encoder))), namespace)
    assert len(namespace["predicted"].table) == 12
    assert len(list(Path("heatmaps").glob("*.heatmap.png"))) == 1


def read_anchors(page):
    """Return GitHub's anchor of each heading: its words in lower case, joined by hyphens."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_links_have_existing_targets(page):
    broken_links = []
    for link in re.findall(r"""(?:\]\(|src=")(?!http)([^)"]+)""", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in read_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def parse_default(text):
    try:
        return float(text)
    except ValueError:
        return {"true": True, "false": False}.get(text, text)


def read_documented_defaults():
    """Return the defaults in the "Settings" section of training.md, by architecture and key.

    A table row applies to the architectures in its first column, or else to those named most
    recently above it. A row without a key copies defaults from the architecture that it names last.
    """
    section = (PROJECT_ROOT / "docs/training.md").read_text().partition("## Settings")[2]
    defaults, scope = {name: {} for name in ARCHITECTURES}, []
    for line in section.partition("\n## ")[0].splitlines():
        if line == "### All architectures that read features":
            scope = [name for name, spec in ARCHITECTURES.items() if spec.input_type == "features"]
        elif line.startswith(("### ", "These are for ")):
            scope = re.findall(r"`(.*?)`", line)
        elif match := re.match(r"`(\S+)` has \w+ defaults of its own: (.*)", line):
            for key, text in re.findall(r"`(\w+)=(.*?)`", match[2]):
                defaults[match[1]][key] = parse_default(text)
        elif line.startswith("| ") and "`" in line:
            *architectures, key, text, meaning = map(str.strip, line.split("|")[1:-1])
            scope = re.findall(r"`(.*?)`", "".join(architectures)) or scope
            if key:
                row = {key.strip("`"): parse_default(text)}
            else:
                *keys, source = re.findall(r"`(.*?)`", meaning)
                row = {key: defaults[source][key] for key in keys}
            for name in scope:
                defaults[name] |= row
    return defaults


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_documented_defaults_match_settings(name):
    spec = ARCHITECTURES[name]
    reads_pixels = spec.input_type == "pixels"
    training_settings = PixelTrainingSettings() if reads_pixels else FeatureTrainingSettings()
    network_settings = spec.settings_class(**spec.network_defaults)
    expected = vars(training_settings) | vars(network_settings) | dict(spec.training_defaults)
    assert read_documented_defaults()[name] == expected
