"""Says how runs were made: as a list for the page, and as a paragraph for a paper's section on methods."""

from collections.abc import Iterable, Iterator
from typing import Any

from htctune.cli.report.repeats import VARIED, repeat_of
from htctune.cli.study.study_plan import Study
from htctune.data.sources import PINS
from htctune.settings.flags import OWN_FIELDS
from htctune.storage.record import Record, gpu_hours, is_number
from htctune.tasks.metrics.bootstrap import RESAMPLES

MAX_LISTED = 6
# The settings that the paragraph has words for. It lists any other that was given.
IN_WORDS = "task max_length batch_size num_train_epochs max_steps validation_share folds group_column fit_head".split()


def methods_paragraph(records: list[Record], study: Study | None) -> str:
    """The records are those of one setting."""
    if records[0].is_prediction:
        return ""
    starts = [start for record in records for start in record.starts]
    software = " or ".join(_each_once(", ".join(map(_version, start.versions.items())) for start in starts))
    sentences = [*_on_data(records), *_on_training(records), *_on_choice(study), *_on_test(records)]
    sentences += [f"The software was {software}."] * bool(software)
    return " ".join(sentences).replace("(content ", "(checksum ")


def _on_data(records: list[Record]) -> Iterator[str]:
    first = records[0]
    if not (data := _summary(first)):
        return
    rows = _span(_summary(each)["train"]["rows"] - each.data.get("held_out", 0) for each in records if _summary(each))
    rows += f" of the {data['train']['rows']:,}" * bool(data.get("held_out"))
    name = first.settings.get("train_file") or first.settings.get("dataset_name")
    source = _named(name, first.identity.get("train data") or first.identity.get("data set"))
    labels = f", with {len(data['labels']):,} labels" if data.get("labels") else ""
    yield f"We fine-tuned {_model(first)} for the task {first.settings['task']} on {rows} rows of {source}{labels}."
    yield f"The limit was {data['max_length']} tokens, which shortened {data['train']['truncated'] or 'no'} row(s)."
    if validation := _validation_data(first, records):
        yield f"We validated on {validation}."
    if training_of(first).get("fit_head"):
        yield "Before the first step, the new output layer was fitted to the pretrained model's frozen outputs."


def _on_training(records: list[Record]) -> Iterator[str]:
    first, starts = records[0], [start for record in records for start in record.starts]
    settings, used = first.defaults | first.identity, training_of(first)
    epochs = f" ({_span([settings['num_train_epochs']])} epochs)" if "num_train_epochs" in settings else ""
    batch = f" of {settings['batch_size']} rows" if "batch_size" in settings else ""
    precision = " or ".join(_each_once(start.training.get("precision") for start in starts))
    devices = " or ".join(_each_once(start.device for start in starts))
    where = f" in {precision}" * bool(precision) + f" on {devices}" * bool(devices)
    if steps := _span(each.max_steps or each.step or None for each in records):
        yield f"Training was set to {steps} steps{batch}{epochs}{where}."
    if "optim" in used:
        optimizer = "AdamW" if used["optim"].startswith("adamw_torch") else used["optim"]
        betas = f", betas of {used['adam_beta1']} and {used['adam_beta2']}" * ("adam" in used["optim"])
        yield (
            f"The optimizer was {optimizer}, with a weight decay of {used['weight_decay']:g}{betas}, and gradients "
            + (f"clipped to a norm of {used['max_grad_norm']:g}." if used["max_grad_norm"] else "not clipped.")
        )
        warmup = _span(training_of(each).get("warmup_steps") for each in records)
        yield (
            f"The learning rate was {used['learning_rate']:g}, with a {used['lr_scheduler_type']} schedule and a "
            f"warm-up of {warmup} {'of the ' * (0 < used['warmup_steps'] < 1)}steps."
        )
    if best := _span(each.best_step for each in records):
        yield f"We kept the weights of step {best}, which did best on the validation data."
    told = {*PINS, *VARIED, *IN_WORDS, *used}
    usual = {name: field.default for name, field in OWN_FIELDS.items()}
    others = [f"{name} = {value}" for name, value in settings.items() if name not in told and value != usual.get(name)]
    if others and "task" in first.settings:
        yield f"The other settings were {', '.join(others)}."
    if "task" in first.settings or used:
        seeds = sorted({training_of(each).get("seed", repeat_of(each)[0]) for each in records})
        listed = ", ".join(map(str, seeds))
        yield f"We repeated this with the seeds {listed}, and report means." if seeds[1:] else f"The seed was {listed}."


def _on_choice(study: Study | None) -> Iterator[str]:
    if not study or len(study.settings) < 2:
        return
    firsts = [study.values[runs[0]] for runs in study.settings.values()]
    tried = {name: list(dict.fromkeys(str(each.get(name)) for each in firsts)) for name in firsts[0]}
    grid = "; ".join(f"{name}: {', '.join(values)}" for name, values in tried.items() if values[1:])
    halving = f", with successive halving that kept the best 1 in {study.halving} at each rung" * bool(study.halving)
    metric = f"{'highest' if study.is_higher_better else 'lowest'} validation {study.metric.removeprefix('eval_')}"
    yield f"We chose this among {len(firsts)} settings ({grid}) by the {metric}{halving}."


