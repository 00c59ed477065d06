"""Measure the error rates of the statistical tests, verdicts and intervals in simulated studies.

    python -m tests.benchmarks.validity --out validity.parquet     # the tables of docs/validity.md
    python -m tests.benchmarks.validity --kind survival --patients 60 --studies 50
    python -m tests.benchmarks.validity --network --studies 100    # a real network, on noise

docs/validity.md describes the scenarios and the true metric values. `--out` keeps one row per
study and outcome.
"""

import argparse
import itertools
import sys
import tempfile
import time
from contextlib import chdir

import numpy as np
import polars as pl

import wsitool
from tests.bags import write_bag
from tests.benchmarks.simulation import FOLD_COUNT, TARGETS, Effects, SimulatedStudy, draw_cohort
from wsitool.evaluation import tables
from wsitool.evaluation.checks import VERDICTS, check_covariates, check_site
from wsitool.evaluation.estimates import subtract_estimates
from wsitool.evaluation.subgroups import Grouping

ALPHA = 0.05
DESIGNS = "test set", "5 folds"
ROW_KEYS = "target", "design", "patients"
TITLES = {
    "null": "False positives, in % of studies",
    "coverage": "Coverage of 95% intervals, in % of the intervals that were given",
    "power": "Power, in % of studies",
}


def simulate_null(*settings):
    """The image is noise. The covariate predicts the outcome; the site, sex and age do not."""
    study = SimulatedStudy(settings[0], Effects(marker=0.7), *settings[1:])
    cohort, seed = study.cohort, study.seed
    parts = study.predict_held_out(study.fit_models(cohort, ["marker"]), cohort)
    combined, image, chance = parts.pop(""), parts["image"], study.targets.items[0].chance_level
    check = check_covariates(combined, parts, seed)
    _, low, high = check.intervals["image alone"]
    yield "null", "beats chance", low > chance
    yield "null", "excludes chance", low > chance or high < chance
    if "logrank_p" in (details := image.compute_details()):
        yield "null", "log-rank", (details["logrank_p"] or 1) < ALPHA
    yield "null", "adds to covariates", check.verdict == VERDICTS["image-adds"]

    check = check_site(combined, parts, "site", seed)
    yield "null", "site predicts", check.intervals["site alone"].low > chance
    yield "null", "site explains", check.is_warning

    other_cohort = cohort._replace(features=study.rng.normal(size=cohort.features.shape))
    other_image = study.predict_held_out(study.fit_models(other_cohort, []), other_cohort)[""]
    jackknife = image.create_jackknife(seed)
    difference = subtract_estimates(
        *(model.estimate_primary_metric(jackknife) for model in (image, other_image))
    )
    yield "null", "models differ", difference.p_value < ALPHA

    groupings = [Grouping(column).fit_bins(combined.records) for column in ("sex", "age")]
    rows = tables.build_subgroup_rows(combined, groupings, seed)
    for metric in dict.fromkeys(row["metric"] for row in rows if "low" in row):
        is_rejected = any(
            row.get("p_adjusted", 1) < ALPHA for row in rows if row["metric"] == metric
        )
        is_primary = metric == combined.target.primary_metric
        name = "subgroups differ" if is_primary else f"other: {metric}"
        yield "null", name, is_rejected


def simulate_effect(*settings):
    """The image, the covariate and the site each predict the outcome, independently."""
    study = SimulatedStudy(settings[0], Effects(tissue=1, marker=0.7, site=0.5), *settings[1:])
    models, seed = study.fit_models(study.cohort, ["marker"]), study.seed
    parts = study.predict_held_out(models, study.cohort)
    combined, image = parts.pop(""), parts["image"]
    primary_metric, true_metrics = image.target.primary_metric, study.compute_true_metrics(models)
    check = check_covariates(combined, parts, seed)
    intervals = image.compute_intervals(seed) | {"gain": check.intervals["both minus covariates"]}
    names = {primary_metric: "main metric", "gain": "gain over covariates"}
    for metric, (_, low, high) in intervals.items():
        if np.isfinite([low, true_metrics[metric]]).all():
            yield (
                "coverage",
                names.get(metric, f"other: {metric}"),
                low <= true_metrics[metric] <= high,
            )
    yield "power", "true main metric", true_metrics[primary_metric]
    yield "power", "interval given", np.isfinite(intervals[primary_metric].low)
    yield "power", "beats chance", intervals[primary_metric].low > image.target.chance_level
    if "logrank_p" in (details := image.compute_details()):
        yield "power", "log-rank", (details["logrank_p"] or 1) < ALPHA
    yield "power", "adds to covariates", check.verdict == VERDICTS["image-adds"]
    yield "null", "site explains a real effect", check_site(image, {}, "site", seed).is_warning


def simulate_confounding(*settings):
    """The site predicts the outcome, and the image shows only the site."""
    study = SimulatedStudy(settings[0], Effects(site=1, site_in_image=4), *settings[1:])
    predictions = study.predict_held_out(study.fit_models(study.cohort, []), study.cohort)[""]
    yield "power", "site explains", check_site(predictions, {}, "site", study.seed).is_warning


