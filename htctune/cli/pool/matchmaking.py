"""Could any slot of the pool run this request, or this job, once it is free?"""

import re
from functools import cache
from typing import Any

from htctune.cli.pool.condor import CHOOSY_UNTIL, QueuedJob, bindings
from htctune.errors import MachineError, UserError
from htctune.sizes import MEGABYTES_PER_SOLD_GIGABYTE

MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}
# What a job needs, what a slot offers in all, how to say it, and the divisor for saying it.
RESOURCES = [
    ("RequestGPUs", "TotalSlotGPUs", "gpus={:g}", 1),
    ("GPUsMinMemory", "GPUs_GlobalMemoryMb", "gpu_memory={:.0f}GB", MEGABYTES_PER_SOLD_GIGABYTE),
    ("GPUsMinCapability", "GPUs_Capability", "GPU capability {:g}", 1),
    ("GPUsMinRuntime", "GPUs_MaxSupportedVersion", "a driver for CUDA {:g}", 1000),
    ("RequestCpus", "TotalSlotCpus", "cpus={:g}", 1),
    ("RequestMemory", "TotalSlotMemory", "memory={:.0f}GB", 1024),
    ("RequestDisk", "TotalSlotDisk", "disk={:.0f}GB", 1024**2),
]
SLOTS_ASKED = 200  # for their own rules, which takes their whole ads


class NoSlot(Exception):
    """None of the slots that are in the pool at this moment could run the job. The message says why."""


def needs_of(description: Any) -> dict[str, float]:
    """Returns what a submit description requests, in the names and units of a job ad."""

    def amount(command: str, plain_unit: str = "M") -> float:
        text = description.expand(command) if command in description else "0"
        if not (found := re.fullmatch(r"([\d.]+) *([KMGT])?B?", text.upper())):
            raise UserError(f"{command} is {text!r}. Give a number, and for a size also its unit, such as 16GB.")
        return float(found[1]) * MEGABYTES[found[2] or plain_unit]

    needs = {"RequestCpus": amount("request_cpus"), "RequestGPUs": amount("request_gpus")}
    needs["Staging"] = "HasCHTCStaging" in description.expand("requirements")
    needs |= {"RequestMemory": amount("request_memory"), "RequestDisk": amount("request_disk", "K") * 1024}
    if needs["RequestGPUs"]:
        needs["GPUsMinMemory"] = amount("gpus_minimum_memory")
        needs["GPUsMinCapability"] = amount("gpus_minimum_capability")
        needs["GPUsMaxCapability"] = amount("gpus_maximum_capability")
        needs["GPUsMinRuntime"] = 1000 * amount("gpus_minimum_runtime")
    return needs


def large_enough(needs: dict[str, float], attributes: tuple[str, ...] = ()) -> list[Any]:
    """Lists the slots that are large enough, busy or not, with their `attributes`.

    If there is none, the error names the request to lower.
    """
    slots = _query('SlotType != "Dynamic"', (*(offer for _, offer, _, _ in RESOURCES), "HasCHTCStaging", *attributes))
    if not slots:
        raise MachineError("This access point sees no slots.")
    if needs.get("Staging"):
        slots = [slot for slot in slots if _value(slot, "HasCHTCStaging", False) is True]
        if not slots:
            raise NoSlot("No slot can reach staging. With an empty staging=, the job uses the spool.")
    if highest := needs.get("GPUsMaxCapability"):
        slots = [slot for slot in slots if _value(slot, "GPUs_Capability", 0) <= highest]
        if not slots:
            raise NoSlot("The pool's GPUs are too new for this image. See docs/image.md.")
    for need, offer, wording, unit in RESOURCES:
        wanted = needs.get(need, 0)
        # A slot with unlike GPUs does not list their properties, and gets the benefit of the doubt.
        offers = [_value(slot, offer, wanted if offer.startswith("GPUs_") else 0) for slot in slots]
        slots = [slot for slot, offered in zip(slots, offers, strict=True) if offered >= wanted]
        if not slots:
            most = wording.format(max(offers) // unit if "GB" in wording else max(offers) / unit)
            raise NoSlot(f"No slot matches {wording.format(wanted / unit)}. The most on offer is {most}.")
    return slots


def able_to_run(job: QueuedJob) -> int:
    """Counts the slots that are large enough and meet the job's requirements. Raises NoSlot if none would take it."""
    # A busy slot offers only what it has left, so sizes are compared apart. A wish that will lapse does not count.
    sizeless = _changed(job.ad, dict.fromkeys(["RequestCpus", "RequestMemory", "RequestDisk", "RequestGPUs"], 0))
    sizeless[CHOOSY_UNTIL] = 0
    attributes = ("Name", *sorted(name.split(".")[-1] for name in job.ad.externalRefs(job.ad["Requirements"])))
    slots = [slot for slot in large_enough(job.needs, attributes) if slot.matches(sizeless)]
    if not slots:
        raise NoSlot("No slot that is large enough meets its requirements, such as for staging or containers.")
    names = ",".join(slot["Name"] for slot in slots[:SLOTS_ASKED])
    whole_ads = _query(f'stringListMember(Name, "{names}", ",")', ())
    if not any(job.ad.matches(_changed(slot, {"Requirements": slot.get("Start", True)})) for slot in whole_ads):
        raise NoSlot("The slots that suit it do not accept it. The pool may ask for a line that the job lacks.")
    return len(slots)


@cache  # asked once, also with `status --watch`
def _query(constraint: str, attributes: tuple[str, ...]) -> list[Any]:
    with bindings() as htcondor:
        return htcondor.Collector().query(htcondor.AdType.Startd, constraint, list(attributes))


def _value(ad: Any, name: str, default: float) -> Any:
    return ad.eval(name) if name in ad else default


def _changed(ad: Any, changes: dict[str, Any]) -> Any:
    copy = type(ad)(str(ad))
    copy.update(changes)
    return copy
