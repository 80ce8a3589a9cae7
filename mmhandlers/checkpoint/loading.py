"""Load networks and processors, strictly: the one place that calls from_pretrained."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.checkpoint.placement import Placement
from mmhandlers.errors import MMHandlersError, StartupError
from mmhandlers.settings import MB, Settings

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
BYTES_PER_WEIGHT: dict[str | None, float] = {"int8": 1, "int4": 0.5}
# The encoders and the output layer are small, and lose the most.
NOT_QUANTIZED = [r"(.*\.)?(lm_head|proj_out|visual|vision_\w+|audio_tower|connector|multi_modal_projector)\b"]
SMALLEST_GPU = 1_300 * MB  # transformers sets 1.2 GiB aside while it loads, and fails obscurely without
MORE_ROOM = "Stop what else uses it, use a larger one, or set MMHANDLERS_QUANTIZE."
WEIGHTS_SHARE_OF_GPU = 0.75  # beyond this a model is spread, to leave room for images and caches


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Start-up errors are read by the operator, so they keep the library's own words."""
    try:
        yield
    except MMHandlersError:
        raise
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise StartupError(f"Could not load {what}: the GPU ran out of memory. {MORE_ROOM}") from error
        if "trust_remote_code" in str(error):
            raise StartupError(
                f"{what} needs Python code from the model's repo. If you trust that code, set "
                "MMHANDLERS_TRUST_REMOTE_CODE=1."
            ) from error
        raise StartupError(f"Could not load {what}: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, and how to load them."""

    files: ModelFiles
    placement: Placement
    settings: Settings
    quantize: str | None = None

    def config(self) -> Any:
        return self._load(transformers.AutoConfig, self.files.base(), "config")

    def processor(self, auto_class: Any = transformers.AutoProcessor) -> Any:
        base = self.files.base()
        own = base == self.files or any(self.files.path(name) for name in PROCESSOR_FILES)
        return self._load(auto_class, self.files if own else base, "processor")

    def network(self, auto_class: Any, unused: Collection[str] = ()) -> Any:
        """`unused` names weights that will never be run, and so may be missing."""
        base = self.files.base()
        _refuse_a_small_gpu(self.placement.device)
        network, report = self._load(
            auto_class,
            base,
            "weights",
            dtype=self.placement.dtype,
            device_map=self._device_map(auto_class),
            weights_only=True,
            use_kernels=False,  # they are code from the Hub, which needs consent
            output_loading_info=True,
            **self._quantization(),
        )
        refuse_missing(base.source, set(report["missing_keys"]) - set(unused))
        if {"cpu", "disk"} & set(getattr(network, "hf_device_map", {}).values()) and self.placement.spread:
            raise StartupError(f"{base.source} does not fit in these GPUs. Use larger ones, or more.")
        if self.quantize == "int4" and self.placement.device.type == "cpu":
            _mend_odd_int4_layers(network)
        return (network if base == self.files else apply_adapter(network, self.files.source)).eval()

    def _load(self, auto_class: Any, files: ModelFiles, what: str, **options: Any) -> Any:
        with loading(f"the {what} of {files.source}"):
            return auto_class.from_pretrained(
                files.source, trust_remote_code=self.settings.trust_remote_code, **options
            )

    def _quantization(self) -> dict[str, Any]:
        if self.quantize is None:
            return {}
        if find_spec("bitsandbytes") is None:
            raise StartupError(
                "MMHANDLERS_QUANTIZE needs the package bitsandbytes. Add it to requirements.txt."
            )
        config = transformers.BitsAndBytesConfig(
            load_in_8bit=self.quantize == "int8",
            load_in_4bit=self.quantize == "int4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=self.placement.dtype,
            llm_int8_skip_modules=NOT_QUANTIZED,
        )
        return {"quantization_config": config}

    def _device_map(self, auto_class: Any) -> Any:
        """One GPU is faster than several, so spread only a model that needs it."""
        if not self.placement.spread:
            return {"": self.placement.device}
        with torch.device("meta"):
            outline = auto_class.from_config(self.config(), trust_remote_code=self.settings.trust_remote_code)
        needed = outline.num_parameters() * BYTES_PER_WEIGHT.get(self.quantize, self.placement.dtype.itemsize)
        free, _ = torch.cuda.mem_get_info(0)
        return {"": self.placement.device} if needed < free * WEIGHTS_SHARE_OF_GPU else "auto"


def _refuse_a_small_gpu(device: torch.device) -> None:
    if device.type == "cuda" and (memory := torch.cuda.mem_get_info(device))[1] < SMALLEST_GPU:
        raise StartupError(
            f"The GPU has only {memory[0] / MB:,.0f} MB of memory free, too little to load any model. "
            "Use a larger one, or set MMHANDLERS_DEVICE=cpu."
        )


def _mend_odd_int4_layers(network: Any) -> None:
    """Keep from bitsandbytes' AVX-512 code the layers that it cannot pack, or that its 0.50 misreads."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, Linear4bit)}
    odd = {name: layer for name, layer in layers.items() if layer.in_features % layer.weight.blocksize}
    if odd or any(layer.out_features % 32 for layer in layers.values()):
        for layer in layers.values():
            layer.support_avx512bf16_for_cpu = False
    for name, layer in odd.items():
        state, wide = (
            layer.weight.quant_state,
            torch.nn.Linear(layer.in_features, layer.out_features, device="meta"),
        )
        state.shape = torch.Size([1, wide.weight.numel()])  # as one row, it is read right
        weight = dequantize_4bit(layer.weight.data, state).reshape(wide.weight.shape)
        wide.weight, wide.bias = torch.nn.Parameter(weight.to(network.dtype)), layer.bias
        network.set_submodule(name, wide)


def refuse_missing(source: str, missing: Collection[str]) -> None:
    if missing:
        raise StartupError(
            f"{source} lacks {len(missing)} of the model's weights, which would be left random: "
            f"{', '.join(sorted(missing)[:5])}. Check that the files are whole and that TASK suits them."
        )


def apply_adapter(network: Any, source: str) -> Any:
    """Add a PEFT adapter, unmerged: merging into 16-bit weights would round its effect."""
    from peft import PeftConfig, PeftModel  # slow to import

    with loading(f"the adapter in {source}"):
        config = PeftConfig.from_pretrained(source)
        if config.is_prompt_learning:
            raise StartupError(
                f"{source} is a prompt-tuning adapter; only adapters of weights, like LoRA, work."
            )
        config.inference_mode = True
        adapted = PeftModel(network, config)
        report = adapted.load_adapter(source, "default", torch_device="cpu")
    refuse_missing(source, report.missing_keys)
    if report.unexpected_keys:
        raise StartupError(
            f"The adapter in {source} does not fit its base model, which has no place for "
            f"{', '.join(sorted(report.unexpected_keys)[:5])}."
        )
    return adapted.get_base_model().eval()
