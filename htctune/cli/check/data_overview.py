"""Shows the training data as a researcher would first look at it."""

from collections import Counter
from typing import Any

from htctune.cli.check.findings import Findings
from htctune.data.preparation import Data
from htctune.data.remarks import describe_columns
from htctune.tasks.model_tokenization import ModelTokenization

COMMONEST, RAREST = 20, 5  # the labels that are shown


def describe_data(sample: Data, tokenization: ModelTokenization, findings: Findings) -> None:
    summary, train = sample.summary, sample.summary["train"]
    empty, lost = train["dropped_empty"], train["dropped_no_target"]
    tokenized = train["rows"] + lost
    fraction = (train["truncated"] + lost) / tokenized
    lengths = sorted(map(len, sample.train["input_ids"]))
    text = f"{tokenized + train['unsampled']:,} rows read"
    text += f", and {empty:,} dropped that lack a text or a label (first: {train['first_dropped']})" * bool(empty)
    text += f". Of the first {tokenized:,}, {fraction:.0%} are truncated to {summary['max_length']} tokens"
    text += f", and {lost:,} lose their whole answer." if lost else "."
    text += f"\nRows have {lengths[0]:,} to {lengths[-1]:,} tokens, and the median is {lengths[len(lengths) // 2]:,}."
    findings.add("data", text, "warning" if fraction > 0.2 or lost else "ok")
    if labels := _describe_labels(summary):
        findings.add("labels", labels)
    findings.add("data", describe_columns(summary))
    for remark in summary["remarks"]:
        findings.add("data", remark, "warning")
    if summary.get("is_partly_read"):
        findings.add("data", "The rest would take too long to read here. The job checks it.", "not checked")
    row = tokenization.task.show(sample.train[0], tokenization.tokenizer)
    findings.add("one row", row if len(row) < 1500 else f"{row[:700]} ... {row[-700:]}")


def _describe_labels(summary: dict[str, Any]) -> str:
    if "range" in summary:
        return "The numbers range from {:.6g} to {:.6g}.".format(*summary["range"])
    counts = [f"{label}: {count:,}" for label, count in Counter(summary["label_counts"]).most_common()]
    if len(counts) > COMMONEST + RAREST:
        counts[COMMONEST:-RAREST] = ["..."]
    return f"{len(summary['labels']):,} labels, and how often each is given:\n{', '.join(counts)}" if counts else ""
