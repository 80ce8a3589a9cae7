"""Run every check on a model folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packaging.version import Version
from transformers.utils import logging as transformers_logging

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.cli.doctor.code import check_code
from mmhandlers.cli.doctor.memory import needed_gb, smallest_gpu, weights_gb
from mmhandlers.cli.doctor.model import ModelCheck, Network
from mmhandlers.cli.doctor.own_task import check_own_task
from mmhandlers.cli.doctor.pins import check_pins
from mmhandlers.cli.doctor.report import Report
from mmhandlers.cli.doctor.trial import sample_request
from mmhandlers.cli.doctor.weights import refuse_pointers
from mmhandlers.cli.pack.configuration import (
    choose_as_the_host,
    local_variables,
    settings_from,
    stored_values,
)
from mmhandlers.cli.pack.needs import requirements_for
from mmhandlers.errors import StartupError
from mmhandlers.models.family import Family
from mmhandlers.models.registry import family_of
from mmhandlers.processing.sizing import QwenSizer
from mmhandlers.settings import Settings
from mmhandlers.tasks.base import Task

PINNED_MODEL_TYPES = Path(__file__).with_name("transformers-5.17-model-types.txt")
DECODED_BY_THE_HOST = ("automatic-speech-recognition", "audio-classification")


def examine(folder: Path) -> Report:
    report = Report()
    if ignored := local_variables():
        report.notes.append(
            f"Checked without this shell's {', '.join(ignored)}, which the host will not have."
        )
    if used := sorted(name for name in os.environ if name.startswith("LAGUNA_")):
        report.warnings.append(f"Checked with this shell's {', '.join(used)}: set the same on the endpoint.")
    with report.catching():
        check_code(folder, report)
    needed, networks = None, []
    with report.catching(), _quiet():
        refuse_pointers(folder)
        settings = settings_from(stored_values(folder))
        task, files = choose_as_the_host(folder, settings)
        report.notes.append(f"The task is {task.name}, on the weights of {files.source}.")
        needed = requirements_for(task, files, settings)
        check_own_task(folder, task, settings, report)
        _refuse_substitute(folder, files, settings)
        networks = ModelCheck(folder, settings, report).networks(task, files)
        family = family_of(files, task.model_kind)
        report.request = sample_request(task, files, settings)
        if settings.backend_url:
            report.notes.append(
                "The backend holds the weights, so a CPU instance will do. Only --run calls it."
            )
        else:
            _check_hardware(networks, family, settings, report)
        _advise(folder, task, family, settings, report)
    with report.catching():
        _check_age(networks, check_pins(folder, needed, report), report)
    return report


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers, which would print a table and a bar for weights that are not really loaded."""
    verbosity, had_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    if had_bars:
        transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()


def _refuse_substitute(folder: Path, files: ModelFiles, settings: Settings) -> None:
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    if has_config and not files.folder and not settings.model_id:
        raise StartupError(
            f"{folder} has a model's config but no weights, so the host would serve {files.source} in its "
            "place. Add the safetensors files, or pack with --model."
        )


def _check_age(networks: list[Network], version: Version | None, report: Report) -> None:
    """Refuse a model that this machine's transformers knows, and the host's will not."""
    if version and version < Version("5.18"):
        known = PINNED_MODEL_TYPES.read_text().split()
        report.faults += [
            f"The pinned transformers is too old for '{network.model_type}' models. A release after 5.18 "
            "also needs torch 2.6 or newer, and its torchvision, in requirements.txt."
            for network in networks
            if network.is_built_in and network.model_type not in known
        ]


def _check_hardware(networks: list[Network], family: Family, settings: Settings, report: Report) -> None:
    if settings.device.lower().partition(":")[0] not in ("auto", "cpu", "cuda"):
        report.faults.append(f"The host has no device '{settings.device}'. Remove the setting 'device'.")
    overflows = family.float16 in ("risky", "broken")
    if overflows and settings.dtype == "float16":
        report.warnings.append(
            f"In float16 this model {'will' if family.float16 == 'broken' else 'can'} overflow and write "
            "gibberish. Remove the setting 'dtype'."
        )
    parameters = sum(network.parameters for network in networks)
    weights = weights_gb(parameters, sum(network.unquantized for network in networks), settings)
    needs_bfloat16 = settings.dtype == "bfloat16" or (overflows and settings.dtype == "auto")
    report.gpu = gpu = smallest_gpu(needed_gb(weights), needs_bfloat16)
    report.notes.append(
        f"{parameters / 1e6:,.0f} million parameters take {weights:.1f} GB on a GPU, and about "
        f"{needed_gb(weights):.0f} GB with room to work."
    )
    if gpu and not gpu.has_bfloat16 and family.float16 == "untried" and settings.dtype == "auto":
        report.notes.append(
            f"On {gpu.instance_type} it runs in float16, in which {family.name} is untried. Any larger "
            "GPU runs it in bfloat16."
        )
    if gpu is None:
        report.warnings.append("No GPU instance that doctor knows holds this model. Try --set quantize=int4.")
    else:
        report.notes.append(
            f"The smallest GPU that fits{' and has bfloat16' * needs_bfloat16} is {gpu.instance_type} "
            f"{gpu.instance_size} ({gpu.gigabytes} GB)."
        )


def _advise(folder: Path, task: type[Task], family: Family, settings: Settings, report: Report) -> None:
    if task.model_kind == "vision" and family.sizer is QwenSizer and not settings.max_pixels:
        report.warnings.append(
            "No 'max_pixels' is set, so one large scan or photo can exhaust the GPU's memory. Pack with "
            "--set max_pixels=2000000 to cap it."
        )
    if (tag := ModelFiles(str(folder)).pipeline_tag()) in DECODED_BY_THE_HOST:
        report.warnings.append(
            f"The model card says {tag}, and under that task the host decodes `inputs` itself. Create the "
            "endpoint with the task Custom."
        )
