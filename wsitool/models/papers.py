"""`--paper`: the settings with which each architecture was published."""

from collections.abc import Mapping
from typing import NamedTuple

from wsitool.recipes import SelectionRecipe


class Paper(NamedTuple):
    citation: str
    settings: Mapping[str, object]  # `--set` values, wherever a default differs from the paper


_PLAIN_CLASSIFICATION = {"class_weights": False, "ordinal_loss": False, "median_class": False}
# Ding et al. (2023), Sec. IV-C, train MEGT and every baseline with the same settings.
_MEGT_PROTOCOL = Paper("Ding et al. (2023)", {"schedule": "paper", **_PLAIN_CLASSIFICATION})
_EGT_SETTINGS = {
    **_MEGT_PROTOCOL.settings,
    "width": 512,
    "heads": 8,
    "graph_width": 384,
    "dropout": 0.1,
    "class_row": "nystrom",
    "exact_ratio": 1,
    "residual_gain": 1.0,
    "query_gain": 1.0,
}
_GRADER_PAPER = Paper(
    "Li et al. (2019)",
    {
        "embedding": "flattened",
        "width": 1024,
        "attention_width": 512,
        "mean_weight": 0.0,
        "learning_rate": 1e-4,
        "best_epoch": "accuracy",
        "averaging": 0.0,
        "channel_dropout": 0.0,
        "shuffle_maps": False,
        **_PLAIN_CLASSIFICATION,
    },
)
PAPER_SELECTION = SelectionRecipe("cluster", map="attention")  # Li et al. (2019), Sec. 3.2
PAPERS = {
    "two-stage": _GRADER_PAPER,
    "one-stage": _GRADER_PAPER,
    "egt": _MEGT_PROTOCOL._replace(settings=_EGT_SETTINGS),
    "megt": _MEGT_PROTOCOL._replace(
        settings=_EGT_SETTINGS | {"branch_loss": 0.0, "alignment_loss": 0.0}
    ),
}


def get_paper(architecture: str) -> Paper:
    """Return `PAPERS[architecture]`, or else the settings of the MEGT paper's baselines."""
    return PAPERS.get(architecture, _MEGT_PROTOCOL)
