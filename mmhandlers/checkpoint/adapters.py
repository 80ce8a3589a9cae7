"""Add a PEFT adapter to a loaded network, under the names that its modules have now."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from mmhandlers.checkpoint.quantization import import_bitsandbytes
from mmhandlers.checkpoint.strictness import loading, refuse_missing
from mmhandlers.errors import StartupError

PREFIX = "base_model.model."  # what peft puts before the network's own names

Weights = Mapping[str, torch.Tensor]


def apply_adapter(network: Any, source: str) -> Any:
    """Add a PEFT adapter, unmerged: merging into 16-bit weights would round its effect."""
    import_bitsandbytes()  # before peft does
    from peft import load_peft_weights  # slow to import

    with loading(f"the adapter in {source}"):
        return _adapt(network, source, load_peft_weights(source, device="cpu")).eval()


def check_adapter(outline: Any, source: str, shapes: Mapping[str, Sequence[int]]) -> None:
    """Raise what apply_adapter would, from shapes alone. `outline` is on the meta device, and is changed."""
    import_bitsandbytes()
    with loading(f"the adapter in {source}"), torch.device("meta"):
        _adapt(outline, source, {name: torch.empty(shape) for name, shape in shapes.items()})


def _adapt(network: Any, source: str, weights: Weights) -> Any:
    from peft import PeftConfig, PeftModel, set_peft_model_state_dict

    config = PeftConfig.from_pretrained(source)
    if config.is_prompt_learning:
        raise StartupError(f"{source} is a prompt-tuning adapter; only adapters of weights, like LoRA, work.")
    config.inference_mode = True
    weights = _follow_moves(network, config, weights)
    adapted = PeftModel(network, config)
    report = set_peft_model_state_dict(adapted, weights)
    refuse_missing(source, _left_random(adapted, set(report.missing_keys)))
    if report.unexpected_keys:
        raise StartupError(
            f"The adapter in {source} does not fit its base model, which has no place for "
            f"{', '.join(sorted(report.unexpected_keys)[:5])}."
        )
    return adapted.get_base_model()


def _left_random(adapted: Any, missing: Collection[str]) -> list[str]:
    """The adapter's own weights among `missing`. One that layers share is stored under one name only."""
    weights = dict(adapted.named_parameters(remove_duplicate=False))
    loaded = {id(weight) for name, weight in weights.items() if name not in missing}
    return [
        name
        for name, weight in weights.items()
        if adapted.active_adapter in name.split(".") and id(weight) not in loaded
    ]


def _follow_moves(network: Any, config: Any, weights: Weights) -> Weights:
    """Rename the weights and rewrite `config`, if the adapter was saved before the network's parts moved."""
    places = _places(network, [key.removeprefix(PREFIX) for key in weights if key.startswith(PREFIX)])
    if all(saved == place for saved, place in places.items()):
        return weights
    modules = [name for name, _ in network.named_modules() if name]
    _rewrite_config(config, modules, _saved_names(modules, places))
    keys = {PREFIX + saved: PREFIX + place for saved, place in places.items()}
    renamed = {keys.get(key, key): weight for key, weight in weights.items()}
    if len(renamed) < len(weights):
        raise ValueError("it holds the same weight under both an old and a new name.")
    return renamed


def _places(network: Any, names: list[str]) -> dict[str, str]:
    """The name that each saved tensor has in `network`, by the rules that transformers loads weights with."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    # peft applies the other rules itself, but its prefix hides the start of a name from these.
    rules = [
        rule
        for rule in get_model_conversion_mapping(network)
        if isinstance(rule, WeightRenaming) and rule.source_patterns[0].startswith("^")
    ]
    modules = dict(network.named_modules())

    def unplaced_steps(name: str) -> int:
        return 0 if name in modules else 1 + unplaced_steps(name.rpartition(".")[0])

    def place(name: str) -> str:
        whole = [name, rename_source_key(name, rules, [])[0]]
        without_output_layer = [each.removeprefix(f"{network.base_model_prefix}.") for each in whole]
        return min(whole + without_output_layer, key=unplaced_steps)

    return {name: place(name) for name in names}


def _saved_names(modules: list[str], places: Mapping[str, str]) -> dict[str, str]:
    """What the modules were called, in each part of the network that the adapter has weights for."""
    # The rules cannot be run backwards: a network has had several layouts, and only the adapter shows which.
    moves = {_move(saved, place) for saved, place in places.items()}
    return {
        name: then + name.removeprefix(now)
        for then, now in sorted(moves, key=lambda move: len(move[1]))  # the innermost part decides
        for name in modules
        if f"{name}.".startswith(f"{now}.")
    }


def _move(saved: str, place: str) -> tuple[str, str]:
    """The part that holds a tensor, as it was called and as it is: its two names, less their shared end."""
    then, now = saved.split("."), place.split(".")
    while len(then) > 1 and len(now) > 1 and then[-1] == now[-1]:
        del then[-1], now[-1]
    return ".".join(then), ".".join(now)


def _rewrite_config(config: Any, modules: list[str], saved: Mapping[str, str]) -> None:
    """Try the config's patterns on the names that they were written for, and list what they match."""
    from peft.tuners.tuners_utils import check_target_module_exists

    names = {name: saved.get(name, name) for name in modules}
    if config.target_modules and config.target_modules != "all-linear":
        # A regex may match by chance in a part whose old name is unknown; a list of endings cannot.
        is_plain = not isinstance(config.target_modules, str) and not getattr(config, "exclude_modules", None)
        tried = names if is_plain else saved
        config.target_modules = {name for name in tried if check_target_module_exists(config, names[name])}
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    if getattr(config, "modules_to_save", None):
        endings = tuple(f".{ending}" for ending in config.modules_to_save)
        config.modules_to_save = [name for name in modules if f".{names[name]}".endswith(endings)]
    for field, values in list(vars(config).items()):
        if field.endswith("_pattern") and isinstance(values, dict):  # ranks and alphas, by module
            setattr(config, field, _rewrite_patterns(values, saved))


def _rewrite_patterns(values: Mapping[str, Any], saved: Mapping[str, str]) -> dict[str, Any]:
    """`values`, with each pattern replaced by one for just the modules that it matched."""
    rewritten: dict[str, Any] = {}
    for pattern, value in values.items():
        matches = re.compile(rf"(.*\.)?({pattern})").fullmatch
        if names := [f"^{re.escape(name)}" for name, then in saved.items() if matches(then)]:
            rewritten.setdefault("|".join(names), value)  # peft takes the first pattern that matches
    return rewritten