SCENARIOS = {"null": simulate_null, "effect": simulate_effect, "confounding": simulate_confounding}


def simulate_row(kind, design, patient_count, seeds, scenarios=SCENARIOS):
    """Return one record per study and outcome."""
    records = [
        (kind, design, patient_count, seed, table, outcome, float(value))
        for seed, name in itertools.product(seeds, scenarios)
        for table, outcome, value in SCENARIOS[name](
            kind, patient_count, design == DESIGNS[1], seed
        )
    ]
    return pl.DataFrame(records, [*ROW_KEYS, "seed", "table", "outcome", "value"], orient="row")


def format_tables(records):
    """Yield Markdown tables of mean rates. Outcomes named "other: …" show only their worst rate."""
    rates = records.group_by("table", *ROW_KEYS, "outcome", maintain_order=True).agg(
        pl.col("value").mean()
    )
    for (table,), table_rates in rates.group_by("table", maintain_order=True):
        rows = []
        for keys, row_rates in table_rates.group_by(*ROW_KEYS, maintain_order=True):
            row, other_rates = dict(zip(ROW_KEYS, map(str, keys), strict=True)), []
            for outcome, rate in row_rates["outcome", "value"].iter_rows():
                if outcome.startswith("other: "):
                    other_rates.append((rate, outcome.removeprefix("other: ")))
                else:
                    row[outcome] = f"{rate:.2f}" if "true" in outcome else f"{100 * rate:.1f}"
            if other_rates:
                rate, metric = max(other_rates) if table == "null" else min(other_rates)
                row["worst other metric"] = f"{100 * rate:.1f} (`{metric}`)"
            rows.append(row)
        columns = list(max(rows, key=len))
        lines = [map(str.capitalize, columns), ["---"] * len(columns)]
        lines += ([row.get(column, "") for column in columns] for row in rows)
        yield f"{TITLES[table]}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def train_on_noise(seed, patient_count, **options):
    """Cross-validate a network on bags of noise. Return the c-index's limits and the log-rank p."""
    rng = np.random.default_rng(seed)
    cohort = draw_cohort("survival", Effects(), patient_count, rng)
    slide_ids = [f"s{n}" for n in range(patient_count)]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for slide_id, features in zip(slide_ids, cohort.features, strict=True):
            tiles = features + rng.normal(size=(4, len(features)))
            write_bag(f"features/{slide_id}.npy", tiles.astype(np.float32))
        times, events = cohort.labels.T
        columns = {"slide_id": slide_ids, "patient_id": slide_ids, "months": times.round(3) + 0.001}
        pl.DataFrame(columns | {"event": events.astype(int)}).write_csv("labels.csv")
        labels = wsitool.LabelTable("labels.csv", time_column="months", event_column="event")
        metrics = wsitool.train(
            "features", labels, folds=FOLD_COUNT, seed=seed, **options
        ).report.metrics
    return metrics.c_index, *metrics.interval, metrics.logrank_p


def simulate_network_row(seeds, patient_count, **options):
    records = []
    for seed in seeds:
        c_index, low, high, p_value = train_on_noise(seed, patient_count, **options)
        print(f"{seed=} {c_index=:.3f} {low=:.3f} {high=:.3f} {p_value=}", file=sys.stderr)
        outcomes = {
            "beats chance": low > 0.5,
            "excludes chance": low > 0.5 or high < 0.5,
            "log-rank": (p_value or 1) < ALPHA,
        }
        keys = "survival", DESIGNS[1], patient_count, seed, "null"
        records += [(*keys, outcome, float(value)) for outcome, value in outcomes.items()]
    return pl.DataFrame(records, [*ROW_KEYS, "seed", "table", "outcome", "value"], orient="row")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", type=int, default=400, help="per row and scenario")
    parser.add_argument("--first-seed", type=int, default=100_000)
    parser.add_argument("--kind", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--design", nargs="+", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--patients", nargs="+", type=int, help="60 and 300; 60 with --network")
    parser.add_argument("--scenario", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--network", action="store_true", help="train a network on survival noise")
    parser.add_argument(
        "--arch", default="mean", help="with --network; its settings are the defaults"
    )
    parser.add_argument("--device", default="auto", help="with --network")
    parser.add_argument("--out", help="a Parquet file for the records")
    args = parser.parse_args()
    seeds, results = range(args.first_seed, args.first_seed + args.studies), []
    if args.network:
        options = {"device": args.device, "arch": args.arch}
        results = [simulate_network_row(seeds, count, **options) for count in args.patients or [60]]
    else:
        for row in itertools.product(args.kind, args.design, args.patients or [60, 300]):
            results.append(simulate_row(*row, seeds, args.scenario))
            print(*row, f"done after {time.process_time():.0f} CPU-seconds", file=sys.stderr)
    if args.out:
        pl.concat(results).write_parquet(args.out)
    print(*format_tables(pl.concat(results)), sep="\n")


if __name__ == "__main__":
    main()