def _on_test(records: list[Record]) -> Iterator[str]:
    if not (test := records[0].test).get("metrics"):
        return
    left_out = f", after removing {test['left_out']:,} whose text was trained on" if test.get("left_out") else ""
    yield f"We tested on {test['scored']:,} rows of {_named(test['data'], test.get('pin'))}{left_out}."
    is_grouped = test.get("groups", test["scored"]) < test.get("inputs", test["scored"])
    shared = records[0].settings.get("group_column") or "text"
    units = f"{test['groups']:,} sets of rows with the same {shared}" if is_grouped else "the rows"
    runs = ", and Student's t allows for the differences between the runs" * (len(records) > 1)
    yield f"The 95% intervals come from {RESAMPLES:,} bootstrap resamples of {units}{runs}."
    if rows := _span(each.test.get("baseline_rows") for each in records):
        kind = "ridge regression" if "test_mse" in test["metrics"] else "support vector machine with balanced classes"
        yield f"The baseline is a linear {kind} on the TF-IDF weights of words, trained on {rows} training rows."


def training_of(record: Record) -> dict[str, Any]:
    """Gives Trainer's main arguments as the run had them, if its record has them."""
    return next((start.training for start in reversed(record.starts) if start.training), {})


def _span(numbers: Iterable[Any]) -> str:
    """Gives the number, or the range of those of several folds."""
    found = sorted(filter(is_number, numbers))
    return " to ".join(dict.fromkeys(f"{number:,.10g}" for number in found[:1] + found[-1:]))


def describe_methods(records: list[Record]) -> dict[str, list[str]]:
    """Returns the statements on how the runs were made, by heading and without duplicates."""
    starts = [start for record in records for start in record.starts]
    statements = {
        "Model": map(_model, records),
        "Training data": map(_training_data, records),
        "Validation data": (_validation_data(record, records) for record in records),
        "Test data": (f"{each.test['data']}, {each.test['scored']:,} rows" for each in records if "data" in each.test),
        "Shared settings": [", ".join(_shared_settings(records))],
        "Software": (", ".join(map(_version, start.versions.items())) for start in starts),
        "Commit": (record.commit for record in records),
        "Hardware": (start.device for start in starts),
        "Cost": [_cost(records)],
        "Warnings": (remark for record in records for remark in _summary(record).get("remarks", [])),
    }
    return {heading: lines for heading, texts in statements.items() if (lines := _each_once(texts))}


def _model(record: Record) -> str | None:
    name, pin = record.settings.get("model_name_or_path"), record.identity.get("model")
    return _named(name, pin) if name and pin else None


def _summary(record: Record) -> dict[str, Any]:
    """Returns the kit's summary of the run's data, or nothing: a user's own script may note whatever it likes."""
    counts = record.data.get("train") if isinstance(record.data, dict) else None
    is_the_kits = isinstance(counts, dict) and {"rows", "truncated"} <= counts.keys() and "max_length" in record.data
    return record.data if is_the_kits else {}


def _training_data(record: Record) -> str | None:
    if not (counts := _summary(record).get("train")):
        return None
    name = record.settings.get("train_file") or record.settings.get("dataset_name")
    text = (
        f"{_named(name, record.identity.get('train data') or record.identity.get('data set'))}: {counts['rows']:,} rows"
    )
    text += f", {len(labels):,} labels" if (labels := record.data.get("labels")) else ""
    return f"{text}; {counts['truncated']:,} rows were cut to {record.data['max_length']} tokens"


def _validation_data(record: Record, records: list[Record]) -> str | None:
    settings, data = record.settings, _summary(record)
    groups = f", with each {settings['group_column']} on one side" if settings.get("group_column") else ""
    if settings.get("folds"):
        alike = [each.settings for each in records if each.settings.get("folds") == settings["folds"]]
        folds = sorted({str(each.get("fold")) for each in alike})  # an own script's flags are texts
        which = "each" if str(len(folds)) == str(settings["folds"]) else f"fold {' and '.join(folds)}"
        return f"{which} of {settings['folds']} folds of the training data{' in turn' * (len(folds) > 1)}{groups}"
    if data.get("held_out"):
        return f"{validation_rows(record):,} rows held out of the training data{groups}"
    if isinstance(data.get("validation"), dict):
        name = settings.get("validation_file") or f"the split {settings.get('validation_split') or 'validation'}"
        return f"{name}, {validation_rows(record):,} rows"
    return None


def validation_rows(record: Record) -> int:
    data = _summary(record)
    return (data.get("held_out") or data.get("validation", {}).get("rows", 0)) - data.get("left_out", 0)


def _shared_settings(records: list[Record]) -> Iterator[str]:
    """Yields the settings that all the runs have in common.

    Trainer's arguments that are not named have the library's defaults.
    """
    first, *others = (record.defaults | record.identity for record in records)
    for name, value in sorted(first.items()):
        if name not in (*PINS, *VARIED) and all(other.get(name) == value for other in others):
            yield f"{name} = {value}"


def _cost(records: list[Record]) -> str:
    steps, unit = sum(record.step for record in records), "rows" if records[0].is_prediction else "steps"
    starts = [start for record in records for start in record.starts]
    interrupted = sum(start.reason in ("evicted", "killed") for start in starts)
    in_slots = sum(start.seconds for start in starts) / 3600
    on_gpus = sum(map(gpu_hours, records))
    hours = f"{on_gpus:,.2f} GPU hours, and " * bool(on_gpus) + f"{in_slots:,.2f} hours of running time"
    return f"{hours}, for {steps:,} {unit} in {len(records):,} run(s), with {interrupted:,} interruption(s)"


def _named(name: Any, pin: str | None) -> str:
    return str(pin) if str(pin).startswith(f"{name}@") else f"{name} ({pin})"


def _version(entry: tuple[str, str]) -> str:
    library, version = entry
    return f"{library} ({version})" if version.startswith("content") else f"{library} {version}"


def _each_once(texts: Iterable[str | None]) -> list[str]:
    distinct = list(dict.fromkeys(filter(None, texts)))
    more = len(distinct) - MAX_LISTED
    return distinct[:MAX_LISTED] + [f"and {more:,} more"] * (more > 0)
