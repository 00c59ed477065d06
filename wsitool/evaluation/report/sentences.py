"""The catalog of the report's sentences.

No other module of this package, and no template of the report, may contain a sentence.
`tests/evaluation/report/test_sentences.py` requires, for each key, one test study whose report
contains the sentence and one whose report does not.
"""

from collections.abc import Mapping

SENTENCES = {
    # The summary.
    "research-only": "For research, not for diagnosis.",
    "names-cases": "The tables of errors name slides or patients.",
    "brackets": "The ranges in brackets are 95% confidence intervals.",
    "no-interval": "A value without a range has too few cases, or too little variation, for one.",
    "site-not-checked": (
        "Whether the hospital explains these results was not checked; --site-column does so."
    ),
    "chance": "By chance alone, {metric} would be {chance:g}.",
    "new-sites": (
        "{split} is a test on new sites: none of its {sites} ({column}) supplied training or "
        "validation slides to a network that predicted it."
    ),
    "some-new-sites": (
        "{split} is only in part a test on new sites: {shared} of its {sites} ({column}) also "
        "supplied training or validation slides to a network that predicted them."
    ),
    "no-new-sites": (
        "{split} is not a test on new sites: every site ({column}) in it also supplied training or "
        "validation slides to a network that predicted it."
    ),
    "sites-unknown": (
        "{split} may or may not be a test on new sites: the rows that were evaluated do not give "
        "the {column} of every training, validation and scored slide."
    ),
    "sites-inherited": "The model that this one was built on may have seen these sites.",
    # The cohort.
    "inclusion": "Who was included, and why the rest were not.",
    "characteristics": "The patients of each split.",
    "counted-per-value": (
        "A patient whose slides have different values is counted once for each value."
    ),
    # The results.
    "scored-on": "The results are on {size}.",
    "first-scored-on": "The results for {name} are on {size}.",
    "outcome-missing": "This outcome is missing for {count} more.",
    "macro-averages": "Recall, F1 and AUC are macro averages over {count} classes.",
    "absent-classes": "The model knows {count} classes, but the rest do not occur here.",
    "positive-class": "The positive class is “{name}”, with {count}.",
    "positive-recall": "Recall and F1 are those of that class.",
    "macro-recall": "Recall and F1 are macro averages.",
    "quadratic-kappa": "Kappa has quadratic weights.",
    "interval-coverage": (
        "The predicted interval is meant to hold {coverage:.0%} of the true values."
    ),
    "follow-up": "They had {events}, and the median follow-up was {median} (reverse Kaplan-Meier).",
    "follow-up-not-reached": (
        "They had {events}. The median follow-up was not reached (reverse Kaplan-Meier)."
    ),
    "time-unit": "Times are in {unit}.",
    "time-column": "Times are in the unit of {column}.",
    "survival-times": (
        "Where no time is named, the time-dependent AUC and the Brier score are means over the "
        "times {times}. Uno's c-index counts the events before {last}."
    ),
    "covariates-question": "Does the image add to the covariates?",
    "covariate-names": "As covariates, the model reads {names}.",
    "site-estimates": "{metric} in the site check: {estimates}.",
    "screen-question": "Do the selected tiles add to the screen?",
    "site-question": "Has the model only learnt the site?",
    # Captions of tables.
    "metrics": "Metrics, with 95% confidence intervals where the data give one.",
    "continued": "(Continued.)",
    "by-patient": "By patient, from the mean of their slides' predictions.",
    "differences": "Paired differences from {name}, on the cases that both models predicted.",
    "difference-tests": "Two-sided p-values of the paired differences from {name}.",
    "adjusted-differences": (
        "In brackets, adjusted by Holm's method for the number of models that are compared."
    ),
    "folds": "{metric} in each fold.",
    "subgroups": "Subgroups by {column}, for {name}.",
    "subgroup-tests": (
        "{metric} of each subgroup against the mean of its column's other subgroups that have an "
        "interval, for {name}. The adjustment is by Holm's method, over the subgroups of all --by "
        "columns."
    ),
    "check": "{metric} of each part of this check.",
    "classes": (
        "Each class, for {name}. Expected is the sum of the class's predicted probabilities."
    ),
    "cutoffs": (
        "Each cutoff between adjacent classes, for {name}. A case is positive if its class is at "
        "least the named one."
    ),
    "all-mistakes": "The worst errors of {name}: every wrong prediction, {count:,} in all.",
    "some-mistakes": (
        "The worst errors of {name}: the {count} of {total:,} wrong predictions that gave the true "
        "class the lowest probability."
    ),
    "distant-mistakes": (
        "The worst errors of {name}: the {count} of {total:,} wrong predictions with the highest "
        "ordinal loss."
    ),
    "largest-differences": "The worst errors of {name}: the {count} largest differences.",
    "most-discordant": (
        "The worst errors of {name}: the {count} patients whose risk is most often ranked wrongly "
        "against the other patients."
    ),
    "ranking": "The rank is that in errors.parquet, which orders all scored cases by their loss.",
    "heatmap-links": "A link opens the slide's heatmap.",
    "no-heatmaps": (
        "To link the cases to their heatmaps, run wsitool heatmap on these predictions, and "
        "evaluate again with --heatmaps DIR."
    ),
    "maps": "The maps against the outlines, as means over the slides.",
    "settings": "The settings of {name}.",
    # Captions of figures.
    "roc": "ROC curve. The dot is the operating point.",
    "roc-fold-thresholds": "It can lie off the curve, because each fold has its own threshold.",
    "roc-classes": "ROC curves, of each class against the rest.",
    "roc-cutoffs": (
        "ROC curves, of each class and the higher ones against the lower ones. A dot is the "
        "operating point of the predicted class."
    ),
    "roc-mean": "The mean of the classes' ROC curves. The grey curves are the classes of {name}.",
    "roc-bands": "The bands are pointwise 95% bootstrap intervals.",
    "confusion": "Confusion matrix. The darker a cell, the larger its share of the true class.",
    "reliability-positive": (
        "Calibration in ten bins. Points below the diagonal mean that the probabilities are too "
        "high."
    ),
    "reliability-top": (
        "Calibration of the most probable class in ten bins. Points below the diagonal mean that "
        "the model is too confident."
    ),
    "reliability-intervals": "The vertical lines are 95% confidence intervals.",
    "reliability-small-bins": "A hollow point is a bin of fewer than {size}, with no interval.",
    "reliability-sizes": "The numbers are the bins' sizes.",
    "agreement": "Predicted against true values. On the dotted line they are equal.",
    "comparison": "{metric} side by side. The dotted line marks chance.",
    "comparison-intervals": "The horizontal lines are 95% confidence intervals.",
    "training": "The training and validation loss of each network, by epoch.",
    "kaplan-meier": "Kaplan-Meier curves of the risk groups, whose sizes may differ.",
    "kaplan-meier-bands": "The bands are 95% confidence intervals.",
    "kaplan-meier-ticks": "A tick marks a censored patient.",
    "survival-calibration": (
        "Calibration. The patients are divided into up to {count} equal groups by their "
        "prediction. Each point is a group's Kaplan-Meier estimate against its mean prediction."
    ),
    "survival-calibration-intervals": (
        "A vertical line is the 95% confidence interval of the estimate."
    ),
    "survival-calibration-omitted": "A group with no follow-up to that time is left out.",
    # Methods: the features.
    "no-model": "These predictions came without their model, so how they were made is not known.",
    "imported": "Another program had extracted {count} features from each tile.",
    "imported-vector": "Another program had computed one vector of {count} features per slide.",
    "imported-encoder": "Its encoder was {name}.",
    "concatenated": "The features of several encoders were concatenated for each tile.",
    "regions": "Only the tissue inside the given annotations was used.",
    "split-regions": (
        "Each slide was divided into regions, which this report counts as slides. The patients "
        "whose regions share a slide were one unit in the splits and the confidence intervals."
    ),
    "mask-glass": "Tissue was found by its colour against the glass, at {mpp:g} µm a pixel.",
    "mask-hue": "Tissue was found by its hue, at {mpp:g} µm a pixel.",
    "mask-none": "No tissue mask was used.",
    "tiles": (
        "Tiles of {size} pixels a side were cut at {scales} µm a pixel, with at least "
        "{min_tissue:.0%} tissue."
    ),
    "overlap": "They overlapped by {overlap:.1%}.",
    "skip-blurred": "Blurred tiles were left out.",
    "selection": "A slide's tiles were selected by {method}, with a budget of {budget}.",
    "screen": "A screening network ({architecture}) supplied the attention for that selection.",
    "screen-encoder": (
        "That network read features from {name} at {mpp:g} µm per pixel. The tiles of the training "
        "slides were selected in {folds} inner folds, by networks that were not trained on their "
        "patients."
    ),
    "stain": "Colours were normalised by {method}'s method.",
    "encoder": (
        "Features were extracted from each tile with the frozen encoder {name} (SHA-256 of the "
        "weights: {sha256:.12}…)."
    ),
    # Methods: the network.
    "network": "The tiles of each {per} formed one bag for a multiple-instance network ({name}).",
    "vector-network": "The vectors of each {per} were the input of a network ({name}).",
    "paper": "The network and training settings were those of {citation}.",
    "paper-changed": (
        "Except for {changes}, the network and training settings were those of {citation}."
    ),
    "backbone": "It read the tiles' pixels through the backbone {name}.",
    "pretraining": "The backbone was first trained on {images:,} labelled tile images.",
    "init": "Training started from the weights of the model {model}.",
    "feature-schedule": (
        "It was trained with {optimizer} for up to {epochs} epochs, in batches of up to {batch} "
        "bags, with a learning rate of up to {learning_rate} and a weight decay of {weight_decay}."
    ),
    "pixel-schedule": (
        "It was trained with Adam, for {frozen_epochs} epochs with the backbone frozen and "
        "{epochs} epochs of fine-tuning, with an initial learning rate of {learning_rate}."
    ),
    "best-epoch": "The weights of the best epoch on the validation set were kept.",
    "weight-averaging": "They were a moving average over the training steps.",
    "tile-sampling": (
        "Training steps used a sample of at least {percent}% of a bag's tiles, and prediction "
        "used all of them."
    ),
    "opening-sampling": (
        "The first epochs used a sample of at least {percent}% of a bag's tiles, and the later "
        "epochs and prediction used all of them."
    ),
    "class-weights": "Rare classes got extra weight in the loss.",
    "no-class-weights": "Classes were not weighted.",
    "label-smoothing": "Label smoothing was {smoothing}.",
    "search": (
        "The setting {key} was selected from {candidates} on validation data, separately for each "
        "split and without the scored cases; the selected values were {selected}."
    ),
    # Methods: the label table. `step` is training or evaluation.
    "where": "For {step}, only the rows with {values} were used.",
    "merge": "For {step}, labels were renamed or merged: {values}.",
    "missing-value": "For {step}, values of {values} were treated as missing.",
    "sheet": "For {step}, the labels were read from the worksheet {values}.",
    "patient-pattern": "For {step}, patient ids were taken from slide ids with {pattern}.",
    "one-slide-patients": "For {step}, each slide was declared to be from a different patient.",
    "event-value": "For {step}, an event was a value of {values}.",
    "censored-column": "For {step}, {values} marked the censored patients.",
    # Methods: the targets.
    "other-target": "The model predicted {name}, a target of the kind {kind}.",
    "class-target": "The model predicted {name} in {count} classes.",
    "class-names": "The classes were {names}.",
    "ordinal-loss": (
        "These classes are ordered, and the loss was the sum of the binary cross-entropies at the "
        "cutoffs between adjacent classes."
    ),
    "value-target": "The model was trained to predict {name} with a Huber loss.",
    "survival-target": (
        "The model was trained to predict survival ({time} and {event}) with Cox's partial "
        "likelihood, and was scored by patient. The risk groups were compared by the log-rank test "
        "and by a univariable Cox model. Uno's c-index, the time-dependent AUC and the Brier score "
        "were weighted by the inverse probability of censoring."
    ),
    # Methods: the calibration.
    "covariates": (
        "A linear model of the covariates ({names}) was fitted beside each network, with "
        "missing values imputed by the mean. The network's output was added to it with a "
        "calibrated weight."
    ),
    "image-weight-prior": (
        "That weight had a prior from a cross-validated linear probe of the training patients."
    ),
    "temperature": "Probabilities were calibrated by temperature scaling alone.",
    "temperature-offsets": (
        "Probabilities were calibrated by a temperature, and by an offset for each class that "
        "matches its expected count to its observed count."
    ),
    "balanced-threshold": "The threshold of {name} was set to balance sensitivity and specificity.",
    "sensitivity-threshold": (
        "The threshold of {name} was set for a sensitivity of {sensitivity:g} for “{positive}”."
    ),
    "class-thresholds": (
        "The predicted class of {name} is that with the largest ratio of probability to threshold, "
        "and rare classes have lower thresholds."
    ),
    "class-median": "The predicted class of {name} is the median of the class probabilities.",
    "class-median-thresholds": (
        "The predicted class of {name} is the median after dividing each probability by its "
        "threshold, and rare classes have lower thresholds."
    ),
    "conformal": "The {coverage:.0%} prediction intervals were calibrated by conformal prediction.",
    "risk-groups": (
        "Each network's risks were standardised on its training patients. The median risk of the "
        "patients used for training and calibration divided the high-risk from the low-risk group."
    ),
    "training-median": (
        "Each network's risks were standardised on its training patients, whose median risk "
        "divided the high-risk from the low-risk group."
    ),
    "calibrated-on-validation": "The held-out data for this calibration were the validation set.",
    "calibrated-out-of-fold": (
        "The held-out data for the saved model's calibration were all the out-of-fold predictions."
    ),
    "fold-calibration": (
        "Each fold was scored with a calibration of its own, on its networks' validation sets, "
        "which that fold did not influence."
    ),
    # Methods: the splits. `unit` is patients, or slides if no patient ids were given.
    "ensemble-prediction": "A prediction is the mean of {count} networks.",
    "splits-from": "The splits were those of an earlier run.",
    "cross-validation": (
        "The {unit} were divided into {count} folds. Each fold was predicted without using it for "
        "training or validation, and the folds' predictions were pooled."
    ),
    "grouped-folds": "Each {column} was kept within one fold.",
    "given-folds": "The folds were given by the column {column}.",
    "repeats": "This is repeat {number} of the run, with another seed for the splits.",
    "test-where": "The rows with {conditions} formed the test set.",
    "test-patients": "The test set shared no patient with training or validation.",
    "test-shared": (
        "The label table shows that the test set shared {patients} with training or validation."
    ),
    "test-excluded": (
        "The test set had {slides} of patients who were in training or validation, which are not "
        "scored."
    ),
    "test-slides": (
        "The test set shared no slide with training or validation, but without patient ids it is "
        "not known whether it shared patients."
    ),
    "test-ensemble": "The test set was predicted by the mean of all folds' networks.",
    "ensemble": "{count} networks were trained on each split, and averaged.",
    "train-fraction": "Only {percent}% of each split's available training {unit} were used.",
    "validation": (
        "Of the {unit} that a network was trained or validated on, {fraction:.0%} formed its "
        "validation set."
    ),
    "version": "The evaluation used wsitool {version} with the seed {seed}.",
}


def format_sentence(key: str, /, **values: object) -> str:
    """Return the catalog's text for `key`, with `values` in its placeholders."""
    return SENTENCES[key].format(**values)


def format_sentences(conditions: Mapping[str, object], /, **values: object) -> str:
    """Join the sentences of those keys of `conditions` whose value is true."""
    return " ".join(format_sentence(key, **values) for key in conditions if conditions[key])
