"""The model card: the README of a model directory that is published on the hub."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.records import to_json
from wsitool.training.repository_files import ignore_run_directory, update_readme
from wsitool.utils.templating import get_template


def write_model_card(model_directory: Path, model: ModelInfo, report: Mapping[str, Any]) -> None:
    """Write README.md and .gitignore. Text around the README's generated section is preserved."""
    recipe = {step: settings for step, settings in to_json(model.recipe).items() if settings}
    source = model.backbone or recipe.get("encoder", {})
    text = get_template("card.md").render(
        model=model,
        source=source,
        recipe=json.dumps(recipe, indent=2),
        reports=report.get("targets") or {report["target"]: report},
        caveats=report["caveats"],
    )
    update_readme(model_directory, text.encode())
    ignore_run_directory(model_directory)
